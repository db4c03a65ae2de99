"""What the code of a family or a head works with during one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kjbert.model.dropout import Array, Dropout
from kjbert.model.ops import ByDistance, Ops, RelativePositions
from kjbert.model.spec import Architecture

T = TypeVar("T")
NamedArrays = Mapping[str, Array]  # under the names of `weight_shapes`


class ModelInputs(NamedTuple):
    """The inputs of a forward pass, as values of the `Ops` that run it."""

    token_ids: Array  # [tokens]
    positions: Array  # [tokens], from 0 in each example
    segments: Array  # [tokens]
    rows: Any  # the layout of the tokens
    head_rows: Any = None  # the layout of the selected positions, which the head reads
    longest: int = 0  # the most tokens in an example, where examples are packed
    selected: Array = None  # each selected position's token. In an export, None selects all.
    targets: Array = None  # the label at each selected position, for a head that computes its loss
    features: Array = None  # [tokens, hidden]: the frozen layers' output, where it was cached


class Queries(NamedTuple):
    """The tokens for which a layer computes an output. They attend to all tokens of their example.

    Only the last layer has fewer queries than tokens, since a head may read just a few of them.
    """

    rows: Any  # their layout
    select: Callable[[Array], Array]  # takes their rows from [tokens, width]


class DropoutSite(IntEnum):
    """The places where Google's BERT applies dropout. The numbers are hashed into its masks."""

    EMBEDDINGS = 0  # The embeddings count as layer -1.
    ATTENTION_PROBABILITIES = 1
    ATTENTION_OUTPUT = 2
    FEED_FORWARD = 3
    HEAD = 4


@dataclass(frozen=True)
class ForwardContext:
    """A model's weights and inputs, and the operations to compute with."""

    architecture: Architecture
    ops: Ops
    weights: NamedArrays
    inputs: ModelInputs
    training: bool = False
    frozen: int = 0  # The embeddings and the first `frozen - 1` layers have no dropout.
    _computed: dict[str, Any] = field(default_factory=dict, init=False)  # see `once`

    @property
    def all_tokens(self) -> Queries:
        """The queries of a layer whose output is needed at every token."""
        return Queries(self.inputs.rows, lambda tokens: tokens)

    @property
    def cached_layers(self) -> int:
        """How many frozen layers lie below `ModelInputs.features`. The last layer never does."""
        return min(self.frozen, self.architecture.num_hidden_layers) - 1

    def dense_weights(self, name: str) -> tuple[Array, Array]:
        """Return the kernel and the bias of a dense layer. A family may have no biases."""
        return self.weights[f"{name}/kernel"], self.weights.get(f"{name}/bias")

    def norm_weights(self, name: str) -> tuple[Array, Array]:
        """Return the gamma and the beta of a LayerNorm. A family may have no betas."""
        return self.weights[f"{name}/gamma"], self.weights.get(f"{name}/beta")

    def dense(self, name: str, rows: Any, x: Array) -> Array:
        """Apply the dense layer of that name to `x`, whose layout is `rows`."""
        return self.ops.dense(rows, x, *self.dense_weights(name))

    def attention(
        self,
        layer: int,
        rows: Any,
        query: Array,
        key: Array,
        value: Array,
        relative: RelativePositions,
    ) -> Array:
        """Apply a layer's attention, with its dropout. `rows` is the layout of the queries."""
        heads, inputs = self.architecture.num_attention_heads, self.inputs
        dropout = self.dropout_at(layer, DropoutSite.ATTENTION_PROBABILITIES)
        return self.ops.attention(
            rows, inputs.rows, query, key, value, heads, inputs.longest, dropout, relative
        )

    def by_distance(self, table: str, ahead: np.ndarray, behind: np.ndarray) -> ByDistance:
        """Look up the embedding of each distance between a query and a key in the weight `table`.

        `ahead[p]` is the table's row for a key p tokens after its query, and `behind[p]` before it.
        """
        rows, positions = self.inputs.rows, self.inputs.positions
        indices = (self.ops.map_indices(mapping, positions) for mapping in (ahead, behind))
        return ByDistance(*(self.ops.look_up(rows, self.weights[table], each) for each in indices))

    def once(self, compute: Callable[[], T]) -> T:
        """Return a value that all layers share. Only the first call with that function runs it."""
        if compute.__qualname__ not in self._computed:
            self._computed[compute.__qualname__] = compute()
        return self._computed[compute.__qualname__]

    def dropout_at(self, layer: int, site: DropoutSite) -> Dropout:
        """Return the dropout at one site. It is off outside training and in a frozen layer."""
        if not self.training or (layer + 1 < self.frozen and site != DropoutSite.HEAD):
            return Dropout()
        rates = {
            DropoutSite.ATTENTION_PROBABILITIES: self.architecture.attention_probs_dropout_prob,
            DropoutSite.HEAD: self.architecture.head_dropout,
        }
        rate = rates.get(site, self.architecture.hidden_dropout_prob)
        return Dropout.at(len(DropoutSite) * (layer + 2) + site, rate)
