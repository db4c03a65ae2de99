"""Where a model goes wrong on a validation set, in the terms that a report draws."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MOST_MISTAKES = 20


class Tallies(NamedTuple):
    """Examples for each label name."""

    hits: np.ndarray
    claimed: np.ndarray
    actual: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / np.maximum(self.claimed + self.actual, 1)

    @property
    def macro_f1(self) -> float:
        """Over the labels that occur or are predicted: the others have no F1."""
        return self.f1.sum() / max(np.count_nonzero(self.claimed + self.actual), 1)


class Marked(NamedTuple):
    """A text in parts, each with what it is marked as, or with an empty mark."""

    parts: list[tuple[str, str]]


@dataclass(frozen=True)
class Review:
    """A task fills in the parts that apply to it."""

    worst: np.ndarray  # all examples with a mistake, the gravest first
    columns: dict[
        str, list[Any]
    ]  # by heading, a text, `Marked` or number for the first `MOST_MISTAKES`
    digits: int = 3  # of those numbers
    right: np.ndarray | None = None  # for each example, where an answer is right or wrong
    tallies: Tallies | None = None
    classes: np.ndarray | None = None  # each example's predicted one, for a confusion matrix
    values: np.ndarray | None = None  # each example's predicted one, to plot against the true
    kinds: tuple[str, ...] = ()  # of entities, if the tallies count those and not the labels


def largest(values: np.ndarray, most: int | None = None) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:most]
