"""The output of the frozen layers: computed once for an example, and kept while the budget lasts.

An example's output does not depend on its neighbours, so whether it was kept changes no bit.
"""

import threading

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Tile
from kjbert.inference.scorer import Forward
from kjbert.model.encoder import Named


class FrozenOutputs:
    """Training and validation may use it at once, each with its own examples."""

    def __init__(self, features: Forward, weights: Named, budget: int) -> None:
        self._features, self._weights = features, weights
        self._room, self._booking = budget, threading.Lock()
        self._kept: dict[tuple[str, int], np.ndarray] = {}  # by split and example

    def add_to(
        self, split: str, examples: Examples, keep: bool, tile: Tile, places: np.ndarray
    ) -> Tile:
        """The tiles with their `features`. `keep` says whether these examples will come again."""
        wanted = places[places >= 0].tolist()
        outputs = {i: self._kept[split, i] for i in wanted if (split, i) in self._kept}
        missing = np.array([i for i in wanted if i not in outputs], int)
        for share, starts, x in self._features(self._weights, examples, missing):
            for i, start, stop in zip(share.tolist(), starts, starts[1:], strict=False):
                outputs[i] = x[start:stop].copy()
                if keep and self._book(outputs[i].nbytes):
                    self._kept[split, i] = outputs[i]
        weights = self._weights
        hidden = weights.get("embeddings/projection/bias", weights["embeddings/norm/beta"]).size
        features = np.zeros((*tile.token_ids.shape, hidden), np.float32)
        for device, number, n in np.argwhere(places >= 0).tolist():
            start, stop = tile.starts[device, number, n : n + 2]
            features[device, number, start:stop] = outputs[places[device, number, n]]
        return tile._replace(features=features)

    def _book(self, size: int) -> bool:
        with self._booking:
            fits = size <= self._room
            self._room -= size * fits
            return fits
