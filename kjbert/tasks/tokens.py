"""The base of the tasks whose head reads single tokens.

An example is one row of the data, split into as many windows as it needs. Training steps and
scorers see only the windows. Labels are an object array of `Passage`. Logits are an object array
too, which holds [selected positions, outputs] for each example.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from kjbert.errors import FlagName, InputError
from kjbert.tasks.task import LOSS, Task, finite
from kjbert.tasks.task import UNREAD as UNREAD

Window = tuple[np.ndarray, np.ndarray]  # token ids, and a target for each

COUNTED = 2  # the column of outcomes that counts the positions in the example's summed loss


@dataclass(frozen=True, eq=False)
class Passage:
    """The text and the annotations of one example, which decoding and scoring its logits need."""

    # The model's inputs for predicting and scoring, where they differ from those for training.
    # They may have any length up to `max_seq_length`, and they read the same tokens in order.
    inference_windows: Sequence[Window] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def truth(self) -> Any:
        """The example's label in values that JSON can hold, or None if it has no label."""


class TaskTokenizer(Protocol):
    """What a task needs from a tokenizer. Token ids are int32 arrays."""

    start: np.ndarray  # a window is `start a end`, or `start a between b end`
    between: np.ndarray
    end: np.ndarray
    second_segment: int  # the segment id of `b end`

    def of_text(self, text: str) -> np.ndarray:
        """Return the ids of a text, without special tokens."""

    def of_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and the index of each word's first token. No word has none."""

    def with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and each token's range of characters as [tokens, 2]."""


class WindowedExample(NamedTuple):
    """One example, split into windows. All but the last have `max_seq_length` tokens."""

    windows: list[Window]
    passage: Passage
    second_text: int = 0  # the position at which a second text begins in every window


class TokenTask(Task):
    """A task that has a target for each token, and splits long texts into windows itself."""

    head, fewest_labels, fits_length, selected_share = "tokens", 0, False, 1.0
    per_token = True

    @classmethod
    def of_data(cls, passages: Sequence[Any], tokens: Sequence[str], **fields: Any) -> Self:
        """Return the task for these training rows. `tokens` is the tokenizer's vocabulary."""
        return cls(**fields)

    @abstractmethod
    def to_windows(
        self, tokenizer: TaskTokenizer, texts: tuple[str, ...], passage: Any
    ) -> WindowedExample:
        """Tokenize one row into windows with targets. `passage` is None for a bare text."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), int)

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        outcomes = np.zeros((len(labels), self._columns))
        for row, passage, example_logits in zip(outcomes, labels, logits, strict=True):
            is_finite = np.isfinite(example_logits).all()
            values = self._outcome(passage, finite(example_logits)) if is_finite else [np.nan]
            row[: len(values)] = values
        return outcomes

    def score(
        self, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        sums = outcomes.sum(0)
        scores = {"loss": finite(sums[LOSS]) / max(sums[COUNTED], 1)}
        scores |= self._measure(sums, len(labels))
        return {"examples": len(labels), **{n: float(scores[n]) for n in self.metric_names}}

    @property
    @abstractmethod
    def _columns(self) -> int:
        """The number of columns that the outcomes have."""

    @abstractmethod
    def _outcome(self, passage: Any, logits: np.ndarray) -> Sequence[float]:
        """Return one example's summed loss, confidence, `COUNTED`, and any further columns."""

    @abstractmethod
    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        """Return the metrics other than the loss, from the outcomes summed over the examples."""

    def _room(self, *others: np.ndarray) -> int:
        """Return how many tokens of text fit in a window beside the tokens of `others`."""
        room = self.max_seq_length - sum(map(len, others))
        if room < 1:
            raise InputError(
                FlagName("max_seq_length"), f"={self.max_seq_length} leaves no room. Raise it."
            )
        return room


def window_starts(length: int, room: int, step: int) -> range:
    """Return the first token of each window of `room` tokens, at most `step` apart."""
    return range(0, max(length - room, 0) + min(step, room), min(step, room))


def best_windows(length: int, room: int, starts: range) -> np.ndarray:
    """Return for each token the window with most context around it, as run_squad.py does."""
    best, best_context = np.zeros(length, int), np.full(length, -1.0)
    for number, start in enumerate(starts if len(starts) > 1 else ()):
        size = min(room, length - start)
        context = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.01 * size
        better = start + np.flatnonzero(context > best_context[start : start + size])
        best[better], best_context[better] = number, context[better - start]
    return best


def object_array(items: Iterable[Any]) -> np.ndarray:
    """Return a one-dimensional array of Python objects, even if they are sequences."""
    return np.fromiter(items, object)
