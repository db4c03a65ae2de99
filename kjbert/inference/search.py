"""Finds the best documents of a corpus for each query, by exact search and optional reranking."""

import logging
import time
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from kjbert.data.corpus import Corpus
from kjbert.errors import FlagName, InputError
from kjbert.inference.embedding import Embedder
from kjbert.inference.predictor import Predictor
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.task import finite, rounded

log = logging.getLogger(__name__)

RERANK_DEPTH = 30
_TEXTS_AT_A_TIME = 512
_PROGRESS_SECONDS = 30

Hit = dict[str, Any]  # a document's "rank", "id", "score" and "text", and its kept columns


def is_reranker(task: Task | None) -> bool:
    """Return whether a model of this task gives one score for a pair of texts."""
    return bool(task and task.score_activation and task.num_texts != 1)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Apply the logistic function, without overflow."""
    return np.exp(-np.logaddexp(0.0, -logits))


def check_encoder(task: Task | None) -> None:
    """Refuse to search with a model whose own head, of this `task`, is a reranker's."""
    if task and task.num_texts == 2 and is_reranker(task):
        raise InputError(
            "The model is a reranker, which has no vectors to search by. Search with a sentence "
            "encoder, and give this model as ",
            FlagName("reranker"),
            ".",
        )


def check_reranker(task: Task | None) -> None:
    """Refuse to rerank with a model whose trained head has this `task`, or None without one."""
    if not is_reranker(task):
        raise InputError(
            FlagName("reranker"),
            ": this model is no reranker, as it does not give one score for a pair of texts. Give "
            "one such as cross-encoder/ms-marco-MiniLM-L6-v2.",
        )


def check_options(top_k: int, rerank_depth: int | None, reranks: bool) -> None:
    """Refuse a search with these options."""
    if not (isinstance(top_k, Integral) and top_k >= 1):
        raise InputError(f"top_k={top_k!r}, but it must be a whole number, 1 or more.")
    if rerank_depth is None:
        return
    if not reranks:
        raise InputError(FlagName("rerank_depth"), " has no use without a reranker. Leave it out.")
    if not (isinstance(rerank_depth, Integral) and rerank_depth >= top_k):
        raise InputError(
            FlagName("rerank_depth"), f" must be a whole number, and at least top_k ({top_k})."
        )


class CorpusVectors:
    """A corpus with the vector of each of its documents, which the constructor computes."""

    def __init__(self, predictor: Predictor, task: Embedding, corpus: Corpus) -> None:
        self._corpus, self._encoder = corpus, task.encoder
        self._queries = Embedder(predictor, task, task.encoder.query_prompt)
        documents = Embedder(predictor, task, task.encoder.document_prompt)
        total, truncated, reported = len(corpus.texts), 0, time.monotonic()
        self._vectors = np.empty((total, task.encoder.dimensions), np.float32)
        for start in range(0, total, _TEXTS_AT_A_TIME):
            part = slice(start, start + _TEXTS_AT_A_TIME)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                log.info("Embedded %s of %s documents.", f"{start:,}", f"{total:,}")
                reported = time.monotonic()
            encoded = documents.tokenizer.encode((text,) for text in corpus.texts[part])
            self._vectors[part] = documents.vectors(encoded.examples)
            truncated += encoded.truncated
        documents.tokenizer.report_truncation(corpus.name, truncated, total)

    def search(
        self,
        queries: Sequence[str],
        top_k: int,
        reranker: Predictor | None = None,
        rerank_depth: int | None = None,
    ) -> Iterator[list[Hit]]:
        """Yield the `top_k` best documents for each query, best first.

        A `reranker` orders the best `rerank_depth` by their vectors again, and gives the scores.
        """
        depth = (rerank_depth or max(RERANK_DEPTH, top_k)) if reranker else top_k
        for start in range(0, len(queries), _TEXTS_AT_A_TIME):
            part = queries[start : start + _TEXTS_AT_A_TIME]
            vectors = self._queries.embed([(query,) for query in part])
            nearest = self._encoder.nearest(vectors, self._vectors, depth)
            for query, indices, scores in zip(part, *nearest, strict=True):
                if reranker:
                    indices, scores = self._reranked(reranker, query, indices)
                best = zip(indices[:top_k].tolist(), scores.tolist(), strict=False)
                yield [self._hit(rank, *each) for rank, each in enumerate(best, 1)]

    def _reranked(
        self, reranker: Predictor, query: str, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        pairs = reranker.encode([(query, self._corpus.texts[index]) for index in indices])
        logits = finite(reranker.logits(pairs.examples))[:, 0]
        order = np.argsort(-logits, kind="stable")  # A sigmoid could round two scores to one.
        scores = sigmoid(logits) if reranker.task.score_activation == "sigmoid" else logits
        return indices[order], scores[order]

    def _hit(self, rank: int, index: int, score: float) -> Hit:
        corpus = self._corpus
        hit = {"rank": rank, "id": corpus.ids[index], "score": rounded(score)}
        kept = {name: cells[index] for name, cells in corpus.kept.items()}
        return hit | {"text": corpus.texts[index]} | kept
