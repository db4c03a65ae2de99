"""Runs the model as XLA compiles it, where the native kernels cannot be used."""

import copy
from collections.abc import Callable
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
from kjbert.model.forward import ForwardPass, output_named
from kjbert.model.spec import TrainedModel, Weights
from kjbert.runtime.mesh import REPLICATED, SHARDED, local_mesh, on_each_device, place

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 32, 128  # of a packed tile
_TOKENS_PER_EXAMPLE = 32  # A tile has room for examples of this mean length, and one long one.

Output = Callable[[ForwardPass], Array]  # a method of the forward pass, such as `logits`


class CompiledModel:
    """The counterpart of `NativeModel`. Its devices never wait for each other, or for training.

    Without `pack`, the logits come from KerasNLP's own layers. `longest` is the length of the
    longest example that it will see, if that is known.
    """

    def __init__(
        self, model: TrainedModel, pack: bool, devices: int, batch_size: int, longest: int = 0
    ) -> None:
        self._architecture, self._task = model.architecture, model.task
        self._pack, self._batch_size, self._mesh = pack, batch_size, local_mesh(devices)
        self._longest = min(longest or self._task.max_seq_length, self._task.max_seq_length)
        self._compiled: dict[Any, Any] = {}
        self._weights = self._on_devices(model.weights)

    def with_weights(self, weights: Weights) -> "CompiledModel":
        """Return this model with other weights. The two share their compiled functions."""
        other = copy.copy(self)
        other._weights = self._on_devices(weights)
        return other

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """See `NativeModel.runner`. XLA manages its own threads, so `halved` has no effect."""
        return over_windows(self.runner_of(output_named(pooling)), self._task.window)

    def runner_of(self, output: Output, dropout_seed: int | None = None, frozen: int = 0) -> Runner:
        """See `NativeModel.runner_of`. Each kind of output is compiled once."""
        key = output, dropout_seed is not None, frozen
        if key not in self._compiled:
            self._compiled[key] = self._compile(*key)
        by_token = output is ForwardPass.frozen_features  # the only one with a row for each token
        function, capacity = self._compiled[key]

        def run(examples: Examples, indices: np.ndarray) -> Parts:
            devices, lengths = self._mesh.size, examples.lengths
            tokens = max(self._longest, devices * (capacity.tokens - self._longest))
            for part in fill(indices, lengths[indices], tokens, devices * capacity.examples):
                batches = balance(part, lengths[part], devices)
                flat_tiles = capacity.empty_vectors(devices)  # a row of numbers for each device
                tiles = capacity.tile_of(flat_tiles)  # views of its parts, which `split_tile` fills
                whole, _ = lay_out(examples, np.concatenate(batches), seed=dropout_seed)
                split_tile(whole, np.cumsum([0, *map(len, batches)]), tiles)
                counts = (tiles.starts if by_token else tiles.selected_starts)[:, -1]
                results = np.asarray(function(self._weights, flat_tiles))
                for batch, rows, count in zip(batches, results, counts, strict=True):
                    yield batch, rows[:count]

        return run

    def _compile(self, output: Output, training: bool, frozen: int) -> tuple[Any, Capacity]:
        arch, longest = self._architecture, self._longest
        examples = min(max(self._batch_size, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        tokens = examples * _TOKENS_PER_EXAMPLE + longest

        def function(weights: NamedArrays, tile: Tile) -> Array:
            inputs = tile.model_inputs(longest)
            result = output(ForwardPass(arch, JaxOps(), weights, inputs, training, frozen))
            return jax.numpy.hstack(result) if isinstance(result, tuple) else result

        run: Any = function
        if not self._pack and output is ForwardPass.logits:
            from kjbert.keras_bridge.classifier import Classifier

            examples = max(1, min(self._batch_size, STOCK_TILE_TOKENS // longest))
            tokens = (examples + 1) * longest
            classifier = Classifier.without_values(arch, self._task.num_outputs)
            run = StockEncoder(classifier, longest).logits
        capacity = Capacity.of(tokens, examples, self._task.selected_share)

        def on_device(weights: NamedArrays, flat_tiles: Array) -> Array:
            return run(weights, capacity.tile_of(flat_tiles[0]))[None]

        on_all = on_each_device(on_device, self._mesh, (REPLICATED, SHARDED), SHARDED)
        return jax.jit(on_all), capacity

    def _on_devices(self, weights: Weights) -> NamedArrays:
        return {n: place(a, self._mesh, REPLICATED, writable=False) for n, a in weights.items()}
