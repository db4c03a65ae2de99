"""The operations that every family and head is written in. This file imports no framework.

In training and prediction, a value is a [rows, features] array of packed tokens, and a `rows`
argument is its `RowLayout`. The exports build a graph for padded tokens instead. There, `rows` is
the mask that attention adds to its scores to hide the padding.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from kjbert.model.dropout import Array, Dropout


class RowLayout(NamedTuple):
    """Says where each example lies in an array that holds their tokens end to end."""

    count: Array  # int32 []: the rows in use. The rest of the array's capacity may hold anything.
    keys: Array  # uint32 [capacity]: each row's random key, for dropout
    examples: Array  # int32 []: the number of examples
    starts: Array  # int32 [capacity for examples + 1]: each example's first row, and then `count`


class Ops(ABC):
    """A backend for the forward pass: plain JAX, the native kernels, ONNX or TensorFlow."""

    @abstractmethod
    def look_up(self, rows: Any, table: Array, indices: Array) -> Array:
        """Gather the rows of `table` at `indices`. `rows` is the result's layout."""

    @abstractmethod
    def first_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Return each example's first row of `x`. `head_rows` is the result's layout."""

    @abstractmethod
    def mean_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Return the mean of each example's rows of `x`. `head_rows` is the result's layout."""

    @abstractmethod
    def dense(self, rows: Any, x: Array, kernel: Array, bias: Array) -> Array:
        """Return `x @ kernel + bias`, multiplied at the backend's precision."""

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
        """Return LayerNorm(residual + dropout(x))."""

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
    ) -> Array:
        """Apply multi-head attention within each example, and return [queries, hidden].

        `rows` is the layout of the keys and the values. No example has over `longest` tokens.
        """

    def add(self, a: Array, b: Array) -> Array:
        """Add two values of the same layout."""
        return a + b

    def norm(self, rows: Any, x: Array, gamma: Array, beta: Array, epsilon: float) -> Array:
        """Return LayerNorm(x), which equals the norm of x + x at four times the epsilon."""
        return self.add_norm(rows, x, x, gamma, beta, 4 * epsilon, Dropout())

    def transposed(self, matrix: Array) -> Array:
        """Return the transpose of a weight, for use as a kernel."""
        return matrix.T

    def activation(self, rows: Any, x: Array, name: str) -> Array:
        """Apply the activation that Keras calls `name`: "tanh", "relu" or "gelu"."""
        return self.gelu(rows, x, "erf") if name == "gelu" else getattr(self, name)(x)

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
