"""The operations of `PlainOps` as calls of the C kernels, each with its gradient."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kjbert.kernels.choice import has_amx
from kjbert.kernels.dropout import Array, Dropout
from kjbert.kernels.ops import Rows
from kjbert.kernels.plain import PlainOps


@dataclass(frozen=True, kw_only=True)
class NativeOps(PlainOps):
    library: Path
    threads: int = 1  # of one call

    def call(
        self,
        name: str,
        results: Sequence[Any],
        *arguments: Array,
        in_place: dict[int, int] | None = None,
        **attributes: float,
    ) -> Sequence[Array]:
        """Run a kernel. Each of `results` has the shape of one; the C file lists the arguments."""
        shapes = [jax.ShapeDtypeStruct(result.shape, np.float32) for result in results]
        kernel = jax.ffi.ffi_call(
            _target(self.library, name), shapes, input_output_aliases=in_place
        )
        numbers = {key: np.float64(value) for key, value in attributes.items()}
        return kernel(*arguments, threads=np.float64(self.threads), **numbers)

    def look_up(self, rows: Rows, table: Array, indices: Array) -> Array:
        result, whole = _shape(len(indices), table.shape[1]), _shape(*table.shape)
        return _with_gradient(
            lambda fixed, table: (*self.call("look_up", [result], *fixed, table), ()),
            lambda fixed, dy: self.call("look_up_gradient", [whole], *fixed, dy),
            (rows.count, indices),
            table,
        )

    def dense(self, rows: Rows, x: Array, kernel: Array, bias: Array) -> Array:
        if self.precision == "bfloat16" and not has_amx(self.library):
            return super().dense(rows, x, kernel, bias)
        call = partial(
            self.call, int16=self.precision == "int16", bfloat16=self.precision == "bfloat16"
        )
        result, inputs = _shape(len(x), bias.size), [_shape(*a.shape) for a in (x, kernel, bias)]
        return _with_gradient(
            lambda count, *given: (*call("dense", [result], count, *given), given[:2]),
            lambda count, *given: call("dense_gradients", inputs, count, *given),
            rows.count,
            *(x, kernel, bias),
        )

    def gelu(self, rows: Rows, x: Array, form: str) -> Array:
        call = partial(self.call, erf=form == "erf")
        return _with_gradient(
            lambda count, x: (*call("gelu", [x], count, x), [x]),
            lambda count, x, dy: call("gelu_gradient", [x], count, x, dy),
            rows.count,
            x,
        )

    def dense_of_gelu(self, rows: Rows, x: Array, form: str, kernel: Array, bias: Array) -> Array:
        call, both = partial(self.call, erf=form == "erf"), super().dense_of_gelu

        def forward(rows: Rows, x: Array, *weights: Array) -> tuple[Array, Any]:
            return both(rows, x, form, *weights), (x, weights)

        def backward(rows: Rows, x: Array, weights: Any, dy: Array) -> Sequence[Array]:
            # The kernel ignores dy. Without it, XLA would keep the forward pass's result instead.
            (again,) = call("gelu", [x], rows.count, x, dy)
            d_again, *d_weights = jax.vjp(partial(self.dense, rows), again, *weights)[1](dy)
            return *call("gelu_gradient", [x], rows.count, x, d_again), *d_weights

        return _with_gradient(forward, backward, rows, x, kernel, bias)

    def dropout(self, rows: Rows, x: Array, dropout: Dropout) -> Array:
        def drop(fixed: Sequence[Array], x: Array) -> Sequence[Array]:
            return self.call("dropout", [x], *fixed, x, **dropout._asdict())

        if not dropout.threshold:
            return x
        return _with_gradient(lambda *given: (*drop(*given), ()), drop, (rows.count, rows.keys), x)

    def add_norm(
        self,
        rows: Rows,
        x: Array,
        residual: Array,
        gamma: Array,
        beta: Array,
        epsilon: float,
        dropout: Dropout,
    ) -> Array:
        call: Any = partial(self.call, epsilon=epsilon, **dropout._asdict())

        def forward(fixed: Sequence[Array], x: Array, *more: Array) -> tuple[Array, list[Array]]:
            y, *saved = call("add_norm", [x, x, _shape(len(x))], *fixed, x, *more)
            return y, [*saved, more[1]]

        def backward(fixed: Sequence[Array], *given: Array) -> Sequence[Array]:
            _, _, gamma, dy = given
            return call("add_norm_gradients", [dy, dy, gamma, gamma], *fixed, *given)

        return _with_gradient(forward, backward, (rows.count, rows.keys), x, residual, gamma, beta)

    def attention(
        self,
        asking: Rows,
        rows: Rows,
        queries: Array,
        keys: Array,
        values: Array,
        heads: int,
        longest: int,
        dropout: Dropout,
    ) -> Array:
        call: Any = partial(self.call, heads=heads, **dropout._asdict())
        return _with_gradient(
            lambda fixed, *given: (*call("attention", given[:1], *fixed, *given), given),
            lambda fixed, *given: call("attention_gradients", given[:3], *fixed, *given),
            (rows.examples, asking.starts, rows.starts, asking.keys),
            *(queries, keys, values),
        )


def _with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], fixed: Any, *inputs: Array
) -> Array:
    """The result of `forward(fixed, *inputs)`, which returns it and some arrays to save.

    `backward(fixed, *saved, the result's gradient)` gives those of the inputs.
    """

    def forward_saving(fixed: Any, *inputs: Array) -> tuple[Array, Any]:
        result, saved = forward(fixed, *inputs)
        return result, (fixed, *saved)

    function = jax.custom_vjp(lambda fixed, inputs: forward(fixed, *inputs)[0])
    function.defvjp(
        lambda fixed, inputs: forward_saving(fixed, *inputs),
        lambda saved, gradient: (None, tuple(backward(*saved, gradient))),
    )
    return function(fixed, inputs)


def _shape(*dimensions: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dimensions, np.float32)


@cache
def _target(library: Path, name: str) -> str:
    handler = getattr(ctypes.CDLL(str(library)), f"kjbert_{name}")
    target = f"kjbert_{name}.{library.stem}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target
