"""Plot axes: their range, their ticks, and where a value falls on them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kjbert.reports.markup import number
from kjbert.wording import elide


@dataclass(frozen=True)
class Axis:
    """The range of one axis, and its ticks as pairs of a value and a label."""

    low: float
    high: float
    ticks: tuple[tuple[float, str], ...]
    log: bool = False

    def place(self, values: np.ndarray | float, start: float, end: float) -> np.ndarray:
        """Map values to pixels, `low` to `start` and `high` to `end`."""
        scale = np.log if self.log else np.asarray
        low, high = scale(self.low), scale(self.high)
        return np.asarray(start + (scale(values) - low) / (high - low) * (end - start))


def linear_axis(
    values: np.ndarray, *, round_ends: bool = True, whole: bool = False, margin: float = 0.0
) -> Axis:
    """Cover finite `values`, with ticks at 1, 2 or 5 times a power of ten.

    `margin` is the share of the range to keep free at each end, short of crossing 0 or 1,
    where scores end.
    """
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if high - low <= 1e-9 * abs(high):
        padding = 1.0 if whole or not high else abs(high) / 10
        low, high = low and low - padding, high + padding
    padding = (high - low) * margin
    low = low - padding if low < 0 else max(low - padding, 0.0)
    high = high + padding if high > 1 else min(high + padding, 1.0)
    rough = max((high - low) / 6, 1.0 if whole else 0.0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * k for k in (1, 2, 5, 10) if power * k >= rough * (1 - 1e-9))
    if round_ends:
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    else:
        low, high = low - (high - low) * 0.03, high + (high - low) * 0.03
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    size = max(abs(low), abs(high))
    return Axis(low, high, tuple((k * step, _tick(k * step, step, size)) for k in multiples))


def log_axis(values: np.ndarray) -> Axis:
    """Cover positive `values`. A few distinct ones, as in a sweep, are the ticks themselves."""
    distinct = np.unique(values) if len(values) else np.ones(1)
    low, high = float(distinct[0]), float(distinct[-1])
    span = math.log10(high / low)
    if len(distinct) <= 8 and (np.diff(np.log10(distinct)) >= span / 11).all():
        ticks = distinct.tolist()
    elif span < 1:
        ticks = [tick for tick, _ in linear_axis(distinct, round_ends=False).ticks]
    else:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if span < 2.5 else (1,)
        ticks = [k * 10.0**power for power in powers[:: int(span // 8) + 1] for k in factors]
    margin = 10 ** (span * 0.05) if span else 2.0
    low, high = low / margin, high * margin
    return Axis(low, high, tuple((t, number(t)) for t in ticks if low <= t <= high), log=True)


def category_axis(names: Iterable[str]) -> Axis:
    """Put the names at 0, 1, 2 and so on."""
    ticks = tuple((float(i), elide(name, 28)) for i, name in enumerate(names))
    return Axis(-0.5, max(len(ticks), 1) - 0.5, ticks)


def _tick(value: float, step: float, size: float) -> str:
    """Format a tick. All ticks of an axis get one notation, and the digits that its step needs."""
    if size < 2e-3 or size >= 1e7:
        if not value:
            return "0"
        digits = max(math.floor(math.log10(abs(value))) - math.floor(math.log10(step) + 1e-9), 0)
        mantissa, exponent = f"{value:.{digits}e}".split("e")
        return f"{float(mantissa):.10g}e{int(exponent)}"
    return f"{value:,.{max(-math.floor(math.log10(step) + 1e-9), 0)}f}"
