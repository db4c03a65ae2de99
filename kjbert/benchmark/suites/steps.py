"""The suites that time the native training step alone: kernels and scaling."""

import importlib.util
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any
from unittest import mock

import numpy as np

from kjbert.benchmark.harness import Harness, timed
from kjbert.benchmark.report import KERNEL_PRECISIONS
from kjbert.config.settings import CoreSettings
from kjbert.distributed.launch import joined
from kjbert.errors import InputError
from kjbert.jobs.train.planning import step_work
from kjbert.kernels.choice import choose_instruction_set
from kjbert.runtime.planning import cost_model
from kjbert.runtime.planning.cores import allowed_cpus, best_cpus
from kjbert.runtime.planning.cost_model import KeptShares, Rates, StepWork, Topology, step_seconds
from kjbert.runtime.planning.memory import keep_heap
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from kjbert.studies.step_timer import StepTimer, TimedJob, Turn, read_job
from kjbert.studies.tuning.candidates import ONE_CORE
from kjbert.studies.worker import Worker
from kjbert.training.schedule import shuffled

logger = logging.getLogger(__name__)

# The plans that are timed on two cores, each with its number of processes.
_CHECKED = ((ONE_CORE, 1), (CorePlan(2, 2, 2), 1), (CorePlan(2, 1, 2), 1), (ONE_CORE, 2))
_LARGE_CORES, _NODE_CORES, _MEMORY = (8, 16, 32, 64), 8, 256 << 30  # of the estimated machines
_WARM_UP_STEPS, _KERNEL_ROUNDS, _CHECK_ROUNDS, _LARGE_PLAN_ROUNDS = 3, 4, 24, 5
_CHECK_TURNS = 60  # times --turn_seconds, after which no further round of checks begins
# The field of `Rates` that a kernel counts for, by the start of its name. Others are "elements".
_RATE_OF = {
    "matmul": ("dense", "pack_gradient", "activation", "sample_rows", "copy_kept"),
    "attention": ("attention",),
    "memory": ("update", "square_gradient", "embedding_gradient"),
}


class KernelTimer(StepTimer):
    """A `StepTimer` whose process may be one of several that train together."""

    def __init__(self, job: TimedJob, cores: CoreSettings, sends_rows: bool | None) -> None:
        """`sends_rows` overrides the choice between sending kept rows and summing gradients."""
        keep_heap()  # This must come before the group starts its threads.
        self._stack = ExitStack()  # It stays open for the life of the process.
        self._group = self._stack.enter_context(joined())
        self._group.divide_cpus()
        if sends_rows is not None:
            rule = "kjbert.runtime.planning.cost_model.rows_are_smaller"
            self._stack.enter_context(mock.patch(rule, return_value=sends_rows))
        super().__init__(job, cores)

    def sent_bytes(self) -> int:
        """Return how many bytes of arrays rank 0 has sent so far."""
        return self._group.sent_bytes

    def kept_shares(self) -> KeptShares:
        """Return the shares of the backward pass that gradient sampling has kept so far."""
        return KeptShares(**self._learner.state.kept_shares())

    def network_rate(self) -> float:
        """Return the bytes a second at which the processes sum about one layer of BERT-base."""
        vector, seconds = np.zeros(7 << 20, np.float32), []
        for _ in range(5):
            self._group.exchange(None)  # a barrier
            seconds.append(timed(self._group.sum, vector).seconds)
        return vector.nbytes / float(np.median(seconds))


def kernels(harness: Harness) -> dict[str, Any]:
    """Time each kind of kernel on one core, in steps with exact gradients in each precision."""
    settings = harness.training_job()
    instruction_set = choose_instruction_set(settings.training.kernels, settings.training.pack)
    if instruction_set is None or settings.training.freeze_layers:
        raise InputError(
            "--suite=kernels times the native kernels of a whole model. Leave out --kernels=xla, "
            "--nopack and --freeze_layers if you gave them, or else install kjbert again."
        )
    job, timers = read_job(settings), {}
    logger.info("Timing the kernels on one core, in turns.")
    for precision in KERNEL_PRECISIONS:
        training = replace(settings.training, precision=precision, gradients="exact")
        job = replace(job, settings=replace(settings, training=training))
        timers[precision] = start_timer(harness, job, ONE_CORE)
    seconds = {precision: Counter[str]() for precision in timers}
    for number in range(_KERNEL_ROUNDS):
        for precision, timer in timers.items():
            seconds[precision].update(timer.ask("turn", number, 1).by_kernel)

    work = _work_of_steps(job, _KERNEL_ROUNDS)
    forward = replace(work, kept=KeptShares(0, 0, 0)).amounts()
    matmul, attention, elements = forward.matmul, forward.attention, forward.elements
    weights = work.dense_weights + work.word_rows * work.architecture.hidden_size
    ops, items = "Gop/s", "G elements/s"
    rows = (  # A row's title, its work in a step, its unit, and the kernels that do the work.
        ("dense, forward", matmul, ops, "dense"),
        ("dense, input's gradient", matmul, ops, "dense_input_gradient"),
        ("dense, weights' gradient", matmul, ops, "pack_gradient_operands dense_weight_gradients"),
        ("attention, forward", attention, ops, "attention"),
        ("attention, backward", 2.5 * attention, ops, "attention_gradients"),
        ("LayerNorm, forward", elements, items, "add_norm"),
        ("LayerNorm, backward", elements, items, "add_norm_gradients norm_weight_gradients"),
        ("AdamW, with packing", weights, items, "update square_gradient"),
    )
    rates = []
    for title, amount, unit, names in rows:
        spent = {p: sum(seconds[p][name] for name in names.split()) for p in timers}
        billions = _KERNEL_ROUNDS * amount / 1e9
        rates.append({"kernel": title, "unit": unit} | {p: billions / spent[p] for p in timers})
    tokens, form = round(work.tokens), instruction_set.name
    return {"model": job.model, "form": form, "tokens": tokens, "kernel_rates": rates}


def scaling(harness: Harness) -> dict[str, Any]:
    """Check the cost model on two cores, try larger plans there, and estimate larger machines."""
    settings = harness.training_job()
    if harness.cores < 2:
        raise InputError("--suite=scaling needs two cores.")
    cores, training = replace(settings.cores, num_cores=0), settings.training
    if cores != CoreSettings() or not choose_instruction_set(training.kernels, training.pack):
        raise InputError(
            "--suite=scaling estimates the native step under the default plan. Leave out "
            "--nopack, --kernels, and the flags for devices and threads."
        )
    job, rounds = read_job(settings), list[list[Turn]]()
    logger.info("Timing steps on one core and on two, in turns.")
    checked = _CHECKED if importlib.util.find_spec("mpi4py") else _CHECKED[:-1]
    single, *others = teams = [start_timer(harness, job, *each) for each in checked]
    end = time.monotonic() + _CHECK_TURNS * harness.turn_seconds
    while not rounds or (len(rounds) < _CHECK_ROUNDS and time.monotonic() < end):
        rounds.append([team.ask("turn", len(rounds), 1) for team in teams])
    work = replace(_work_of_steps(job, len(rounds)), kept=single.ask("kept_shares"))
    network = teams[-1].ask("network_rate") if checked == _CHECKED else Rates(0, 0, 0, 0).network
    rates = _rates(work, [steps[0] for steps in rounds], network)
    for team in others:
        team.kill()
    times = np.array([[step.seconds for step in steps] for steps in rounds])  # [rounds, plans]
    checks = [
        asdict(plan)
        | {"processes": processes, "measured": times[:, i].mean()}
        | {"estimated": sum(step_seconds(work, rates, plan, Topology(1, processes)).values())}
        | {"speed_up": np.median(times[:, 0] / times[:, i])}
        for i, (plan, processes) in enumerate(checked)
    ]

    estimates, large_batch = (_estimates(job, rates, work.kept, factor) for factor in (1, 8))
    chosen = [CorePlan(**row["plan"]) for row in estimates if row["hosts"] == 1]
    large = dict.fromkeys([CorePlan(8, 8, 8), *(p for p in chosen if p.cores in _LARGE_CORES)])
    logger.info("Running %d plans for many cores on two.", len(large))
    plans = []
    for plan in large:
        team = start_timer(harness, job, plan)
        pairs = [[t.ask("turn", n, 1) for t in (single, team)] for n in range(_LARGE_PLAN_ROUNDS)]
        team.kill()
        cpu_work = np.median([step.cpu_seconds / base.cpu_seconds for base, step in pairs])
        loss_gap = max(abs(step.loss - base.loss) for base, step in pairs)
        plans.append(asdict(plan) | {"work": cpu_work, "loss_gap": loss_gap})
    return {
        "model": job.model,
        "kernels": "native",
        "precision": job.settings.training.precision,
        "checks": checks,
        "rates": rates._asdict(),
        "kept_shares": work.kept._asdict(),
        "plans": plans,
        "estimates": estimates + large_batch,
    }


def start_timer(
    harness: Harness,
    job: TimedJob,
    plan: CorePlan,
    ranks: int = 1,
    sends_rows: bool | None = None,
    **environment: str,
) -> Worker:
    """Start a `KernelTimer` of one or two `ranks` on at most two CPUs, and warm it up."""
    cpus = best_cpus(allowed_cpus(), 2)[: ranks * plan.cores]
    arguments = "timer", "steps:KernelTimer", job, CoreSettings(0, plan.devices, plan.threads)
    timer = harness.worker(*arguments, sends_rows, cpus=cpus, ranks=ranks, environment=environment)
    timer.answer()
    for number in range(_WARM_UP_STEPS):
        timer.ask("turn", number, 1)
    return timer


def _work_of_steps(job: TimedJob, steps: int) -> StepWork:
    """Return the cost model's account of the batches in a timer's first `steps` steps."""
    training, lengths = job.settings.training, job.data.training_examples.lengths
    size = min(training.train_batch_size, len(lengths))
    order = shuffled(len(lengths), training.seed, 0)[: job.batch_count * size]
    batches = lengths[order].reshape(-1, size)[np.arange(steps) % job.batch_count]
    return replace(step_work(job.architecture, job.data, training), batches=batches)


def _rates(work: StepWork, steps: Sequence[Turn], network: float) -> Rates:
    """Fit the cost model's rates to `steps`, which ran the batches of `work` on one core."""
    spent = dict.fromkeys([*_RATE_OF, "elements"], 0.0)
    for step in steps:
        for kernel, seconds in step.by_kernel.items():
            rate = next((r for r in _RATE_OF if kernel.startswith(_RATE_OF[r])), "elements")
            spent[rate] += seconds
    spent["serial"] = sum(step.seconds for step in steps) - sum(spent.values())
    amounts = work.amounts()._asdict()
    return Rates(**{r: float(len(steps) * amounts[r] / spent[r]) for r in spent}, network=network)


def _estimates(job: TimedJob, rates: Rates, kept: KeptShares, factor: int) -> list[dict[str, Any]]:
    """Estimate the step under each machine's default plan, at `factor` times the job's batch."""
    size = factor * job.settings.training.train_batch_size
    training = replace(job.settings.training, train_batch_size=size)
    work = replace(step_work(job.architecture, job.data, training), kept=kept)
    alone, rows = sum(step_seconds(work, rates, ONE_CORE, Topology()).values()), []
    typical = cost_model.typical_rates(training.precision)
    for cores, hosts in [*((cores, 1) for cores in (2, 4, *_LARGE_CORES)), (16, 4)]:
        topology = Topology(math.ceil(cores / _NODE_CORES), hosts, hosts)
        widest = plan_cores(CoreSettings(), cores, _MEMORY, 0, math.ceil(size / hosts))
        plan = cost_model.fastest_plan(work, typical, widest, CoreSettings(), topology)
        parts = step_seconds(work, rates, plan, topology)
        seconds = sum(parts.values())
        rows.append(
            {"machine_cores": cores, "hosts": hosts, "batch": size, "plan": asdict(plan)}
            | {"parts": parts, "tokens_per_second": work.tokens / seconds}
            | {"efficiency": alone / seconds / (cores * hosts)}
        )
    return rows
