"""A tagger's example: a text, where its words lie, and their tags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kjbert.tasks import entities
from kjbert.tasks.entities import Entity
from kjbert.tasks.sentences import WORDS, is_blank, line_starts, sentence_starts, word_spans
from kjbert.tasks.tokens import Passage


class Words(str):
    """A text that came as a list of words. They are joined by spaces."""

    words: Sequence[str]

    def __new__(cls, words: Sequence[str]) -> Self:
        text = super().__new__(cls, " ".join(words))
        text.words = words
        return text

    def __getnewargs__(self) -> Any:
        return (self.words,)


@dataclass(frozen=True, eq=False)
class Sentence(Passage):
    """A text that is split into words, with their tags if they are known."""

    text: str
    spans: np.ndarray  # [words, 2]: each word's characters
    tags: tuple[str, ...] | None = None
    split_by: str = "treebank"  # the key of `WORDS` that finds such words

    @classmethod
    def of_text(cls, text: str, split_by: str, keep_invisible: bool = False) -> Self:
        """Split a text by the pattern `WORDS[split_by]`, unless it came as `Words`.

        Blanks and invisible characters are no words, unless a job of kjbert 0.1 must keep them.
        """
        if isinstance(text, Words):
            sizes = np.fromiter(map(len, text.words), np.int32, len(text.words))
            ends = np.cumsum(sizes + 1, dtype=np.int32) - 1
            spans = np.column_stack([ends - sizes, ends])
            if not (keep_invisible or (text.isascii() and all(map(str.strip, text.words)))):
                spans = spans[[not is_blank(word) for word in text.words]]
            return cls(text, spans)
        if keep_invisible:
            words = [word.span() for word in WORDS[split_by].finditer(text)]
        else:
            words = word_spans(text, split_by)
        return cls(text, np.array(words, np.int32).reshape(-1, 2), None, split_by)

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans.tolist()]

    @property
    def truth(self) -> Any:
        return self.tags

    def characters(self, entity: Entity) -> tuple[int, int]:
        """Return the range of characters that an entity covers."""
        return int(self.spans[entity.first, 0]), int(self.spans[entity.stop - 1, 1])

    def words_after(self, offsets: Sequence[int]) -> list[int]:
        """Return the distinct words that are the next after these offsets, but never word 0."""
        words = set(self.spans[:, 0].searchsorted(offsets).tolist()) if offsets else set()
        return sorted(words - {0, len(self.spans)})

    def segment_starts(self, at_line_breaks: bool) -> list[int]:
        """Return the first word of each sentence but the first, and optionally of each line."""
        lines = line_starts(self.text) if at_line_breaks else []
        return self.words_after(lines + sentence_starts(self.text))

    def has_entity_across_lines(self) -> bool:
        """Whether one of the true entities has words on both sides of a line break."""
        starts = set(self.words_after(line_starts(self.text)))
        true = entities.entities_of(self.tags or ()) if starts else ()
        return any(starts.intersection(range(e.first + 1, e.stop)) for e in true)
