"""Decides how many cores each trial gets, and roughly estimates its time, memory and disk."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.runtime.planning import plan
from kjbert.studies.sweeps.request import CROSSED, Request
from kjbert.studies.sweeps.store import Record
from kjbert.studies.sweeps.trials import Trial
from kjbert.training.schedule import Schedule

# A first guess at the speed of a server's core. Finished trials correct it.
_START_SECONDS = 4.0
_FLOPS_PER_CORE = 150e9
_UPDATE_SECONDS = 2e-9  # for a weight, in a step
_LIBRARY_BYTES = 700 << 20
_SMALL_FILES_BYTES = 300_000


@dataclass(frozen=True)
class Cost:
    """The cores, bytes of memory and seconds that one trial is expected to need."""

    cores: int
    memory: int
    seconds: float  # a guess that no finished trial has corrected


class Budget:
    """Holds the cores and memory of a sweep's process, and each trial's cost by its name.

    A rerun must give a trial the same cores as before. So the cores depend on all trials, finished
    or not, and on the machine's `memory`. Only how many trials start depends on `free` memory.
    """

    def __init__(
        self, request: Request, trials: Sequence[Trial], cores: int, memory: int, free: int
    ) -> None:
        """For a search, `trials` are only samples of those to come."""
        if request.cores_per_trial > cores:
            raise InputError(
                f"--cores_per_trial={request.cores_per_trial}, but the sweep has only {cores}. "
                "Lower it, or leave it out."
            )
        # Devices and threads can only be compared where each has a core.
        parallel = ("num_devices", "intra_op_parallelism_threads")
        swept = [item.value for name in parallel for item in request.axes.get(name, ())]
        min_cores = min(cores, max([1, *swept]))
        max_at_once = len(trials)
        if request.is_search:  # its later trials should learn from earlier ones, so half must wait
            groups = math.prod(len(request.axes[name]) for name in CROSSED if name in request.axes)
            max_at_once = groups * math.ceil(request.search_limit / 2)

        def cost(trial: Trial) -> Cost:
            if requested := trial.job.cores.num_cores or request.cores_per_trial:
                return _cost(trial, requested, cores, memory)
            for at_once in range(min(cores // min_cores, max_at_once), 0, -1):
                estimate = _cost(trial, cores // at_once, cores, memory)
                if estimate.memory * at_once <= plan.STUDY_MEMORY_SHARE * memory:
                    break
            return estimate

        self._cost = cost
        self.costs: dict[str, Cost] = {}
        self.cover(trials)
        self.cores, self.memory = cores, int(min(plan.STUDY_MEMORY_SHARE * memory, free))

    def cover(self, trials: Sequence[Trial]) -> None:
        """Make `trials` the sweep's trials, and estimate the costs of the new ones."""
        self.trials = trials
        self.costs |= {t.name: self._cost(t) for t in trials if t.name not in self.costs}

    def cores_of(self, names: Iterable[str]) -> int:
        """Return the cores that the named trials need together."""
        return sum(self.costs[name].cores for name in names)

    def fits(self, names: Sequence[str]) -> bool:
        """Return whether the named trials can run at the same time."""
        memory = sum(self.costs[name].memory for name in names)
        return self.cores_of(names) <= self.cores and memory <= self.memory

    def at_once(self, cores: int, memory: int) -> int:
        """Return how many trials with these `cores` and this `memory` can run side by side."""
        return max(1, min(self.cores // cores, self.memory // memory))

    def seconds_left(self, finished: Mapping[str, Record], spent: Mapping[str, float]) -> float:
        """Estimate this process's time left. `spent` has each unfinished trial's seconds so far."""
        taken: dict[object, float] = defaultdict(float)
        guessed: dict[object, float] = defaultdict(float)
        for trial in self.trials:
            if record := finished.get(trial.name):
                cost = self.costs[trial.name]
                for kind in _kinds(trial):
                    taken[kind] += record["seconds"] * record["cores"]
                    guessed[kind] += cost.seconds * cost.cores
        total = longest = 0.0
        for trial in self.trials:
            if trial.name in spent:
                cost = self.costs[trial.name]
                ratios = [taken[kind] / guessed[kind] for kind in _kinds(trial) if kind in taken]
                whole = cost.seconds * (ratios[0] if ratios else 1.0)
                left = max(whole - spent[trial.name], 0.05 * whole)
                total += left / self.at_once(cost.cores, cost.memory)
                longest = max(longest, left)
        return max(total, longest)


def _kinds(trial: Trial) -> tuple[object, ...]:
    """Return keys that group a trial with similar finished ones, the closest match first."""
    return (trial.inputs.architecture, trial.inputs.examples), trial.inputs.architecture, None


def _cost(trial: Trial, trial_cores: int, cores: int, memory: int) -> Cost:
    """Estimate a trial's needs on `trial_cores` of a machine with `cores` and `memory` bytes."""
    job, inputs = trial.job, trial.inputs
    weights, batch = inputs.parameters, job.training.train_batch_size
    replicated = weights * job.training.has_replicas
    flags = replace(job.cores, num_cores=trial_cores)
    devices = plan.plan_cores(flags, cores, memory, replicated, batch).devices
    arch, hidden = inputs.architecture, inputs.architecture.hidden_size
    dense = arch.num_hidden_layers * family_of(arch).layer_cost(arch).weights
    schedule = Schedule(job.training, inputs.examples)
    epochs = schedule.total / schedule.steps_per_epoch
    trained, scored = inputs.train_tokens, inputs.eval_tokens  # tokens in one pass
    activations = min(plan.ACTIVATION_BYTES, 32 * dense)
    if not job.training.pack:
        length = inputs.task.max_seq_length
        trained, scored = inputs.examples * length, inputs.eval_examples * length
        activations = 80 * arch.num_hidden_layers * hidden * length * batch
    validations = max(1.0, epochs * job.validation.num_eval_per_epoch)
    frozen = job.training.frozen_blocks(arch)
    fixed = dense * max(0, frozen - 1) // arch.num_hidden_layers  # the frozen dense weights
    flops = (dense - fixed) * (6 * trained * epochs + 2 * scored * validations)
    flops += fixed * 2 * (trained * min(1.0, epochs) + scored)
    work = flops / _FLOPS_PER_CORE + schedule.total * (dense - fixed) * _UPDATE_SECONDS
    rest = _LIBRARY_BYTES + 10 * inputs.train_tokens
    if frozen:  # the frozen layers' outputs are cached
        rest += min(4 * hidden * (trained + scored), int(job.training.frozen_cache_gb * 1e9))
    copies = devices * job.training.has_replicas
    size = plan.memory_needed(weights, copies, frozen=fixed, activations=activations, others=rest)
    return Cost(trial_cores, size, _START_SECONDS + work / trial_cores)


def disk_bytes(trials: Sequence[Trial], running: int, kept: int) -> int:
    """Estimate the peak disk use: the running trials' files, plus the `kept` models."""
    models = [
        4 * t.inputs.parameters * (1 + len(t.job.output.export_formats or ())) for t in trials
    ]
    saves = max(12 * t.inputs.parameters * (t.job.output.keep_checkpoints + 1) for t in trials)
    held = sum(sorted(models, reverse=True)[: kept + running])
    return running * saves + held + len(trials) * _SMALL_FILES_BYTES
