"""What stands beside the scores: their intervals, the scores by class, and calibration."""

from typing import Any

import numpy as np

from kjbert.tasks.review import Tallies
from kjbert.tasks.task import CONFIDENCE, Task, higher_is_better

_Z = 1.96  # for 95%
_RESAMPLES, _RESAMPLED_CELLS, _RESAMPLED_ROWS = 200, 200_000, 5000
_SIGNED = ("mcc", "pearson", "spearman")  # from -1 to 1
_BINS = 10
_LEVELS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def intervals(
    task: Task, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, list[float]]:
    """Where each score would lie on other rows like these, 95 times in 100.

    The spread is the bootstrap's, from a part of a large set. A bounded score gets Wilson's
    interval for that spread, which stays within the bounds and has a width at a perfect score too.
    """
    rows, rng = len(labels), np.random.default_rng(0)
    size = min(rows, _RESAMPLED_ROWS, max(200, _RESAMPLED_CELLS // labels[:1].size))
    samples = [
        task.score(outcomes[part], labels[part], None if weights is None else weights[part])
        for part in rng.integers(rows, size=(_RESAMPLES, size))
    ]
    scores, found = task.score(outcomes, labels, weights), {}
    for name in task.metric_names:
        spread = float(np.std([sample[name] for sample in samples])) * (size / rows) ** 0.5
        if higher_is_better(name):
            width = 2 if name in _SIGNED else 1
            ends = _wilson((scores[name] + width - 1) / width, spread / width, rows)
            found[name] = [width * end + 1 - width for end in ends]
        else:
            least = 1.0 if name == "perplexity" else 0.0
            found[name] = [max(least, scores[name] - _Z * spread), scores[name] + _Z * spread]
    return found


def details(task: Task, outcomes: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """`per_class`, `entities` and `calibration_error`, where they apply."""
    review, found = task.review(labels, outcomes), dict[str, Any]()
    if review.tallies:
        found["per_class"] = _per_class(review.kinds or task.labels, review.tallies)
        found |= {"entities": int(review.tallies.actual.sum())} if review.kinds else {}
    if review.right is not None:
        confidence = outcomes[:, CONFIDENCE]
        bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
        gaps = np.bincount(bins, confidence - review.right)
        found["calibration_error"] = float(np.abs(gaps).sum() / len(labels))
    return found


def coverage(task: Task, outcomes: np.ndarray, labels: np.ndarray) -> list[dict[str, Any]]:
    """For some levels of confidence: the share of rows that reach it, and their accuracy."""
    right = task.review(labels, outcomes).right
    if right is None:
        return []
    reached = {level: right[outcomes[:, CONFIDENCE] >= level] for level in _LEVELS}
    return [
        {"confidence": level, "coverage": len(rows) / len(right), "accuracy": float(rows.mean())}
        for level, rows in reached.items()
        if len(rows)
    ]


def _per_class(names: tuple[str, ...], tallies: Tallies) -> dict[str, dict[str, float]]:
    hits, claimed, actual = tallies
    shares = hits / np.maximum(claimed, 1), hits / np.maximum(actual, 1), tallies.f1
    rows = zip(names, *(column.tolist() for column in (*shares, actual)), strict=True)
    fields = "precision", "recall", "f1", "examples"
    return {name: dict(zip(fields, values, strict=True)) for name, *values in rows}


def _wilson(share: float, spread: float, rows: int) -> list[float]:
    variance = max(share * (1 - share), 0.0)
    pull = _Z**2 * (spread**2 / variance if spread > 1e-9 and variance > 1e-9 else 1 / rows)
    reach = (pull * variance + pull**2 / 4) ** 0.5
    return [min(max((share + pull / 2 + sign * reach) / (1 + pull), 0.0), 1.0) for sign in (-1, 1)]
