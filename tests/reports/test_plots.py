import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from kjbert.reports.axes import linear_axis, log_axis
from kjbert.reports.plots import MAX_POINTS, Series, bar_plot, line_plot, spread

TITLES = {"title": "Title", "x_title": "Across", "y_title": "Up"}


def shapes(plot, tag):
    """Parse as strict XML, as a viewer does a .svg file."""
    return ElementTree.fromstring(str(plot).encode()).findall(
        f".//{{http://www.w3.org/2000/svg}}{tag}"
    )


def points(plot, index=0):
    pairs = shapes(plot, "polyline")[index].get("points").split()
    return np.array([pair.split(",") for pair in pairs], float)


@pytest.mark.parametrize(
    ("scale", "x", "middle"),
    [
        ("linear", [1, 2, 5], 0.25),
        ("log", [1e-5, 1e-4, 1e-2], 1 / 3),
        ("log", [0, 0.01, 0.1], 0.1),  # a log axis would hide the 0
        ("category", ["b", "c", "a"], 0.5),
    ],
)
def test_points_lie_where_the_scale_puts_them(scale, x, middle):
    drawn = points(line_plot([Series("", x, [1, 4, 5])], x_scale=scale, **TITLES))
    assert (drawn[1] - drawn[0]) / (drawn[2] - drawn[0]) == pytest.approx([middle, 0.75], abs=2e-3)
    assert drawn[0, 0] < drawn[2, 0]
    assert drawn[0, 1] > drawn[2, 1]


def test_ticks_and_references_agree_with_the_points():
    plot = line_plot([Series("a", [0, 10], [0.6, 0.9])], references={"Majority": 0.6}, **TITLES)
    (x, y), texts = points(plot)[0], {t.text: t for t in shapes(plot, "text")}
    dashed = next(line for line in shapes(plot, "line") if line.get("stroke-dasharray"))
    assert float(dashed.get("y1")) == pytest.approx(y, abs=0.1)
    assert float(texts["0.6"].get("y")) == pytest.approx(y, abs=5)
    assert float(texts["0"].get("x")) == pytest.approx(x, abs=0.1)
    assert {"a", "Majority", *TITLES.values()} <= set(texts)


@pytest.mark.parametrize(
    ("axis", "values", "expected"),
    [
        (linear_axis, [0.12, 0.93], "0.0 0.2 0.4 0.6 0.8 1.0"),
        (linear_axis, [0, 3e-5], "0 5e-6 1e-5 1.5e-5 2e-5 2.5e-5 3e-5"),
        (linear_axis, [1, 200_000], "0 50,000 100,000 150,000 200,000"),
        (log_axis, [2e-5, 5e-5, 3e-4], "2e-5 5e-5 3e-4"),
        (log_axis, range(1, 1001), "1 10 100 1,000"),
    ],
)
def test_ticks_are_round(axis, values, expected):
    assert [text for _, text in axis(np.array(values, float)).ticks] == expected.split()


def test_any_range_is_covered_by_distinct_ticks():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size = 10.0 ** rng.integers(-9, 12)
        values = size * (rng.normal() + rng.normal(size=2) * rng.choice([0, 1e-6, 1e-2, 1]))
        axis = linear_axis(values)
        assert np.abs(axis.place(values, -1, 1)).max() <= 1 + 1e-6
        assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 9


def test_spreads():
    samples = {1: [1.0, 2.0, 6.0], 2: [4.0], 3: []}
    series = spread("", samples)
    assert (series.x, list(series.y)) == ([1, 2], [3, 4])
    np.testing.assert_allclose([series.low, series.high], [[3 - 7**0.5, 4], [3 + 7**0.5, 4]])
    assert len(shapes(line_plot([series], **TITLES), "path")) == 1


def test_a_long_line_is_thinned_but_keeps_its_spike():
    y = np.random.default_rng(0).random(200_000)
    y[123_457] = 50
    drawn = points(line_plot([Series("", np.arange(len(y)), y)], **TITLES))
    assert len(drawn) <= MAX_POINTS
    spike = drawn[drawn[:, 1].argmin(), 0]
    assert (spike - drawn[0, 0]) / np.ptp(drawn[:, 0]) == pytest.approx(123_457 / 200_000, abs=1e-3)


def test_missing_points_are_left_out():
    series = Series("", [1, 2, 3, 4], [None, 1, np.inf, 2], line=False)
    plot = line_plot([series, Series("", [], [])], **TITLES)
    assert len(shapes(plot, "circle")) == 2


def test_bars_are_as_long_as_their_values():
    plot = bar_plot({"a": 1, "b": 3, "c": 0, "d": np.nan}, title="", x_title="")
    widths = np.array([float(bar.get("width")) for bar in shapes(plot, "rect")[1:]])
    assert widths / widths[0] == pytest.approx([1, 3, 0, 0], abs=1e-3)


def test_any_name_gives_a_valid_file():
    plot = line_plot([Series('</svg>&"\x00\ud800', [1], [1])], **TITLES)
    assert '</svg>&"\ufffd\ufffd' in [t.text for t in shapes(plot, "text")]


def test_reports_import_no_heavy_library():
    code = "import sys, kjbert.reports.run_report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "keras", "matplotlib", "scipy", "pandas"} & set(loaded)
