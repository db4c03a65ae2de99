"""The section of a run's report that shows how far the model's confidence can be trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.plots import Series, line_plot
from kjbert.tasks.review import CONFIDENCE_LEVELS, Review
from kjbert.tasks.statistics import wilson_interval

_BINS = 10
_FEWEST_ANSWERS = 10  # for one point of the reliability plot


def confidence_section(
    metrics: Mapping[str, Any], review: Review, confidence: np.ndarray
) -> Markup:
    """Return the reliability plot, and the table by which to choose --min_confidence.

    `confidence` has each validation example's. A tagger's `review` counts entities instead.
    """
    if review.entities_by_level is None:
        assert review.right is not None
        bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
        sums = np.column_stack([np.bincount(bins, w) for w in (None, confidence, review.right)])
        headings, measure = ("Share of rows", "Accuracy on them"), "Accuracy"
        text = (
            f"Confidence and accuracy are {metrics['eval']['calibration_error']:.1%} apart on "
            "average (the expected calibration error)."
        )
    else:
        edges = np.array([*CONFIDENCE_LEVELS, 1])
        answers, middles = review.entities_by_level.sum(1), (edges[:-1] + edges[1:]) / 2
        sums = np.column_stack([answers, answers * middles, review.entities_by_level[:, 1]])[1:]
        headings, measure = ("Share of predicted entities", "Precision on them"), "Precision"
        text = (
            "The plot has the entities from 0.5 up, each in the middle of its range in the table."
        )
    text += " Where a point lies below the diagonal, the model is surer than it should be."
    rows = [[page.Cell(value, 3) for value in row.values()] for row in metrics["calibration"]]
    caption = "What --min_confidence would keep"
    table = page.table(["Confidence at least", *headings], rows, caption=caption)
    if not sums.any():
        return page.section("Confidence", table)
    plot = _reliability_plot(sums, measure)
    return page.section("Confidence", page.paragraph(text), page.plots(plot, table))


def _reliability_plot(sums: np.ndarray, measure: str) -> Markup:
    """Plot `sums` [bins, 3]: each bin's answers, their summed confidence and the right ones."""
    points = [np.zeros(3)]
    for row in sums[sums[:, 0] > 0]:  # A bin with few answers joins its neighbour.
        if points[-1][0] >= _FEWEST_ANSWERS:
            points.append(np.zeros(3))
        points[-1] += row
    if len(points) > 1 and points[-1][0] < _FEWEST_ANSWERS:
        points[-2:] = [points[-2] + points[-1]]
    answers, confidence, right = np.transpose(points)
    low, high = zip(*map(wilson_interval, right / answers, answers), strict=True)
    series = [
        Series("Perfect calibration", [0, 1], [0, 1], faint=True),
        Series("The model, with 95% intervals", confidence / answers, right / answers, low, high),
    ]
    return line_plot(series, title="Reliability", x_title="Confidence", y_title=measure)
