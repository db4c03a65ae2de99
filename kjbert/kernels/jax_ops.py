"""The operations in plain JAX. They define what the native kernels compute.

Arrays have a fixed capacity of rows, of which the first `RowLayout.count` are real. The others may
hold anything, NaN included, in results and in gradients: no real row and no weight's gradient
depends on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kjbert.model.dropout import Array, Dropout
from kjbert.model.ops import NO_RELATIVE_POSITIONS, ByDistance, Ops, RelativePositions, RowLayout

_MASKED = -1e30


@dataclass(frozen=True)
class JaxOps(Ops):
    """The `Ops` that JAX traces and differentiates, for --kernels=xla and for the tests."""

    precision: str = "float32"  # of `dense`'s operands

    def look_up(self, rows: RowLayout, table: Array, indices: Array) -> Array:
        return _only_real(rows, jnp.take(table, indices, axis=0, mode="clip"))

    def first_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Array) -> Array:
        return self.look_up(head_rows, x, rows.starts[:-1])

    def pool_tokens(
        self,
        head_rows: RowLayout,
        rows: RowLayout,
        x: Array,
        modes: Sequence[str],
        firsts: Array = None,
    ) -> Array:
        numbers, examples = np.arange(len(x))[:, None], len(rows.starts) - 1
        owners = (numbers >= rows.starts[1:]).sum(1)
        firsts = rows.starts if firsts is None else firsts
        start, first, stop = (
            jnp.take(bounds, owners, mode="clip")[:, None]
            for bounds in (rows.starts, firsts, rows.starts[1:])
        )
        owners = jnp.where(numbers >= first, owners[:, None], examples)[
            :, 0
        ]  # The rest is dropped.
        x = _only_real(rows, x)

        def pool(mode: str) -> Array:
            if mode == "max":
                return _only_real(head_rows, jax.ops.segment_max(x, owners, examples))
            special = {"cls": numbers == first, "lasttoken": numbers == stop - 1}
            special["weightedmean"] = numbers - start + 1
            weights = special.get(mode, np.ones_like(numbers)).astype(x.dtype)
            sums, total = (jax.ops.segment_sum(a, owners, examples) for a in (x * weights, weights))
            total = jnp.maximum(total, 1)
            return sums / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)

        return jnp.concatenate(list(map(pool, modes)), axis=1)

    def dense(self, rows: RowLayout, x: Array, kernel: Array, bias: Array) -> Array:
        # The weights may have an axis for the attention heads, as in Keras.
        x, kernel = _only_real(rows, x), kernel.reshape(x.shape[1], -1)
        product = _bfloat16_product if self.precision == "bfloat16" else jnp.matmul
        y = product(x, kernel)
        return _only_real(rows, y if bias is None else y + bias.reshape(-1))

    def exact_dense(self, rows: RowLayout, x: Array, kernel: Array, bias: Array) -> Array:
        return _only_real(rows, replace(self, precision="float32").dense(rows, x, kernel, bias))

    def tanh(self, x: Array) -> Array:
        return jnp.tanh(x)

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def gelu(self, rows: RowLayout, x: Array, form: str) -> Array:
        return jax.nn.gelu(x, approximate=form == "tanh")

    def gated_gelu(self, rows: RowLayout, gate: Array, x: Array, form: str) -> Array:
        return self.gelu(rows, gate, form) * x

    def map_indices(self, mapping: np.ndarray, indices: Array) -> Array:
        return jnp.take(mapping, indices, mode="clip")

    def rotate(self, x: Array, positions: Array, table: np.ndarray) -> Array:
        # No position exceeds the number of rows, so the rest of the table need not be compiled in.
        turns = jnp.take(table[: len(x)], positions, axis=0, mode="clip")
        cosines, sines = jnp.split(turns[:, None], 2, axis=-1)
        a, b = jnp.split(x.reshape(len(x), -1, table.shape[1]), 2, axis=-1)
        turned = a * cosines - b * sines, b * cosines + a * sines
        return jnp.concatenate(turned, axis=-1).reshape(x.shape)

    def cross_entropy(self, rows: Any, logits: Array, targets: Array) -> Array:
        target = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], axis=1)[:, 0]
        return jnp.stack([jax.nn.logsumexp(logits, -1) - target, target >= logits.max(-1)], axis=-1)

    def scope(self, name: str) -> Any:
        return jax.named_scope(name)

    def dropout(self, rows: RowLayout, x: Array, dropout: Dropout) -> Array:
        return _drop(dropout, x, rows.keys[:, None], np.arange(x.shape[1], dtype=np.uint32))

    def add_norm(
        self,
        rows: RowLayout,
        x: Array,
        residual: Array,
        gamma: Array,
        beta: Array,
        epsilon: float,
        dropout: Dropout,
    ) -> Array:
        both = _only_real(rows, residual + self.dropout(rows, x, dropout))
        centred = both - both.mean(-1, keepdims=True)
        inverse = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
        y = centred * inverse * gamma
        return _only_real(rows, y if beta is None else y + beta)

    def attention(
        self,
        query_rows: RowLayout,
        rows: RowLayout,
        queries: Array,
        keys: Array,
        values: Array,
        heads: int,
        longest: int,
        dropout: Dropout,
        relative: RelativePositions = NO_RELATIVE_POSITIONS,
    ) -> Array:
        """Attend within each padded example, so that no bit depends on the other examples."""

        def padded(layout: RowLayout, x: Array) -> tuple[Array, Array]:
            indices = layout.starts[:-1, None] + np.arange(min(longest, len(x)))
            real = (indices < layout.starts[1:, None]) & (indices < layout.count)
            indices = jnp.where(real, indices, len(x))
            return indices, jnp.take(x, indices, axis=0, mode="fill", fill_value=0)

        @jax.checkpoint
        def attend(example: tuple[Array, ...]) -> Array:
            *parts, real, dropout_keys, terms = example
            q, k, v = (part.reshape(len(part), heads, -1) for part in parts)
            scores = _scores(q, k, RelativePositions(relative.window, *terms))
            weights = jax.nn.softmax(jnp.where(real, scores, _MASKED))
            features = (np.arange(heads)[:, None, None] << 20) + np.arange(len(k))
            weights = _drop(dropout, weights, dropout_keys[:, None], features.astype(np.uint32))
            return jnp.einsum("aqk,kad->qad", weights, v).reshape(len(q), -1)

        indices, q = padded(query_rows, queries)
        (key_indices, k), (_, v) = padded(rows, keys), padded(rows, values)
        dropout_keys = padded(query_rows, query_rows.keys)[1]
        terms = jax.tree.map(lambda x: padded(rows, x)[1], relative[1:])
        context = jax.lax.map(attend, (q, k, v, key_indices < len(keys), dropout_keys, terms))
        return jnp.zeros_like(queries).at[indices].add(context, mode="drop")


def _scores(q: Array, k: Array, relative: RelativePositions) -> Array:
    """Return one example's scaled scores [heads, queries, keys], from [tokens, heads, width]."""
    (length, heads, width), scores = k.shape, jnp.einsum("qad,kad->aqk", q, k)
    offsets = jnp.arange(length) - jnp.arange(len(q))[:, None]  # from each query to each key
    rows = jnp.where(offsets < 0, -offsets, length + offsets)  # in the result of `table`

    def table(term: ByDistance) -> Array:
        return jnp.concatenate([term.behind, term.ahead]).reshape(2 * length, heads, -1)

    if relative.keys and relative.queries:
        with_keys = jnp.einsum("qad,rad->aqr", q, table(relative.keys))
        with_queries = jnp.einsum("kad,rad->ark", k, table(relative.queries))
        scores += jnp.take_along_axis(with_keys, rows[None], 2)
        scores += jnp.take_along_axis(with_queries, rows[None], 1)
        width *= 3
    scores *= width**-0.5
    if relative.bias:
        scores += table(relative.bias)[rows, :, 0].transpose(2, 0, 1)
    return jnp.where(abs(offsets) > relative.window, _MASKED, scores) if relative.window else scores


def _only_real(rows: RowLayout, x: Array) -> Array:
    """Zero the rows past `rows.count`, and with them those of the gradient."""
    return jnp.where(np.arange(len(x))[:, None] < rows.count, x, 0)


def _drop(dropout: Dropout, x: Array, keys: Array, features: Array) -> Array:
    if not dropout.threshold:
        return x
    return jnp.where(dropout.keeps(keys, features), x * dropout.scale, 0)


def _rounded_product(a: Array, b: Array) -> Array:
    """Multiply in bfloat16. XLA uses the processor's instructions for it only in this form."""
    a = jax.lax.optimization_barrier(a.astype(jnp.bfloat16))
    return jnp.matmul(a, b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def _bfloat16_product(x: Array, kernel: Array) -> Array:
    return _rounded_product(x, kernel)


# JAX's own rule would round the gradients that come out, and not the one that goes in.
_bfloat16_product.defvjp(
    lambda x, kernel: (_rounded_product(x, kernel), (x, kernel)),
    lambda saved, dy: (_rounded_product(dy, saved[1].T), _rounded_product(saved[0].T, dy)),
)
