"""Tasks with one answer for a whole example. Their logits are [examples, outputs]."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol, Self

import numpy as np

from kjbert.tasks.task import LOSS, TEST_RESULTS, Task, finite, rounded
from kjbert.wording import listing, shorten

# The label of a row whose file did not have that class, where several jobs' rows are joined.
UNANNOTATED = -1
_TRUE_SHARE = 0.5  # of a labelled row's soft target. The rest is the teacher's.


class LabelReader(Protocol):
    """The ways to read a table's label cell. Each refuses a cell that does not fit."""

    def name(self, cell: Any) -> str: ...
    def names(self, cell: Any) -> tuple[str, ...]: ...
    def score(self, cell: Any) -> float: ...


class PooledTask(Task):
    """The base of classification and regression, whose head reads one pooled vector."""

    head, transformers_class = "pooled", "ForSequenceClassification"
    supports_teacher = has_probabilities = True

    @property
    def linear_task(self) -> Self:
        return self

    # Labels

    @abstractmethod
    def read_label(self, reader: LabelReader, cell: Any) -> Any:
        """Read one cell of a table with the method of `reader` that suits this task."""

    @abstractmethod
    def label_text(self, label: Any) -> str:
        """Return one row of a label array as text for a table's cell."""

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        columns = (map(self.label_text, array) for array in (labels, self.predicted(outcomes)))
        return zip(*columns, strict=True)

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the labels in the form of `probabilities`, which `losses` accepts too."""
        return labels

    def soft_targets(self, labels: np.ndarray, teacher_logits: Iterable[np.ndarray]) -> np.ndarray:
        true = self.soft_labels(labels)
        chunks = [self.probabilities(logits).astype(np.float32) for logits in teacher_logits]
        targets = np.concatenate(chunks).reshape(-1, *true.shape[1:])
        is_annotated = true != UNANNOTATED if self.several_labels else 1
        targets[: len(true)] += _TRUE_SHARE * is_annotated * (true - targets[: len(true)])
        return targets

    def describe_labels(self, labels: np.ndarray) -> str:
        counts = zip(self.labels, self.label_counts(labels), strict=True)
        shown = listing((f"{shorten(name)} ({int(n):,})" for name, n in counts), quote=False)
        return f"Labels{', any number a row' if self.several_labels else ''}: {shown}."

    # Losses and scores

    @abstractmethod
    def loss_gradients(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the gradient of each example's loss for its logits, as [examples, outputs]."""

    @abstractmethod
    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        """Return the logits [outputs] that fit the `known` labels best without any text."""

    def with_tuned_thresholds(self, labels: np.ndarray, logits: np.ndarray) -> Self:
        """Return this task with the thresholds that score best on these examples, if it has any."""
        return self

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(logits).all(-1)
        logits = np.where(is_finite[:, None], logits, 0).astype(np.float64)
        losses = np.where(is_finite, self.losses(labels, logits), np.nan)
        return np.column_stack([losses, *self._outcome_columns(labels, logits)])

    @abstractmethod
    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the predictions that the outcomes hold, in the form of a label array."""

    def score(
        self, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """As in Model Garden, `weights` multiply the losses and leave the metrics alone."""
        losses = finite(outcomes[:, LOSS])
        scores = self._measure(labels, self.predicted(outcomes))
        scores["loss"] = (losses if weights is None else losses * weights).mean()
        return {"examples": len(labels), **{n: float(scores[n]) for n in self.metric_names}}

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        logits = np.broadcast_to(self.constant_logits(known), (len(labels), self.num_outputs))
        return self.score(self.outcomes_in_parts(labels, logits.__getitem__), labels, weights)

    def signs_of_no_learning(
        self, outcomes: np.ndarray, labels: np.ndarray, baseline: dict[str, float]
    ) -> list[str]:
        signs = super().signs_of_no_learning(outcomes, labels, baseline)
        predicted = self.predicted(outcomes)
        if (predicted == predicted[0]).all() and (labels != labels[0]).any():
            sole = self._sole_prediction(predicted[0])
            signs.insert(0, f"The model predicts {sole} for every validation example.")
        return signs

    @abstractmethod
    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        """Return the columns of the outcomes that follow the loss, beginning with confidence."""

    @abstractmethod
    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def _sole_prediction(self, label: Any) -> str:
        """Describe a label for the message that every example was given it."""

    # Predictions

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return float64 [examples, outputs]. For a regression these are the scores."""
        return self._activate(finite(logits))

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        key, logits = self.prediction_key, finite(logits)
        if not self.labels:
            return [{key: answer} for answer in self._answers(logits)]
        rows = self.probabilities(logits).tolist()
        by_label = (dict(zip(self.labels, map(rounded, row), strict=True)) for row in rows)
        parts = zip(self._answers(logits), self._confidence(logits).tolist(), by_label, strict=True)
        return [
            {key: answer, "confidence": rounded(confidence), "probabilities": probabilities}
            for answer, confidence, probabilities in parts
        ]

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        """Write a row for each example, with its probabilities or its score."""
        values = self.probabilities(logits).astype(np.float32)
        return {TEST_RESULTS: "".join("\t".join(map(str, row)) + "\n" for row in values)}

    def _confidence(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability that each example's whole answer is right."""
        return self._activate(logits).max(1)

    @abstractmethod
    def _activate(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _answers(self, logits: np.ndarray) -> list[Any]: ...
