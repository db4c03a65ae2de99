"""Single operations with their gradients, on the native kernels. It imports no JAX, so that it is
quick under emulation too."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.program import (
    EXAMPLES,
    SELECTED,
    TOKENS,
    Argument,
    MemoryPlan,
    Program,
)
from kjbert.model.dropout import Dropout
from kjbert.model.ops import ByDistance, RelativePositions, RowLayout
from kjbert.tasks.sentence_encoder import POOLING_MODES

DROPOUT = Dropout.at(3, 0.25)


@dataclass(frozen=True, eq=False)
class Case:
    """In a shape, TOKENS or SELECTED stands for those rows. Each example has one selected."""

    name: str
    apply: (
        Callable  # of the ops, the tokens' rows, the selected rows, the tokens' ids and the inputs
    )
    inputs: list
    output: tuple
    longest: int = 40
    precision: str = "float32"

    @property
    def results(self):
        """The shapes of the output, and of each input's gradient."""
        return [self.output, *self.inputs]

    @property
    def most_lengths(self):
        return [37, self.longest, 1, 33, 39]


@dataclass
class Sample:
    lengths: list
    keys: dict  # dropout's, for the tokens and the selected positions
    arrays: list  # the output's gradient, and then the inputs

    @property
    def ids(self):
        return (self.keys[TOKENS] % 11).astype(np.int32)

    def without_first_example(self, case):
        cut = {TOKENS: self.lengths[0], SELECTED: 1}
        pairs = zip(self.arrays, case.results, strict=True)
        arrays = [array[cut.get(shape[0], 0) :] for array, shape in pairs]
        return Sample(self.lengths[1:], {k: v[cut[k] :] for k, v in self.keys.items()}, arrays)


def has_rows(shape):
    return isinstance(shape[0], str)


def draw(case, lengths, seed=0):
    rng = np.random.default_rng(seed)
    counts = {TOKENS: sum(lengths), SELECTED: len(lengths)}
    keys = {axis: rng.integers(2**32, size=n, dtype=np.uint32) for axis, n in counts.items()}
    shapes = [[counts.get(size, size) for size in shape] for shape in case.results]
    return Sample(list(lengths), keys, [rng.standard_normal(s, np.float32) for s in shapes])


def run_native(case, library, sample, threads=1, sampling=None):
    """The output, and the gradient of each input. Each buffer has exactly the rows that it
    needs."""
    counts = {
        TOKENS: sum(sample.lengths),
        EXAMPLES: len(sample.lengths),
        SELECTED: len(sample.lengths),
    }
    shapes = {str(n): shape for n, shape in enumerate(case.inputs)}
    weights = {name: shape for name, shape in shapes.items() if not has_rows(shape)}
    ops = TrainingOps(library, case.precision, weights, weights, counts, sampling, threads)
    inputs = [
        name if name in weights else ops.copy(Argument(name, *s)) for name, s in shapes.items()
    ]
    ops._gradients |= {buffer: None for buffer in inputs if buffer not in weights}
    ops.emit("barrier")  # A dense layer looks at the instruction before it.
    layouts = (
        RowLayout(
            kind, Argument(f"{kind} keys", kind), EXAMPLES, Argument(f"{kind} starts", EXAMPLES)
        )
        for kind in (TOKENS, SELECTED)
    )
    y = case.apply(ops, *layouts, Argument("ids", TOKENS), *inputs)
    backward = ops.backward(y)
    results = [y, *(ops._gradients.get(each) for each in inputs)]
    kept = [buffer for each in results if each for buffer in (each, each.present)]
    instructions = [*ops.packing_instructions(), *ops.instructions, *backward]
    plan = MemoryPlan(instructions, kept)
    arguments = {
        **dict(zip(["d_logits", *shapes], map(np.ascontiguousarray, sample.arrays), strict=True)),
        **{f"{kind} keys": keys for kind, keys in sample.keys.items()},
        f"{TOKENS} starts": np.cumsum([0, *sample.lengths], dtype=np.int32),
        f"{SELECTED} starts": np.arange(counts[SELECTED] + 1, dtype=np.int32),
        "ids": sample.ids,
        "extents": np.array([[0, count] * 2 for count in counts.values()], np.int32),
        "micro_batch": np.zeros(1, np.int32),
        "examples": np.arange(counts[SELECTED], dtype=np.int32).repeat(
            sample.lengths if case.output[0] == TOKENS else 1
        ),
        "draw": np.array([sample.keys[TOKENS][:1].sum() / 2**32], np.float32),
    }
    slots = Program(library, instructions, plan).run(arguments, threads)

    def read(buffer):
        rows = slots[plan.slots[buffer]].reshape(-1, buffer.width)
        return np.where(read(buffer.present) != 0, rows, 0) if buffer.present else rows

    return [
        read(result) if result else ops.gradient_of(name).reshape(shapes[name])
        for name, result in zip(["", *shapes], results, strict=True)
    ]


def dense(inputs, outputs, precision, longest=40):
    return Case(
        f"dense-{inputs}x{outputs}-{precision}",
        lambda ops, rows, _, ids, *given: ops.dense(rows, *given),
        [(TOKENS, inputs), (inputs, outputs), (outputs,)],
        (TOKENS, outputs),
        longest,
        precision,
    )


def dense_of_gelu(inputs, outputs, form):
    return Case(
        f"dense_of_gelu-{form}",
        lambda ops, rows, _, ids, x, *given: ops.dense_of_gelu(rows, x, form, *given),
        [(TOKENS, inputs), (inputs, outputs), (outputs,)],
        (TOKENS, outputs),
    )


def tied_words(width):
    """A table that is both looked up and multiplied by, under a cross-entropy."""

    def apply(ops, rows, _, ids, x, table, bias):
        x = ops.add(x, ops.look_up(rows, table, ids))
        return ops.cross_entropy(rows, ops.exact_dense(rows, x, ops.transposed(table), bias), ids)

    return Case("tied_words", apply, [(TOKENS, width), (203, width), (203,)], (TOKENS, 2))


def by_row(name, width, function):
    shape = (TOKENS, width)
    return Case(name, lambda ops, rows, _, ids, x: function(ops, rows, x), [shape], shape)


def pooling(name, width):
    def apply(ops, rows, selected, ids, x):
        return getattr(ops, name)(selected, rows, x)

    return Case(name, apply, [(TOKENS, width)], (SELECTED, width))


def every_pooling(width):
    def apply(ops, rows, selected, ids, x):
        return ops.pool_tokens(selected, rows, x, POOLING_MODES)

    return Case("pool_tokens", apply, [(TOKENS, width)], (SELECTED, len(POOLING_MODES) * width))


def add_norm(width, epsilon, dropout):
    shape = (TOKENS, width)
    return Case(
        f"add_norm-{width}",
        lambda ops, rows, _, ids, *given: ops.add_norm(rows, *given, epsilon, dropout),
        [shape, shape, (width,), (width,)],
        shape,
    )


def look_up(size, width):
    def apply(ops, rows, _, ids, table):
        return ops.look_up(rows, table, ids)

    return Case(f"look_up-{size}x{width}", apply, [(size, width)], (TOKENS, width))


def attention(heads, size, query_rows, dropout, longest=40):
    """Where the queries are SELECTED, each example has one, as [CLS] in the last layer."""

    def apply(ops, rows, selected, ids, *given):
        own = rows if query_rows == TOKENS else selected
        return ops.attention(own, rows, *given, heads, longest, dropout)

    queries, keys = (query_rows, heads * size), (TOKENS, heads * size)
    name = f"attention-{heads}x{size}-{query_rows}-{longest}"
    return Case(name, apply, [queries, keys, keys], queries, longest)


def relative_attention(heads, size, longest, window=0, terms=""):
    """`terms` is "bias" or "disentangled"."""
    shape = (TOKENS, heads * size)
    arrays = {"": [], "bias": [(TOKENS, heads)] * 2, "disentangled": [shape] * 4}[terms]

    def apply(ops, rows, _, ids, q, k, v, *given):
        pairs = [ByDistance(*given[n : n + 2]) for n in range(0, len(given), 2)]
        relative = RelativePositions(window, *[None] * (terms == "disentangled"), *pairs)
        return ops.attention(rows, rows, q, k, v, heads, longest, DROPOUT, relative)

    name = f"attention-{terms or 'window'}-{heads}x{size}-{longest}"
    return Case(name, apply, [shape] * 3 + arrays, shape, longest)


def rotate(heads, size):
    table = np.random.default_rng(0).uniform(-1, 1, (11, size)).astype(np.float32)
    shape = (TOKENS, heads * size)
    return Case(
        f"rotate-{size}", lambda ops, _, __, ids, x: ops.rotate(x, ids, table), [shape], shape
    )


def without_biases(width, inner):
    """ModernBERT's feed-forward layer, on rows that a constant maps the ids to."""

    def apply(ops, rows, _, ids, table, gamma, gate, kernel):
        x = ops.look_up(rows, table, ops.map_indices(np.arange(11)[::-1] // 2, ids))
        x = ops.norm(rows, x, gamma, None, 1e-5)
        both = ops.dense(rows, x, gate, None), ops.dense(rows, x, kernel, None)
        return ops.gated_gelu(rows, *both, "erf")

    inputs = [(6, width), (width,), (width, inner), (width, inner)]
    return Case("without_biases", apply, inputs, (TOKENS, inner))


_RANDOM = np.random.default_rng(0).integers(17, 300, 6).tolist()
# A block is 128 deep. In the three products of a dense layer, the depth is the inputs, the outputs
# and the tokens.
_DENSE = [(3, 2, 40), (531, 133, 700), (70, 3100, 40), (128, 256, 40), (*_RANDOM[:2], 40)]
_PRECISIONS = ("float32", "int16", "int8", "bfloat16")
CASES = [
    *(dense(i, o, precision, n) for i, o, n in _DENSE for precision in _PRECISIONS),
    dense_of_gelu(1100, 20, "tanh"),
    dense_of_gelu(_RANDOM[2], 20, "erf"),
    tied_words(9),
    by_row("gelu-tanh", 531, lambda ops, rows, x: ops.gelu(rows, x, "tanh")),
    by_row("gelu-erf", _RANDOM[2], lambda ops, rows, x: ops.gelu(rows, x, "erf")),
    by_row("tanh", 21, lambda ops, rows, x: ops.tanh(x)),
    by_row("dropout", _RANDOM[3], lambda ops, rows, x: ops.dropout(rows, x, DROPOUT)),
    by_row("residual", 21, lambda ops, rows, x: ops.add(x, ops.relu(ops.add(x, x)))),
    pooling("first_tokens", 19),
    pooling("mean_tokens", 19),
    every_pooling(19),
    add_norm(7, 1e-5, Dropout()),
    add_norm(_RANDOM[4], 1e-12, DROPOUT),
    look_up(11, _RANDOM[5]),
    look_up(900, 150),
    attention(3, 7, TOKENS, Dropout()),
    attention(2, 64, TOKENS, DROPOUT, longest=512),
    attention(1, 83, TOKENS, DROPOUT, longest=67),
    attention(4, 26, SELECTED, DROPOUT),
    relative_attention(2, 20, 230, window=5),
    relative_attention(1, 64, 300, window=64),
    relative_attention(3, 7, 101, terms="bias"),
    relative_attention(2, 21, 113, terms="disentangled"),
    rotate(3, 64),
    rotate(2, 6),
    without_biases(19, 300),
]
