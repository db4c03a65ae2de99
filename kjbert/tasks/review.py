"""Describes a model's mistakes on a validation set, for the report to draw."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MISTAKES_SHOWN = 20  # how many mistakes the report shows
CONFIDENCE_LEVELS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)  # the rows of its table of confidence


class ClassCounts(NamedTuple):
    """How often each class was predicted rightly, was predicted, and occurred. All [classes]."""

    true_positives: np.ndarray
    predicted: np.ndarray
    actual: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        """The F1 of each class. It is 0 for a class that neither occurs nor is predicted."""
        return 2 * self.true_positives / np.maximum(self.predicted + self.actual, 1)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that occur or are predicted. The others have no F1."""
        return self.f1.sum() / max(np.count_nonzero(self.predicted + self.actual), 1)


class HighlightedText(NamedTuple):
    """A text as pairs of a part and the name under which it is highlighted, or "" if it is not."""

    parts: list[tuple[str, str]]


@dataclass(frozen=True)
class Review:
    """A model's mistakes on one validation set. A task fills in the fields that apply to it."""

    worst: np.ndarray  # the indices of all examples with a mistake, the worst first
    columns: dict[str, list[Any]]  # the report's table of the first mistakes, by heading
    digits: int = 3  # the decimals of the numbers in that table
    title: str = ""  # of that table's section, in place of the usual one
    right: np.ndarray | None = None  # whether each example's answer is right; None in regression
    class_counts: ClassCounts | None = None
    classes: np.ndarray | None = None  # each example's predicted class, for a confusion matrix
    values: np.ndarray | None = None  # each example's predicted score, for a scatter plot
    kinds: tuple[str, ...] = ()  # the entity types, if `class_counts` counts entities
    # [levels, 2]: the wrong and the right entities from each of `CONFIDENCE_LEVELS` up to the next
    entities_by_level: np.ndarray | None = None


def top_indices(values: np.ndarray, limit: int | None = None) -> np.ndarray:
    """Return the indices of the `limit` largest values, the largest first and ties in order."""
    return np.argsort(-values, kind="stable")[:limit]
