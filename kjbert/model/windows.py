"""Examples that are longer than the encoder reads: each gets the mean of its windows' results."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kjbert.data.packing import Tile
from kjbert.kernels.dropout import Array
from kjbert.kernels.plain import mean_of_runs
from kjbert.model.encoder import Named
from kjbert.tasks import Task


def encoder_for(task: Task, longest: int, make: Callable[[int], Any]) -> Any:
    """For examples of up to `longest` tokens. `make` gives an encoder for a length."""
    if task.window and longest > task.window:
        return WindowedEncoder(make(task.window), task.window)
    return make(longest)


class WindowedEncoder:
    """Shows the `inner` encoder each window as an example. The methods are `PackedEncoder`'s."""

    def __init__(self, inner: Any, window: int) -> None:
        self._inner, self._window = inner, window

    def logits(self, weights: Named, tile: Tile, training: bool = False) -> Array:
        return self._means(tile, self._inner.logits(weights, self._windows(tile), training))

    def vectors(self, weights: Named, tile: Tile, pooling: str) -> Array:
        return self._means(tile, self._inner.vectors(weights, self._windows(tile), pooling))

    def features(self, weights: Named, tile: Tile) -> Array:
        return self._inner.features(weights, self._windows(tile))

    def summaries(self, weights: Named, tile: Tile, pooled: bool) -> Array:
        return self._means(tile, self._inner.summaries(weights, self._windows(tile), pooled))

    def _windows(self, tile: Tile) -> Tile:
        room, positions = len(tile.positions), tile.positions % self._window
        begins = (positions == 0) & (np.arange(room) < tile.tokens)
        (starts,) = jnp.nonzero(
            begins, size=len(tile.starts) + room // self._window, fill_value=room
        )
        return tile._replace(
            examples=begins.sum(dtype=np.int32),
            starts=jnp.minimum(starts, tile.tokens).astype(np.int32),
            positions=positions,
            first_keys=jnp.take(tile.keys, starts[:-1], mode="clip"),
        )

    def _means(self, tile: Tile, by_window: Array) -> Array:
        windows = -(-jnp.diff(tile.starts) // self._window)
        return mean_of_runs(by_window, jnp.cumulative_sum(windows, include_initial=True))
