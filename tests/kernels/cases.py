"""Operations at fixed capacities, so that each compiles once and runs on many real counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax
import numpy as np

from kjbert.kernels.dropout import Dropout
from kjbert.kernels.plain import Rows

EXAMPLES = 5  # the capacity
DROPOUT = Dropout.at(3, 0.25)


@dataclass(frozen=True, eq=False)
class Case:
    """In a shape, "tokens" or "examples" stands for an axis of which only some rows are real."""

    name: str
    apply: Callable  # of the ops, the tokens' rows, the examples' rows, and the inputs
    inputs: list
    output: tuple
    longest: int = 40
    precision: str = "float32"

    @property
    def capacity(self):
        return self.longest + 110

    @property
    def results(self):
        """The shapes of the output, and of each input's gradient."""
        return [self.output, *self.inputs]


@dataclass
class Sample:
    lengths: list
    keys: dict  # dropout's, for "tokens" and "examples"
    arrays: list  # the output's gradient, and then the inputs; only the real rows

    def without_first_example(self, case):
        cut = {"tokens": self.lengths[0], "examples": 1}
        pairs = zip(self.arrays, case.results, strict=True)
        arrays = [array[cut.get(shape[0], 0) :] for array, shape in pairs]
        return Sample(self.lengths[1:], {k: v[cut[k] :] for k, v in self.keys.items()}, arrays)


def has_rows(shape):
    return isinstance(shape[0], str)


def draw(case, lengths, seed=0):
    rng = np.random.default_rng(seed)
    counts = {"tokens": sum(lengths), "examples": len(lengths)}
    keys = {axis: rng.integers(2**32, size=n, dtype=np.uint32) for axis, n in counts.items()}
    shapes = [[counts.get(size, size) for size in shape] for shape in case.results]
    return Sample(list(lengths), keys, [rng.standard_normal(s, np.float32) for s in shapes])


def run(case, ops, sample, unused=np.nan):
    """The real rows of the output and of each gradient. The inputs' other rows are `unused`."""
    capacities = {"tokens": case.capacity, "examples": EXAMPLES}

    def filled(array, size, value):
        padding = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding, constant_values=value)

    def rows(axis, lengths):
        starts = filled(np.cumsum([0, *lengths], dtype=np.int32), EXAMPLES + 1, sum(lengths))
        keys = filled(sample.keys[axis], capacities[axis], 0)
        return Rows(starts[-1], keys, np.int32(len(lengths)), starts)

    arrays = [
        filled(array, capacities.get(shape[0], len(array)), unused)
        for array, shape in zip(sample.arrays, case.results, strict=True)
    ]
    both = rows("tokens", sample.lengths), rows("examples", [1] * len(sample.lengths))
    results = _compiled(case, ops)(both, *arrays)
    return [np.asarray(r)[: len(a)] for r, a in zip(results, sample.arrays, strict=True)]


@cache
def _compiled(case, ops):
    def with_gradients(both, dy, *inputs):
        y, backward = jax.vjp(lambda *inputs: case.apply(ops, *both, *inputs), *inputs)
        return y, *backward(dy)

    return jax.jit(with_gradients)


def dense(inputs, outputs, precision, longest=40):
    return Case(
        f"dense-{inputs}x{outputs}-{precision}",
        lambda ops, rows, _, *given: ops.dense(rows, *given),
        [("tokens", inputs), (inputs, outputs), (outputs,)],
        ("tokens", outputs),
        longest,
        precision,
    )


def gelu(width, form):
    shape = ("tokens", width)
    return Case(
        f"gelu-{width}-{form}", lambda ops, rows, _, x: ops.gelu(rows, x, form), [shape], shape
    )


def dropout(width):
    shape = ("tokens", width)
    return Case(
        f"dropout-{width}", lambda ops, rows, _, x: ops.dropout(rows, x, DROPOUT), [shape], shape
    )


def add_norm(width, epsilon, dropout):
    shape = ("tokens", width)
    return Case(
        f"add_norm-{width}",
        lambda ops, rows, _, *given: ops.add_norm(rows, *given, epsilon, dropout),
        [shape, shape, (width,), (width,)],
        shape,
    )


def look_up(size, width):
    def apply(ops, rows, _, table):
        return ops.look_up(rows, table, (rows.keys % size).astype(np.int32))

    return Case(f"look_up-{size}x{width}", apply, [(size, width)], ("tokens", width))


def attention(heads, size, asking, dropout, longest=40):
    """Where the "examples" ask, each has one query, as [CLS] in the last layer."""

    def apply(ops, rows, first, *given):
        own = rows if asking == "tokens" else first
        return ops.attention(own, rows, *given, heads, longest, dropout)

    queries, keys = (asking, heads * size), ("tokens", heads * size)
    name = f"attention-{heads}x{size}-{asking}-{longest}"
    return Case(name, apply, [queries, keys, keys], queries, longest)


_RANDOM = np.random.default_rng(0).integers(17, 300, 6).tolist()
# A block is 128 columns wide, and 256 deep in float32 or 512 in int16. In the three products of a
# dense layer, the depth is the inputs, the outputs and the tokens.
_DENSE = [(3, 2, 40), (531, 133, 512), (70, 1030, 40), (64, 128, 40), (*_RANDOM[:2], 40)]
CASES = [
    *(dense(i, o, precision, n) for i, o, n in _DENSE for precision in ("float32", "int16")),
    gelu(531, "tanh"),
    gelu(_RANDOM[2], "erf"),
    dropout(_RANDOM[3]),
    add_norm(7, 1e-5, Dropout()),
    add_norm(_RANDOM[4], 1e-12, DROPOUT),
    look_up(11, _RANDOM[5]),
    attention(3, 7, "tokens", Dropout()),
    attention(2, 64, "tokens", DROPOUT, longest=512),
    attention(1, 83, "tokens", DROPOUT, longest=67),
    attention(4, 26, "examples", DROPOUT),
]
