"""Finds each query's documents with a sentence encoder, or reorders them with a reranker."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kjbert.data.examples import Examples
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search.corpus import Query
from kjbert.tasks.search.metrics import DEPTH
from kjbert.tasks.search.task import Results
from kjbert.tasks.sentence_encoder import SentenceEncoder
from kjbert.tasks.tokens import object_array

# Returns the model's logits [indices, outputs] for the examples at these indices, in that order.
Outputs = Callable[[Examples, np.ndarray], np.ndarray]

_QUERIES_AT_A_TIME = 512


def retrieve(
    task: Task, outputs: Outputs, queries: Examples, indices: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some of the `indices` of labelled `queries` at a time, with their `Results`."""
    documents = queries.documents
    assert documents is not None
    if isinstance(task, Embedding) and len(indices):
        corpus = _corpus_vectors(outputs, queries.truth[indices], documents)
    for start in range(0, len(indices), _QUERIES_AT_A_TIME):
        part = indices[start : start + _QUERIES_AT_A_TIME]
        labels = queries.truth[part]
        if isinstance(task, Embedding):
            found = _search(task, labels, outputs(queries, part), corpus)
        else:
            found = _rerank(outputs, labels, documents)
        yield part, object_array(found)


def _corpus_vectors(outputs: Outputs, queries: Sequence[Query], documents: Examples) -> np.ndarray:
    """Embed the documents that these queries are compared with. The others get zeros."""
    if any(query.candidates is None for query in queries):
        return outputs(documents, np.arange(len(documents)))
    needed = np.unique([index for query in queries for index in query.reranked])
    vectors = outputs(documents, needed)
    corpus = np.zeros((len(documents), vectors.shape[1]), vectors.dtype)
    corpus[needed] = vectors
    return corpus


def _search(
    task: Embedding, queries: Sequence[Query], vectors: np.ndarray, corpus: np.ndarray
) -> list[Results]:
    """Search with the whole vectors, and with them cut to each of the task's shorter widths."""
    if not (np.isfinite(vectors).all() and np.isfinite(corpus).all()):
        return [Results(np.zeros(0, int), np.zeros(0), np.nan)] * len(queries)
    encoder = task.encoder
    whole, *shortened = (
        _nearest(encoder, queries, *(encoder.finish(each[:, :width]) for each in (vectors, corpus)))
        for width in (None, *task.shorter_widths)
    )
    return [
        results._replace(shortened=tuple(others))
        for results, *others in zip(whole, *shortened, strict=True)
    ]


def _nearest(
    encoder: SentenceEncoder, queries: Sequence[Query], vectors: np.ndarray, corpus: np.ndarray
) -> Iterator[Results]:
    if any(query.candidates is None for query in queries):
        depth = DEPTH + max(len(query.ignored) for query in queries)
        found, found_scores = encoder.nearest(vectors, corpus, depth)
    for number, (query, vector) in enumerate(zip(queries, vectors[:, None], strict=True)):
        if query.candidates is None:
            kept = np.flatnonzero(~np.isin(found[number], list(query.ignored)))[:DEPTH]
            documents, scores = found[number, kept], found_scores[number, kept]
        else:
            candidates = np.array(query.candidates, int)
            (order,), (scores,) = encoder.nearest(vector, corpus[candidates], len(candidates))
            documents = candidates[order]
        pair = 0 if query.paired is None else encoder.similarities(vector, corpus[[query.paired]])
        yield Results(documents, scores, np.asarray(pair).item())


def _rerank(outputs: Outputs, queries: Sequence[Query], pairs: Examples) -> list[Results]:
    spans = [query.first_pair + np.arange(len(query.reranked)) for query in queries]
    logits = outputs(pairs, np.concatenate(spans))[:, 0].astype(float)
    found = []
    for query, own in zip(queries, np.split(logits, np.cumsum([*map(len, spans)])), strict=False):
        candidates = np.array(query.candidates, int)
        order = np.argsort(-own[: len(candidates)], kind="stable")
        found.append(Results(candidates[order], own[order], 0 if query.paired is None else own[-1]))
    return found
