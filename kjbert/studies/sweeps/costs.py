"""How many cores each trial gets, and rough estimates of time, memory and disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kjbert.errors import InputError
from kjbert.runtime.plan import plan_cores
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.trials import Trial
from kjbert.training.schedule import Schedule

# A first guess at a server core. Finished trials correct it.
_START_SECONDS = 6.0
_FLOPS_PER_CORE = 50e9
_UPDATE_SECONDS = 2e-9  # for a weight, in a step
_PROCESS_BYTES = 700 << 20
_TILE_BYTES = 512 << 20
_SMALL_FILES_BYTES = 300_000
MEMORY_SHARE = 0.85


@dataclass(frozen=True)
class Cost:
    cores: int
    memory: int
    seconds: float  # the first guess


def plan_costs(
    request: Request, trials: Sequence[Trial], cores: int, memory: int
) -> dict[str, Cost]:
    """All trials count, finished or not: a rerun must give the rest the same cores as before."""
    if request.cores_per_trial > cores:
        raise InputError(
            f"--cores_per_trial={request.cores_per_trial}, but the sweep has only {cores}. "
            "Lower it, or leave it out."
        )
    # Devices and threads can only be compared where each has a core.
    parallel = ("num_devices", "intra_op_parallelism_threads")
    least = max((item.value for name in parallel for item in request.axes.get(name, ())), default=1)

    def cost(trial: Trial) -> Cost:
        if asked := trial.job.cores.num_cores or request.cores_per_trial:
            return _cost(trial, asked, cores, memory)
        for at_once in range(min(cores // min(max(least, 1), cores), len(trials)), 0, -1):
            found = _cost(trial, cores // at_once, cores, memory)
            if found.memory * at_once <= MEMORY_SHARE * memory:
                break
        return found

    return {trial.name: cost(trial) for trial in trials}


def _cost(trial: Trial, width: int, cores: int, memory: int) -> Cost:
    job, inputs = trial.job, trial.inputs
    weights, batch = inputs.parameters, job.training.train_batch_size
    devices = plan_cores(replace(job.cores, num_cores=width), cores, memory, weights, batch).devices
    arch = inputs.architecture
    dense = (
        arch.num_hidden_layers
        * arch.hidden_size
        * (4 * arch.hidden_size + 2 * arch.intermediate_size)
    )
    schedule = Schedule(job.training, inputs.examples)
    epochs = schedule.total / schedule.steps_per_epoch
    trained, scored = inputs.train_tokens, inputs.eval_tokens
    activations = min(_TILE_BYTES, 32 * dense)
    if not job.training.pack:
        length = inputs.task.max_seq_length
        trained, scored = inputs.examples * length, inputs.eval_examples * length
        activations = 80 * arch.num_hidden_layers * arch.hidden_size * length * batch // devices
    validations = max(1.0, epochs * job.validation.num_eval_per_epoch)
    frozen = job.training.frozen_blocks(arch)
    fixed = dense * max(0, frozen - 1) // arch.num_hidden_layers
    flops = (dense - fixed) * (6 * trained * epochs + 2 * scored * validations)
    flops += fixed * 2 * (trained * min(1.0, epochs) + scored)
    work = flops / _FLOPS_PER_CORE + schedule.total * (dense - fixed) * _UPDATE_SECONDS
    # Two moments, a snapshot and a checkpoint; for each device weights, a gradient and a tile.
    size = _PROCESS_BYTES + 24 * weights + devices * (8 * weights + activations)
    if frozen:
        outputs = 4 * arch.hidden_size * (trained + scored)
        size += min(outputs, int(job.training.frozen_cache_gb * 1e9)) - (16 + 4 * devices) * fixed
    return Cost(width, size + 10 * inputs.train_tokens, _START_SECONDS + work / width)


def at_once(costs: Sequence[Cost], cores: int, memory: int) -> int:
    """How many of the largest trial run side by side."""
    widest, largest = max(cost.cores for cost in costs), max(cost.memory for cost in costs)
    return max(1, min(len(costs), cores // widest, memory // largest))


def seconds_left(
    trials: Sequence[Trial],
    costs: Mapping[str, Cost],
    finished: Mapping[str, Mapping[str, Any]],
    spent: Mapping[str, float],
    cores: int,
    memory: int,
) -> float:
    """For this process alone. `spent` has the seconds so far of each trial that is still to do."""
    sums: dict[object, list[float]] = {}
    for trial in trials:
        if record := finished.get(trial.name):
            cost = costs[trial.name]
            for key in (None, trial.inputs.architecture, _kind(trial)):
                pair = sums.setdefault(key, [0.0, 0.0])
                pair[0] += record["seconds"] * record["cores"]
                pair[1] += cost.seconds * cost.cores
    total = longest = 0.0
    for trial in trials:
        if trial.name in spent:
            cost, nearest = costs[trial.name], (_kind(trial), trial.inputs.architecture, None)
            taken, guessed = next((sums[key] for key in nearest if key in sums), (1.0, 1.0))
            whole = cost.seconds * taken / guessed
            left = max(whole - spent[trial.name], 0.05 * whole)
            total, longest = (
                total + left / at_once([cost] * cores, cores, memory),
                max(longest, left),
            )
    return max(total, longest)


def _kind(trial: Trial) -> object:
    return trial.inputs.architecture, trial.inputs.examples


def disk_bytes(trials: Sequence[Trial], running: int, kept: int) -> int:
    """At the peak: the running trials' checkpoints and models, and the models that are kept."""
    models = [
        4 * t.inputs.parameters * (1 + len(t.job.output.export_formats or ())) for t in trials
    ]
    saves = max(12 * t.inputs.parameters * (t.job.output.keep_checkpoints + 1) for t in trials)
    held = sum(sorted(models, reverse=True)[: kept + running])
    return running * saves + held + len(trials) * _SMALL_FILES_BYTES
