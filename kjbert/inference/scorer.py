"""Runs the model forward on a set of examples, on all of a process's devices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from kjbert.data.capacity import TILE_TOKENS
from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity, Tile, balance, fill, lay_out
from kjbert.inference.gathering import Parts, Runner, gather
from kjbert.kernels.dropout import Array
from kjbert.model.encoder import Encoder, Named
from kjbert.model.stock import StockEncoder
from kjbert.runtime.mesh import SPLIT, WHOLE, on_each_device, place
from kjbert.spec import Weights
from kjbert.tasks import Task

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 32, 128  # of a tile
_TOKENS_AN_EXAMPLE = 32


def packed_capacity(longest: int, batch_size: int = 0) -> Capacity:
    examples = min(max(batch_size, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
    return Capacity(examples * _TOKENS_AN_EXAMPLE + longest, examples, longest)


class Forward:
    """A function of the weights and a tile, compiled once. It has no collective, so it can run
    beside a step."""

    def __init__(self, function: Callable[[Named, Tile], Array], mesh: Mesh, capacity: Capacity):
        def on_device(weights: Named, tile: Tile) -> Array:
            return function(weights, jax.tree.map(lambda array: array[0, 0], tile))[None]

        self._run = jax.jit(on_each_device(on_device, mesh, (WHOLE, SPLIT), SPLIT))
        self._devices, self._capacity = mesh.size, capacity

    def __call__(
        self,
        weights: Named,
        examples: Examples,
        indices: np.ndarray,
        complete: Callable[[Tile, np.ndarray], Tile] = lambda tile, _: tile,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each tile: its examples, their starts, and the function's result."""
        devices, room, offsets = self._devices, self._capacity, examples.offsets
        tokens = max(room.longest, devices * (room.tokens - room.longest))
        lengths = offsets[indices + 1] - offsets[indices]
        for part in fill(indices, lengths, tokens, devices * room.examples):
            shares = balance(part, offsets[part + 1] - offsets[part], devices)
            tile, places = lay_out(examples, shares, room)
            results = self._run(weights, complete(tile, places))
            yield from zip(shares, tile.starts[:, 0], np.asarray(results), strict=True)

    def runner(
        self, weights: Named, complete: Callable[[Tile, np.ndarray], Tile] = lambda tile, _: tile
    ) -> Runner:
        def run(examples: Examples, indices: np.ndarray) -> Parts:
            return ((share, rows) for share, _, rows in self(weights, examples, indices, complete))

        return run


class Scorer:
    """With the native kernels, no bit of a logit depends on the other examples or the devices."""

    def __init__(
        self, task: Task, encoder: Encoder, mesh: Mesh, longest: int, batch_size: int
    ) -> None:
        def digest(weights: Named, tile: Tile) -> Array:
            return task.digest(tile.targets, encoder.logits(weights, tile))

        self.capacity = packed_capacity(longest, batch_size)
        if isinstance(encoder, StockEncoder):
            examples = max(1, min(batch_size, TILE_TOKENS // longest))
            self.capacity = Capacity((examples + 1) * longest, examples, longest)
        self.capacity = self.capacity._replace(picked_share=task.picked_share)
        self._task, self._mesh, self._forward = task, mesh, Forward(digest, mesh, self.capacity)

    def placed(self, weights: Weights) -> dict[str, Any]:
        return {name: place(a, self._mesh, WHOLE, writable=False) for name, a in weights.items()}

    def results(
        self,
        weights: Named,
        examples: Examples,
        own: slice = slice(None),
        complete: Callable[[Tile, np.ndarray], Tile] = lambda tile, _: tile,
        judged: bool = False,
    ) -> np.ndarray:
        """The logits from `placed` weights, or if `judged` the outcomes, made tile by tile.

        Rows other than the `own` are 0. `complete` sees each round's tiles before they run. It may
        add to them, or raise to stop.
        """

        return gather(self._task, self._forward.runner(weights, complete), examples, own, judged)

    def runner(self, weights: Named) -> Runner:
        return self._forward.runner(weights)
