"""The forward pass of `--nopack`, which calls the Keras model on padded examples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kjbert.data.packing import Tile
from kjbert.kernels.jax_ops import JaxOps
from kjbert.model.context import NamedArrays
from kjbert.model.dropout import Array, mix
from kjbert.model.heads import head_of

STOCK_TILE_TOKENS = 512  # how many tokens, padding included, a device runs at a time


class StockEncoder:
    """Runs a `Classifier` on the examples of a tile, each padded to `longest` tokens."""

    def __init__(self, classifier: Any, longest: int) -> None:
        self._classifier, self._longest = classifier, longest

    def logits(
        self, weights: NamedArrays, tile: Tile, training: bool = False, features: None = None
    ) -> Array:
        """Compute `ForwardPass.logits`. Frozen layers always run: there are no cached features."""
        classifier = self._classifier
        indices = tile.starts[:-1, None] + np.arange(self._longest)  # [examples, longest]
        is_real = indices < tile.starts[1:, None]
        inputs = {"token_ids": tile.token_ids, "segment_ids": tile.segments}
        inputs = {name: jnp.where(is_real, ids[indices], 0) for name, ids in inputs.items()}
        inputs["padding_mask"] = is_real
        inputs = {name: inputs[name][:, None].astype(np.int32) for name in classifier.input}
        named = classifier.variables_by_name()
        values = {id(v): weights[name].reshape(v.shape) for name, v in named.items()}
        generators = [v for v in classifier.variables if id(v) not in values]

        # Keras draws a mask for a whole batch. Mapping over examples, each with seeds from its own
        # key, makes the masks independent of how the batch is shared out.
        def one_example(example: dict[str, Array], key: Array) -> Array:
            state = values | {
                id(v): jnp.stack([mix(key + np.uint32(i)), key]).astype(v.dtype)
                for i, v in enumerate(generators)
            }
            trainable = [state[id(v)] for v in classifier.trainable_variables]
            others = [state[id(v)] for v in classifier.non_trainable_variables]
            return classifier.stateless_call(trainable, others, example, training=training)[0][0]

        logits = jax.vmap(one_example)(inputs, jnp.take(tile.keys, tile.starts[:-1], mode="clip"))
        head = head_of(classifier.architecture)
        if head.per_token:
            examples = (tile.selected[:, None] >= tile.starts[1:]).sum(1)
            logits = logits[examples, tile.positions[tile.selected]]
        return head.step_output(JaxOps(), None, logits, tile.targets)
