"""`Examples`, the tokenized form of any data, and `JobData`, which holds all of a job's splits."""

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
    """Tokenized examples, concatenated without padding.

    Example i is `token_ids[offsets[i]:offsets[i + 1]]`, from [CLS] to its last [SEP]. An example
    that is read in windows has several such sequences, all but the last of `max_seq_length` tokens.
    """

    token_ids: np.ndarray  # int32 [tokens]
    segment_ids: np.ndarray  # int8 [tokens]
    offsets: np.ndarray  # int64 [examples + 1]
    # int32 [examples] (single label), float32 [examples] (regression), float32 [examples, labels]
    # of 0 and 1 (multi-label), or for a `TokenTask` a `Passage` each, labelled or not
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None  # float32 [examples]; multiplies each example's loss
    targets: np.ndarray | None = None  # int32 [tokens], for a `TokenTask`
    # int32 [examples]: how many tokens at the start a sentence encoder leaves out of its pooling
    prompt_lengths: np.ndarray | None = None
    # Where the examples are queries, with a `Query` each as labels: the texts that the model reads
    # to rank documents for them. That is the corpus for an encoder, and pairs for a reranker.
    documents: "Examples | None" = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.diff(self.offsets)

    @property
    def truth(self) -> np.ndarray:
        """The labels, for callers that know the examples to be labelled."""
        assert self.labels is not None
        return self.labels

    def take(self, indices: np.ndarray) -> "Examples":
        """Return the examples at `indices`, in that order."""
        starts, lengths = self.offsets[indices], self.lengths[indices]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        tokens = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        labels = None if self.labels is None else self.labels[indices]
        weights = None if self.weights is None else self.weights[indices]
        targets = None if self.targets is None else self.targets[tokens]
        ids, segments = self.token_ids[tokens], self.segment_ids[tokens]
        prompts = None if self.prompt_lengths is None else self.prompt_lengths[indices]
        return Examples(ids, segments, offsets, labels, weights, targets, prompts, self.documents)

    def followed_by(self, other: "Examples") -> "Examples":
        """Append the tokens of `other`, whose examples get the weight 1. Labels are dropped."""
        ids = np.concatenate([self.token_ids, other.token_ids])
        segments = np.concatenate([self.segment_ids, other.segment_ids])
        offsets = np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]])
        weights = self.weights
        if weights is not None:
            weights = np.pad(weights, (0, len(other)), constant_values=1)
        prompts = None
        if self.prompt_lengths is not None or other.prompt_lengths is not None:
            prompts = np.concatenate([self._prompt_lengths(), other._prompt_lengths()])
        return Examples(ids, segments, offsets, weights=weights, prompt_lengths=prompts)

    def _prompt_lengths(self) -> np.ndarray:
        return np.zeros(len(self), np.int32) if self.prompt_lengths is None else self.prompt_lengths

    def in_windows(self, task: Task) -> tuple["Examples", np.ndarray]:
        """Like `split` for a token-level task. For any other, each example stays whole."""
        if self.targets is None:
            return self, np.arange(len(self) + 1)
        return self.split(task.max_seq_length)

    def split(self, length: int) -> tuple["Examples", np.ndarray]:
        """Make an unlabelled example of each window of `length` tokens.

        Also return the index of each example's first window, followed by the number of windows.
        """
        counts = -(-self.lengths // length)
        first_windows = np.concatenate([[0], np.cumsum(counts)])
        numbers = np.arange(first_windows[-1]) - np.repeat(first_windows[:-1], counts)
        starts = np.repeat(self.offsets[:-1], counts) + numbers * length
        return replace(
            self, offsets=np.append(starts, self.offsets[-1]), labels=None
        ), first_windows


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
    teacher: str | None = None  # the teacher model's fingerprint
    soft_targets: np.ndarray | None = None  # the teacher's targets for `training_examples`
    before: np.ndarray | None = None  # in a search job, the starting model's outcomes on "eval"
    rows: dict[str, TextRows] = field(default_factory=dict)  # by split, where the texts are kept
    name: str = ""  # of the training data or else the first split, as messages give it
    recipe: str = "classic"
    findings: tuple[Finding, ...] = ()
    # For a job that trains on from another: see `kjbert.data.replay.old_classes`.
    keeps_classes: bool = False
    replayed: int = 0  # how many rows at the end of `train` are the other job's
    replay_is_sample: bool = False  # whether that job had many more rows
    old_eval: Examples | None = None  # the other job's validation rows
    history: RowHistory = field(default_factory=RowHistory)  # of the starting model and the teacher
    split_by_history: bool = False  # whether `history` decided which rows were held out
    holds_out: bool = False  # whether the validation rows come from the training file
    has_few_rows: bool = False  # see `holdout.are_few`
    num_folds: int = 0  # if --recipe=auto has chosen to cross-validate
    num_unlabelled: int = 0  # rows of the training file. `rows["to_label"]` has a sample of them.
    tuning_only_calibrates: bool = False  # whether `tuning` is too small to choose a model

    @property
    def probes(self) -> bool:
        """Whether the head is fitted before the first step."""
        return self.recipe == "auto" and self.task.linear_task is not None

    @cached_property
    def training_examples(self) -> Examples:
        """The examples that batches are drawn from: windows, unlabelled rows and soft targets."""
        assert self.train is not None
        if self.train.documents is not None:
            texts = self.train.followed_by(self.train.documents.take(self.training_documents))
            return replace(texts, labels=np.zeros(len(texts), np.int32))
        pool = self.train.in_windows(self.task)[0]
        pool = pool.followed_by(self.unlabelled) if self.unlabelled else pool
        return pool if self.soft_targets is None else replace(pool, labels=self.soft_targets)

    @cached_property
    def training_documents(self) -> np.ndarray:
        """The indices of the documents that follow an encoder's queries in `training_examples`."""
        assert self.train is not None
        used = (i for row in self.train.truth for i in (row.paired, *row.negatives, *row.mined))
        return np.unique(np.fromiter(used, int))

    @property
    def epoch_size(self) -> int:
        """How many items an epoch has: the training examples, or an encoder's rows of several."""
        return len(self.train or ()) if self.task.couples_examples else len(self.training_examples)

    @property
    def all_examples(self) -> list[Examples]:
        """Everything that the model may be run on: the splits, and their documents."""
        splits = self.splits.values()
        return [*splits, *(split.documents for split in splits if split.documents)]

    @property
    def splits(self) -> dict[str, Examples]:
        """The splits that are present, by the keys of `evals` and the names of the other fields."""
        every = {"train": self.train, **self.evals, "test": self.test, "tuning": self.tuning}
        every |= {"unlabelled": self.unlabelled, "old_eval": self.old_eval}
        return {key: examples for key, examples in every.items() if examples is not None}

    def scores(self, outcomes: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
        """Return the metrics of each validation set, given the model's `outcomes` on it."""
        return {n: self.task.score(outcomes[n], e.truth, e.weights) for n, e in self.evals.items()}

    def with_splits(self, splits: Mapping[str, Examples]) -> "JobData":
        """Return a copy that has exactly these splits, which are keyed as in `splits`."""
        evals = {key: examples for key, examples in splits.items() if key.startswith("eval")}
        names = "train", "test", "tuning", "unlabelled", "old_eval"
        others: dict[str, Any] = {name: splits.get(name) for name in names}
        return replace(self, evals=evals, **others)
