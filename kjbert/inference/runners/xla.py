"""The model as XLA compiles it, for where a program of native kernels cannot run."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity, Tile, balance, fill, lay_out, split_tile
from kjbert.inference.runners.gathering import Parts, Runner, over_windows
from kjbert.keras_bridge.stock import STOCK_TILE_TOKENS, StockEncoder
from kjbert.kernels.jax_ops import JaxOps
from kjbert.model.context import NamedArrays
from kjbert.model.dropout import Array
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import TrainedModel, Weights
from kjbert.runtime.mesh import REPLICATED, SHARDED, local_mesh, on_each_device, place

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 32, 128  # of a packed tile
_TOKENS_AN_EXAMPLE = 32


class CompiledModel:
    """Has the methods of `NativeModel`. It uses no collective, so it can run beside a step.

    Unless it may `pack`, the logits are those of the stock backbone. `longest` is the longest
    example that it will see, where that is known.
    """

    def __init__(
        self, model: TrainedModel, pack: bool, devices: int, batch_size: int, longest: int = 0
    ) -> None:
        self._architecture, self._task = model.architecture, model.task
        self._pack, self._batch_size, self._mesh = pack, batch_size, local_mesh(devices)
        self._longest = min(longest or self._task.max_seq_length, self._task.max_seq_length)
        self._compiled: dict[Any, Any] = {}
        self._weights = self._placed(model.weights)

    def with_weights(self, weights: Weights) -> "CompiledModel":
        """The same model with other weights, which compiles nothing that this one has compiled."""
        other = copy.copy(self)
        other._weights = self._placed(weights)
        return other

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """XLA shares its threads out by itself, so `halved` has no use here."""
        output = partial(ForwardPass.vectors, pooling=pooling) if pooling else ForwardPass.logits
        return over_windows(self.runner_of(output), self._task.window)

    def runner_of(
        self,
        output: Callable[[ForwardPass], Array],
        dropout_seed: int | None = None,
        frozen: int = 0,
    ) -> Runner:
        key = output, dropout_seed is not None, frozen
        if key not in self._compiled:
            self._compiled[key] = self._compile(*key)
        by_token = output is ForwardPass.frozen_features
        function, room = self._compiled[key]
        return partial(self._run, function, room, dropout_seed, by_token)

    def _compile(
        self, output: Callable[[ForwardPass], Array], training: bool, frozen: int
    ) -> tuple[Any, Capacity]:
        arch, longest = self._architecture, self._longest
        examples = min(max(self._batch_size, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        tokens = examples * _TOKENS_AN_EXAMPLE + longest

        def function(weights: NamedArrays, tile: Tile) -> Array:
            inputs = tile.model_inputs(longest)
            return output(ForwardPass(arch, JaxOps(), weights, inputs, training, frozen))

        run: Any = function
        if not self._pack and output is ForwardPass.logits:
            from kjbert.keras_bridge.classifier import Classifier

            examples = max(1, min(self._batch_size, STOCK_TILE_TOKENS // longest))
            tokens = (examples + 1) * longest
            run = StockEncoder(
                Classifier.without_values(arch, self._task.num_outputs), longest
            ).logits

        room = Capacity.of(tokens, examples, self._task.selected_share)

        def on_device(weights: NamedArrays, vectors: Array) -> Array:
            return run(weights, room.tile_of(vectors[0]))[None]

        return jax.jit(on_each_device(on_device, self._mesh, (REPLICATED, SHARDED), SHARDED)), room

    def _run(
        self,
        function: Any,
        room: Capacity,
        dropout_seed: int | None,
        by_token: bool,
        examples: Examples,
        indices: np.ndarray,
    ) -> Parts:
        devices, lengths = self._mesh.size, examples.lengths
        tokens = max(self._longest, devices * (room.tokens - self._longest))
        for part in fill(indices, lengths[indices], tokens, devices * room.examples):
            shares, vectors = balance(part, lengths[part], devices), room.empty_vectors(devices)
            whole, _ = lay_out(examples, np.concatenate(shares), seed=dropout_seed)
            split_tile(whole, np.cumsum([0, *map(len, shares)]), tiles := room.tile_of(vectors))
            counts = (tiles.starts if by_token else tiles.selected_starts)[:, -1]
            results = np.asarray(function(self._weights, vectors))
            for share, rows, count in zip(shares, results, counts, strict=True):
                yield share, rows[:count]

    def _placed(self, weights: Weights) -> NamedArrays:
        return {
            name: place(a, self._mesh, REPLICATED, writable=False) for name, a in weights.items()
        }
