"""Records a forward pass together with its backward pass: reverse-mode differentiation of the
native kernels.

Each device goes backward through its own examples. The gradients of activations are sparse, so a
row that sampling has dropped costs nothing. The weights' gradients are sums over the rows of all
devices: the devices meet about once a layer, and each then computes a slice of them.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kjbert.kernels.library import open_library
from kjbert.kernels.program import BARRIER, Argument, Buffer, Instruction, Operand, aligned_floats
from kjbert.kernels.recording import ACTIVATIONS, NOT_PACKED, PRECISIONS, Kernel, RecordingOps
from kjbert.model.dropout import Dropout
from kjbert.model.ops import RowLayout

MICRO_BATCH = Argument("micro_batch", 1)  # its number within the batch
_PRODUCTS_A_MEETING = 6  # a transformer layer's dense layers
_BLOCK, _LINE = 128, 16  # as in c/packing.h and c/vector.h


class Sampling(NamedTuple):
    """The thresholds of sampling, as multiples of the root mean square of the gradient's sizes.

    Something smaller than its threshold is kept with a probability in proportion to its size.
    """

    examples: float  # against the other examples of the micro-batch
    input_rows: float  # a token, for the gradient of a dense layer's input, against its example's
    weight_rows: float  # the same, for the gradient of the layer's weights


@dataclass
class PackedWeights:
    """A matrix as the right operand of `x @ w` (its columns) and of `x @ w.T` (its rows)."""

    precision: int  # an index of PRECISIONS
    columns: np.ndarray = field(default_factory=lambda: NOT_PACKED)
    rows: np.ndarray = field(default_factory=lambda: NOT_PACKED)


class TrainingOps(RecordingOps):
    """Records the forward pass in `instructions`. Then `backward` records the gradients.

    Args:
        shapes: every weight's, by name. Weights are arguments of the programs.
        trained: the names of the weights that get a gradient.
        capacity: the most rows of each kind in a micro-batch.
        sampling: None for the exact gradient.
        team_threads: of all devices together.
    """

    def __init__(
        self,
        library: Path,
        precision: str,
        shapes: Mapping[str, tuple[int, ...]],
        trained: Collection[str],
        capacity: Mapping[str, int],
        sampling: Sampling | None,
        team_threads: int,
    ) -> None:
        super().__init__(library, precision)
        self._shapes, self._capacity, self._sampling = shapes, capacity, sampling
        self._team_threads = team_threads
        self.packed_weights: dict[str, PackedWeights] = {}
        self.kept_counts = np.zeros(5, np.int64)  # that sampling adds to: see c/sampling.c

        sizes = {name: math.prod(shapes[name]) for name in trained}
        starts = np.cumsum([0, *(size + -size % _LINE for size in sizes.values())]).tolist()
        self.gradient = aligned_floats(starts[-1], zeros=True)  # of all trained weights
        self.places = {n: slice(at, at + sizes[n]) for n, at in zip(sizes, starts, strict=False)}
        # After how many of the backward pass's barriers each weight's gradient is complete.
        self.complete_after: dict[str, int] = {}

        self._tape: list[tuple[Buffer, str, Callable[[], None]]] = []
        self._gradients: dict[Buffer, Buffer | None] = {}  # has every buffer that needs one
        self._read_only: set[Buffer] = set()  # gradients that something else will still read
        self._uses = Counter[str]()
        self._before_barrier: list[Instruction] = []
        self._after_barrier: list[Instruction] = []
        self._waiting_weights: set[str] = set()
        self._barriers = 0

    def weight(self, name: str) -> Argument:
        *rows, width = self._shapes[name]
        return Argument(name, math.prod(rows), width)

    def gradient_of(self, name: str) -> np.ndarray:
        """A view of one weight's part of `gradient`, as a matrix."""
        return self.gradient[self.places[name]].reshape(-1, self._shapes[name][-1])

    def packed(self, kernel: Kernel, precision: str) -> np.ndarray:
        forms = self.packed_weights.setdefault(
            kernel.name, PackedWeights(PRECISIONS.index(precision))
        )
        form, shape = "rows" if kernel.transposed else "columns", self._shapes[kernel.name]
        if getattr(forms, form) is NOT_PACKED:
            lines, depth = shape if kernel.transposed else shape[::-1]
            setattr(forms, form, aligned_floats(self.packed_size(precision, lines, depth)))
        return getattr(forms, form)

    def backward(self, logits: Buffer) -> list[Instruction]:
        """The instructions that go from the gradient of the `logits` to that of the weights.

        Their argument "d_logits" has the rows of the whole micro-batch. Sampling also reads
        "examples", which has each row's, and a uniform number "draw".
        """
        forward, self.instructions = self.instructions, []
        own, sparse = Argument("d_logits", logits.rows, logits.width, True), _sparse_like(logits)
        if self._sampling:
            rows = self._capacity[str(logits.rows)]
            whole = Argument("d_logits", rows, logits.width), Argument("examples", rows)
            given = own, *whole, Argument("draw", 1), sparse, self.kept_counts
            self.emit("sample_examples", *given, threshold=self._sampling.examples)
        else:
            self.emit("to_sparse", own, sparse)
        self._gradients[logits] = sparse
        for output, scope, differentiate in reversed(self._tape):
            if self._gradients[output]:
                with self.scope(scope):
                    differentiate()
        self._meet()
        backward, self.instructions = self.instructions, forward
        self._tape.clear()  # Its functions refer to this object, whose memory must go promptly.
        return backward

    # Each operation records its forward pass, and notes how to differentiate it.

    def look_up(self, rows: RowLayout, table: str | Buffer, indices: Argument) -> Buffer:
        y = super().look_up(rows, table, indices)

        def differentiate() -> None:
            if isinstance(table, Buffer):
                self.emit("look_up_gradient", indices, self._take(y), self._accumulator(table))
            else:
                given = self.copy(indices), self._take(y)
                self._for_weights([table], "embedding_gradient", *given)

        return self._note(y, [table], differentiate)

    def mean_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Buffer) -> Buffer:
        y = super().mean_tokens(head_rows, rows, x)

        def differentiate() -> None:
            self.emit("mean_pool_gradient", rows.starts, self._take(y), self._accumulator(x))

        return self._note(y, [x], differentiate)

    def add(self, a: Buffer, b: Buffer) -> Buffer:
        y = super().add(a, b)

        def differentiate() -> None:
            self._read_only.add(dy := self._take(y))
            self._give(a, dy)
            self._give(b, dy)

        return self._note(y, [a, b], differentiate)

    def dropout(self, rows: RowLayout, x: Buffer, dropout: Dropout) -> Buffer:
        y = super().dropout(rows, x, dropout)

        def differentiate() -> None:
            dx = _sparse_like(x)
            self.emit("dropout", rows.keys, self._take(y), dx, **dropout._asdict())
            self._give(x, dx)

        return y if y is x else self._note(y, [x], differentiate)

    def add_norm(
        self,
        rows: RowLayout,
        x: Buffer,
        residual: Buffer,
        gamma: str,
        beta: str,
        epsilon: float,
        dropout: Dropout,
    ) -> Buffer:
        y = super().add_norm(rows, x, residual, gamma, beta, epsilon, dropout)
        operands = self.instructions[-1].operands
        normalized = operands[-2] = Buffer(x.rows, x.width)  # Prediction overwrites it with y.
        saved = normalized, operands[-1], self.weight(gamma)

        def differentiate() -> None:
            dy, dx, d_residual = self._take(y), _sparse_like(x), _sparse_like(x)
            how = dropout._asdict()
            self.emit("add_norm_gradients", rows.keys, *saved, dy, dx, d_residual, **how)
            self._give(x, dx)
            self._give(residual, d_residual)
            self._for_weights([gamma, beta], "norm_weight_gradients", normalized, dy)

        return self._note(y, [x, residual, gamma, beta], differentiate)

    def attention(
        self,
        query_rows: RowLayout,
        rows: RowLayout,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        heads: int,
        longest: int,
        dropout: Dropout,
    ) -> Buffer:
        y = super().attention(query_rows, rows, queries, keys, values, heads, longest, dropout)
        forward, inputs = self.instructions[-1], [queries, keys, values]

        def differentiate() -> None:
            gradients = list(map(_sparse_like, inputs))
            given = *forward.operands[:-1], self._take(y)
            self.emit("attention_gradients", *given, *gradients, **forward.attributes)
            for x, dx in zip(inputs, gradients, strict=True):
                self._give(x, dx)

        return self._note(y, inputs, differentiate)

    def cross_entropy(self, rows: RowLayout, logits: Buffer, targets: Argument) -> Buffer:
        y = super().cross_entropy(rows, logits, targets)

        def differentiate() -> None:
            d_logits = _sparse_like(logits)
            self.emit("cross_entropy_gradient", targets, logits, y, self._take(y), d_logits)
            self._give(logits, d_logits)

        return self._note(y, [logits], differentiate)

    def _activation(self, x: Buffer, name: str) -> Buffer:
        return self._note_activation(x, name, super()._activation(x, name))

    def _note_activation(self, x: Buffer, name: str, y: Buffer) -> Buffer:
        def differentiate() -> None:
            gradient = self._accumulator(y)
            self.emit("activation_gradient", x, gradient, activation=ACTIVATIONS.index(name))
            self._give(x, gradient)

        return self._note(y, [x], differentiate)

    def _dense(
        self, rows: RowLayout, x: Buffer, activation: str, kernel: Kernel, bias: str, exact: bool
    ) -> Buffer:
        y = super()._dense(rows, x, activation, kernel, bias, exact)
        x_squares, precision = (
            self.instructions[-1].operands[1],
            "float32" if exact else self.precision,
        )
        # The activation's result is never stored, but it has a gradient.
        activated = x
        if activation != "identity":
            activated = self._note_activation(x, activation, Buffer(x.rows, x.width))
        self._uses[kernel.name] += 1
        salt = zlib.crc32(f"{kernel.name} {self._uses[kernel.name]}".encode())

        def differentiate() -> None:
            dy = self._take(y)
            assert dy.present
            for_input = for_weights = dy.present
            if self._sampling and not exact:
                for_input, for_weights = Buffer(y.rows, 1), Buffer(y.rows, 1)
                self.emit(
                    "sample_rows",
                    *(
                        rows.starts,
                        rows.keys,
                        x_squares,
                        dy,
                        for_input,
                        for_weights,
                        self.kept_counts,
                    ),
                    input_threshold=self._sampling.input_rows,
                    weight_threshold=self._sampling.weight_rows,
                    salt=salt,
                )
            if activated in self._gradients:
                weights = self.packed(Kernel(kernel.name, not kernel.transposed), precision)
                given = dy, for_input, weights, self._accumulator(activated)
                self.emit("dense_input_gradient", *given, precision=PRECISIONS.index(precision))
            self._dense_weight_gradients(x, activation, dy, for_weights, kernel, bias, precision)

        return self._note(y, [activated, kernel.name, bias], differentiate)

    def _dense_weight_gradients(
        self,
        x: Buffer,
        activation: str,
        dy: Buffer,
        factors: Buffer,
        kernel: Kernel,
        bias: str,
        precision: str,
    ) -> None:
        if kernel.name not in self.places and bias not in self.places:
            return
        code = open_library(self.library).kjbert_weight_gradient_precision(
            PRECISIONS.index(precision)
        )
        depth, (rows, columns) = self._capacity[str(x.rows)], self._shapes[kernel.name]
        packed = [
            Buffer(1, self.packed_size(PRECISIONS[code], rows, depth, left=True)),
            Buffer(1, self.packed_size(PRECISIONS[code], columns, depth)),
            Buffer(-(-depth // _BLOCK), dy.width),
            Buffer(1, 1),
        ]
        how = {"precision": code, "team_threads": self._team_threads}
        self._for_weights(
            [kernel.name, bias], "dense_weight_gradients", *packed, second=True, **how
        )
        self._read_only.add(dy)
        how = {"activation": ACTIVATIONS.index(activation), "transposed": kernel.transposed}
        operands: list[Operand] = [x, dy, factors, *packed]
        self._before_barrier.append(
            Instruction("pack_gradient_operands", operands, how | {"precision": code}, self._scope)
        )
        if len(self._after_barrier) == _PRODUCTS_A_MEETING:
            self._meet()

    # The tape

    def _note(
        self, y: Buffer, inputs: Collection[object], differentiate: Callable[[], None]
    ) -> Buffer:
        """Put an operation on the tape, if any of its `inputs` needs a gradient."""
        if any(each in self._gradients or each in self.places for each in inputs):
            self._gradients[y] = None
            self._tape.append((y, self._scope, differentiate))
        return y

    def _take(self, y: Buffer) -> Buffer:
        gradient = self._gradients[y]
        assert gradient
        return gradient

    def _accumulator(self, x: Buffer) -> Buffer:
        """The gradient of `x` so far, in a buffer that may be changed in place."""
        gradient = self._gradients[x]
        if gradient and gradient not in self._read_only:
            return gradient
        self.emit("clear", fresh := _sparse_like(x))
        if gradient:
            self.emit("accumulate", gradient, fresh)
        self._gradients[x] = fresh
        return fresh

    def _give(self, x: Buffer, gradient: Buffer) -> None:
        """Add `gradient` to that of `x`, if `x` needs one."""
        if self._gradients.get(x):
            self.emit("accumulate", gradient, self._accumulator(x))
        elif x in self._gradients:
            self._gradients[x] = gradient

    def _for_weights(
        self, names: list[str], kernel: str, *given: Buffer, second: bool = False, **more: float
    ) -> None:
        """Have the team compute some weights' gradients when it next meets.

        The kernel runs after the meeting's first barrier, or after its `second`.
        """
        if not any(name in self.places for name in names):
            return
        if self._waiting_weights.intersection(names):  # Two kernels must not add to one at once.
            self._meet()
        gradients = [
            self.gradient_of(name) if name in self.places else np.zeros(self._shapes[name], "f4")
            for name in names
        ]
        how = {"shared": any(name in self.complete_after for name in names), **more}
        instruction = Instruction(kernel, [MICRO_BATCH, *given, *gradients], how, self._scope)
        (self._after_barrier if second else self._before_barrier).append(instruction)
        self._read_only.update(given)
        self._waiting_weights.update(names)

    def _meet(self) -> None:
        if self._waiting_weights:
            self.instructions += [BARRIER, *self._before_barrier, BARRIER, *self._after_barrier]
            self._barriers += 2
        self.complete_after |= dict.fromkeys(self._waiting_weights, self._barriers + 1)
        self._before_barrier, self._after_barrier, self._waiting_weights = [], [], set()


def _sparse_like(x: Buffer) -> Buffer:
    return Buffer(x.rows, x.width, present=Buffer(x.rows, 1))
