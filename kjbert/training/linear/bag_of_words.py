"""The baseline: a linear model on the TF-IDF of words, word pairs and character n-grams.

It may take only a few seconds. So the n-grams are found once for each distinct word, and the model
is fitted by a few passes of Adagrad.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, pairwise

import numpy as np
from scipy import sparse

from kjbert.data.examples import Examples
from kjbert.tasks import PooledTask

Texts = Sequence[tuple[str, ...]]

_WORD = re.compile(r"\w+|[^\w\s]")
_NGRAMS, _LONGEST_WORD = (3, 4), 100
_MAX_WEIGHTS = 20_000_000
_BATCH, _PASSES, _MIN_STEPS, _RATE = 128, 4, 100, 1.0
_SIMILARITY = 4.0  # scales a pair's cosine, so that it counts beside thousands of other features


class BagOfWords:
    """A model that is fitted on `texts` and the labels of `examples`, to predict the `others`."""

    def __init__(self, task: PooledTask, texts: Texts, examples: Examples, others: Iterable[Texts]):
        parts = [texts, *others]
        features = _features([row for part in parts for row in part], len(texts), task.num_outputs)
        ends = np.cumsum([len(part) for part in parts])
        self._others = [features[start:end] for start, end in pairwise(ends)]
        self._centre, self._unit = scale = task.target_scale(examples.truth)
        labels = examples.truth if scale == (0, 1) else (examples.truth - scale[0]) / scale[1]
        self.bias = task.constant_logits(labels).astype(np.float32)
        self._kernel = np.zeros((features.shape[1], task.num_outputs), np.float32)
        self._fit(task, features[: len(texts)], labels, examples.weights)

    def logits(self, other: int, rows: slice = slice(None)) -> np.ndarray:
        """Return the logits [rows, outputs] of some `rows` of the set `others[other]`."""
        return (self._others[other][rows] @ self._kernel + self.bias) * self._unit + self._centre

    def _fit(
        self,
        task: PooledTask,
        features: sparse.csr_array,
        labels: np.ndarray,
        weights: np.ndarray | None,
    ) -> None:
        rng, squares = np.random.default_rng(0), np.full(len(self._kernel), 1e-12, np.float32)
        size = int(np.clip(_PASSES * len(labels) // _MIN_STEPS, 1, _BATCH))
        batches = []
        for rows in np.array_split(rng.permutation(len(labels)), -(-len(labels) // size)):
            x = features[rows]
            used = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]))
            batches.append((rows, used, x[:, used]))
        # A regression gets a lower rate, since the gradient of squared error has no bound.
        rate = _RATE if task.labels else _RATE / 10
        for number in np.concatenate([rng.permutation(len(batches)) for _ in range(_PASSES)]):
            rows, used, x = batches[number]
            kernel = self._kernel[used]
            slopes = task.loss_gradients(labels[rows], x @ kernel + self.bias).astype(np.float32)
            gradient = x.T @ (slopes if weights is None else slopes * weights[rows, None])
            squares[used] += np.einsum("ij,ij->i", gradient, gradient)
            gradient *= (rate / np.sqrt(squares[used]))[:, None]
            self._kernel[used] = kernel - gradient


def _features(rows: Texts, train_rows: int, outputs: int) -> sparse.csr_array:
    """Return each row's features. Those of a pair are each text's, and their cosine.

    The document frequencies come from the first `train_rows` rows.
    """
    width = max(map(len, rows))
    texts = ["".join(row[place : place + 1]) for place in range(width) for row in rows]
    is_train = np.tile(np.arange(len(rows)) < train_rows, width)
    blocks = _counts(texts)
    limit = _MAX_WEIGHTS // (outputs * width * len(blocks))
    features = sparse.hstack([_tf_idf(block, is_train, limit) for block in blocks], format="csr")
    if width == 1:
        return features
    first, second = features[: len(rows)], features[len(rows) :]
    cosines = (first * second).sum(1)[:, None] / len(blocks)
    centred = (
        _SIMILARITY * (cosines - cosines[:train_rows].mean()) / (cosines[:train_rows].std() or 1)
    )
    return sparse.hstack([first / 2, second / 2, sparse.csr_array(centred / 8)], format="csr")


def _counts(texts: list[str]) -> list[sparse.csr_array]:
    """Return two count matrices with a row a text: words and word pairs, and character n-grams."""
    vocabulary, words = _numbered(_WORD.findall(text.lower()) for text in texts)
    _, grams = _numbered(
        [word[i : i + n] for n in _NGRAMS for i in range(len(word) - n + 1)]
        for word in (f" {word[:_LONGEST_WORD]} " for word in vocabulary)
    )
    ids = words.indices.astype(np.int64)
    following = np.append(ids[1:], 0)[: len(ids)] + 1
    following[words.indptr[1:][np.diff(words.indptr) > 0] - 1] = 0  # at the end of a text
    distinct, pairs = np.unique(ids * (len(vocabulary) + 1) + following, return_inverse=True)
    both = sparse.csr_array((words.data, pairs, words.indptr), (len(texts), len(distinct) + 1))
    return [sparse.hstack([words, both], format="csr"), words @ grams]


def _numbered(lists: Iterable[list[str]]) -> tuple[list[str], sparse.csr_array]:
    """Return the distinct items, and a matrix whose rows have a 1 for each item, in order."""
    numbers = defaultdict[str, int](count().__next__)
    ids, ends = list[int](), [0]
    for items in lists:
        ids += map(numbers.__getitem__, items)
        ends.append(len(ids))
    if not numbers:
        return [""], sparse.csr_array((len(ends) - 1, 1), dtype=np.float32)
    ones = np.ones(len(ids), np.float32)
    return list(numbers), sparse.csr_array((ones, ids, ends), (len(ends) - 1, len(numbers)))


def _tf_idf(counts: sparse.csr_array, is_train: np.ndarray, limit: int) -> sparse.csr_array:
    """Return unit-length TF-IDF rows, for up to `limit` columns that two training rows have."""
    counts = counts.tocsc().tocsr()  # sorts, far faster than `sort_indices` does
    counts.sum_duplicates()
    rows = np.bincount(counts[is_train].indices, minlength=counts.shape[1])
    kept = np.sort(np.argsort(-rows, kind="stable")[: np.clip((rows > 1).sum(), 1, limit)])
    x = counts[:, kept]
    idf = np.log((1 + is_train.sum()) / (1 + rows[kept])).astype(np.float32) + 1
    x.data = (1 + np.log(x.data)) * idf[x.indices]
    x.data /= np.repeat(np.sqrt((x * x).sum(1)), np.diff(x.indptr))
    return x
