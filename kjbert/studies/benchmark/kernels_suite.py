"""The suite that times each native kernel beside its plain twin, on a job's shapes."""

import logging
from typing import Any

import numpy as np

from kjbert.data.capacity import plan_capacity
from kjbert.errors import InputError
from kjbert.families import parameter_count
from kjbert.kernels.choice import choose_form
from kjbert.runtime.cores import memory_limit
from kjbert.runtime.plan import plan_cores
from kjbert.studies.benchmark.workspace import Workspace
from kjbert.studies.step_timer import read_job

logger = logging.getLogger(__name__)

_TURN_SHARE = 0.04  # of --turn_seconds


def run(workspace: Workspace) -> dict[str, Any]:

    settings = workspace.training_job()
    form = choose_form(settings.training.kernels, settings.training.pack)
    if form is None:
        raise InputError(
            "--suite=kernels needs the native kernels. Leave out --kernels=xla and --nopack if you "
            "gave them, or else install kjbert again."
        )
    job = read_job(settings)
    arch, lengths = job.architecture, job.train.lengths
    batch, longest = min(settings.training.train_batch_size, len(lengths)), int(lengths.max())
    plan = plan_cores(settings.cores, workspace.cores, memory_limit(), parameter_count(arch), batch)
    # A device's share of a batch, or as much of it as a tile holds, with the job's mix of lengths.
    examples = -(-batch // plan.devices)
    tile = plan_capacity(arch, int(examples * lengths.mean()), examples, longest)
    examples = max(1, min(examples, round(tile.tokens / lengths.mean())))
    usual = np.quantile(lengths, (np.arange(examples) + 0.5) / examples, method="nearest")

    logger.info("Timing the kernels on one core, in turns.")
    turn = _TURN_SHARE * workspace.turn_seconds
    with workspace.worker("kernels", "kernel_rates:measure", arch, usual, longest, turn) as worker:
        rates = worker.answer()
    return {
        "model": job.model,
        "form": form.name,
        "examples": examples,
        "tokens": int(usual.sum()),
        "kernel_rates": rates,
    }
