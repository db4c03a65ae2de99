"""The losses that train a sentence encoder, with their gradients for a whole batch's vectors.

They use `einsum` and not BLAS, whose threads would compete with the step's and could change a bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SCALE = 20.0  # multiplies the cosines, as in sentence-transformers
_ROWS_AT_A_TIME = 256  # This keeps the matrix of similarities small, whatever the batch's size.


class BatchPairs(NamedTuple):
    """How the texts of a batch belong together. Each text is given by its row among the vectors."""

    queries: np.ndarray  # [rows]
    documents: np.ndarray  # [documents]: every positive and negative once
    positives: np.ndarray  # [rows]: each query's own document, as an index into `documents`
    # For each row, indices into `documents` of those that are not its negatives.
    masked: Sequence[Sequence[int]]
    scores: np.ndarray | None = None  # [rows]: how similar each pair is, if the data says so


def batch_loss(
    vectors: np.ndarray, pairs: BatchPairs, widths: Sequence[int]
) -> tuple[float, np.ndarray]:
    """Return the loss of a batch's `vectors` [texts, width], and its gradient for them.

    The loss is CoSENT if the pairs have scores, and otherwise that of in-batch negatives. It is
    summed over the vectors' first `widths` numbers, which is the Matryoshka loss.
    """
    loss_of = _in_batch_negatives if pairs.scores is None else _cosent
    total, gradient = 0.0, np.zeros_like(vectors)
    for width in widths:
        norms = np.maximum(np.linalg.norm(vectors[:, :width], axis=1, keepdims=True), 1e-12)
        units = vectors[:, :width] / norms
        loss, d_units = loss_of(units, pairs)
        gradient[:, :width] += (d_units - units * (d_units * units).sum(1, keepdims=True)) / norms
        total += loss
    return total, gradient


def _in_batch_negatives(units: np.ndarray, pairs: BatchPairs) -> tuple[float, np.ndarray]:
    """The cross-entropy of picking each query's positive among all of the batch's documents."""
    count, documents = len(pairs.queries), units[pairs.documents]
    loss, gradient = 0.0, np.zeros_like(units)
    for start in range(0, count, _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        queries = units[pairs.queries[part]]
        logits = SCALE * np.einsum("qw,dw->qd", queries, documents)
        for row, masked in zip(logits, pairs.masked[part], strict=True):
            row[list(masked)] = -np.inf
        own = np.arange(len(queries)), pairs.positives[part]
        d_logits = np.exp(logits)  # No logit exceeds SCALE.
        sums = d_logits.sum(1, keepdims=True)
        loss += float((np.log(sums[:, 0]) - logits[own]).sum(dtype=float)) / count
        d_logits /= sums
        d_logits[own] -= 1
        d_logits *= SCALE / count
        gradient[pairs.queries[part]] += np.einsum("qd,dw->qw", d_logits, documents)
        gradient[pairs.documents] += np.einsum("qd,qw->dw", d_logits, queries)
    return loss, gradient


def _cosent(units: np.ndarray, pairs: BatchPairs) -> tuple[float, np.ndarray]:
    """ln(1 + Σ exp(SCALE (cosine of k - cosine of m))), where pair k has a lower score than m."""
    assert pairs.scores is not None
    partners = pairs.documents[pairs.positives]
    first, second = units[pairs.queries], units[partners]
    rising = np.exp(SCALE * (first * second).sum(1, dtype=float))
    # Each term is a product of one factor for each pair, so sums by score replace the matrix.
    _, level = np.unique(pairs.scores, return_inverse=True)
    below = np.cumsum([0, *np.bincount(level, rising)])[level]
    above = np.cumsum([0, *np.bincount(level, 1 / rising)[::-1]])[::-1][level + 1]
    total = 1 + (below / rising).sum()
    d_cosines = (SCALE / total * (rising * above - below / rising)).astype(units.dtype)[:, None]
    gradient = np.zeros_like(units)
    np.add.at(gradient, pairs.queries, d_cosines * second)
    np.add.at(gradient, partners, d_cosines * first)
    return float(np.log(total)), gradient
