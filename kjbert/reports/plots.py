"""Draws plots as SVG, for a page or, through `str(plot)`, as a file of their own.

Every run ends with a report, and importing matplotlib alone takes longer than drawing these. Each
plot has a white background, so that it can be read on dark pages too.
"""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from kjbert.reports.axes import Axis, category_axis, linear_axis, log_axis
from kjbert.reports.markup import Attribute, Markup, element, number
from kjbert.wording import elide

# Okabe and Ito's colours without their yellow, which is faint on white. Dashes tell more apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = (None, "7 3", "2 2")
_REFERENCE_DASHES = ("5 4", "1.5 3", "9 3 2 3")
_FAINT, _GREY, _GRID = "#b4d3e8", "#656d76", "#e4e7eb"
WIDTH = 520  # Two fit side by side on a page. Lengths are pixels, from the top left corner.
_TOP, _BOTTOM, _RIGHT = 38, 258, WIDTH - 24  # of the area inside the axes
MAX_POINTS = 1000  # of one series
_MAX_MARKERS = 30  # on a line

Style = dict[str, Attribute]
Values = Sequence[Any] | np.ndarray
Scale = Literal["linear", "log", "category"]


@dataclass(frozen=True)
class Series:
    """Points in the order of drawing. Those that are None or not finite are left out."""

    name: str  # for the legend; "" for none
    x: Values
    y: Values
    low: Values | None = None  # with `high`, an error bar for each point
    high: Values | None = None
    line: bool = True  # False: the points alone
    faint: bool = False  # a backdrop to the other series


def spread(name: str, samples: Mapping[Any, Sequence[float]], *, line: bool = True) -> Series:
    """Give each x its samples' mean, with bars of one standard deviation."""
    groups = {x: np.asarray(values, float) for x, values in samples.items() if len(values)}
    means = np.array([group.mean() for group in groups.values()])
    deviations = np.array([g.std(ddof=1) if len(g) > 1 else 0.0 for g in groups.values()])
    return Series(name, list(groups), means, means - deviations, means + deviations, line=line)


def line_plot(
    series: Sequence[Series],
    *,
    title: str,
    x_title: str,
    y_title: str,
    x_scale: Scale = "linear",
    references: Mapping[str, float] | None = None,
    y_from_zero: bool = False,
) -> Markup:
    """Plot lines and points. `references` are named horizontal lines.

    A log axis that would hide a value of 0 or less is drawn as a linear one.
    """
    levels = {name: y for name, y in (references or {}).items() if math.isfinite(y)}
    x_axis, positions = _x_axis(series, x_scale)
    points = [_points(one, x) for one, x in zip(series, positions, strict=True)]
    heights = [p[:, 1:].ravel() for p in points] + [[*levels.values()], [0.0] * y_from_zero]
    y_axis = linear_axis(np.concatenate(heights), margin=0.02)
    parts, left, end = _frame(x_axis, y_axis, x_title, y_title)

    legend = []
    for i, (one, rows) in enumerate(zip(series, points, strict=True)):
        lap, k = divmod(sum(not other.faint for other in series[:i]), len(COLOURS))
        x, y = x_axis.place(rows[:, 0], left, _RIGHT), y_axis.place(rows[:, 1:], _BOTTOM, _TOP)
        if x_scale == "category" or (one.low is not None and not any(s.faint for s in series)):
            # Side by side, so that one series' error bars do not hide another's.
            x += (i - (len(series) - 1) / 2) * min(6, 30 / len(series))
        colour, dash = _FAINT if one.faint else COLOURS[k], _DASHES[lap % len(_DASHES)]
        marks, key = _marks(x, y, colour, dash, joined=one.line)
        parts += marks
        if one.name:
            legend.append((one.name, key))
    for i, (name, level) in enumerate(levels.items()):
        at = float(y_axis.place(level, _BOTTOM, _TOP))
        style: Style = {"stroke_width": 1.5, "stroke_dasharray": _REFERENCE_DASHES[i % 3]}
        parts.append(_line(left, at, _RIGHT, at, _GREY, **style))
        legend.append((name, _line(0, 0, 20, 0, _GREY, **style)))

    cursor = math.inf
    for name, key in legend:
        name = elide(name, 64)
        if cursor + 26 + _text_width(name) > WIDTH:
            cursor, end = 16, end + 18
        shift = f"translate({cursor},{end})"
        parts.append(element("g", key, _text(name, 26, 4), transform=shift))
        cursor += 40 + _text_width(name)
    return _picture(title, end + 16, parts)


def bar_plot(bars: Mapping[str, float], *, title: str, x_title: str) -> Markup:
    """Draw a horizontal bar from zero for each name, with its value beside it."""
    values = np.array(list(bars.values()), float)
    axis = linear_axis(np.append(values[np.isfinite(values)], [0.0] if values.any() else [0, 1]))
    names = [elide(name, 34) for name in bars]
    left, right = 22 + max(map(_text_width, names), default=0), WIDTH - 56
    bottom = _TOP + 24 * len(names)
    parts = []
    for tick, text in axis.ticks:
        x = float(axis.place(tick, left, right))
        parts.append(_line(x, _TOP, x, bottom, _GRID))
        crowded = (_text_width(text) + 6) * len(axis.ticks) > right - left
        if not crowded or tick in (axis.ticks[0][0], axis.ticks[-1][0]):
            parts.append(_text(text, x, bottom + 16, "middle"))
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        y, finite = _TOP + 24 * i + 4, math.isfinite(value)
        start, end = sorted(axis.place(np.array([0.0, value if finite else 0.0]), left, right))
        parts += [
            _text(name, left - 8, y + 12, "end"),
            element("rect", x=start, y=y, width=end - start, height=16, fill=COLOURS[0]),
            _text(number(value) if finite else "–", end + 5, y + 12),
        ]
    parts.append(_text(x_title, (left + right) / 2, bottom + 36, "middle"))
    return _picture(title, bottom + 50, parts)


def _x_axis(series: Sequence[Series], scale: Scale) -> tuple[Axis, list[np.ndarray]]:
    if scale == "category":
        order = {x: i for i, x in enumerate(dict.fromkeys(str(x) for s in series for x in s.x))}
        return category_axis(order), [np.array([order[str(x)] for x in s.x], float) for s in series]
    positions = [np.asarray(one.x, float) for one in series]
    values = np.concatenate([np.empty(0), *positions])
    values = values[np.isfinite(values)]
    if scale == "log" and (values > 0).all():
        return log_axis(values), positions
    whole = bool((values == values.round()).all())
    return linear_axis(values, round_ends=False, whole=whole), positions


def _points(series: Series, x: np.ndarray) -> np.ndarray:
    """Return the points to draw, thinned to `MAX_POINTS`, as [points, (x, y, low, high)]."""
    y = np.asarray(series.y, float)
    ends = [y if end is None else np.asarray(end, float) for end in (series.low, series.high)]
    rows = np.column_stack([x, y, *(np.where(np.isfinite(e), e, y) for e in ends)])
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) <= MAX_POINTS:
        return rows
    if not series.line:
        return rows[np.linspace(0, len(rows) - 1, MAX_POINTS).astype(int)]
    # Each stretch keeps its lowest and highest point, so that no spike is lost.
    kept = {0, len(rows) - 1}
    edges = np.linspace(0, len(rows), MAX_POINTS // 2).astype(int)
    for start, end in pairwise(edges):
        kept |= {start + rows[start:end, 1].argmin(), start + rows[start:end, 1].argmax()}
    return rows[sorted(kept)]


def _frame(
    x_axis: Axis, y_axis: Axis, x_title: str, y_title: str
) -> tuple[list[Markup], float, float]:
    """Return the grid, ticks and titles, the area's left edge, and how far down they reach."""
    x_width = max((_text_width(text) for _, text in x_axis.ticks), default=0)
    y_width = max((_text_width(text) for _, text in y_axis.ticks), default=0)
    left, end, anchor, angle = 38.0 + y_width, _BOTTOM + 36.0, "middle", 0
    if x_width * len(x_axis.ticks) > 420:  # too wide to stand side by side
        left = max(left, 0.82 * _text_width(x_axis.ticks[0][1]))
        end, anchor, angle = end + 0.55 * x_width, "end", -35
    parts = []
    for tick, text in y_axis.ticks:
        y = float(y_axis.place(tick, _BOTTOM, _TOP))
        parts += [_line(left, y, _RIGHT, y, _GRID), _text(text, left - 6, y + 4, "end")]
    parts.append(_line(left, _BOTTOM, _RIGHT, _BOTTOM, _GREY))
    for tick, text in x_axis.ticks[:: len(x_axis.ticks) // 24 + 1]:
        x = float(x_axis.place(tick, left, _RIGHT))
        parts.append(_line(x, _BOTTOM, x, _BOTTOM + 4, _GREY))
        parts.append(_text(text, x, _BOTTOM + 17, anchor, angle))
    parts += [
        _text(elide(x_title, 64), (left + _RIGHT) / 2, end, "middle"),
        _text(elide(y_title, 40), left - 18 - y_width, (_TOP + _BOTTOM) / 2, "middle", -90),
    ]
    return parts, left, end


def _marks(
    x: np.ndarray, y: np.ndarray, colour: str, dash: str | None, *, joined: bool
) -> tuple[list[Markup], Markup]:
    """Draw at pixels x [points] and y [points, (value, low, high)], and a key for the legend."""
    # Dots are hollow where lines are dashed.
    hollow: Style = {"fill": "#fff", "stroke": colour, "stroke_width": 1.5}
    paint = hollow if dash else {"fill": colour}
    parts, key = [], _dot(10, 0, 3.5, **paint)
    if joined:
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y[:, 0], strict=True))
        pen: Style = {"stroke": colour, "stroke_width": 1.6, "stroke_dasharray": dash}
        parts = [element("polyline", points=points, fill="none", stroke_linejoin="round", **pen)]
        key = _line(0, 0, 20, 0, colour, stroke_width=2, stroke_dasharray=dash)
    few = len(x) <= _MAX_MARKERS
    radius, opacity = 3.2 if few else 2.2, None if few or dash else 0.45
    for at, (value, low, high) in zip(x.tolist(), y.tolist(), strict=True):
        if low != high:
            bar = f"M{at - 3:.1f},{low:.1f}h6m-3,0V{high:.1f}m-3,0h6"
            parts.append(element("path", d=bar, fill="none", stroke=colour))
        if few or not joined:
            parts.append(_dot(at, value, radius, **paint, fill_opacity=opacity))
    return parts, key


def _picture(title: str, height: float, parts: Sequence[Markup]) -> Markup:
    height = math.ceil(height)
    return element(
        "svg",
        element("title", title),
        element("rect", width=WIDTH, height=height, rx=6, fill="#fff"),
        element("text", elide(title, 62), x=12, y=22, font_size=13, font_weight="bold"),
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {height}",
        width=WIDTH,
        height=height,
        role="img",
        fill="#1f2328",
        font_family="Helvetica, Arial, sans-serif",
        font_size=11.5,
    )


def _text(words: str, x: float, y: float, anchor: str | None = None, angle: int = 0) -> Markup:
    turn = f"rotate({angle} {x:.1f} {y:.1f})" if angle else None
    return element("text", words, x=x, y=y, text_anchor=anchor, transform=turn)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, **style: Attribute) -> Markup:
    return element("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, **style)


def _dot(x: float, y: float, radius: float, **style: Attribute) -> Markup:
    return element("circle", cx=x, cy=y, r=radius, **style)


def _text_width(words: str) -> int:
    """Estimate a text's width in pixels generously, since the reader's fonts are unknown."""
    return math.ceil(sum(12 if unicodedata.east_asian_width(c) in "WF" else 6.8 for c in words))
