"""The operations that the encoder is written in. Imports no framework.

`JaxOps` computes them on packed tokens, whose layout a `RowLayout` gives, and `RecordingOps` makes
them a program of native kernels. The exports build a graph of them for padded tokens, where `rows`
is what attention adds to hide the padding.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from kjbert.model.dropout import Array, Dropout


class RowLayout(NamedTuple):
    """The tokens of some examples, end to end."""

    count: Array  # int32 []
    keys: Array  # uint32 [capacity]: dropout's
    examples: Array  # int32 []
    starts: Array  # int32 [examples' capacity + 1]: each one's first row, and then `count`


class Ops(ABC):
    @abstractmethod
    def look_up(self, rows: Any, table: Array, indices: Array) -> Array: ...

    @abstractmethod
    def first_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Each example's first row of `x`. `head_rows` is the result's layout."""

    @abstractmethod
    def mean_tokens(self, head_rows: Any, rows: Any, x: Array) -> Array:
        """Like `first_tokens`, the mean of each example's rows."""

    @abstractmethod
    def dense(self, rows: Any, x: Array, kernel: Array, bias: Array) -> Array: ...

    @abstractmethod
    def tanh(self, x: Array) -> Array: ...

    @abstractmethod
    def relu(self, x: Array) -> Array: ...

    @abstractmethod
    def gelu(self, rows: Any, x: Array, form: str) -> Array:
        """`form` is "tanh" or "erf"."""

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
        """LayerNorm of the residual plus `x` after dropout."""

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
        """Each example's `query_rows` rows attend to its `rows`, of which none has over
        `longest`."""

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def norm(self, rows: Any, x: Array, gamma: Array, beta: Array, epsilon: float) -> Array:
        """LayerNorm of `x`. That equals the norm of x + x, at four times the epsilon."""
        return self.add_norm(rows, x, x, gamma, beta, 4 * epsilon, Dropout())

    def transposed(self, matrix: Array) -> Array:
        return matrix.T

    def activation(self, rows: Any, x: Array, name: str) -> Array:
        """By its name in Keras."""
        return self.gelu(rows, x, "erf") if name == "gelu" else getattr(self, name)(x)

    # The rest differs only where the encoder is trained.

    def dropout(self, rows: Any, x: Array, dropout: Dropout) -> Array:
        return x

    def exact_dense(self, rows: Any, x: Array, kernel: Array, bias: Array) -> Array:
        """In float32 at any precision, and finite in the rows that are not real."""
        return self.dense(rows, x, kernel, bias)

    def cross_entropy(self, rows: Any, logits: Array, targets: Array) -> Array:
        """[rows, 2]: each row's loss, and 1 where its target has the highest logit."""
        raise NotImplementedError("An export gives logits.")

    def dense_of_gelu(self, rows: Any, x: Array, form: str, kernel: Array, bias: Array) -> Array:
        """Both in one, so that GELU's result need not be kept for the gradient."""
        return self.dense(rows, self.gelu(rows, x, form), kernel, bias)

    def scope(self, name: str) -> AbstractContextManager[Any]:
        """Names the operations within it, for a profile."""
        return nullcontext()
