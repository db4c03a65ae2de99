"""Classification: one label an example, as int32 [examples]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.tasks.pooled import LabelReader, PooledTask
from kjbert.tasks.review import MISTAKES_SHOWN, ClassCounts, Review, top_indices
from kjbert.tasks.task import CONFIDENCE, Array, log_softmax
from kjbert.wording import elide, listing


class SingleLabel(PooledTask):
    """Chooses one of `labels` by a softmax, and is trained with cross-entropy."""

    problem_type, in_transformers = "single_label", "single_label_classification"
    prediction_key, fewest_labels, label_dtype = "label", 2, np.int32

    @property
    def description(self) -> str:
        return f"one of {len(self.labels):,} labels ({listing(self.labels, quote=False, most=10)})"

    def read_label(self, reader: LabelReader, cell: Any) -> str:
        return reader.name(cell)

    def label_array(self, labels: Sequence[str]) -> np.ndarray:
        index = {name: i for i, name in enumerate(self.labels)}
        return np.array([index[label] for label in labels], np.int32)

    def label_text(self, label: int) -> str:
        return self.labels[label]

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.labels))

    def soft_labels(self, labels: Array) -> Array:
        return labels if labels.ndim > 1 else labels[:, None] == np.arange(len(self.labels))

    def losses(self, labels: Array, logits: Array) -> Array:
        return -(log_softmax(logits) * self.soft_labels(labels)).sum(-1)

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1) == self.soft_labels(labels).argmax(-1)

    def loss_gradients(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return self._activate(logits) - self.soft_labels(labels)

    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        return np.log(self.label_counts(known) + 0.5)

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "loss", "accuracy", "f1" if len(self.labels) == 2 else "macro_f1", "mcc"

    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes[:, -1].astype(np.int32)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        predicted, confidence = self.predicted(outcomes), outcomes[:, CONFIDENCE]
        wrong = np.flatnonzero(predicted != labels)
        worst, names = wrong[top_indices(confidence[wrong])], [elide(n, 120) for n in self.labels]
        shown = worst[:MISTAKES_SHOWN]
        columns = {
            "True": [names[k] for k in labels[shown]],
            "Predicted": [names[k] for k in predicted[shown]],
            "Probability": confidence[shown].tolist(),
        }
        counts, right = self._class_counts(labels, predicted), predicted == labels
        return Review(worst, columns, right=right, class_counts=counts, classes=predicted)

    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        return [self._confidence(logits), logits.argmax(1)]

    def _class_counts(self, labels: np.ndarray, predicted: np.ndarray) -> ClassCounts:
        correct = labels[predicted == labels]
        return ClassCounts(*map(self.label_counts, (correct, predicted, labels)))

    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        by_class, total = self._class_counts(labels, predicted), len(labels)
        correct, chosen, actual = (counts.astype(np.float64) for counts in by_class)
        covariance = correct.sum() * total - chosen @ actual
        variances = (total**2 - chosen @ chosen) * (total**2 - actual @ actual)
        return {
            "accuracy": correct.sum() / total,
            "f1": by_class.f1[-1],  # The second label is the positive class.
            "macro_f1": by_class.macro_f1,
            "mcc": covariance / np.sqrt(variances) if variances > 0 else 0,
        }

    def _sole_prediction(self, label: int) -> str:
        return f"one class, {self.labels[label]!r},"

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits))

    def _answers(self, logits: np.ndarray) -> list[str]:
        return [self.labels[k] for k in logits.argmax(1)]
