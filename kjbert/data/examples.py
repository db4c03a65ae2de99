"""The types that every reader yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kjbert.data.rows import RowHistory, TextRows
from kjbert.findings import Finding
from kjbert.tasks import Task


@dataclass(frozen=True)
class Examples:
    """Tokenized examples, end to end and without padding.

    Example i is `token_ids[offsets[i]:offsets[i + 1]]`, from [CLS] to its last [SEP]. One
    that is read in windows has several such runs, each but the last of `max_seq_length` tokens.
    """

    token_ids: np.ndarray  # int32 [tokens]
    segment_ids: np.ndarray  # int8 [tokens]
    offsets: np.ndarray  # int64 [examples + 1]
    # int32 [examples] (single label), float32 [examples] (regression), float32 [examples, labels]
    # of 0 and 1 (multi-label), or for a `TokenTask` a `Passage` each, labelled or not
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None  # float32 [examples]; multiplies each example's loss
    targets: np.ndarray | None = None  # int32 [tokens], for a `TokenTask`

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def truth(self) -> np.ndarray:
        """The labels, of examples that must have them."""
        assert self.labels is not None
        return self.labels

    def take(self, indices: np.ndarray) -> "Examples":
        starts, lengths = self.offsets[indices], self.lengths[indices]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        tokens = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        by_row = (None if part is None else part[indices] for part in (self.labels, self.weights))
        labels, weights = by_row
        targets = None if self.targets is None else self.targets[tokens]
        ids, segments = self.token_ids[tokens], self.segment_ids[tokens]
        return Examples(ids, segments, offsets, labels, weights, targets)

    def followed_by(self, other: "Examples") -> "Examples":
        """The tokens of both."""
        return Examples(
            np.concatenate([self.token_ids, other.token_ids]),
            np.concatenate([self.segment_ids, other.segment_ids]),
            np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]]),
            weights=None
            if self.weights is None
            else np.pad(self.weights, (0, len(other)), constant_values=1),
        )

    def in_windows(self, task: Task) -> tuple["Examples", np.ndarray]:
        """As the encoder is shown them, and where each one's begin there, with their end.

        The windows of a `TokenTask` become examples of their own.
        """
        if self.targets is None:
            return self, np.arange(len(self) + 1)
        return self.split(task.max_seq_length)

    def split(self, length: int) -> tuple["Examples", np.ndarray]:
        """Cut into windows of `length` tokens. Also each example's first window, and their
        number."""
        counts = -(-self.lengths // length)
        firsts = np.concatenate([[0], np.cumsum(counts)])
        numbers = np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)
        starts = np.repeat(self.offsets[:-1], counts) + numbers * length
        return replace(self, offsets=np.append(starts, self.offsets[-1]), labels=None), firsts


@dataclass(frozen=True)
class JobData:
    """Everything that one job reads. A split that its mode does not need is absent."""

    task: Task
    train: Examples | None = None
    # By key in metrics.json: "eval" first; MNLI adds "eval_mismatched".
    evals: dict[str, Examples] = field(default_factory=dict)
    test: Examples | None = None
    tuning: Examples | None = None  # held out of training, to choose the model and thresholds
    unlabelled: Examples | None = None
    teacher: str | None = None  # its fingerprint
    soft_targets: np.ndarray | None = (
        None  # what it makes of `training_examples`, as `PooledTask.soft_labels`
    )
    rows: dict[str, TextRows] = field(default_factory=dict)  # of the splits whose texts are kept
    recipe: str = "classic"
    findings: tuple[Finding, ...] = ()
    # For a job that trains on from another: see `kjbert.data.replay.old_classes`.
    keeps_classes: bool = False
    replayed: int = 0  # the last rows of `train`, which are the other job's
    replay_is_sample: bool = False  # whether that job had many more
    old_eval: Examples | None = None  # the other job's validation rows
    history: RowHistory = field(default_factory=RowHistory)  # of the starting model and the teacher
    split_by_history: bool = False  # whether that decided which rows were held out

    @property
    def probes(self) -> bool:
        """Whether the head is fitted before the first step."""
        return self.recipe == "auto" and self.task.linear_task is not None

    @cached_property
    def training_examples(self) -> Examples:
        """What the steps draw their batches from."""
        assert self.train is not None
        shown = self.train.in_windows(self.task)[0]
        shown = shown.followed_by(self.unlabelled) if self.unlabelled else shown
        return shown if self.soft_targets is None else replace(shown, labels=self.soft_targets)

    @property
    def splits(self) -> dict[str, Examples]:
        """Those that are there, by the keys of `evals` and the names of the other fields."""
        every = {"train": self.train, **self.evals, "test": self.test, "tuning": self.tuning}
        every |= {"unlabelled": self.unlabelled, "old_eval": self.old_eval}
        return {key: found for key, found in every.items() if found is not None}

    def scores(self, outcomes: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
        """Of each validation set."""
        return {n: self.task.score(outcomes[n], e.truth, e.weights) for n, e in self.evals.items()}

    def with_splits(self, splits: Mapping[str, Examples]) -> "JobData":
        evals = {key: found for key, found in splits.items() if key.startswith("eval")}
        names = "train", "test", "tuning", "unlabelled", "old_eval"
        others: dict[str, Any] = {name: splits.get(name) for name in names}
        return replace(self, evals=evals, **others)
