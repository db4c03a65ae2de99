"""A corpus of documents, and the queries that are judged against it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kjbert.extras import IMPORT_LOCK

# Scripts that are written without spaces are matched a character at a time.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"


@dataclass(frozen=True, eq=False)
class Corpus:
    """Documents in descending order of their ids. So a tie goes to the lower index in trec_eval."""

    ids: Sequence[str]
    texts: Sequence[str]
    keys: np.ndarray  # uint64: a hash of each text that ignores case and spaces

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def bm25(self) -> Callable[[str], np.ndarray]:
        """A function that returns every document's BM25 score for a query.

        It has the settings of Anserini, BEIR's baseline: English stop words and Porter's stems.
        """
        with IMPORT_LOCK:  # bm25s starts JAX, so it must wait until the devices are chosen
            import bm25s
            import Stemmer
        logging.getLogger("bm25s").setLevel(logging.WARNING)

        def words(texts: Sequence[str], **options: Any) -> Any:
            options |= {"token_pattern": _WORD, "stemmer": Stemmer.Stemmer("porter")}
            return bm25s.tokenize(list(texts), stopwords="en", show_progress=False, **options)

        documents, index = words(self.texts), bm25s.BM25(k1=0.9, b=0.4, method="lucene")
        if not any(documents.ids):
            return lambda query: np.zeros(len(self), np.float32)
        index.index(documents, show_progress=False)
        return lambda query: index.get_scores_from_ids(
            index.get_tokens_ids(words([query], return_ids=False)[0])
        )


@dataclass(frozen=True, eq=False)
class Query:
    """A query and what is known of its documents, which are given by their indices in `corpus`.

    It is the label of one example in a search task.
    """

    text: str
    corpus: Corpus
    relevant: Mapping[int, int]  # each relevant document's grade, from 1
    # Documents that count neither for it nor against it, such as a copy of the query itself.
    ignored: frozenset[int] = frozenset()
    candidates: tuple[int, ...] | None = None  # the documents to rank, ascending; None for all
    # The document that this row pairs it with: a positive in training, or one with a `score`.
    paired: int | None = None
    score: float | None = None  # how similar the pair is, from 0 to 1
    # For a reranker: where the pairs of this query and its `reranked` documents begin.
    first_pair: int = 0
    # For an encoder's training: a step draws `negatives_drawn` of the `negatives`.
    negatives: tuple[int, ...] = ()
    negatives_drawn: int = 0
    mined: tuple[int, ...] = ()  # hard negatives, of which a step draws --hard_negatives
    withheld: frozenset[int] = frozenset()  # the held-out queries' documents, which are not mined

    @property
    def truth(self) -> Any:
        """The judgments in values that JSON can hold, for a job's checksum of its data."""
        judged = sorted(self.relevant.items()), sorted(self.ignored), self.candidates
        return [*judged, self.paired, self.score, self.negatives]

    @property
    def reranked(self) -> tuple[int, ...]:
        """The documents that are scored for it if it has candidates: those, then `paired`."""
        return (*(self.candidates or ()), *([] if self.paired is None else [self.paired]))

    def best_of(self, scores: np.ndarray, depth: int) -> np.ndarray:
        """Given a score for each document of the corpus, return its `depth` best, best first."""
        if self.candidates is None:
            last = min(depth + len(self.ignored), len(scores))
            documents = np.flatnonzero(scores >= np.partition(scores, -last)[-last])
        else:
            documents = np.array(self.candidates, int)
        documents = documents[~np.isin(documents, list(self.ignored))]
        return documents[np.argsort(-scores[documents], kind="stable")[:depth]]

    def usable_negatives(self, documents: np.ndarray, count: int) -> list[int]:
        """Return the first `count` of `documents` that may be mined, and that are no copies."""
        keys, usable = self.corpus.keys, list[int]()
        taken = {int(keys[index]) for index in (*self.ignored, *self.negatives)}
        for index in documents.tolist():
            if len(usable) == count:
                break
            if (key := int(keys[index])) not in taken and index not in self.withheld:
                usable.append(index)
            taken.add(key)
        return usable
