"""Works out each setting's speed from the times of its turns, and recommends a setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kjbert.studies.step_timer import WarmUp
from kjbert.studies.tuning.candidates import ONE_CORE, CoreCandidate
from kjbert.studies.tuning.turns import Timings

# Student's t for a two-sided 95% interval, by degrees of freedom.
_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}
# A smaller gain is not trusted: two processes with one setting can differ by that in every turn.
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class SettingSpeed:
    """The measured speed of one setting."""

    candidate: CoreCandidate
    rounds: int
    relative: float  # its speed over the default's
    low: float  # the 95% interval of that; from 0 to infinity after a single round
    high: float
    step_seconds: float  # the default's mean over the whole study, divided by `relative`
    tokens_per_second: float
    speed_up: float | None  # over one core with one device and one thread, if that was timed
    warm_up: WarmUp
    predicted: float | None  # `relative`, by the cost model

    @property
    def efficiency(self) -> float | None:
        """The speed-up for each core."""
        return None if self.speed_up is None else self.speed_up / self.candidate.plan.cores


def estimate_ratio(ratios: Sequence[float]) -> tuple[float, float, float]:
    """Return the geometric mean, trimmed by a fifth at each end, and Yuen's 95% interval."""
    logs = np.sort(np.log(ratios))
    count, cut = len(logs), len(logs) // 5
    kept = logs[cut : count - cut]
    mean = float(kept.mean())
    if count < 2:
        return math.exp(mean), 0.0, math.inf
    squares = np.clip(logs, kept[0], kept[-1]).var() * count
    student = np.interp(len(kept) - 1, list(_STUDENT), list(_STUDENT.values()))
    margin = student * math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def summarize(timings: Timings) -> list[SettingSpeed]:
    """Return the speeds, the default's first. Turns are compared only within their own round."""
    default, predicted_step = timings.default, timings.default.predicted or 0.0
    reference = [turns[default] for turns in timings.rounds]
    seconds = sum(turn.seconds for turn in reference)
    steps, tokens = sum(turn.steps for turn in reference), sum(turn.tokens for turn in reference)
    speeds = {default: (1.0, 1.0, 1.0)}
    for candidate in timings.warm_ups:
        rounds = [turns for turns in timings.rounds if candidate in turns]
        ratios = [turns[default].seconds / turns[candidate].seconds for turns in rounds]
        if ratios and candidate != default:
            speeds[candidate] = estimate_ratio(ratios)
    one_core = {each.plan: speed for each, (speed, _, _) in speeds.items()}.get(ONE_CORE)
    return [
        SettingSpeed(
            candidate,
            sum(candidate in turns for turns in timings.rounds),
            relative,
            low,
            high,
            step_seconds=seconds / steps / relative,
            tokens_per_second=tokens / seconds * relative,
            speed_up=relative / one_core if one_core else None,
            warm_up=timings.warm_ups[candidate],
            predicted=predicted_step / candidate.predicted if candidate.predicted else None,
        )
        for candidate, (relative, low, high) in speeds.items()
    ]


def recommend(results: Sequence[SettingSpeed]) -> tuple[SettingSpeed, str]:
    """Return the fastest setting that clearly beats the default, or the default, and the reason."""
    default = results[0]
    fastest = max(results, key=lambda result: result.relative)
    if clear := [each for each in results if each.low > 1 and each.relative >= _LEAST_GAIN]:
        best = max(clear, key=lambda result: result.relative)
        return best, f"The setting of {best.candidate.plan} is {_gain(best)}."
    kept = f"train's default ({default.candidate.plan})"
    if len(results) == 1:
        return default, f"Only {kept} was timed, so it is kept."
    if fastest is default:
        return default, f"Of the {len(results)} settings timed, {kept} was the fastest."
    return default, (
        f"The setting of {fastest.candidate.plan} measured {_gain(fastest)}. "
        f"That gain is within the noise, so {kept} is kept."
    )


def _gain(result: SettingSpeed) -> str:
    spread = f"95% interval {result.low - 1:+.1%} to {result.high - 1:+.1%}"
    if result.rounds < 2:
        spread = "in a single round"
    return f"{result.relative - 1:.1%} faster than train's default ({spread})"
