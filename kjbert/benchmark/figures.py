"""Turns a contestant's measurement into figures, by the same rules for every contestant."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from kjbert.benchmark.turns import Measurement
from kjbert.model.families import family_of
from kjbert.model.spec import Architecture

MATMUL_SHAPE = (2048, 768, 3072)
WARM_UP_STEPS = 3
# A step this many times slower than the median, and by this many seconds, was compiling.
STALL_FACTOR, STALL_SECONDS = 3.0, 0.5


class TimedStep(NamedTuple):
    """A training step, or a unit of an endless contestant's work."""

    number: int
    tokens: int
    seconds: float  # on the contestant's own clock
    start: float  # in wall-clock time, as is `end`
    end: float


def timed_steps(run: Measurement) -> list[TimedStep]:
    """Return every step but the first, whose start cannot be seen."""
    return [
        TimedStep(b.line["step"], b.line["tokens"], b.clock - a.clock, a.wall, b.wall)
        for a, b in itertools.pairwise(run.lines_with("tokens"))
    ]


def steady_steps(run: Measurement) -> tuple[list[TimedStep], list[TimedStep]]:
    """Leave out warm-up and validation, and split the rest into steady steps and stalls."""

    def meets_validation(step: TimedStep) -> bool:
        # Overlapped validation slows every step from its snapshot until its scores appear.
        return any(
            step.number > event.line["step"]
            and (step.number == event.line["step"] + 1 or step.start < event.wall)
            for event in validations
        )

    validations = run.lines_with("eval")
    steps = [s for s in timed_steps(run) if s.number > WARM_UP_STEPS and not meets_validation(s)]
    if not steps:
        return [], []
    usual = statistics.median(step.seconds for step in steps)
    usual_per_token = statistics.median(step.seconds / max(step.tokens, 1) for step in steps)

    def stalled(step: TimedStep) -> bool:
        # A batch of long texts is slow as a step, and one of short texts is slow per token.
        expected = max(usual, usual_per_token * step.tokens)
        return step.seconds > max(STALL_FACTOR * expected, expected + STALL_SECONDS)

    return [s for s in steps if not stalled(s)], [s for s in steps if stalled(s)]


def rate(steps: Sequence[TimedStep]) -> float | None:
    """Return the tokens a second over `steps`."""
    return ratio(sum(step.tokens for step in steps), sum(step.seconds for step in steps))


def rate_during(run: Measurement, period: tuple[float, float]) -> float | None:
    """Return the tokens a second over the steps that overlap the wall-clock `period`."""
    return rate([s for s in timed_steps(run) if s.end >= period[0] and s.start <= period[1]])


def matmul_gflops(
    probe: Measurement, period: tuple[float, float] = (0.0, math.inf)
) -> float | None:
    """Return the GFLOP/s of a matmul probe, which reports each product as one token."""
    products = rate_during(probe, period)
    return None if products is None else products * 2 * math.prod(MATMUL_SHAPE) / 1e9


def needed_flops(arch: Architecture, pooled: bool = True) -> int:
    """Return the FLOPs to train on a token. A pooled head needs the last layer for [CLS] only."""
    return 6 * (arch.num_hidden_layers - pooled) * family_of(arch).layer_cost(arch).weights


def ratio(top: float | None, bottom: float | None) -> float | None:
    """Return `top / bottom`, or None if either is missing or `bottom` is 0."""
    return top / bottom if top is not None and bottom else None


def resources(run: Measurement) -> dict[str, Any]:
    """Return the time and the memory that a contestant's whole command took."""
    return {
        "seconds": run.seconds,
        "cpu_seconds": run.cpu_seconds,
        "busy_cores": ratio(run.cpu_seconds, run.seconds),
        "peak_gb": run.peak_bytes / 1e9,
        "overrun_seconds": run.overrun_seconds,
    }


def training_figures(
    run: Measurement, probes: Sequence[Measurement], flops: int | None, metric: str | None
) -> dict[str, Any]:
    """Return the figures of a training job that needs `flops` for each token."""
    steps, validations = run.lines_with("tokens"), run.lines_with("eval")
    steady, stalls = steady_steps(run)
    speed, gflops = rate(steady), None
    if steady:
        period = (steady[0].start, steady[-1].end)
        gflops = max((matmul_gflops(probe, period) or 0.0 for probe in probes), default=None)
    needed = speed * flops / 1e9 if speed and flops else None
    scores = validations[-1].line["eval"] if validations else {}
    metric = next((m for m in (metric, "accuracy", "pearson", "loss") if m in scores), None)
    loaded = run.loaded_seconds
    return {
        "tokens_per_second": speed,
        "share_of_limit": ratio(needed, gflops),
        "matmul_gflops": gflops or None,
        "first_step_seconds": steps[0].clock if steps else None,
        "loaded_to_first_step_seconds": steps[0].clock - loaded if steps and loaded else None,
        **resources(run),
        "metric": metric,
        "score": scores.get(metric),
        "steps": len(steps),
        "tokens": sum(step.line["tokens"] for step in steps),
        "validations": len(validations),
        "steady_steps": len(steady),
        "stalled_steps": len(stalls),
        "stalled_seconds": sum(step.seconds for step in stalls),
    }


def training_overlap(measurements: Sequence[Measurement]) -> float | None:
    """Of the time in which any contestant trained past warm-up, return the share when all did."""
    timed = [[s for s in timed_steps(run) if s.number > WARM_UP_STEPS] for run in measurements]
    if not timed or not all(timed):
        return None
    starts, ends = [steps[0].start for steps in timed], [steps[-1].end for steps in timed]
    return ratio(max(min(ends) - max(starts), 0.0), max(ends) - min(starts))
