"""Tagging where some rows were not annotated for every type of entity.

That happens when rows from several jobs are trained on together. In such a row, a word tagged O
may be outside any entity, or in an entity of a type that nobody looked for.
"""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from kjbert.tasks.entities import OUTSIDE, parsed
from kjbert.tasks.tagged_text import Sentence
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.task import UNANNOTATED_WEIGHT, Array, log_softmax


@dataclass(frozen=True, eq=False)
class PartlyTaggedSentence(Sentence):
    """A sentence that was annotated for only some of the entity types."""

    unannotated: tuple[str, ...] = ()  # the types that may hide under its O


@dataclass(frozen=True)
class PartlyTagged(Tagging):
    """A tagger while it trains on such rows. It is stored as a plain `Tagging`.

    In training, the target `len(labels) + k` stands for "O, or any type of `unannotated[k]`".
    """

    unannotated: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, task: Tagging, sentences: Sequence[Sentence]) -> Self:
        """Return the task for training on these sentences."""
        sets = dict.fromkeys(filter(None, map(unannotated_in, sentences)))
        return cls(**asdict(task), unannotated=tuple(sets))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "unannotated"}

    def training_targets(
        self, targets: np.ndarray, sentences: Sequence[Sentence], lengths: np.ndarray
    ) -> np.ndarray:
        """Return the sentences' targets [tokens], where each O says which types it may hide."""
        codes = {types: len(self.labels) + k for k, types in enumerate(self.unannotated)}
        by_sentence = [codes.get(unannotated_in(each), self._outside) for each in sentences]
        by_token = np.repeat(np.array(by_sentence, np.int32), lengths)
        return np.where(targets == self._outside, by_token, targets)

    def losses(self, labels: Array, logits: Array) -> Array:
        """Where an O may hide other types, mostly use their summed probability and that of O."""
        xp, size = logits.__array_namespace__(), len(self.labels)
        is_open = labels >= size
        plain = super().losses(xp.where(is_open, self._outside, labels), logits)
        allowed = np.array([self._allowed(types) for types in self.unannotated], np.float32)
        codes = (labels[:, None] == size + np.arange(len(allowed))).astype(np.float32)
        either = (xp.exp(log_softmax(logits)) * (codes @ allowed.reshape(-1, size))).sum(-1)
        mixed = UNANNOTATED_WEIGHT * plain - (1 - UNANNOTATED_WEIGHT) * xp.log(either + 1e-12)
        return xp.where(is_open, mixed, plain)

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1) == np.where(labels >= len(self.labels), self._outside, labels)

    def _outcome(self, passage: Sentence, logits: np.ndarray) -> Sequence[float]:
        """An entity of a type that the row was not annotated for counts as O."""
        if types := unannotated_in(passage):
            allowed = self._allowed(types)
            either = np.logaddexp.reduce(logits[:, allowed], axis=1)
            logits = np.where(allowed, -1e4, logits)
            logits[:, self._outside] = either
        return super()._outcome(passage, logits)

    @functools.cached_property
    def _outside(self) -> int:
        return self.labels.index(OUTSIDE)

    def _allowed(self, types: tuple[str, ...]) -> np.ndarray:
        """Return a mask [labels] of O and the tags of these types."""
        return np.array([tag == OUTSIDE or parsed(tag)[1] in types for tag in self.labels])


def unannotated_in(sentence: Sentence) -> tuple[str, ...]:
    """Return the types of entity that the sentence was not annotated for."""
    return sentence.unannotated if isinstance(sentence, PartlyTaggedSentence) else ()
