"""The encoder and its head: the function of KerasNLP's classifier, for training and every export.

It imports no framework, since TensorFlow's process has no JAX.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kjbert.data.packing import Tile
from kjbert.model.families import family_of
from kjbert.model.dropout import Array, Dropout
from kjbert.model.ops import Ops, RowLayout
from kjbert.kernels.program import EXAMPLES, SELECTED, TOKENS, Argument
from kjbert.model.spec import Architecture

Named = Mapping[str, Array]  # under the names of `weight_shapes`

# The sites where Google's BERT drops. The embeddings count as layer -1.
_EMBEDDINGS, _PROBABILITIES, _ATTENTION_OUTPUT, _FEED_FORWARD, _POOLED = _SITES = range(5)


class ModelInputs(NamedTuple):
    token_ids: Array
    positions: Array  # from 0
    segments: Array
    rows: Any  # their layout, as the ops take it
    firsts: Any = None  # the layout of what the head reads: a row an example, or the picks
    longest: int = 0  # example, where they are packed
    picks: Array = None  # the tokens that a head on tokens reads; None: all
    targets: Array = None  # of the picks. With them, a head of words gives their cross-entropy.
    features: Array = None  # the output of the frozen layers, where it was kept


@dataclass(frozen=True)
class ForwardPass:
    architecture: Architecture
    ops: Ops
    weights: Named
    inputs: ModelInputs
    training: bool = False
    frozen: int = 0  # the embeddings and `frozen - 1` layers have no dropout

    def logits(self) -> Array:
        if self.inputs.features is not None:
            return self.logits_from(self.inputs.features, self._cached_layers)
        return self.logits_from(self.embed(), 0)

    def frozen_features(self) -> Array:
        """The output of the frozen layers below the last, for `ModelInputs.features`."""
        return self.layers(self.embed(), 0, self._cached_layers)

    @property
    def _cached_layers(self) -> int:
        return min(self.frozen, self.architecture.num_hidden_layers) - 1

    def vectors(self, pooling: str) -> Array:
        """The last layer's "cls" or "mean", or the "pooled" vector that a head reads."""
        if pooling == "pooled":
            return self.pool(self.summary(self.embed(), 0))
        chosen = replace(self, architecture=replace(self.architecture, pooling=pooling))
        return chosen.summary(self.embed(), 0)

    def logits_from(self, x: Array, first: int) -> Array:
        """From the input of the layer `first`."""
        ops, firsts, last = self.ops, self.inputs.firsts, self.architecture.num_hidden_layers - 1
        pooled = self.architecture.head == "pooled"
        x = self.pool(self.summary(x, first)) if pooled else self.picked(x, first)
        if self.architecture.head == "words":
            return self._word_logits(x)
        x = ops.dropout(firsts, x, self._dropout(last, _POOLED))
        return ops.exact_dense(firsts, x, *self._dense("head"))

    def picked(self, x: Array, first: int) -> Array:
        """A vector for each pick. Only they ask in the last layer."""
        firsts, picks = self.inputs.firsts, self.inputs.picks
        last = self.architecture.num_hidden_layers - 1
        x = self.layers(x, first, last)
        asking = x if picks is None else self.ops.look_up(firsts, x, picks)
        return self._layer(last, firsts, asking, x)

    def summary(self, x: Array, first: int) -> Array:
        """A vector for each example, from the input of the layer `first`."""
        ops, firsts, rows = self.ops, self.inputs.firsts, self.inputs.rows
        last = self.architecture.num_hidden_layers - 1
        if self.architecture.pooling == "mean":
            return ops.mean_tokens(firsts, rows, self.layers(x, first, last + 1))
        x = self.layers(x, first, last)
        # Only [CLS] reaches the head, so only that token asks in the last layer.
        return self._layer(last, firsts, ops.first_tokens(firsts, rows, x), x)

    def pool(self, summary: Array) -> Array:
        ops, firsts, family = self.ops, self.inputs.firsts, family_of(self.architecture)
        if family.drops_summary:
            dropout = self._dropout(self.architecture.num_hidden_layers, _POOLED)
            summary = ops.dropout(firsts, summary, dropout)
        x = ops.exact_dense(firsts, summary, *self._dense("pooler"))
        return ops.activation(firsts, x, family.pooler.name)

    def embed(self) -> Array:
        ops, arch, rows = self.ops, self.architecture, self.inputs.rows
        with ops.scope("embeddings"):
            x = ops.look_up(rows, self.weights["embeddings/word"], self.inputs.token_ids)
            last = ops.look_up(rows, self.weights["embeddings/position"], self.inputs.positions)
            if arch.type_vocab_size:
                x = ops.add(x, last)
                last = ops.look_up(rows, self.weights["embeddings/segment"], self.inputs.segments)
            x = ops.add_norm(rows, x, last, *self._norm("embeddings/norm"), Dropout())
            x = ops.dropout(rows, x, self._dropout(-1, _EMBEDDINGS))
            if arch.embedding_size:
                return ops.dense(rows, x, *self._dense("embeddings/projection"))
            return x

    def layers(self, x: Array, first: int, stop: int) -> Array:
        for layer in range(first, stop):
            x = self._layer(layer, self.inputs.rows, x, x)
        return x

    def _word_logits(self, x: Array) -> Array:
        ops, firsts, gelu = self.ops, self.inputs.firsts, family_of(self.architecture).gelu
        x = ops.gelu(firsts, ops.dense(firsts, x, *self._dense("lm_dense")), gelu)
        gamma, beta, epsilon = self._norm("lm_norm")
        # The norm of x + x is that of x, at a quarter of the epsilon.
        x = ops.add_norm(firsts, x, x, gamma, beta, 4 * epsilon, Dropout())
        words = ops.transposed(self.weights["embeddings/word"])
        logits = ops.exact_dense(firsts, x, words, self.weights["lm_output/bias"])
        targets = self.inputs.targets
        return logits if targets is None else ops.cross_entropy(firsts, logits, targets)

    def _layer(self, layer: int, asking: Any, x: Array, tokens: Array) -> Array:
        """The output for the `asking` rows `x`, which attend to all `tokens`."""
        ops, arch, rows = self.ops, self.architecture, self.inputs.rows
        heads, gelu = arch.num_attention_heads, family_of(arch).gelu
        own = family_of(arch).layer(layer)

        def dense(name: str, x: Array, rows: Any = asking) -> Array:
            return ops.dense(rows, x, *self._dense(f"{own}/{name}"))

        def add_norm(name: str, x: Array, residual: Array, site: int) -> Array:
            norm = self._norm(f"{own}/{name}")
            return ops.add_norm(asking, x, residual, *norm, self._dropout(layer, site))

        q, k, v = dense("query", x), dense("key", tokens, rows), dense("value", tokens, rows)
        dropout = self._dropout(layer, _PROBABILITIES)
        context = ops.attention(asking, rows, q, k, v, heads, self.inputs.longest, dropout)
        x = add_norm("attention_norm", dense("attention_output", context), x, _ATTENTION_OUTPUT)
        with ops.scope("feed_forward"):
            wide, output = dense("intermediate", x), self._dense(f"{own}/output")
            fed = ops.dense_of_gelu(asking, wide, gelu, *output)
        return add_norm("output_norm", fed, x, _FEED_FORWARD)

    def _dense(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]

    def _norm(self, name: str) -> tuple[Array, Array, float]:
        epsilon = family_of(self.architecture).epsilon
        return self.weights[f"{name}/gamma"], self.weights[f"{name}/beta"], epsilon

    def _dropout(self, layer: int, site: int) -> Dropout:
        if not self.training or (layer + 1 < self.frozen and site != _POOLED):
            return Dropout()
        arch, place = self.architecture, len(_SITES) * (layer + 2) + site
        if site == _PROBABILITIES:
            return Dropout.at(place, arch.attention_probs_dropout_prob)
        return Dropout.at(place, arch.head_dropout if site == _POOLED else arch.hidden_dropout_prob)


def packed_inputs(tile: Tile, longest: int, features: Array = None) -> ModelInputs:
    """The inputs for `JaxOps`, from a tile whose examples have at most `longest` tokens."""
    tokens, examples, picks = tile.extents[:, 1] - tile.extents[:, 0]
    rows = RowLayout(tokens, tile.keys, examples, tile.starts)
    firsts = RowLayout(picks, tile.selected_keys, examples, tile.selected_starts)
    by_token = tile.token_ids, tile.positions, tile.segments
    return ModelInputs(*by_token, rows, firsts, longest, tile.picks, tile.targets, features)


def recorded_inputs() -> ModelInputs:
    """The inputs for `RecordingOps`: arguments that are named after the fields of `Tile`."""
    ids, positions, segments, keys = (
        Argument(name, TOKENS) for name in ("token_ids", "positions", "segments", "keys")
    )
    picks, selected_keys, targets = (Argument(n, SELECTED) for n in ("picks", "selected_keys", "targets"))
    rows = RowLayout(TOKENS, keys, EXAMPLES, Argument("starts", EXAMPLES))
    firsts = RowLayout(SELECTED, selected_keys, EXAMPLES, Argument("selected_starts", EXAMPLES))
    return ModelInputs(ids, positions, segments, rows, firsts, picks=picks, targets=targets)
