"""Tells how unlike a classifier's training rows a text is.

A text's *similarity* is the cosine between its vector and the nearest of some stored training rows'
vectors. Its *unfamiliarity* is the share of ordinary rows that have a higher similarity.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

MOST_VECTORS = 2048  # 1.5 MB at a width of 384
LAYER = "familiar"  # the name of the dense layer in `Familiarity.weights`
_MOST_LEVELS = 199


@dataclass(frozen=True, eq=False)
class Familiarity:
    """The vectors of some training rows, and the similarities that ordinary rows reach.

    A vector is the encoder's summary of a text, which the pooler reads.
    """

    vectors: np.ndarray  # float16 [rows, hidden]: each of length 1
    levels: np.ndarray  # float32, ascending: evenly spaced quantiles of ordinary rows' similarities

    @classmethod
    def of(cls, vectors: np.ndarray) -> Self:
        """Store training rows' `vectors` [rows, hidden], and set the levels from those rows.

        Each row is compared with the others. That is right for an encoder that was not trained on
        them. Otherwise the rows have moved closer together, so follow with `with_levels`.
        """
        unit = unit_length(vectors)
        return cls(unit.astype(np.float16), _levels(_mutual_cosines(unit).max(1)))

    def with_levels(self, similarities: np.ndarray, folds: int = 0) -> Self:
        """Return a copy whose ordinary rows are those with these similarities.

        If they come from so many `folds`, each row was compared with only the other folds' vectors.
        The similarities are then raised by as much as the remaining vectors add on average.
        """
        if folds:
            cosines = _mutual_cosines(unit_length(self.vectors))
            is_kept = np.random.default_rng(0).random(cosines.shape) > 1 / folds
            gains = cosines.max(1) - cosines.max(1, initial=0, where=is_kept)
            similarities = similarities + gains.mean()
        return replace(self, levels=_levels(similarities))

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A dense layer that gives a vector's dot product with each stored vector."""
        return {f"{LAYER}/kernel": self.vectors.T.astype(np.float32, order="C")}

    def similarities(self, vectors: np.ndarray, products: np.ndarray | None = None) -> np.ndarray:
        """Return each vector's similarity. `products` is the output of `weights`, if known."""
        vectors = vectors.astype(np.float64)
        if products is None:
            products = vectors @ self.vectors.T
        return products.max(1) / np.maximum(np.linalg.norm(vectors, axis=1), 1e-12)

    def unfamiliarity(self, similarities: np.ndarray) -> np.ndarray:
        """Return the share of ordinary rows that are more familiar, from 0 to 1."""
        levels = np.concatenate([[min(self.levels[0], 0)], self.levels, [max(self.levels[-1], 1)]])
        return np.interp(similarities, levels, np.linspace(1, 0, len(levels)))


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors along the last axis scaled to length 1, as float64. Zeros stay zeros."""
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _mutual_cosines(unit: np.ndarray) -> np.ndarray:
    """Return the cosines between unit vectors, with 0 for each and itself."""
    cosines = unit @ unit.T
    np.fill_diagonal(cosines, 0)
    return cosines


def _levels(similarities: np.ndarray) -> np.ndarray:
    """Return n quantiles that divide further rows of the same kind into n + 1 equal shares."""
    shares = np.linspace(0, 1, min(len(similarities), _MOST_LEVELS) + 2)[1:-1]
    return np.quantile(similarities, shares, method="weibull").astype(np.float32)
