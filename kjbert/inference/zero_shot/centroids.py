"""Moves each class from the vector of its name towards the unlabelled rows that are near it.

This is soft k-means on the unit sphere, which starts at the names and stays tied to them. The
constants were chosen on training rows of Banking77, BBC News and SST-2, in even and lopsided mixes.
"""

from typing import NamedTuple

import numpy as np

from kjbert.tasks.sentence_encoder import SentenceEncoder, unit_length
from kjbert.tasks.task import log_softmax

_FEWEST_ROWS, _FEWEST_ROWS_PER_CLASS = 50, 2  # with fewer, a row would mostly attract itself
_LARGE_CLASS = 0.2  # as a share of the rows
# Temperatures of the cosines. The second brings the mean confidence near the accuracy.
_ASSIGNING, _PREDICTING = 0.03, 0.07


class _Updates(NamedTuple):
    rounds: int
    name_rows: float  # a class's name weighs as much as this many rows,
    name_share: float  # and as this share of the class's rows on top of that
    size_weight: float  # how far a larger class is favoured; 1 would be Bayes's rule
    centring: float  # how much of the mean row is subtracted
    neighbours: int  # the most rows nearby that have a say in a row's class


# Many classes of a similar size are told apart best once what all rows share is taken away. That
# would split a large class among the smaller or absent ones, so other files stay nearer the names.
_BOLD, _CAUTIOUS = _Updates(3, 2, 0.1, 0, 0.7, 10), _Updates(2, 4, 0.35, 0.6, 0, 0)


class Centroids(NamedTuple):
    """A classifier that scores each class by the cosine to its centroid."""

    directions: np.ndarray  # [classes, width], of unit length
    bias: np.ndarray | float = 0.0  # [classes], added to the cosines
    origin: np.ndarray | float = 0.0  # [width], subtracted from each row
    updates: int = 0

    def logits(self, rows: np.ndarray, temperature: float = _PREDICTING) -> np.ndarray:
        """Return the logits [rows, classes] of unit vectors [rows, width]."""
        centred = unit_length(rows.astype(np.float64) - self.origin)
        return (centred @ self.directions.T + self.bias) / temperature


def fit_centroids(names: np.ndarray, rows: np.ndarray) -> Centroids:
    """Fit centroids to unlabelled `rows` [rows, width], from `names` [classes, width].

    All are unit vectors. If the rows are too few to help, the centroids are the names.
    """
    centroids = Centroids(names)
    if len(rows) < max(_FEWEST_ROWS, _FEWEST_ROWS_PER_CLASS * len(names)):
        return centroids
    rule = _BOLD if _has_many_even_classes(centroids.logits(rows)) else _CAUTIOUS
    origin = rule.centring * rows.mean(0)
    centred = unit_length(rows - origin)
    # What sets each name apart. "positive" and "negative" are otherwise nearly the same vector.
    anchors = unit_length(names - names.mean(0))
    k = min(rule.neighbours, len(rows) // len(names) // 4)  # well within an average class
    neighbours = SentenceEncoder().nearest(centred, centred, k + 1)[0][:, 1:] if k else None
    for done in range(1, rule.rounds + 1):
        logits = centroids.logits(rows, _ASSIGNING)
        if neighbours is not None:  # Together they count nearly as much as the row itself.
            logits += (sum(logits[column] for column in neighbours.T) - k * logits) / (2 * k + 4)
        shares = np.exp(log_softmax(logits))  # [rows, classes]
        sizes = shares.sum(0)
        sums = shares.T @ centred + (rule.name_rows + rule.name_share * sizes)[:, None] * anchors
        bias = rule.size_weight * _ASSIGNING * np.log(sizes + 1)
        centroids = Centroids(unit_length(sums), bias, origin, done)
    return centroids


def _has_many_even_classes(logits: np.ndarray) -> bool:
    """Return whether no class is large, and the rows spread over at least half of the classes."""
    shares = np.unique(logits.argmax(1), return_counts=True)[1] / len(logits)
    effective_classes = np.exp(-shares @ np.log(shares))
    return shares.max() <= _LARGE_CLASS and effective_classes >= logits.shape[1] / 2
