"""Any number of labels an example, as float32 [examples, labels] of 0 and 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.tasks.review import Review, Tallies, largest
from kjbert.tasks.task import Array, LabelReader, Task
from kjbert.wording import elide, listing


class MultiLabel(Task):
    problem_type, in_transformers = "multi_label", "multi_label_classification"
    prediction_key, fewest_labels, several_labels = "labels", 1, True

    @property
    def description(self) -> str:
        return f"any of {len(self.labels):,} labels ({listing(self.labels, quote=False, most=10)})"

    def read_label(self, reader: LabelReader, cell: Any) -> tuple[str, ...]:
        return reader.names(cell)

    def label_array(self, labels: Sequence[tuple[str, ...]]) -> np.ndarray:
        index = {name: i for i, name in enumerate(self.labels)}
        matrix = np.zeros((len(labels), len(index)), np.float32)
        for row, names in enumerate(labels):
            matrix[row, [index[name] for name in names]] = 1
        return matrix

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(0)

    def has_label(self, labels: np.ndarray, index: int) -> np.ndarray:
        return labels[:, index] > 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.unique(np.packbits(labels > 0, axis=1), axis=0, return_inverse=True)[1].ravel()

    def example_weights(self, labels: np.ndarray, by_label: np.ndarray) -> np.ndarray:
        """The mean of its labels' weights, or 1 if it has none."""
        held = labels.sum(1)
        return np.where(held > 0, labels @ by_label / np.maximum(held, 1), 1)

    def losses(self, labels: Array, logits: Array) -> Array:
        return (logits.__array_namespace__().logaddexp(0, logits) - logits * labels).mean(-1)

    def example_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return ((logits > 0) == (labels > 0.5)).all(-1)

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "loss", "micro_f1", "macro_f1", "accuracy"

    def review(self, labels: np.ndarray, logits: np.ndarray) -> Review:
        chosen, true = logits > 0, labels > 0.5
        wrong = np.flatnonzero((chosen != true).any(1))
        # An example counts by the wrong label of which the model is surest.
        worst = wrong[largest(np.where(chosen != true, np.abs(logits), 0).max(1)[wrong])]
        missed, added = (true & ~chosen)[worst], (chosen & ~true)[worst]
        shares = self.probabilities(logits[worst])
        columns = {
            "True": list(map(self._listed, true[worst])),
            "Missed (probability)": list(map(self._listed, missed, shares)),
            "Wrongly added (probability)": list(map(self._listed, added, shares)),
        }
        return Review(worst, columns, wrong=len(wrong), tallies=_tallies(labels, logits))

    def _listed(self, mask: np.ndarray, shares: np.ndarray | None = None) -> str | None:
        found = np.flatnonzero(mask)
        if shares is None:
            lines = [elide(self.labels[k], 120) for k in found]
        else:
            found = found[largest(np.abs(shares[found] - 0.5), len(found))]
            lines = [f"{elide(self.labels[k], 120)} ({shares[k]:.3f})" for k in found]
        more = [f"and {len(lines) - 6:,} more"] if len(lines) > 6 else []
        return "\n".join(lines[:6] + more) or None

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        tallies = _tallies(labels, logits)
        return {
            "micro_f1": Tallies(*(counts.sum() for counts in tallies)).f1,
            "macro_f1": tallies.macro_f1,
            "accuracy": self.example_metrics(labels, logits).mean(),
        }

    def _constant_logits(self, known: np.ndarray) -> np.ndarray:
        counts = known.sum(0, dtype=np.float64)
        return np.log((counts + 0.5) / (len(known) - counts + 0.5))  # halves keep it finite

    def _sole_prediction(self, logits: np.ndarray) -> str | None:
        names = ", ".join(map(repr, self._answers(logits[:1])[0]))
        return (names or "no label") if ((logits > 0) == (logits[0] > 0)).all() else None

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def _answers(self, logits: np.ndarray) -> list[list[str]]:
        return [[self.labels[k] for k in np.flatnonzero(row)] for row in logits > 0]


def _tallies(labels: np.ndarray, logits: np.ndarray) -> Tallies:
    chosen, true = logits > 0, labels > 0.5
    return Tallies((chosen & true).sum(0), chosen.sum(0), true.sum(0))
