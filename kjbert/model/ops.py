"""The operations that every family and head is written in. This file imports no framework.

In training and prediction, a value is a [rows, features] array of packed tokens, and a `rows`
argument is its `RowLayout`. The exports build a graph for padded tokens instead. There, `rows` is
the mask that attention adds to its scores to hide the padding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from kjbert.model.dropout import Array, Dropout


class RowLayout(NamedTuple):
    """Says where each example lies in an array that holds their tokens end to end."""

    count: Array  # int32 []: the rows in use. The rest of the array's capacity may hold anything.
    keys: Array  # uint32 [capacity]: each row's random key, for dropout
    examples: Array  # int32 []: the number of examples
    starts: Array  # int32 [capacity for examples + 1]: each example's first row, and then `count`


class ByDistance(NamedTuple):
    """A value for each distance between a query and a key, as two arrays [tokens, width].

    An example's row p holds the value for a key that lies p tokens after its query, or before it.
    """

    ahead: Array
    behind: Array  # Its row 0 is not read.


class RelativePositions(NamedTuple):
    """How attention's scores depend on the distance from a query to a key: by a window, a bias, or
    disentangled attention. Any of them needs a query at every token."""

    window: int = 0  # If not 0, a query attends only to the keys that are at most so far from it.
    bias: ByDistance | None = None  # [tokens, heads], added to the scaled scores
    # Disentangled attention adds each query's product with `keys`, and each key's with `queries`.
    # It then divides the scores by √(3 × the head's width).
    keys: ByDistance | None = None
    queries: ByDistance | None = None

    @property
    def arrays(self) -> list[Array]:
        """The arrays of the terms that are set, in the order of the fields."""
        return [array for term in (self.bias, self.keys, self.queries) if term for array in term]


NO_RELATIVE_POSITIONS = RelativePositions()


class Ops(ABC):
    """A backend for the forward pass: plain JAX, the native kernels, ONNX or TensorFlow."""

    @abstractmethod
    def look_up(self, rows: Any, table: Array, indices: Array) -> Array:
        """Gather the rows of `table` at `indices`. `rows` is the result's layout."""

    @abstractmethod
    def first_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Return each example's first row of `x`. `head_rows` is the result's layout."""

    @abstractmethod
    def dense(self, rows: Any, x: Array, kernel: Array, bias: Array) -> Array:
        """Return `x @ kernel + bias`, multiplied at the backend's precision. `bias` may be None."""

    @abstractmethod
    def tanh(self, x: Array) -> Array:
        """Apply tanh to each element."""

    @abstractmethod
    def relu(self, x: Array) -> Array:
        """Apply ReLU to each element."""

    @abstractmethod
    def gelu(self, rows: Any, x: Array, form: str) -> Array:
        """Apply GELU to each element. `form` is "erf", or "tanh" for the approximation."""

    @abstractmethod
    def add_norm(
        self,
        rows: Any,
        x: Array,
        residual: Array,
        gamma: Array,
        beta: Array,
        epsilon: float,
        dropout: Dropout,
    ) -> Array:
        """Return LayerNorm(residual + dropout(x)). `beta` may be None."""

    @abstractmethod
    def attention(
        self,
        query_rows: Any,
        rows: Any,
        queries: Array,
        keys: Array,
        values: Array,
        heads: int,
        longest: int,
        dropout: Dropout,
        relative: RelativePositions = NO_RELATIVE_POSITIONS,
    ) -> Array:
        """Apply multi-head attention within each example, and return [queries, hidden].

        `rows` is the layout of the keys and the values. No example has over `longest` tokens.
        """

    def add(self, a: Array, b: Array) -> Array:
        """Add two values of the same layout."""
        return a + b

    def mean_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Return the mean of each example's rows of `x`. `head_rows` is the result's layout."""
        return self.pool_tokens(head_rows, rows, x, ("mean",))

    def pool_tokens(
        self, head_rows: Any, rows: Any, x: Array, modes: Sequence[str], firsts: Array = None
    ) -> Array:
        """Pool each example's rows of `x` by each of the `POOLING_MODES`, and concatenate.

        `firsts` has each example's first row to pool, if that may not be its first of all.
        TensorFlow's export lacks this, and has only `mean_tokens`.
        """
        raise NotImplementedError

    def norm(self, rows: Any, x: Array, gamma: Array, beta: Array, epsilon: float) -> Array:
        """Return LayerNorm(x), which equals the norm of x + x at four times the epsilon."""
        return self.add_norm(rows, x, x, gamma, beta, 4 * epsilon, Dropout())

    def transposed(self, matrix: Array) -> Array:
        """Return the transpose of a weight, for use as a kernel."""
        return matrix.T

    def activation(self, rows: Any, x: Array, name: str) -> Array:
        """Apply the activation that Keras calls `name`: "tanh", "relu" or "gelu"."""
        return self.gelu(rows, x, "erf") if name == "gelu" else getattr(self, name)(x)

    # Only the families with relative positions use these three, and TensorFlow's export lacks them.

    def map_indices(self, mapping: np.ndarray, indices: Array) -> Array:
        """Return `mapping[indices]`, for a constant vector of integers."""
        raise NotImplementedError

    def rotate(self, x: Array, positions: Array, table: np.ndarray) -> Array:
        """Apply rotary position embeddings, which turn channels c and c + width / 2 of each head.

        `table` is [positions, a head's width]: the cosine of each pair's angle, and then the sines.
        """
        raise NotImplementedError

    def gated_gelu(self, rows: Any, gate: Array, x: Array, form: str) -> Array:
        """Return GELU(gate) × x, which is called GeGLU."""
        raise NotImplementedError

    # The exports keep the defaults below.

    def dropout(self, rows: Any, x: Array, dropout: Dropout) -> Array:
        """Apply dropout. A backend that never trains returns `x`."""
        return x

    def exact_dense(self, rows: Any, x: Array, kernel: Array, bias: Array) -> Array:
        """Apply `dense` in float32 at any precision. Even the unused rows come out finite."""
        return self.dense(rows, x, kernel, bias)

    def cross_entropy(self, rows: Any, logits: Array, targets: Array) -> Array:
        """Return [rows, 2]: each row's loss, and 1 where its target has the highest logit."""
        raise NotImplementedError("An export gives logits.")

    def dense_of_gelu(self, rows: Any, x: Array, form: str, kernel: Array, bias: Array) -> Array:
        """Apply GELU and then `dense`. A backend that fuses them need not keep GELU's output."""
        return self.dense(rows, self.gelu(rows, x, form), kernel, bias)

    def scope(self, name: str) -> AbstractContextManager[Any]:
        """Return a context that names the operations within it, for a profile."""
        return nullcontext()
