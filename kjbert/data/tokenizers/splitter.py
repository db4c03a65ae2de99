"""What a kind of tokenizer provides: texts as token ids, and the marks that go around them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

# Ids travel as the bytes of int32 arrays, which join and slice far faster than lists.
ID_BYTES = 4


class Marks(NamedTuple):
    """A row is `start a end`, or `start a between b end`."""

    start: bytes
    between: bytes
    end: bytes
    second_segment: int  # of `b end`


class Splitter(Protocol):
    marks: Marks
    unknown: int  # the id of what the vocabulary cannot spell

    def split(self, texts: Iterable[str]) -> Iterator[bytes]:
        """The ids of each text. One that spells a mark is text like any other."""

    def with_spans(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        """The same ids, and the characters that each stands for."""
