"""The suite that times each native kernel beside its plain twin, on a job's shapes."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.kernels.choice import choose_form
from kjbert.runtime.cores import memory_limit
from kjbert.runtime.plan import plan_cores
from kjbert.runtime.start import count_parameters
from kjbert.studies.benchmark.arena import Arena
from kjbert.studies.benchmark.train_suite import check_job
from kjbert.studies.benchmark.turns import run_alone
from kjbert.studies.tuning.run import read_job

logger = logging.getLogger(__name__)

_TURN_SHARE = 0.04  # of --turn_seconds
_SIDES = {"float32": "native, float32", "int16": "native, int16", "xla": "XLA, float32"}


def run(arena: Arena) -> dict[str, Any]:
    from kjbert.training.batches import plan_capacity  # it imports JAX, which other suites spare

    settings = arena.settings()
    check_job(settings)
    form = choose_form(settings.training.kernels, settings.training.pack)
    if form is None:
        raise InputError(
            "--suite=kernels needs the native kernels. Leave out --kernels=xla and --nopack if you "
            "gave them, or else install kjbert again."
        )
    job, model = read_job(settings)
    assert job.data.train is not None
    arch, lengths = job.architecture, job.data.train.lengths
    batch, longest = min(settings.training.train_batch_size, len(lengths)), int(lengths.max())
    plan = plan_cores(settings.cores, arena.cores, memory_limit(), count_parameters(arch), batch)
    # A device's share of a batch, or as much of it as a tile holds, with the job's mix of lengths.
    examples = -(-batch // plan.devices)
    tile = plan_capacity(arch, int(examples * lengths.mean()), examples, longest)
    examples = max(1, min(examples, round(tile.tokens / lengths.mean())))
    usual = np.quantile(lengths, (np.arange(examples) + 0.5) / examples, method="nearest")

    progress = arena.folder("kernels") / "progress.jsonl"
    own = {
        "architecture": asdict(arch),
        "lengths": usual.tolist(),
        "longest": longest,
        "turn_seconds": _TURN_SHARE * arena.turn_seconds,
        "progress": str(progress),
    }
    logger.info("Timing the kernels on one core, in turns.")
    program = arena.kjbert("kernels", f"{__package__}.kernel_rates", json.dumps(own))
    record = run_alone(replace(program, progress=progress))
    return {
        "model": model,
        "form": form.name,
        "examples": examples,
        "tokens": int(usual.sum()),
        "kernel_rates": [event.line for event in record.events],
    }


def render_kernels(result: Mapping[str, Any]) -> str:
    """A Markdown table."""
    lines = [f"| on one core | unit | {' | '.join(_SIDES.values())} |", "|---" * 5 + "|"]
    for row in result["kernel_rates"]:
        rates = " | ".join(f"{row[side]:.3g}" if side in row else "-" for side in _SIDES)
        lines.append(f"| {row['kernel']} | {row['unit']} | {rates} |")
    hardware = result["hardware"]
    facts = (
        f"{result['tokens']:,} tokens in {result['examples']} examples, with the kernels for "
        f"{result['form']}. {hardware['cpu']}, {hardware['system']}."
    )
    return "\n".join([*lines, "", facts])
