"""A score for each example, as float32 [examples]."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.tasks.review import Review, largest
from kjbert.tasks.task import Array, LabelReader, Task, rounded


class Regression(Task):
    problem_type = in_transformers = "regression"
    prediction_key, fewest_labels, baseline, batch_metric = "score", 0, "the mean", "mse"
    num_outputs, description = 1, "a score"
    metric_names = ("loss", "pearson", "spearman", "mse")
    _compared_metric = "mse"  # a constant has no correlation to beat

    def read_label(self, reader: LabelReader, cell: Any) -> float:
        return reader.score(cell)

    def label_array(self, labels: Sequence[float]) -> np.ndarray:
        return np.array(labels, np.float32)

    def describe_labels(self, labels: np.ndarray) -> str:
        return f"Scores run from {labels.min():g} to {labels.max():g}."

    def losses(self, labels: Array, logits: Array) -> Array:
        return (logits[:, 0] - labels) ** 2

    example_metrics = losses

    def review(self, labels: np.ndarray, logits: np.ndarray) -> Review:
        values = self.probabilities(logits)[:, 0]
        errors = values - labels
        worst = largest(np.abs(errors))
        parts = {"True": labels, "Predicted": values, "Error": errors}
        scale = float(max(np.abs(labels).max(), np.abs(errors).max())) or 1.0
        digits = max(3 - math.floor(math.log10(scale)), 0)
        return Review(
            worst, {k: v[worst].tolist() for k, v in parts.items()}, digits, values=values
        )

    def glue_answer(self, answer: float) -> str:
        return f"{min(max(0.0, answer), 5.0):.3f}"  # STS-B's range

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        return {
            "pearson": _correlation(logits[:, 0], labels),
            "spearman": _correlation(_ranks(logits[:, 0]), _ranks(labels)),
            "mse": self.losses(labels, logits.astype(np.float64)).mean(),
        }

    def _constant_logits(self, known: np.ndarray) -> np.ndarray:
        return known.mean(dtype=np.float64, keepdims=True)

    def _sole_prediction(self, logits: np.ndarray) -> str | None:
        return f"{logits[0, 0]:.4g}" if np.ptp(logits) == 0 else None

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def _answers(self, logits: np.ndarray) -> list[float]:
        return [rounded(value) for value in logits[:, 0].tolist()]


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return 0.0
    return np.corrcoef(x, y, dtype=np.float64)[0, 1]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]
