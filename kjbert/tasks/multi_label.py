"""Any number of labels an example, as float32 [examples, labels] of 0, 1 and `UNANNOTATED`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kjbert.tasks.pooled import UNANNOTATED, LabelReader, PooledTask
from kjbert.tasks.review import MISTAKES_SHOWN, ClassCounts, Review, top_indices
from kjbert.tasks.task import UNANNOTATED_WEIGHT, Array, Task
from kjbert.wording import elide, listing

# After the loss and the confidence, outcomes hold the wrong labels that the model is surest of,
# then their probabilities, and last a bit for each label that says whether it was chosen.
_LISTED = 6
_WRONG = slice(2, 2 + _LISTED)
_PROBABILITIES = slice(_WRONG.stop, _WRONG.stop + _LISTED)
_BITS = _PROBABILITIES.stop
_SHIFTS = np.linspace(-2, 4, 31, dtype=np.float32)  # of logits: thresholds from 0.88 to 0.02
_EVIDENCE = 20  # With this many examples, a label's own best shift gets half of the weight.


@dataclass(frozen=True)
class MultiLabel(PooledTask):
    """A label is chosen where its probability is above its threshold, which changes no logit."""

    problem_type, in_transformers = "multi_label", "multi_label_classification"
    prediction_key, fewest_labels, several_labels = "labels", 1, True
    metric_names = ("loss", "micro_f1", "macro_f1", "accuracy")
    selection_metric = "loss"  # F1 says little until the thresholds are tuned

    thresholds: tuple[float, ...] = ()  # one for each label; none means 0.5 for all

    @property
    def decision_thresholds(self) -> list[float]:
        return list(self.thresholds) or [0.5] * len(self.labels)

    def with_thresholds_of(self, other: Task, columns: Sequence[int] | None = None) -> Self:
        if not (isinstance(other, MultiLabel) and other.thresholds):
            return self
        names = self.labels if columns is None else [other.labels[k] for k in columns]
        by_name = dict(zip(other.labels, other.thresholds, strict=True))
        if by_name.keys().isdisjoint(names):
            return self
        return replace(self, thresholds=tuple(by_name.get(name, 0.5) for name in names))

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

    def label_text(self, label: np.ndarray) -> str:
        return (self.label_separator or ";").join(self.labels[k] for k in (label > 0).nonzero()[0])

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        return (labels > 0).sum(0)

    def has_label(self, labels: np.ndarray, index: int) -> np.ndarray:
        return labels[:, index] > 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.unique(np.packbits(labels > 0, axis=1), axis=0, return_inverse=True)[1].ravel()

    def example_weights(self, labels: np.ndarray, by_label: np.ndarray) -> np.ndarray:
        """Give each example the mean of its labels' weights, or 1 if it has no label."""
        true = labels > 0
        return np.where(true.any(1), true @ by_label / np.maximum(true.sum(1), 1), 1)

    def losses(self, labels: Array, logits: Array) -> Array:
        targets, weights = _targets_and_weights(labels)
        each = logits.__array_namespace__().logaddexp(0, logits) - logits * targets
        return (each * weights).mean(-1)

    def loss_gradients(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        targets, weights = _targets_and_weights(labels)
        return (self._activate(logits) - targets) * weights / len(self.labels)

    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        counts, rows = (a.sum(0, dtype=np.float64) for a in _targets_and_weights(known))
        return np.log((counts + 0.5) / (rows - counts + 0.5))  # Adding 0.5 keeps it finite.

    def with_tuned_thresholds(self, labels: np.ndarray, logits: np.ndarray) -> Self:
        """Blend each label's best threshold with the best shared one, by its number of examples."""
        annotated = labels != UNANNOTATED
        tried = [_class_counts(labels, (logits > -shift) & annotated) for shift in _SHIFTS]
        shared = _best_shift(np.array([_micro_f1(counts) + counts.macro_f1 for counts in tried]))
        per_label = _best_shift(np.array([counts.f1 for counts in tried]))
        examples = self.label_counts(labels)
        shifts = shared + (per_label - shared) * examples / (examples + _EVIDENCE)
        return replace(self, thresholds=tuple(self.probabilities(-shifts).round(4).tolist()))

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return ((self._chosen(logits) == (labels > 0.5)) | (labels == UNANNOTATED)).all(-1)

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """A label that a row was not annotated for counts as neither right nor wrong."""
        return super().outcomes(labels, np.where(labels == UNANNOTATED, -1e4, logits))

    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        words = outcomes[:, _BITS:].astype("<u4", order="C")
        return np.unpackbits(words.view(np.uint8), axis=1, count=len(self.labels)).view(bool)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        chosen, true = self.predicted(outcomes), labels > 0.5
        right = (chosen == true).all(1)
        wrong = np.flatnonzero(~right)
        # An example counts by the wrong label of which the model is surest.
        first = outcomes[wrong, _WRONG.start].astype(int)
        probability = outcomes[wrong, _PROBABILITIES.start]
        worst = wrong[top_indices(np.abs(true[wrong, first] - probability))]
        shown = worst[:MISTAKES_SHOWN]
        probabilities = [
            dict(zip(row[_WRONG], row[_PROBABILITIES], strict=True)) for row in outcomes[shown]
        ]
        missed, added = true[shown] & ~chosen[shown], chosen[shown] & ~true[shown]
        columns = {
            "True": [self._listed(mask, {}) for mask in true[shown]],
            "Missed (probability)": list(map(self._listed, missed, probabilities)),
            "Wrongly added (probability)": list(map(self._listed, added, probabilities)),
        }
        return Review(worst, columns, right=right, class_counts=_class_counts(labels, chosen))

    def _listed(self, mask: np.ndarray, probabilities: dict[int, float]) -> str | None:
        """List the labels in `mask`, one on each line. Those with `probabilities` come first."""
        with_probability = [int(k) for k in probabilities if mask[int(k)]]
        indices = list(dict.fromkeys([*with_probability, *mask.nonzero()[0]]))
        lines = [
            elide(self.labels[k], 120)
            + (f" ({probabilities[k]:.3f})" if k in probabilities else "")
            for k in indices[:_LISTED]
        ]
        more = [f"and {len(indices) - _LISTED:,} more"] if len(indices) > _LISTED else []
        return "\n".join(lines + more) or None

    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        chosen, true = self._chosen(logits), labels > 0.5
        log_odds_of_truth = np.where(true, logits, -logits)
        wrong = np.argsort(np.where(chosen == true, np.inf, log_odds_of_truth), 1, "stable")
        wrong = wrong[:, np.minimum(np.arange(_LISTED), len(self.labels) - 1)]
        probabilities = self._activate(np.take_along_axis(logits, wrong, 1))
        bits = np.packbits(np.pad(chosen, ((0, 0), (0, -len(self.labels) % 32))), axis=1)
        words = np.ascontiguousarray(bits).view("<u4")
        return [self._confidence(logits), wrong, probabilities, words]

    def _confidence(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, np.where(self._chosen(logits), -logits, logits)).sum(1))

    def _chosen(self, logits: np.ndarray) -> np.ndarray:
        """Return a mask [examples, labels] of the probabilities that exceed their thresholds."""
        levels = np.array(self.decision_thresholds)
        return logits > np.log(levels / (1 - levels))

    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        class_counts = _class_counts(labels, predicted)
        return {
            "micro_f1": _micro_f1(class_counts),
            "macro_f1": class_counts.macro_f1,
            "accuracy": (predicted == (labels > 0.5)).all(-1).mean(),
        }

    def _sole_prediction(self, label: np.ndarray) -> str:
        return ", ".join(repr(self.labels[k]) for k in np.flatnonzero(label)) or "no label"

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def _answers(self, logits: np.ndarray) -> list[list[str]]:
        return [[self.labels[k] for k in np.flatnonzero(row)] for row in self._chosen(logits)]


def _targets_and_weights(labels: Array) -> tuple[Array, Array]:
    """Return the target probabilities and their weights in the loss, both [examples, labels]."""
    is_unannotated = (labels == UNANNOTATED).astype(labels.dtype)
    return labels + is_unannotated, 1 - (1 - UNANNOTATED_WEIGHT) * is_unannotated


def _class_counts(labels: np.ndarray, chosen: np.ndarray) -> ClassCounts:
    true = labels > 0.5
    return ClassCounts((chosen & true).sum(0), chosen.sum(0), true.sum(0))


def _micro_f1(class_counts: ClassCounts) -> np.ndarray:
    return ClassCounts(*(counts.sum() for counts in class_counts)).f1


def _best_shift(scores: np.ndarray) -> np.ndarray:
    """Return the best shift for smoothed scores [shifts, ...]. The smallest one wins a tie."""
    kernel = np.exp(-(((_SHIFTS[:, None] - _SHIFTS) / 0.4) ** 2))
    smooth = (kernel / kernel.sum(1, keepdims=True)) @ scores
    return _SHIFTS[(smooth.T - 1e-3 * np.abs(_SHIFTS)).argmax(-1)]
