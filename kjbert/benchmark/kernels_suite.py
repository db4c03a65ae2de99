"""The suite that times each kind of kernel within a job's real steps, on one core."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from kjbert.benchmark.workspace import Workspace
from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.jobs.train.planning import step_work
from kjbert.kernels.choice import choose_instruction_set
from kjbert.runtime.planning.cost_model import KeptShares, StepWork
from kjbert.studies.step_timer import read_job

logger = logging.getLogger(__name__)

PRECISIONS = ("float32", "int16", "int8")
_ROUNDS = 4


def run(workspace: Workspace) -> dict[str, Any]:
    """Steps with exact gradients take turns, one in each precision."""
    settings = workspace.training_job()
    instruction_set = choose_instruction_set(settings.training.kernels, settings.training.pack)
    if instruction_set is None or settings.training.freeze_layers:
        raise InputError(
            "--suite=kernels times the native kernels of a whole model. Leave out --kernels=xla, "
            "--nopack and --freeze_layers if you gave them, or else install kjbert again."
        )
    job, seconds = read_job(settings), {name: Counter[str]() for name in PRECISIONS}
    logger.info("Timing the kernels on one core, in turns.")
    with ExitStack() as stack:
        timers = {}
        for precision in PRECISIONS:
            training = replace(settings.training, precision=precision, gradients="exact")
            own = replace(job, settings=replace(settings, training=training))
            timers[precision] = stack.enter_context(own.start_timer(CoreSettings(1, 1)))
            timers[precision].answer()
            timers[precision].ask("warm_up")
        for number in range(_ROUNDS):
            for precision, timer in timers.items():
                for (kernel, _), spent in timer.ask("timed_kernels", number, 1)[1].items():
                    seconds[precision][kernel] += spent / _ROUNDS
    work = replace(step_work(job.architecture, job.data, training), batches=job.lengths(_ROUNDS))
    return {
        "model": job.model,
        "form": instruction_set.name,
        "tokens": round(work.tokens),
        "kernel_rates": _rates(work, seconds),
    }


def _rates(work: StepWork, seconds: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    forward = replace(work, kept=KeptShares(0, 0, 0)).amounts()
    weights = work.dense_weights + work.word_rows * work.architecture.hidden_size
    rows = (
        ("dense, forward", forward.matmul, "Gop/s", "dense"),
        ("dense, input's gradient", forward.matmul, "Gop/s", "dense_input_gradient"),
        ("dense, weights' gradient", forward.matmul, "Gop/s", *WEIGHT_GRADIENT_KERNELS),
        ("attention, forward", forward.attention, "Gop/s", "attention"),
        ("attention, backward", 2.5 * forward.attention, "Gop/s", "attention_gradients"),
        ("LayerNorm, forward", forward.elements, "G elements/s", "add_norm"),
        ("LayerNorm, backward", forward.elements, "G elements/s", *NORM_GRADIENT_KERNELS),
        ("AdamW, with packing", weights, "G elements/s", "update", "square_gradient"),
    )
    return [
        {"kernel": name, "unit": unit}
        | {p: amount / 1e9 / sum(own[k] for k in kernels) for p, own in seconds.items()}
        for name, amount, unit, *kernels in rows
    ]


WEIGHT_GRADIENT_KERNELS = ("pack_gradient_operands", "dense_weight_gradients")
NORM_GRADIENT_KERNELS = ("add_norm_gradients", "norm_weight_gradients")
