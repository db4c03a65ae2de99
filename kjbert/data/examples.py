"""The types that every reader yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kjbert.tasks import Task


@dataclass(frozen=True)
class Examples:
    """Tokenized examples, end to end and without padding.

    Example i is `token_ids[offsets[i]:offsets[i + 1]]`, from [CLS] to its last [SEP].
    """

    token_ids: np.ndarray  # int32 [tokens]
    segment_ids: np.ndarray  # int8 [tokens]
    offsets: np.ndarray  # int64 [examples + 1]
    # int32 [examples] (single label), float32 [examples] (regression), or
    # float32 [examples, labels] of 0 and 1 (multi-label)
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None  # float32 [examples]; multiplies each example's loss

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)


@dataclass(frozen=True)
class JobData:
    """Everything that one job reads. A split that its mode does not need is absent."""

    task: Task
    train: Examples | None = None
    # By key in metrics.json: "eval" first; MNLI adds "eval_mismatched".
    evals: dict[str, Examples] = field(default_factory=dict)
    test: Examples | None = None
    # The one or two texts of each example in evals["eval"], where the data came as text.
    eval_texts: Sequence[tuple[str, ...]] | None = None

    @classmethod
    def of(
        cls, task: Task, splits: Mapping[str, Examples], texts: Sequence[tuple[str, ...]] | None
    ) -> "JobData":
        evals = {key: found for key, found in splits.items() if key not in ("train", "test")}
        return cls(task, splits.get("train"), evals, splits.get("test"), texts)

    @property
    def splits(self) -> dict[str, Examples]:
        """Those that are there, by the keys "train", those of `evals`, and "test"."""
        every = {"train": self.train, **self.evals, "test": self.test}
        return {key: found for key, found in every.items() if found is not None}
