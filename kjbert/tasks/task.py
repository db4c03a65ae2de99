"""What every task provides: its labels, loss, scores and predictions.

Logits are [examples, outputs]. Labels are an array with a row for each example. Outcomes are all
that scores and reports need of the logits, in a few float64 columns for each example: see `LOSS`.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from kjbert.errors import InputError, RunError
from kjbert.tasks.review import Review
from kjbert.wording import listing, shorten

Array = Any  # NumPy's or JAX's

# The first columns of outcomes. The others are the task's own.
LOSS, CONFIDENCE = 0, 1  # the latter is the probability that the whole answer is right
_LOGITS_AT_A_TIME = 1 << 20


class LabelReader(Protocol):
    """The ways to read a table's label cell. Each refuses a cell that does not fit."""

    def name(self, cell: Any) -> str: ...
    def names(self, cell: Any) -> tuple[str, ...]: ...
    def score(self, cell: Any) -> float: ...


@dataclass(frozen=True)
class Task(ABC):
    """What the head predicts, and how rows of text become its input."""

    problem_type: ClassVar[str]  # in flags and files
    in_transformers: ClassVar[str]  # its name there
    prediction_key: ClassVar[str]  # what a prediction's answer stands under
    fewest_labels: ClassVar[int]  # 0: it has no label names
    several_labels: ClassVar[bool] = False  # whether an example can have several
    label_dtype: ClassVar[type] = np.float32
    baseline: ClassVar[str] = "the majority class"  # what a model that ignores the text predicts
    batch_metric: ClassVar[str] = "accuracy"  # the mean of `example_metrics`

    labels: tuple[str, ...] = ()  # in the order of the logits
    name: str | None = None  # a GLUE task, such as "sst2"
    metrics: tuple[str, ...] = ()  # the task's own, headline first; empty: the problem's usual
    max_seq_length: int = 128
    truncation: str = "head"
    num_texts: int | None = None  # 1 or 2; None where the data came tokenized
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    id_column: str | None = None
    label_separator: str | None = None
    trained: bool = True  # False for a head that was exported as it was drawn

    @property
    def window(self) -> int | None:
        """The tokens that the encoder sees at a time, if an example may have more."""
        return self.max_seq_length if self.truncation == "windows" else None

    @property
    def num_outputs(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def description(self) -> str:
        """Of what is predicted, within a sentence."""

    def to_json(self) -> dict[str, Any]:
        return {"problem_type": self.problem_type, **dataclasses.asdict(self)}

    def check_problem(self, asked: str | None, owner: str) -> None:
        """Refuse a --problem_type of another task. `owner` leads up to this one's name."""
        if asked not in (None, self.problem_type):
            raise InputError(
                f"--problem_type={asked} does not fit {owner} {self.problem_type}. "
                "Leave the flag out."
            )

    def shares_head_with(self, other: "Task") -> bool:
        return (self.problem_type, self.num_outputs) == (other.problem_type, other.num_outputs)

    def with_separator(self, separator: str | None) -> "Task":
        """A trained task, for a file whose labels are joined by --label_separator."""
        if separator and not self.several_labels:
            raise InputError("--label_separator needs a multi-label model. Leave the flag out.")
        return dataclasses.replace(self, label_separator=separator or self.label_separator)

    # Labels

    @abstractmethod
    def read_label(self, reader: LabelReader, cell: Any) -> Any: ...

    @abstractmethod
    def label_array(self, labels: Sequence[Any]) -> np.ndarray:
        """From results of `read_label`."""

    @abstractmethod
    def label_text(self, label: Any) -> str:
        """One row of a label array, for a table's cell."""

    def target_scale(self, labels: np.ndarray) -> tuple[float, float]:
        """The centre and the unit in which these labels are best learnt."""
        return 0.0, 1.0

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        """The examples of each label name."""
        return np.zeros(0, int)

    def has_label(self, labels: np.ndarray, index: int) -> np.ndarray:
        """Whether each example has the label name of that index."""
        return labels == index

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A number for each example, by which those with like labels sort together."""
        return labels

    def example_weights(self, labels: np.ndarray, by_label: np.ndarray) -> np.ndarray:
        """From a weight for each label name."""
        return by_label[labels]

    def describe_labels(self, labels: np.ndarray) -> str:
        counts = zip(self.labels, self.label_counts(labels), strict=True)
        shown = listing((f"{shorten(name)} ({int(n):,})" for name, n in counts), quote=False)
        return f"Labels{', any number a row' * self.several_labels}: {shown}."

    # Losses and scores

    @abstractmethod
    def losses(self, labels: Array, logits: Array) -> Array:
        """Each example's. JAX differentiates this, and NumPy runs it for the scores."""

    @abstractmethod
    def slopes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The gradient of each example's loss, for the linear models."""

    @abstractmethod
    def constant_logits(self, known: np.ndarray) -> np.ndarray:
        """The best for a model that ignores the text, and has seen the `known` labels."""

    def threshold_shifts(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """What to add to each logit for the best scores on these examples."""
        return np.zeros(self.num_outputs, np.float32)

    @abstractmethod
    def example_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """Of all that `score` gives beside "examples", with "loss" first."""

    @property
    def headline(self) -> tuple[str, ...]:
        """The metrics that the task is known by, the leading one first."""
        return self.metrics or self.metric_names[1:3]

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The loss is NaN where a logit is not finite."""
        finite = np.isfinite(logits).all(-1)
        logits = np.where(finite[:, None], logits, 0).astype(np.float64)
        losses = np.where(finite, self.losses(labels, logits), np.nan)
        return np.column_stack([losses, *self._outcome_columns(labels, logits)])

    def outcomes_in_parts(
        self, labels: np.ndarray, logits_of: Callable[[slice], np.ndarray]
    ) -> np.ndarray:
        """`logits_of` is asked for a few rows at a time."""
        size = max(1, _LOGITS_AT_A_TIME // self.num_outputs)
        parts = (slice(start, start + size) for start in range(0, len(labels), size))
        return np.concatenate([self.outcomes(labels[part], logits_of(part)) for part in parts])

    @abstractmethod
    def predicted(self, outcomes: np.ndarray) -> np.ndarray:
        """As a label array."""

    def score(
        self, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """A metric that is undefined, as for a constant, is 0.

        As in Model Garden, `weights` multiply each example's loss and leave the metrics alone.
        """
        losses = _finite(outcomes[:, LOSS])
        scores = self._measure(labels, self.predicted(outcomes))
        scores["loss"] = (losses if weights is None else losses * weights).mean()
        return {"examples": len(labels), **{n: float(scores[n]) for n in self.metric_names}}

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """Of `constant_logits`."""
        logits = np.broadcast_to(self.constant_logits(known), (len(labels), self.num_outputs))
        return self.score(self.outcomes_in_parts(labels, logits.__getitem__), labels, weights)

    def warnings(
        self, outcomes: np.ndarray, labels: np.ndarray, baseline: dict[str, float]
    ) -> list[str]:
        """A sentence for each sign that the model has learnt nothing."""
        found, predicted = [], self.predicted(outcomes)
        if (predicted == predicted[0]).all() and (labels != labels[0]).any():
            sole = self._sole_prediction(predicted[0])
            found.append(f"The model predicts {sole} for every validation example.")
        name = self._compared_metric
        own, constant = self.score(outcomes, labels)[name], baseline[name]
        if gain(name, constant, own) <= 0:
            found.append(
                f"The model is no better than always predicting {self.baseline}: "
                f"{name} {own:.4f} against {constant:.4f}."
            )
        return found

    @abstractmethod
    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review: ...

    @abstractmethod
    def _outcome_columns(self, labels: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
        """Those after the loss."""

    @abstractmethod
    def _measure(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def _sole_prediction(self, label: Any) -> str:
        """In words, as what all examples get."""

    @property
    def selection_metric(self) -> str:
        """That a recipe picks the best model by."""
        return self.headline[0]

    @property
    def _compared_metric(self) -> str:
        return self.headline[0]

    # Predictions

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """float64 [examples, outputs]; where there are no labels, the scores."""
        return self._activate(_finite(logits))

    def predictions(self, logits: np.ndarray) -> list[dict[str, Any]]:
        """For each example, what a line of JSON Lines holds."""
        rows = ([rounded(value) for value in row] for row in self.probabilities(logits).tolist())
        shares = (dict(zip(self.labels, row, strict=False)) for row in rows)
        return [
            {self.prediction_key: answer} | ({"probabilities": share} if share else {})
            for answer, share in zip(self._answers(logits), shares, strict=True)
        ]

    def glue_answer(self, answer: Any) -> str:
        """As GLUE's server takes it."""
        return answer

    @abstractmethod
    def _activate(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _answers(self, logits: np.ndarray) -> list[Any]: ...


def higher_is_better(metric: str) -> bool:
    return metric not in ("loss", "mse")


def gain(metric: str, before: float, after: float) -> float:
    return after - before if higher_is_better(metric) else before - after


def rounded(value: float) -> float:
    return float(f"{value:.9g}")  # all the digits that a float32 has


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise RunError(
            "The model's outputs are not finite. Train it again with a lower --learning_rate."
        )
    return np.asarray(logits, np.float64)
