"""What every task provides: its labels, loss, scores and predictions.

The head computes logits at *selected positions*: one for each example (`PooledTask`), or at some of
its tokens (`TokenTask`). A training step has logits [positions, outputs], and a label for each
position. Outside a step, labels and logits have a row for each example.

*Outcomes* are a float64 array [examples, a few columns]. They hold all that scores and reports need
to know of the logits, so memory does not grow with the number of classes.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kjbert.errors import InputError, RunError
from kjbert.tasks.review import Review

if TYPE_CHECKING:
    from kjbert.tasks.pooled import PooledTask
    from kjbert.tasks.sentence_encoder import SentenceEncoder

Array = Any  # NumPy's or JAX's

TEST_RESULTS = "test_results.tsv"
_LOGITS_AT_A_TIME = 1 << 20

UNREAD = -1  # the target of a token that is not a selected position, and so has no logits

# A row that was not annotated for a class counts against that class with only this weight.
UNANNOTATED_WEIGHT = 0.1

# The first two columns of outcomes. Each task adds columns of its own.
LOSS, CONFIDENCE = 0, 1  # Confidence is the probability that the whole answer is right.


@dataclass(frozen=True)
class Task(ABC):
    """What the head predicts, and how rows of text become its input."""

    problem_type: ClassVar[str]  # its name in --problem_type and in stored files
    head: ClassVar[str]  # the head that it needs, as `Architecture.head` names it
    transformers_class: ClassVar[str]  # how its class name ends in transformers: "ForMaskedLM"
    in_transformers: ClassVar[str | None] = None  # its problem_type in transformers' config.json
    transformers_head: ClassVar[str | None] = None  # its layer's name there, if not the family's
    output_names: ClassVar[tuple[str, ...]] = ("logits",)  # in exports: one for all, or one each
    flag_names: ClassVar[tuple[str, ...]] = ()  # flags that set the fields of the same names
    answer_files: ClassVar[tuple[str, ...]] = ()  # the files that `validation_files` may write
    predictions_file: ClassVar[str] = TEST_RESULTS  # the first file that `test_files` writes
    prediction_key: ClassVar[str]  # the key of the answer in a prediction
    fewest_labels: ClassVar[int]  # the minimum number of label names; 0 if it needs none
    several_labels: ClassVar[bool] = False  # whether one example can have several labels
    label_dtype: ClassVar[type] = np.float32  # of a label array that holds numbers
    baseline: ClassVar[str] = "the majority class"  # what a model that ignores the text predicts
    lexical_baseline: ClassVar[str] = "bag of words"  # what `baseline` in metrics.json scores
    batch_metric: ClassVar[str] = "accuracy"  # the metric that `position_metrics` computes
    baseline_metric: ClassVar[str | None] = None  # to compare with `baseline`, if not the main one
    usual_length: ClassVar[int] = 128  # the default of --max_seq_length
    fits_length: ClassVar[bool] = True  # whether --recipe=auto may fit that length to the data
    selected_share: ClassVar[float] = 0.0  # the share of tokens, beyond one, that get logits
    per_token: ClassVar[bool] = False  # whether it labels tokens, and not whole examples
    has_head: ClassVar[bool] = True  # False if the encoder's own vectors are its outputs
    needs_labels: ClassVar[bool] = True  # False if it makes its targets from the text
    masks_each_epoch: ClassVar[bool] = False  # whether `epoch_inputs` changes the inputs
    searches: ClassVar[bool] = False  # whether it is scored on the documents found for queries
    couples_examples: ClassVar[bool] = False  # whether its loss needs a whole batch at once
    supports_teacher: ClassVar[bool] = False  # whether it has `soft_targets`
    # If a prediction is a list of items, such as entities, the keys of each item.
    item_fields: ClassVar[tuple[str, ...]] = ()
    abstains: ClassVar[bool] = True  # whether --min_confidence withholds an example's whole answer
    has_probabilities: ClassVar[bool] = False  # whether a prediction has one for each label
    has_confidence: ClassVar[bool] = True  # whether a prediction says how likely it is to be right

    labels: tuple[str, ...] = ()  # in the order of the logits
    name: str | None = None  # a GLUE task, such as "sst2"
    metrics: tuple[str, ...] = ()  # a GLUE task's official metrics, the leading one first
    max_seq_length: int = 128
    truncation: str = "head"
    num_texts: int | None = None  # 1 or 2; None where the data came tokenized
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    id_column: str | None = None
    label_separator: str | None = None
    trained: bool = True  # False for a head that was exported with its random initial weights

    @property
    def window(self) -> int | None:
        """The window's length in tokens if long examples are split and averaged, or else None."""
        return self.max_seq_length if self.truncation == "windows" and not self.per_token else None

    @property
    def reads_in_windows(self) -> bool:
        """Whether a long text is read in overlapping windows."""
        return bool(self.window) or (self.per_token and not self.masks_each_epoch)

    @property
    def num_outputs(self) -> int:
        """The number of logits at each selected position."""
        return len(self.labels)

    @property
    @abstractmethod
    def description(self) -> str:
        """What the model predicts, in words that can follow "it predicts"."""

    @property
    def linear_task(self) -> "PooledTask | None":
        """This task if a linear model can learn it, on a bag of words or on a frozen encoder."""
        return None

    @property
    def sentence_encoder(self) -> "SentenceEncoder | None":
        """How a text becomes a vector, in a task whose outputs are vectors."""
        return None

    @classmethod
    def of_head(cls, labels: tuple[str, ...], **fields: Any) -> Self:
        """Return the task of another program's model, whose outputs have these names."""
        return cls(**fields)

    def with_flags(self, name: str, passages: Sequence[Any], flags: Mapping[str, Any]) -> Self:
        """Apply values for `flag_names`, and check the labelled rows of the file `name`."""
        return dataclasses.replace(self, **flags)

    def to_json(self) -> dict[str, Any]:
        """Return the task as kjbert.json stores it. `tasks.stored` reads it back."""
        return {"problem_type": self.problem_type, **dataclasses.asdict(self)}

    def check_problem(self, requested: str | None, owner: str) -> None:
        """Refuse another task's --problem_type. `owner` is words like "the data, which is"."""
        if requested not in (None, self.problem_type):
            raise InputError(
                f"--problem_type={requested} does not fit {owner} {self.problem_type}. "
                "Leave the flag out."
            )

    def shares_head_with(self, other: "Task") -> bool:
        """Return whether a head that was trained for `other` has the form that this task needs."""
        return (self.problem_type, self.num_outputs) == (other.problem_type, other.num_outputs)

    def with_separator(self, separator: str | None) -> "Task":
        """Return this task for a file whose labels are joined by `separator`, if one is given."""
        if separator and not self.several_labels:
            raise InputError("--label_separator needs a multi-label model. Leave the flag out.")
        return dataclasses.replace(self, label_separator=separator or self.label_separator)

    # Labels

    def target_scale(self, labels: np.ndarray) -> tuple[float, float]:
        """Return the mean and the deviation by which training standardizes these labels."""
        return 0.0, 1.0

    def label_array(self, labels: Sequence[Any]) -> np.ndarray:
        """Return the array that holds these rows' labels, as they were read from a file."""
        return np.fromiter(labels, object)

    def label_counts(self, labels: np.ndarray) -> np.ndarray:
        """Return the number of examples with each label name, as [labels]."""
        return np.zeros(0, int)

    def has_label(self, labels: np.ndarray, index: int) -> np.ndarray:
        """Return a mask [examples] of those that have the label `self.labels[index]`."""
        return labels == index

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Return a key for each example by which similar labels sort together, to stratify."""
        return labels

    def example_weights(self, labels: np.ndarray, by_label: np.ndarray) -> np.ndarray:
        """Return each example's weight in the loss, given a weight for each label name."""
        return by_label[labels]

    def soft_targets(self, labels: np.ndarray, teacher_logits: Iterable[np.ndarray]) -> np.ndarray:
        """Return a student's targets, from chunks of a teacher's logits for all rows.

        The first rows have true `labels`, which are mixed in. `losses` takes the result as labels.
        """
        raise NotImplementedError("only where `supports_teacher` is set")

    def epoch_inputs(
        self, ids: np.ndarray, targets: np.ndarray, offsets: np.ndarray, seed: int, epoch: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and targets [tokens] for an epoch. `offsets` divide the windows."""
        return ids, targets

    def counted(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the tokens over which the loss is averaged, given their targets."""
        return targets != UNREAD

    @abstractmethod
    def describe_labels(self, labels: np.ndarray) -> str:
        """Return a sentence for the log that sums up these labels."""

    @abstractmethod
    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        """Yield each example's true and predicted answer, as text for a table's cells."""

    def errors(self, outcomes: np.ndarray) -> np.ndarray:
        """Return a number for each example that is lower where its answer is better."""
        return outcomes[:, LOSS]

    def mistake_columns(self, outcomes: np.ndarray) -> dict[str, list[str]]:
        """Return further columns of mistakes.csv for examples with these outcomes, by heading."""
        return {}

    # Losses and scores

    @abstractmethod
    def losses(self, labels: Array, logits: Array) -> Array:
        """Return the loss at each selected position. It must run on both JAX and NumPy arrays."""

    def of_exported_logits(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Convert an exported model's logits to what kjbert's own forward pass returns."""
        return logits

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the value of `batch_metric` at each selected position."""
        return logits.argmax(-1) == labels

    @property
    @abstractmethod
    def metric_names(self) -> tuple[str, ...]:
        """The names of the metrics that `score` computes, with "loss" first."""

    @property
    def headline(self) -> tuple[str, ...]:
        """The metrics that logs and reports show first, beginning with the main one."""
        return self.metrics or self.metric_names[1:3]

    @abstractmethod
    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Reduce logits to outcomes [examples, columns]. A non-finite logit gives a NaN loss."""

    def outcomes_in_parts(
        self, labels: np.ndarray, logits_of: Callable[[slice], np.ndarray]
    ) -> np.ndarray:
        """Return `outcomes` in little memory, asking `logits_of` for a slice of rows at a time."""
        size = max(1, _LOGITS_AT_A_TIME // max(self.num_outputs, 1))
        parts = (slice(start, start + size) for start in range(0, len(labels), size))
        return np.concatenate([self.outcomes(labels[part], logits_of(part)) for part in parts])

    @abstractmethod
    def score(
        self, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """Return the metrics and the number of "examples". An undefined metric is 0."""

    @abstractmethod
    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """Score the best model that ignores the text, fitted to the training labels `known`."""

    def signs_of_no_learning(
        self, outcomes: np.ndarray, labels: np.ndarray, baseline: dict[str, float]
    ) -> list[str]:
        """Return a sentence for each sign that the model has learnt nothing."""
        name = self.baseline_metric or self.headline[0]
        score, constant = self.score(outcomes, labels)[name], baseline[name]
        if gain(name, constant, score) > 0:
            return []
        return [
            f"The model is no better than always predicting {self.baseline}: "
            f"{name} {score:.4f} against {constant:.4f}."
        ]

    @abstractmethod
    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        """Find the model's mistakes and its counts by class, for the report."""

    @property
    def selection_metric(self) -> str:
        """The metric by which unfinished models are best compared."""
        return self.headline[0]

    # Predictions

    @property
    def decision_thresholds(self) -> list[float] | None:
        """For each label, the probability above which it is chosen. None unless multi-label."""
        return None

    def with_thresholds_of(self, other: "Task", columns: Sequence[int] | None = None) -> Self:
        """Return this task with the thresholds that `other` has for the same labels.

        Labels are matched by name, unless `columns` gives each label's index in `other`.
        """
        return self

    @property
    def score_activation(self) -> str | None:
        """The function that turns a regression's output into its score. None for other tasks."""
        return None

    def with_activation_of(self, other: "Task") -> Self:
        """Return this task with the `score_activation` of `other`, where both have one."""
        return self

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the probabilities of the labels, as float64 [examples, labels]."""
        raise NotImplementedError("only where `has_probabilities` holds")

    def if_confident(self, prediction: dict[str, Any], minimum: float) -> dict[str, Any]:
        """Return one of `predictions` without any answer whose confidence is below `minimum`."""
        abstained = bool(prediction["confidence"] < minimum)
        withheld = set(self.prediction_fields) - {"confidence"} if abstained else ()
        return prediction | dict.fromkeys(withheld) | {"abstained": abstained}

    def glue_answer(self, answer: Any) -> str:
        """Return a predicted answer as GLUE's submission server takes it."""
        return answer

    def check_predicts(self) -> None:
        """Raise an InputError if a model of this task cannot predict answers."""
        return

    @property
    def prediction_fields(self) -> tuple[str, ...]:
        """The keys of a prediction that a table has columns for, beside the probabilities."""
        return (self.prediction_key,)

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        """Return each example's prediction as a JSON object. `labels` is `Examples.labels`."""
        raise NotImplementedError("unless `check_predicts` refuses")

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        """Return the text of each file of predictions that a job writes, by its name."""
        raise NotImplementedError("unless `check_predicts` refuses")

    def validation_files(self, outcomes: np.ndarray, labels: np.ndarray) -> dict[str, str]:
        """Return the files of `test_files` for validation rows, if their outcomes suffice."""
        return {}


def higher_is_better(metric: str) -> bool:
    """Return whether a larger value of this metric means a better model."""
    return metric not in ("loss", "mse", "perplexity")


def gain(metric: str, before: float, after: float) -> float:
    """Return by how much a metric has improved. The result is negative if it got worse."""
    return after - before if higher_is_better(metric) else before - after


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities over the last axis, for a JAX or a NumPy array."""
    xp, shifted = logits.__array_namespace__(), logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def rounded(value: float) -> float:
    """Round to nine significant digits, which is all that a float32 has."""
    return float(f"{value:.9g}")


def finite(logits: np.ndarray) -> np.ndarray:
    """Return the logits as float64, or raise a RunError if any is infinite or NaN."""
    if not np.isfinite(logits).all():
        raise RunError(
            "The model's outputs are not finite. Train it again with a lower --learning_rate."
        )
    return np.asarray(logits, np.float64)
