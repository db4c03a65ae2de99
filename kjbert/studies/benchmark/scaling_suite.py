"""The suite that times the step on one and two cores, and estimates it on larger machines."""

import logging
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.distributed.rendezvous import free_port
from kjbert.errors import InputError
from kjbert.families import parameter_count
from kjbert.kernels.choice import choose_form
from kjbert.runtime.cores import allowed_cpus, best_cpus
from kjbert.runtime.plan import CorePlan
from kjbert.studies.benchmark import figures
from kjbert.studies.benchmark.scaling_model import Rates, Work, estimates, step_seconds
from kjbert.studies.benchmark.workspace import Workspace
from kjbert.studies.step_timer import Job, read_job

logger = logging.getLogger(__name__)

_PLANS = [CorePlan(n, n, n) for n in (1, 2)]
_MOST_STEPS = 24
_TIMING_TURNS = 15  # of --turn_seconds, after which no further step is begun
_LARGER_BATCH = 8


def run(workspace: Workspace) -> dict[str, Any]:
    settings = workspace.training_job()
    if workspace.cores < 2:
        raise InputError("--suite=scaling needs two cores.")
    cores, training = replace(settings.cores, num_cores=0), settings.training
    plain = training.pack and not training.freeze_layers
    if cores != CoreSettings() or not plain:
        raise InputError(
            "--suite=scaling estimates the packed step under the default plan. Leave out "
            "--nopack, --freeze_layers, and the flags for devices and threads."
        )
    job = read_job(settings)
    lengths = job.train.lengths
    size = min(training.train_batch_size, len(lengths))
    logger.info("Timing steps on one core and on two, in turns.")
    token_seconds = _time_steps(job, _TIMING_TURNS * workspace.turn_seconds)
    logger.info("Measuring rates.")
    rates, work = _rates(workspace, job), _work(job, size)

    def batches(size: int) -> list[np.ndarray]:
        return list(np.random.default_rng(0).choice(lengths, (64, size)))

    usual, larger = batches(size), batches(_LARGER_BATCH * size)
    checks = [
        {
            "cores": plan.cores,
            "rates": asdict(own),
            "measured": float(seconds * np.sum(usual) / len(usual)),
            "estimated": sum(step_seconds(work, own, usual, plan).values()),
        }
        for plan, own, seconds in zip(_PLANS, rates, token_seconds, strict=True)
    ]
    rows = estimates(work, rates[1], usual) + estimates(work, rates[1], larger)
    return {
        "model": job.model,
        "kernels": "native" if choose_form(training.kernels) else "xla",
        "precision": job.settings.training.precision,
        "work": asdict(work),
        "checks": checks,
        "estimates": rows,
    }


def _time_steps(job: Job, budget: float) -> list[float]:
    """Seconds a token of the real step, for each of `_PLANS` on the same batches."""
    with ExitStack() as stack:
        settings = [CoreSettings(plan.cores, plan.devices) for plan in _PLANS]
        timers = [stack.enter_context(job.start_timer(cores)) for cores in settings]
        for timer in timers:
            timer.answer()
        for timer in timers:
            timer.ask("warm_up")
        end, rounds = time.monotonic() + budget, list[list[Any]]()
        while not rounds or (len(rounds) < _MOST_STEPS and time.monotonic() < end):
            rounds.append([timer.ask("turn", len(rounds), 1) for timer in timers])
    return np.median([[t.seconds / t.tokens for t in turns] for turns in rounds], axis=0).tolist()


def _rates(workspace: Workspace, job: Job) -> list[Rates]:
    address, cpus = f"127.0.0.1:{free_port('127.0.0.1')}", best_cpus(allowed_cpus(), 2)
    with ExitStack() as stack:
        workers = []
        for i, cpu in enumerate(cpus):
            arguments = HostSettings(address, 2, i), job.architecture, job.settings.training, cpus
            worker = workspace.worker(f"rates_{i}", "scaling_rates:measure", *arguments, cpus=[cpu])
            workers.append(stack.enter_context(worker))
        first, _ = (worker.answer() for worker in workers)
    return first


def _work(job: Job, batch_size: int) -> Work:
    arch, train = job.architecture, job.train
    hidden, lengths = arch.hidden_size, train.lengths.astype(float)
    attention = 12 * (arch.num_hidden_layers - 1) * hidden * (lengths @ lengths) / lengths.sum()
    parameters = parameter_count(arch)
    body = parameters - arch.vocab_size * hidden
    words = len(np.unique(train.token_ids))
    in_batch = len(np.unique(train.token_ids[: train.offsets[batch_size]]))
    return Work(
        figures.needed_flops(arch) + float(attention),
        parameters,
        4 * (body + in_batch * hidden),
        4 * (body + words * hidden),
    )
