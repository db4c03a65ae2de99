"""From what was seen of a program to its figures. The same rules hold for every program."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kjbert.benchmark.contestant import Record
from kjbert.model.families import family_of
from kjbert.model.spec import Architecture

MATMUL_SHAPE = (2048, 768, 3072)
WARM_UP_STEPS = 3
# A step this many times slower than the median, and by this many seconds, was compiling.
STALL_FACTOR, STALL_SECONDS = 3.0, 0.5

Stretch = tuple[float, float]  # on the wall's clock


@dataclass(frozen=True)
class Step:
    number: int
    tokens: int
    seconds: float  # on the program's own clock
    stretch: Stretch


def timed_steps(record: Record) -> list[Step]:
    """Every step but the first, whose start cannot be seen."""
    return [
        Step(now.line["step"], now.line["tokens"], now.clock - last.clock, (last.wall, now.wall))
        for last, now in itertools.pairwise(record.steps)
    ]


def steady_steps(record: Record) -> tuple[list[Step], list[Step]]:
    """Leave out warm-up and validation, and split the rest into steady steps and stalls."""

    def meets_validation(step: Step) -> bool:
        # Overlapped validation slows every step from its snapshot until its scores appear.
        return any(
            step.number > event.line["step"]
            and (step.number == event.line["step"] + 1 or step.stretch[0] < event.wall)
            for event in validations
        )

    validations = record.validations
    steps = [s for s in timed_steps(record) if s.number > WARM_UP_STEPS and not meets_validation(s)]
    if not steps:
        return [], []
    usual = statistics.median(step.seconds for step in steps)
    usual_per_token = statistics.median(step.seconds / max(step.tokens, 1) for step in steps)

    def stalled(step: Step) -> bool:
        # A batch of long texts is slow as a step, and one of short texts is slow per token.
        expected = max(usual, usual_per_token * step.tokens)
        return step.seconds > max(STALL_FACTOR * expected, expected + STALL_SECONDS)

    return [s for s in steps if not stalled(s)], [s for s in steps if stalled(s)]


def rate(steps: Sequence[Step]) -> float | None:
    return ratio(sum(step.tokens for step in steps), sum(step.seconds for step in steps))


def rate_during(record: Record, stretch: Stretch) -> float | None:
    """A yardstick's rate over its steps that touch the stretch."""
    start, end = stretch
    return rate([s for s in timed_steps(record) if s.stretch[1] >= start and s.stretch[0] <= end])


def matmul_gflops(record: Record, stretch: Stretch = (0.0, float("inf"))) -> float | None:
    """A probe counts each product as one token."""
    products = rate_during(record, stretch)
    rows, inner, columns = MATMUL_SHAPE
    return None if products is None else products * 2 * rows * inner * columns / 1e9


def needed_flops(arch: Architecture, pooled: bool = True) -> int:
    """For one token, forward and backward. A pooled head needs the last layer for [CLS] alone."""
    return 6 * (arch.num_hidden_layers - pooled) * family_of(arch).layer_cost(arch).weights


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def resources(record: Record) -> dict[str, Any]:
    return {
        "seconds": record.seconds,
        "cpu_seconds": record.cpu_seconds,
        "busy_cores": ratio(record.cpu_seconds, record.seconds),
        "peak_gb": record.peak_bytes / 1e9,
        "overrun_seconds": record.overrun_seconds,
    }


def training_figures(
    record: Record, probes: Sequence[Record], flops: int | None, metric: str | None
) -> dict[str, Any]:
    steps, validations = record.steps, record.validations
    steady, stalls = steady_steps(record)
    speed = rate(steady)
    gflops = None
    if steady:
        stretch = (steady[0].stretch[0], steady[-1].stretch[1])
        gflops = max((matmul_gflops(probe, stretch) or 0.0 for probe in probes), default=None)
    needed = speed * flops / 1e9 if speed and flops else None
    scores = validations[-1].line["eval"] if validations else {}
    metric = next((m for m in (metric, "accuracy", "pearson", "loss") if m in scores), None)
    loaded = record.loaded_seconds
    return {
        "tokens_per_second": speed,
        "share_of_limit": ratio(needed, gflops),
        "matmul_gflops": gflops or None,
        "first_step_seconds": steps[0].clock if steps else None,
        "loaded_to_first_step_seconds": steps[0].clock - loaded if steps and loaded else None,
        **resources(record),
        "metric": metric,
        "score": scores.get(metric),
        "steps": len(steps),
        "tokens": sum(step.line["tokens"] for step in steps),
        "validations": len(validations),
        "steady_steps": len(steady),
        "stalled_steps": len(stalls),
        "stalled_seconds": sum(step.seconds for step in stalls),
    }


def shared_stretch(records: Sequence[Record]) -> float | None:
    """Of the wall time in which any program trained past warm-up, the share in which all did."""
    timed = [[s for s in timed_steps(record) if s.number > WARM_UP_STEPS] for record in records]
    if not timed or not all(timed):
        return None
    starts = [steps[0].stretch[0] for steps in timed]
    ends = [steps[-1].stretch[1] for steps in timed]
    return ratio(max(min(ends) - max(starts), 0.0), max(ends) - min(starts))
