"""A score for each example, as float32 [examples]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kjbert.tasks.pooled import LabelReader, PooledTask
from kjbert.tasks.review import MISTAKES_SHOWN, Review, top_indices
from kjbert.tasks.task import Array, Task, rounded


@dataclass(frozen=True)
class Regression(PooledTask):
    """Predicts one number, and is trained with the squared error."""

    problem_type = in_transformers = "regression"
    prediction_key, fewest_labels, baseline, batch_metric = "score", 0, "the mean", "mse"
    num_outputs, description = 1, "a score"
    metric_names = ("loss", "pearson", "spearman", "mse")
    baseline_metric = "mse"  # a constant has no correlation to beat
    has_probabilities = has_confidence = False

    # From the head's output to the score: "identity", or a published cross-encoder's "sigmoid".
    activation: str = "identity"

    @property
    def score_activation(self) -> str:
        return self.activation

    def with_activation_of(self, other: Task) -> Self:
        return replace(self, activation=other.score_activation or self.activation)

    def read_label(self, reader: LabelReader, cell: Any) -> float:
        return reader.score(cell)

    def label_array(self, labels: Sequence[float]) -> np.ndarray:
        return np.array(labels, np.float32)

    def label_text(self, label: float) -> str:
        return f"{label:.7g}"

    def target_scale(self, labels: np.ndarray) -> tuple[float, float]:
        # Rounding to float32 makes the result the same on every processor.
        mean, deviation = np.array([labels.mean(dtype=float), labels.std(dtype=float)], np.float32)
        return float(mean), float(deviation) or 1.0

    def describe_labels(self, labels: np.ndarray) -> str:
        return f"Scores run from {labels.min():g} to {labels.max():g}."

    def losses(self, labels: Array, logits: Array) -> Array:
        return (self._activate(logits)[:, 0] - labels) ** 2

    position_metrics = losses

    def loss_gradients(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return 2 * (logits - labels[:, None])

    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        mean = known.mean(dtype=np.float64, keepdims=True)
        if self.activation == "sigmoid":
            return 2 * np.arctanh(np.clip(2 * mean - 1, -1 + 1e-9, 1 - 1e-9))
        return mean

    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes[:, -1]

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        values = self.predicted(outcomes)
        errors = values - labels
        worst = top_indices(np.abs(errors), int(np.count_nonzero(errors)))
        parts = {"True": labels, "Predicted": values, "Error": errors}
        scale = float(max(np.abs(labels).max(), np.abs(errors).max())) or 1.0
        digits = max(3 - math.floor(math.log10(scale)), 0)
        columns = {name: part[worst[:MISTAKES_SHOWN]].tolist() for name, part in parts.items()}
        return Review(worst, columns, digits, values=values)

    def glue_answer(self, answer: float) -> str:
        return f"{min(max(0.0, answer), 5.0):.3f}"  # STS-B's range

    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        return [np.zeros(len(logits)), self._activate(logits)]  # Its confidence is always 0.

    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        return correlations(predicted, labels) | {"mse": ((predicted - labels) ** 2).mean()}

    def _sole_prediction(self, label: float) -> str:
        return f"{label:.4g}"

    def _activate(self, logits: Array) -> Array:
        if self.activation == "sigmoid":
            xp = logits.__array_namespace__()
            return xp.exp(-xp.logaddexp(0.0, -logits))
        return logits

    def _answers(self, logits: np.ndarray) -> list[float]:
        return [rounded(value) for value in self._activate(logits)[:, 0].tolist()]


def correlations(x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return "pearson" and "spearman" for two arrays. They are 0 if either is constant."""
    return {"pearson": _correlation(x, y), "spearman": _correlation(_ranks(x), _ranks(y))}


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return 0.0
    return np.corrcoef(x, y, dtype=np.float64)[0, 1]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value, from 1. Ties share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]
