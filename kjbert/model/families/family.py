"""What every family of encoders provides: its layers, their weights, their cost and their names."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kjbert.model.context import DropoutSite, ForwardContext, Queries
from kjbert.model.dropout import Array
from kjbert.model.families.activations import TANH
from kjbert.model.families.config import FamilyConfig
from kjbert.model.names import Names, Shapes, dense_shapes
from kjbert.model.spec import Architecture


class LayerCost(NamedTuple):
    """What one transformer layer costs, for each token."""

    weights: int  # of its dense layers, each of which takes one multiplication and one addition
    key_value_weights: int  # the part of them that runs for all tokens, however few the queries are
    saved_floats: int  # of activations, which the backward pass needs
    repeated_weights: int = 0  # those that it multiplies again, for other inputs than the tokens


class Family(FamilyConfig):
    """A kind of encoder. Its forward pass is written once, on `Ops`."""

    names: Names  # It may also name a head's layers, where they differ from BERT's.
    names_head_by_task = True  # whether the task decides transformers' name for the output layer
    has_relative_positions = False  # whether attention depends on the distance between two tokens
    shares_layers = False  # whether every layer has the first one's weights
    # Whether --precision=auto may run the forward pass in int8: only if that changes a pretrained
    # model's gradient by under a tenth of its squared norm. See `tests.by_hand.gradient_error`.
    tolerates_int8 = False
    pooler_activation = TANH
    drops_pooler_input = False  # whether the pooler's input has dropout, like its output
    encoder_has_pooler = False  # whether a model has the pooler's weights whatever its head
    pretrains_pooler = False  # whether transformers has the pooler in the encoder, not in the head
    pooler_serves_every_head = False  # If so, it is pretrained, and also applied to single tokens.

    # The weights

    @abstractmethod
    def embedding_shapes(self, arch: Architecture) -> Shapes:
        """Return the weights that come before the first layer. Their names start `embeddings/`."""

    @abstractmethod
    def layer_shapes(self, arch: Architecture, number: int) -> Shapes:
        """Return the weights of one transformer layer, under `layer_name(number)`.

        Call the dense layer after the activation "output": the int8 export keeps it in float32.
        """

    def encoder_shapes(self, arch: Architecture) -> Shapes:
        """Return all weights below the pooler and the head."""
        shapes = self.embedding_shapes(arch)
        for number in range(arch.num_hidden_layers):
            shapes |= self.layer_shapes(arch, number)
        return shapes

    def pooler_shapes(self, arch: Architecture) -> Shapes:
        """Return the weights of `pool`."""
        return dense_shapes("pooler", arch.hidden_size, arch.hidden_size)

    def frozen_weights(self, arch: Architecture, blocks: int) -> list[str]:
        """Name the weights of the first `blocks`. The embeddings are one, and so is each layer."""
        layers = (self.layer_shapes(arch, number) for number in range(arch.num_hidden_layers))
        return [name for block in [self.embedding_shapes(arch), *layers][:blocks] for name in block]

    def layer_name(self, number: int) -> str:
        """Return what the names of that transformer layer's weights start with."""
        return f"layer_{0 if self.shares_layers else number}"

    # The forward pass

    @abstractmethod
    def embed(self, context: ForwardContext) -> Array:
        """Return the first layer's input: [tokens, hidden]."""

    @abstractmethod
    def layer(self, context: ForwardContext, number: int, tokens: Array, queries: Queries) -> Array:
        """Apply one transformer layer to [tokens, hidden], and return [queries, hidden]."""

    def run_layers(self, context: ForwardContext, tokens: Array, numbers: Iterable[int]) -> Array:
        """Apply these layers at every token."""
        for number in numbers:
            tokens = self.layer(context, number, tokens, context.all_tokens)
        return tokens

    def encode(self, context: ForwardContext, queries: Queries) -> Array:
        """Run the whole encoder, and return its output at the queries: [queries, hidden]."""
        tokens, first = context.inputs.features, context.cached_layers
        if tokens is None:
            tokens, first = self.embed(context), 0
        last = context.architecture.num_hidden_layers - 1
        tokens = self.run_layers(context, tokens, range(first, last))
        return self.layer(context, last, tokens, queries)

    def pool(self, context: ForwardContext, summary: Array) -> Array:
        """Apply the pooler to one vector for each example: [examples, hidden]."""
        ops, rows = context.ops, context.inputs.head_rows
        if self.drops_pooler_input:
            layers = context.architecture.num_hidden_layers
            summary = ops.dropout(rows, summary, context.dropout_at(layers, DropoutSite.HEAD))
        x = ops.exact_dense(rows, summary, *context.dense_weights("pooler"))
        return ops.activation(rows, x, self.pooler_activation.name)

    # The cost

    def layer_cost(self, arch: Architecture) -> LayerCost:
        """Return a layer's cost. `saved_floats` sizes the micro-batches, so it affects rounding."""
        shapes, hidden = self.layer_shapes(arch, arch.num_hidden_layers - 1), arch.hidden_size
        weights = sum(math.prod(shapes[name]) for name in shapes if name.endswith("/kernel"))
        at_all_tokens = 3 if self.has_relative_positions else 2  # keys and values, and then queries
        return LayerCost(
            weights, at_all_tokens * hidden * hidden, 8 * hidden + arch.intermediate_size
        )

    def attention_pairs(self, arch: Architecture, lengths: np.ndarray) -> np.ndarray:
        """Return how many pairs of a query and a key an average layer scores, for each length."""
        return lengths**2
