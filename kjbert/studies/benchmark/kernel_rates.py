"""Times the native kernels and their plain twins on one core."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kjbert.config.settings import CoreSettings, TrainingSettings
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.kernels.dropout import Array, Dropout
from kjbert.kernels.native import NativeOps
from kjbert.kernels.plain import PlainOps, Rows
from kjbert.runtime.frameworks import import_keras
from kjbert.runtime.mesh import local_mesh
from kjbert.runtime.start import start_runtime
from kjbert.spec import Architecture
from kjbert.training.optimizers import KerasUpdate, NativeUpdate, keras_optimizer, slots_by_name
from kjbert.training.step import State, Update

_ROUNDS = 11
_COLD_BYTES = 128 << 20  # of weights that are gone through before one is used again
_MOST_COPIES = 1024
_PEAK_OPERATIONS = 5e8  # of one call
_OPERATIONS, _ELEMENTS = "Gop/s", "G elements/s"

Call = Callable[[], Any]


class Case(NamedTuple):
    kernel: str
    side: str
    unit: str
    work: float  # of one call
    call: Call


def measure(
    architecture: Architecture, lengths: np.ndarray, longest: int, turn_seconds: float
) -> list[dict[str, Any]]:
    """A row for each kernel, with the rate of each side. It needs a process of its own."""
    start_runtime(CoreSettings(1, 1), architecture, None)
    cases = list(_cases(architecture, lengths, longest))
    rounds = [[_seconds(case.call, turn_seconds) for case in cases] for _ in range(1 + _ROUNDS)]
    rows: dict[str, dict[str, Any]] = {}
    # The first round compiled.
    for case, seconds in zip(cases, np.median(rounds[1:], axis=0).tolist(), strict=True):
        row = rows.setdefault(case.kernel, {"kernel": case.kernel, "unit": case.unit})
        row[case.side] = case.work / 1e9 / seconds
    return list(rows.values())


def _seconds(call: Call, turn: float) -> float:
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < turn:
        jax.block_until_ready(call())
        calls += 1
    return (time.perf_counter() - started) / calls


def _cases(arch: Architecture, lengths: np.ndarray, longest: int) -> Iterator[Case]:
    native = make_ops(choose_form("native"))
    assert isinstance(native, NativeOps)
    sides = {"float32": native, "int16": replace(native, precision="int16"), "xla": PlainOps()}
    hidden, inner, tokens = arch.hidden_size, arch.intermediate_size, int(lengths.sum())
    rows = rows_of(lengths)
    for side in ("float32", "int16"):
        yield Case("the core's peak", side, _OPERATIONS, *_peak(native, side == "int16"))
    for shape in ((hidden, hidden), (hidden, inner), (inner, hidden)):
        name, work = "dense {} × {}".format(*shape), 2 * tokens * shape[0] * shape[1]
        kernels = cold_kernels(*shape)
        for side, ops in sides.items():
            forward, backward = dense_calls(ops, rows, kernels)
            yield Case(f"{name}, forward", side, _OPERATIONS, work, forward)
            yield Case(f"{name}, backward", side, _OPERATIONS, 2 * work, backward)
    del sides["int16"]
    yield from token_cases(arch, lengths, longest, sides)
    # With their gradients and moments, a quarter as many weights are as cold.
    count = min(2 * arch.num_hidden_layers, -(-_COLD_BYTES // (16 * hidden * inner)))
    for side, call in _updates(native, count, (hidden, inner)).items():
        yield Case("AdamW", side, _ELEMENTS, count * hidden * inner, call)


def token_cases(
    arch: Architecture, lengths: np.ndarray, longest: int, sides: Mapping[str, PlainOps]
) -> Iterator[Case]:
    """The kernels that read no matrix."""
    hidden, inner, tokens = arch.hidden_size, arch.intermediate_size, int(lengths.sum())
    rows = rows_of(lengths)

    def attention(ops: PlainOps, rows: Rows, q: Array, k: Array, v: Array) -> Array:
        dropout = Dropout.at(1, arch.attention_probs_dropout_prob)
        return ops.attention(rows, rows, q, k, v, arch.num_attention_heads, longest, dropout)

    def gelu(ops: PlainOps, rows: Rows, x: Array) -> Array:
        return ops.gelu(rows, x, "tanh")

    def add_norm(ops: PlainOps, rows: Rows, x: Array, y: Array, gamma: Array, beta: Array) -> Array:
        return ops.add_norm(rows, x, y, gamma, beta, 1e-12, Dropout.at(2, arch.hidden_dropout_prob))

    x, products = (tokens, hidden), 4 * hidden * int(lengths @ lengths)
    others: list[tuple[str, Callable[..., Array], list[tuple[int, ...]], str, int]] = [
        ("attention", attention, [x, x, x], _OPERATIONS, products),
        ("GELU", gelu, [(tokens, inner)], _ELEMENTS, tokens * inner),
        ("add_norm", add_norm, [x, x, (hidden,), (hidden,)], _ELEMENTS, tokens * hidden),
    ]
    for name, function, shapes, unit, work in others:
        for side, ops in sides.items():
            forward, backward = _calls(partial(function, ops), rows, [_random(*s) for s in shapes])
            yield Case(f"{name}, forward", side, unit, work, forward)
            yield Case(
                f"{name}, backward", side, unit, work * (1 + (unit == _OPERATIONS)), backward
            )


def rows_of(lengths: np.ndarray) -> Rows:
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    keys = np.arange(starts[-1], dtype=np.uint32)
    return jax.device_put(Rows(starts[-1], keys, np.int32(len(lengths)), starts))


def cold_kernels(inputs: int, outputs: int) -> Iterator[Array]:
    """Copies of a matrix in an endless round, so that each comes from main memory as in a step."""
    kernel = _random(inputs, outputs)
    copies = min(_MOST_COPIES, -(-_COLD_BYTES // kernel.nbytes))
    return itertools.cycle([kernel.copy() for _ in range(copies)])


def dense_calls(ops: PlainOps, rows: Rows, kernels: Iterator[Array]) -> tuple[Call, Call]:
    """Forward, and both gradients."""
    (inputs, outputs), tokens = next(kernels).shape, len(rows.keys)
    x, bias, dy = _random(tokens, inputs), _random(outputs), _random(tokens, outputs)
    forward = jax.jit(ops.dense)
    # The gradients need nothing of the forward product, so XLA drops it.
    backward = jax.jit(lambda rows, dy, *given: jax.vjp(partial(ops.dense, rows), *given)[1](dy))
    return (
        lambda: forward(rows, x, next(kernels), bias),
        lambda: backward(rows, dy, x, next(kernels), bias),
    )


def _calls(
    function: Callable[..., Array], rows: Rows, inputs: Sequence[Array]
) -> tuple[Call, Call]:
    """Forward, and backward from what a forward pass saved."""
    y, pull = jax.jit(lambda rows, *given: jax.vjp(partial(function, rows), *given))(rows, *inputs)
    backward = jax.jit(lambda pull, dy: pull(dy))
    return partial(jax.jit(function), rows, *inputs), partial(backward, pull, y)


def _peak(ops: NativeOps, int16: bool) -> tuple[float, Call]:
    def program(repeats: int) -> Call:
        scalar = jax.ShapeDtypeStruct((), np.float32)
        return jax.jit(lambda: ops.call("peak", [scalar], repeats=repeats, int16=int16)[0])

    each = float(program(1)())
    repeats = max(1, int(_PEAK_OPERATIONS / each))
    return repeats * each, program(repeats)


def _updates(ops: NativeOps, count: int, shape: tuple[int, int]) -> dict[str, Call]:
    settings, names = TrainingSettings(), [f"layer_{n}/kernel" for n in range(count)]
    optimizer = keras_optimizer(settings)
    optimizer.build([import_keras().Variable(np.zeros(shape, np.float32)) for _ in names])
    slots = slots_by_name(optimizer, names)
    gradients, losses = {name: _random(1, *shape) for name in names}, _random(1)

    def repeated(update: Update) -> Call:
        step = jax.jit(update.__call__, donate_argnums=0)
        weights = {name: _random(*shape) for name in names}
        state = State(weights, {name: slot.value.copy() for name, slot in slots.items()})

        def call() -> State:
            nonlocal state
            state = step(state, gradients, losses)[0]
            return state

        return call

    return {
        "float32": repeated(NativeUpdate(ops, local_mesh(1), settings)),
        "xla": repeated(KerasUpdate(optimizer, names, list(slots))),
    }


def _random(*shape: int) -> Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
