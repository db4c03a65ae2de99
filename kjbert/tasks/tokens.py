"""Tasks whose head reads single tokens.

An example is one row of the data, in as many windows as it needs. Steps and scorers see only the
windows. Labels are an array of `Passage`, and logits one of arrays [an example's picks, outputs].
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from kjbert.errors import InputError
from kjbert.tasks.task import LOSS, Task, finite
from kjbert.tasks.task import UNREAD as UNREAD

Window = tuple[np.ndarray, np.ndarray]  # token ids, and a target for each

COUNTED = 2  # the column of outcomes with the picks that share the example's loss


@dataclass(frozen=True, eq=False)
class Passage:
    """What the host needs of an example, to decode and judge its logits."""

    # The model's inputs for predicting and scoring, where they differ from those for training.
    # They may have any length up to `max_seq_length`, and they read the same tokens in order.
    inference_windows: Sequence[Window] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def truth(self) -> Any:
        """Its label, as JSON can hold it. None if it has none."""


class Pieces(Protocol):
    """A tokenizer. Ids are int32 arrays."""

    start: np.ndarray  # a window is `start a end`, or `start a between b end`
    between: np.ndarray
    end: np.ndarray
    second_segment: int  # of `b end`

    def of_text(self, text: str) -> np.ndarray: ...

    def of_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where each word's begin. Every word has at least one."""

    def with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and [tokens, 2]: the characters that each stands for."""


class Laid(NamedTuple):
    """An example. Each of its windows but the last has `max_seq_length` tokens."""

    windows: list[Window]
    passage: Passage
    second_text: int = 0  # where that begins in every window, if there is one


class TokenTask(Task):
    head, fewest_labels, fits_length, selected_share = "tokens", 0, False, 1.0
    per_token = True

    @property
    def window(self) -> None:
        return None

    @property
    def reads_in_windows(self) -> bool:
        return not self.redraws

    @classmethod
    def of_data(cls, passages: Sequence[Any], tokens: Sequence[str], **fields: Any) -> Self:
        """From the training rows, and the tokenizer's vocabulary."""
        return cls(**fields)

    @abstractmethod
    def lay(self, pieces: Pieces, texts: tuple[str, ...], passage: Any) -> Laid:
        """`passage` is None for a bare text."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), int)

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        found = np.zeros((len(labels), self._columns))
        for row, passage, own in zip(found, labels, logits, strict=True):
            values = self._outcome(passage, finite(own)) if np.isfinite(own).all() else [np.nan]
            row[: len(values)] = values
        return found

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
        """Of outcomes."""

    @abstractmethod
    def _outcome(self, passage: Any, logits: np.ndarray) -> Sequence[float]:
        """The summed loss, the confidence, `COUNTED`, and the task's own. Zeros fill it up."""

    @abstractmethod
    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        """From the sum of the outcomes."""

    def _room(self, *others: np.ndarray) -> int:
        """For a text's pieces in a window, beside the `others`."""
        room = self.max_seq_length - sum(map(len, others))
        if room < 1:
            raise InputError(f"--max_seq_length={self.max_seq_length} leaves no room. Raise it.")
        return room


def window_starts(pieces: int, room: int, step: int) -> range:
    return range(0, max(pieces - room, 0) + min(step, room), min(step, room))


def best_windows(pieces: int, room: int, starts: range) -> np.ndarray:
    """For each piece, the window that shows most on both sides of it, by Google's rule."""
    best, most = np.zeros(pieces, int), np.full(pieces, -1.0)
    for number, start in enumerate(starts if len(starts) > 1 else ()):
        size = min(room, pieces - start)
        context = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.01 * size
        better = start + np.flatnonzero(context > most[start : start + size])
        best[better], most[better] = number, context[better - start]
    return best


def object_array(items: Iterable[Any]) -> np.ndarray:
    return np.fromiter(items, object)
