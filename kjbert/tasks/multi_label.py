"""Any number of labels an example, as float32 [examples, labels] of 0 and 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.tasks.pooled import LabelReader, PooledTask
from kjbert.tasks.review import MOST_MISTAKES, Review, Tallies, largest
from kjbert.tasks.task import Array
from kjbert.wording import elide, listing

# Outcomes go on with the wrong labels that the model is surest of, then with their probabilities,
# and end in a bit for each label that it chose.
_LISTED = 6
_WRONG, _SHARES, _BITS = slice(2, 2 + _LISTED), slice(2 + _LISTED, 2 + 2 * _LISTED), 2 + 2 * _LISTED
_SHIFTS = np.linspace(-2, 4, 31, dtype=np.float32)  # thresholds from 0.88 down to 0.02
_EVIDENCE = 20  # the examples of a label at which its own best shift counts for half


class MultiLabel(PooledTask):
    problem_type, in_transformers = "multi_label", "multi_label_classification"
    prediction_key, fewest_labels, several_labels = "labels", 1, True
    selection_metric = "loss"  # F1 says little until the thresholds are tuned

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
        return (self.label_separator or ";").join(self.labels[k] for k in np.flatnonzero(label))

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

    def slopes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return (self._activate(logits) - labels) / len(self.labels)

    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        counts = known.sum(0, dtype=np.float64)
        return np.log((counts + 0.5) / (len(known) - counts + 0.5))  # halves keep it finite

    def threshold_shifts(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Between the best for all labels and the label's own, by how many examples it has."""
        tried = [_tallies(labels, logits > -shift) for shift in _SHIFTS]
        common = _best_shift(np.array([_micro_f1(each) + each.macro_f1 for each in tried]))
        own, examples = _best_shift(np.array([each.f1 for each in tried])), labels.sum(0)
        return (common + (own - common) * examples / (examples + _EVIDENCE)).astype(np.float32)

    def pick_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return ((logits > 0) == (labels > 0.5)).all(-1)

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "loss", "micro_f1", "macro_f1", "accuracy"

    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        words = outcomes[:, _BITS:].astype("<u4", order="C")
        return np.unpackbits(words.view(np.uint8), axis=1, count=len(self.labels)).view(bool)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        chosen, true = self.predicted(outcomes), labels > 0.5
        right = (chosen == true).all(1)
        wrong = np.flatnonzero(~right)
        # An example counts by the wrong label of which the model is surest.
        worst = wrong[largest(np.abs(outcomes[wrong, _SHARES.start] - 0.5))]
        shown = worst[:MOST_MISTAKES]
        shares = [dict(zip(row[_WRONG], row[_SHARES], strict=True)) for row in outcomes[shown]]
        missed, added = true[shown] & ~chosen[shown], chosen[shown] & ~true[shown]
        columns = {
            "True": [self._listed(mask, {}) for mask in true[shown]],
            "Missed (probability)": list(map(self._listed, missed, shares)),
            "Wrongly added (probability)": list(map(self._listed, added, shares)),
        }
        return Review(worst, columns, right=right, tallies=_tallies(labels, chosen))

    def _listed(self, mask: np.ndarray, shares: dict[int, float]) -> str | None:
        found = sorted(np.flatnonzero(mask).tolist(), key=lambda k: -abs(shares.get(k, 0.5) - 0.5))
        lines = [
            elide(self.labels[k], 120) + (f" ({shares[k]:.3f})" if k in shares else "")
            for k in found[:_LISTED]
        ]
        more = [f"and {len(found) - _LISTED:,} more"] if len(found) > _LISTED else []
        return "\n".join(lines + more) or None

    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        chosen, sureness = logits > 0, np.abs(logits)
        wrong = np.argsort(np.where(chosen == (labels > 0.5), 1, -sureness), 1, "stable")
        wrong = wrong[:, np.minimum(np.arange(_LISTED), len(self.labels) - 1)]
        shares = self._activate(np.take_along_axis(logits, wrong, 1))
        bits = np.packbits(np.pad(chosen, ((0, 0), (0, -len(self.labels) % 32))), axis=1)
        return [self._confidence(logits), wrong, shares, np.ascontiguousarray(bits).view("<u4")]

    def _confidence(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -np.abs(logits)).sum(1))

    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        tallies = _tallies(labels, predicted)
        return {
            "micro_f1": _micro_f1(tallies),
            "macro_f1": tallies.macro_f1,
            "accuracy": (predicted == (labels > 0.5)).all(-1).mean(),
        }

    def _sole_prediction(self, label: np.ndarray) -> str:
        return ", ".join(repr(self.labels[k]) for k in np.flatnonzero(label)) or "no label"

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def _answers(self, logits: np.ndarray) -> list[list[str]]:
        return [[self.labels[k] for k in np.flatnonzero(row)] for row in logits > 0]


def _tallies(labels: np.ndarray, chosen: np.ndarray) -> Tallies:
    true = labels > 0.5
    return Tallies((chosen & true).sum(0), chosen.sum(0), true.sum(0))


def _micro_f1(tallies: Tallies) -> np.ndarray:
    return Tallies(*(counts.sum() for counts in tallies)).f1


def _best_shift(scores: np.ndarray) -> np.ndarray:
    """From scores [shifts, ...], smoothed against luck. Of equals, the smallest shift wins."""
    nearness = np.exp(-(((_SHIFTS[:, None] - _SHIFTS) / 0.4) ** 2))
    smooth = (nearness / nearness.sum(1, keepdims=True)) @ scores
    return _SHIFTS[(smooth.T - 1e-3 * np.abs(_SHIFTS)).argmax(-1)]
