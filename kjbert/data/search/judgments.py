"""Search data as it was read: queries, documents, and the judgments that connect them."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kjbert.data.rows import TextRows


@dataclass(frozen=True)
class JudgedQuery:
    """A query, its origin, and its documents by their ids."""

    text: str
    id: str
    file: str
    line: int
    grades: dict[str, int] = field(default_factory=dict)  # From 1 up, a document is relevant.
    pair: tuple[str, float] | None = None  # a row with a score: its document, and 0 to 1

    @property
    def own_documents(self) -> list[str]:
        """The documents that training would teach a model to connect with this query."""
        relevant = [id_ for id_, grade in self.grades.items() if grade > 0]
        return [*relevant, *(self.pair or ())[:1]]


@dataclass(frozen=True)
class SearchSet:
    """The queries of one split, and the documents that they are searched in."""

    name: str  # as messages give it
    queries: Sequence[JudgedQuery]
    documents: Mapping[str, str]  # each text, by its id. In a table the id is `text_ids`' hash.
    is_table: bool = True  # False for BEIR's layout, which has a corpus of its own
    lists_candidates: bool = False  # whether each query is searched only in its judged documents
    # Documents of the queries that were held out of this set, which training must not see.
    withheld: frozenset[str] = frozenset()

    @property
    def has_scores(self) -> bool:
        """Whether its rows are pairs with a score each."""
        return self.queries[0].pair is not None


def text_keys(texts: Iterable[str]) -> np.ndarray:
    """Return a uint64 hash of each text, which ignores case, spaces and Unicode's forms."""
    plain = ("".join(unicodedata.normalize("NFKC", text).split()) for text in texts)
    return TextRows([(text,) for text in plain]).keys


def text_ids(texts: Iterable[str]) -> list[str]:
    """Return ids that copies of a text share, and whose order says nothing about the texts."""
    return [f"{key:016x}" for key in text_keys(texts).tolist()]
