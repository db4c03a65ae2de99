"""Statistics that accompany the scores: confidence intervals, scores by class and calibration."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kjbert.tasks.review import CONFIDENCE_LEVELS, ClassCounts
from kjbert.tasks.task import CONFIDENCE, Task, higher_is_better

_Z = 1.96  # for 95%
_RESAMPLES, _RESAMPLED_CELLS, _RESAMPLED_ROWS = 200, 200_000, 5000
_PAIRED_RESAMPLES = 600
_SIGNED = ("mcc", "pearson", "spearman")  # These range from -1 to 1.
_BINS = 10


def intervals(
    task: Task, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, list[float]]:
    """Return a 95% confidence interval [low, high] for each of the task's metrics.

    The standard error comes from a bootstrap, on a subsample if the set is large. A bounded metric
    gets Wilson's interval for that error, which stays within the bounds and has a width even at a
    perfect score.
    """
    rows, (parts, scale) = len(labels), _resamples(labels, _RESAMPLES)
    samples = [
        task.score(outcomes[part], labels[part], None if weights is None else weights[part])
        for part in parts
    ]
    scores, result = task.score(outcomes, labels, weights), {}
    for name in task.metric_names:
        error = float(np.std([sample[name] for sample in samples])) * scale
        if higher_is_better(name):
            width = 2 if name in _SIGNED else 1
            ends = _wilson((scores[name] + width - 1) / width, error / width, rows)
            result[name] = [width * end + 1 - width for end in ends]
        else:
            lowest = 1.0 if name == "perplexity" else 0.0
            result[name] = [max(lowest, scores[name] - _Z * error), scores[name] + _Z * error]
    return result


def paired_differences(
    scores: Callable[[Any], Sequence[dict[str, float]]], labels: np.ndarray, names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return two models' scores, their difference and its 95% interval, for each metric.

    `scores` takes an index into the examples, and returns the old and the new model's metrics on
    them. The bootstrap draws the same examples for both, so that their difficulty cancels out.
    """
    parts, scale = _resamples(labels, _PAIRED_RESAMPLES)
    samples, (old, new), result = list(map(scores, parts)), scores(slice(None)), {}
    for name in names:
        variance = np.var([after[name] - before[name] for before, after in samples]) * scale**2
        if higher_is_better(name):
            # As if one more row had changed each way. Otherwise four rows would prove a gain.
            variance += 2 / len(labels) ** 2
        value, radius = new[name] - old[name], _Z * float(variance) ** 0.5
        interval = [value - radius, value + radius]
        result[name] = {"old": old[name], "new": new[name], "value": value, "interval": interval}
    return result


def wilson_interval(share: float, rows: int) -> list[float]:
    """Return the 95% interval [low, high] for a `share` of independent `rows`."""
    return _wilson(share, 0.0, rows)


def details(task: Task, outcomes: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Return `per_class`, `entities` and `calibration_error` for metrics.json, where they apply."""
    review, result = task.review(labels, outcomes), dict[str, Any]()
    if review.class_counts:
        result["per_class"] = _per_class(review.kinds or task.labels, review.class_counts)
        result |= {"entities": int(review.class_counts.actual.sum())} if review.kinds else {}
    if review.right is not None:
        confidence = outcomes[:, CONFIDENCE]
        bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
        gaps = np.bincount(bins, confidence - review.right)
        result["calibration_error"] = float(np.abs(gaps).sum() / len(labels))
    return result


def coverage(task: Task, outcomes: np.ndarray, labels: np.ndarray) -> list[dict[str, Any]]:
    """Return the share of answers that reach each level of confidence, and the accuracy on them.

    An answer is what --min_confidence keeps or drops: a row's, or a tagger's predicted entity.
    """
    review = task.review(labels, outcomes)
    if review.entities_by_level is not None:
        reached = review.entities_by_level[::-1].cumsum(0)[::-1]
        counts = [(wrong + right, right) for wrong, right in reached.tolist()]
    elif review.right is not None:
        rows = (review.right[outcomes[:, CONFIDENCE] >= level] for level in CONFIDENCE_LEVELS)
        counts = [(len(right), int(right.sum())) for right in rows]
    else:
        return []
    return [
        {"confidence": level, "coverage": answers / counts[0][0], "accuracy": right / answers}
        for level, (answers, right) in zip(CONFIDENCE_LEVELS, counts, strict=False)
        if answers
    ]


def _resamples(labels: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Return `count` bootstrap samples of indices, and the factor for their standard error.

    The factor is below 1 where the samples are smaller than the set.
    """
    rows, rng = len(labels), np.random.default_rng(0)
    size = min(rows, _RESAMPLED_ROWS, max(200, _RESAMPLED_CELLS // labels[:1].size))
    return rng.integers(rows, size=(count, size)), (size / rows) ** 0.5


def _per_class(names: tuple[str, ...], class_counts: ClassCounts) -> dict[str, dict[str, float]]:
    correct, predicted, actual = class_counts
    metrics = correct / np.maximum(predicted, 1), correct / np.maximum(actual, 1), class_counts.f1
    rows = zip(names, *(column.tolist() for column in (*metrics, actual)), strict=True)
    fields = "precision", "recall", "f1", "examples"
    return {name: dict(zip(fields, values, strict=True)) for name, *values in rows}


def _wilson(share: float, error: float, rows: int) -> list[float]:
    """Return Wilson's interval for a proportion, given its standard error."""
    variance = max(share * (1 - share), 0.0)
    z2_over_n = _Z**2 * (error**2 / variance if error > 1e-9 and variance > 1e-9 else 1 / rows)
    radius = (z2_over_n * variance + z2_over_n**2 / 4) ** 0.5
    ends = ((share + z2_over_n / 2 + sign * radius) / (1 + z2_over_n) for sign in (-1, 1))
    return [min(max(end, 0.0), 1.0) for end in ends]
