"""BERT and its head on a tile of packed tokens: the function of KerasNLP's classifier."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from kjbert.data.packing import Tile
from kjbert.kernels.dropout import Array, Dropout
from kjbert.kernels.plain import PlainOps, Rows
from kjbert.spec import Architecture

Named = Mapping[str, Array]  # under the names of `spec.weight_shapes`

_EPSILON, _GELU = 1e-12, "tanh"  # BertBackbone's
# Beyond this the backward pass computes GELU again, which saves a quarter of the activations.
_KEPT_GELU_BYTES = 64 << 20
# The sites where Google's BERT drops. The embeddings count as layer -1.
_EMBEDDINGS, _PROBABILITIES, _ATTENTION_OUTPUT, _FEED_FORWARD, _POOLED = _SITES = range(5)


class Encoder(Protocol):
    def logits(self, weights: Named, tile: Tile, training: bool = False) -> Array:
        """[examples, outputs], finite for the empty places too."""


@dataclass(frozen=True)
class PackedEncoder:
    architecture: Architecture
    ops: PlainOps
    longest: int  # example
    frozen: int = 0  # the embeddings and `frozen - 1` layers have no dropout

    def logits(self, weights: Named, tile: Tile, training: bool = False) -> Array:
        ops, last = self.ops, self.architecture.num_hidden_layers - 1
        if tile.features is None:
            x = self._layers(weights, tile, self._embed(weights, tile, training), 0, last, training)
        else:
            x = self._layers(weights, tile, tile.features, self._kept_layers, last, training)
        # Only [CLS] reaches the head, so only that token asks in the last layer.
        places = np.arange(len(tile.starts), dtype=np.int32)
        first = Rows(tile.examples, tile.first_keys, tile.examples, places)
        cls = ops.look_up(first, x, tile.starts[:-1])
        x = self._layer(weights, last, first, cls, _rows(tile), x, training)

        exact = replace(ops, precision="float32")
        x = jnp.tanh(first.only_real(exact.dense(first, x, *_dense(weights, "pooler"))))
        x = ops.dropout(first, x, self._dropout(last, _POOLED, training))
        return first.only_real(exact.dense(first, x, *_dense(weights, "head")))

    def features(self, weights: Named, tile: Tile) -> Array:
        """The output of the frozen layers below the last, for `Tile.features`."""
        x = self._embed(weights, tile, False)
        return self._layers(weights, tile, x, 0, self._kept_layers, False)

    @property
    def _kept_layers(self) -> int:
        return min(self.frozen, self.architecture.num_hidden_layers) - 1

    @jax.named_scope("embeddings")
    def _embed(self, weights: Named, tile: Tile, training: bool) -> Array:
        ops, rows = self.ops, _rows(tile)
        word = ops.look_up(rows, weights["embeddings/word"], tile.token_ids)
        position = ops.look_up(rows, weights["embeddings/position"], tile.positions)
        segment = ops.look_up(rows, weights["embeddings/segment"], tile.segments)
        norm = _norm(weights, "embeddings/norm")
        x = ops.add_norm(rows, word + position, segment, *norm, _EPSILON, Dropout())
        return ops.dropout(rows, x, self._dropout(-1, _EMBEDDINGS, training))

    def _layers(
        self, weights: Named, tile: Tile, x: Array, first: int, stop: int, training: bool
    ) -> Array:
        rows = _rows(tile)
        for layer in range(first, stop):
            x = self._layer(weights, layer, rows, x, rows, x, training)
        return x

    def _layer(
        self,
        weights: Named,
        layer: int,
        asking: Rows,
        x: Array,
        rows: Rows,
        tokens: Array,
        training: bool,
    ) -> Array:
        """The output for the `asking` rows `x`, which attend to `tokens`."""
        ops, heads = self.ops, self.architecture.num_attention_heads

        def dense(name: str, x: Array, rows: Rows = asking) -> Array:
            return ops.dense(rows, x, *_dense(weights, f"layer_{layer}/{name}"))

        def add_norm(name: str, x: Array, residual: Array, site: int) -> Array:
            norm, dropout = (
                _norm(weights, f"layer_{layer}/{name}"),
                self._dropout(layer, site, training),
            )
            return ops.add_norm(asking, x, residual, *norm, _EPSILON, dropout)

        q, k, v = dense("query", x), dense("key", tokens, rows), dense("value", tokens, rows)
        dropout = self._dropout(layer, _PROBABILITIES, training)
        context = ops.attention(asking, rows, q, k, v, heads, self.longest, dropout)
        x = add_norm("attention_norm", dense("attention_output", context), x, _ATTENTION_OUTPUT)
        with jax.named_scope("feed_forward"):
            wide, output = dense("intermediate", x), _dense(weights, f"layer_{layer}/output")
            if wide.nbytes * self.architecture.num_hidden_layers > _KEPT_GELU_BYTES:
                fed = ops.dense_of_gelu(asking, wide, _GELU, *output)
            else:
                fed = ops.dense(asking, ops.gelu(asking, wide, _GELU), *output)
        return add_norm("output_norm", fed, x, _FEED_FORWARD)

    def _dropout(self, layer: int, site: int, training: bool) -> Dropout:
        if not training or (layer + 1 < self.frozen and site != _POOLED):
            return Dropout()
        arch, place = self.architecture, len(_SITES) * (layer + 2) + site
        if site == _PROBABILITIES:
            return Dropout.at(place, arch.attention_probs_dropout_prob)
        return Dropout.at(place, arch.hidden_dropout_prob)


def _rows(tile: Tile) -> Rows:
    return Rows(tile.tokens, tile.keys, tile.examples, tile.starts)


def _dense(weights: Named, name: str) -> tuple[Array, Array]:
    return weights[f"{name}/kernel"], weights[f"{name}/bias"]


def _norm(weights: Named, name: str) -> tuple[Array, Array]:
    return weights[f"{name}/gamma"], weights[f"{name}/beta"]
