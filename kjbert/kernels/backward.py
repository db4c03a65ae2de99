"""Reverse-mode differentiation of the native kernels: records both passes as instructions.

Each device goes backward through its own examples. The gradients of activations are sparse, so a
row that sampling has dropped costs nothing. The weights' gradients are sums over the rows of all
devices: about once a layer the devices wait at a barrier, and each then computes a slice of them.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kjbert.kernels.library import open_library
from kjbert.kernels.program import (
    BARRIER,
    LINE_FLOATS,
    Argument,
    Buffer,
    Instruction,
    aligned_floats,
)
from kjbert.kernels.recording import ACTIVATIONS, NOT_PACKED, PRECISIONS, RecordingOps, WeightMatrix
from kjbert.model.dropout import Dropout
from kjbert.model.ops import NO_RELATIVE_POSITIONS, RelativePositions, RowLayout

MICRO_BATCH = Argument("micro_batch", 1)  # its number within the batch
PRODUCTS_PER_FLUSH = 6  # the dense layers of one transformer layer
_BLOCK = 128  # as in c/packing.h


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
        shapes: the shape of every weight, by name. Weights are arguments of the programs.
        trained: the names of the weights that get a gradient.
        capacity: the most rows of each kind in a micro-batch.
        sampling: None for the exact gradient.
        team_threads: the number of threads of all devices together.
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
        super().__init__(library, precision, shapes)
        self._capacity, self._sampling, self._team_threads = capacity, sampling, team_threads
        self.packed_weights: dict[str, PackedWeights] = {}
        self.kept_counts = np.zeros(5, np.int64)  # c/sampling.c adds to these.

        sizes = {name: math.prod(shapes[name]) for name in trained}
        starts = np.cumsum([0, *(size + -size % LINE_FLOATS for size in sizes.values())]).tolist()
        self.gradient = aligned_floats(starts[-1], zeros=True)  # of all trained weights
        offsets = zip(sizes, starts, strict=False)
        self.gradient_slices = {name: slice(at, at + sizes[name]) for name, at in offsets}
        # After how many of the backward pass's barriers each weight's gradient is complete.
        self.complete_after: dict[str, int] = {}

        self._tape: list[tuple[Buffer, str, Callable[[], None]]] = []
        self._gradients: dict[Buffer, Buffer | None] = {}  # has every buffer that needs one
        self._read_only: set[Buffer] = set()  # gradients that something else will still read
        self._uses = Counter[str]()
        self._first_stage: list[Instruction] = []
        self._second_stage: list[Instruction] = []
        self._queued_weights: set[str] = set()
        self._barriers = 0

    def weight(self, name: str) -> Argument:
        *rows, width = self.shapes[name]
        return Argument(name, math.prod(rows), width)

    def gradient_of(self, name: str) -> np.ndarray:
        """Return a view of one weight's part of `gradient`, as a matrix."""
        return self.gradient[self.gradient_slices[name]].reshape(-1, self.shapes[name][-1])

    def packed(self, kernel: WeightMatrix, precision: str) -> np.ndarray:
        forms = self.packed_weights.setdefault(
            kernel.name, PackedWeights(PRECISIONS.index(precision))
        )
        form, shape = "rows" if kernel.transposed else "columns", self.shapes[kernel.name]
        if getattr(forms, form) is NOT_PACKED:
            setattr(forms, form, self._empty_packed(shape, kernel.transposed, precision))
        return getattr(forms, form)

    def packing_instructions(self) -> list[Instruction]:
        """Return the kernel calls that fill `packed_weights` from the weights."""
        return [
            Instruction(
                "pack_weights", [self.weight(name), w.columns, w.rows], {"precision": w.precision}
            )
            for name, w in self.packed_weights.items()
        ]

    def backward(self, logits: Buffer) -> list[Instruction]:
        """Return the instructions that take the gradient of the `logits` to that of the weights.

        Their argument "d_logits" has the rows of the whole micro-batch. Sampling also reads
        "examples", which gives each row's example, and a uniform random number "draw".
        """
        forward, self.instructions = self.instructions, []
        local, sparse = Argument("d_logits", logits.rows, logits.width, True), _sparse_like(logits)
        if self._sampling:
            rows = self._capacity[str(logits.rows)]
            whole = Argument("d_logits", rows, logits.width), Argument("examples", rows)
            operands = local, *whole, Argument("draw", 1), sparse, self.kept_counts
            self.emit("sample_examples", *operands, threshold=self._sampling.examples)
        else:
            self.emit("to_sparse", local, sparse)
        self._gradients[logits] = sparse
        for output, scope, differentiate in reversed(self._tape):
            if self._gradients[output]:
                with self.scope(scope):
                    differentiate()
        self._flush()
        backward, self.instructions = self.instructions, forward
        self._tape.clear()  # Its functions refer to this object, whose memory must go promptly.
        return backward

    def deferred(self) -> tuple[list[Instruction], list[Buffer]]:
        """Return what `backward` has left for later, and the buffers that must last until then."""
        return [], []

    # Each operation records its forward pass, and puts its backward pass on the tape.

    def look_up(self, rows: RowLayout, table: str | Buffer, indices: Argument | Buffer) -> Buffer:
        y = super().look_up(rows, table, indices)

        def differentiate() -> None:
            if isinstance(table, Buffer):
                self.emit("look_up_gradient", indices, self._gradient(y), self._accumulator(table))
            else:
                operands = self.copy(indices), self._gradient(y)
                self._queue([table], "embedding_gradient", *operands)

        return self._record(y, [table], differentiate)

    def rotate(self, x: Buffer, positions: Argument, table: np.ndarray) -> Buffer:
        y = super().rotate(x, positions, table)

        def differentiate() -> None:
            dx = _sparse_like(x)
            self.emit("rotate", positions, table, self._gradient(y), dx, direction=-1)
            self._add_gradient(x, dx)

        return self._record(y, [x], differentiate)

    def gated_gelu(self, rows: RowLayout, gate: Buffer, x: Buffer, form: str) -> Buffer:
        y = super().gated_gelu(rows, gate, x, form)
        attributes = self.instructions[-1].attributes

        def differentiate() -> None:
            dy, d_gate, dx = self._gradient(y), _sparse_like(x), _sparse_like(x)
            self.emit("gated_activation_gradients", gate, x, dy, d_gate, dx, **attributes)
            self._add_gradient(gate, d_gate)
            self._add_gradient(x, dx)

        return self._record(y, [gate, x], differentiate)

    def mean_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Buffer) -> Buffer:
        y = super().mean_tokens(head_rows, rows, x)

        def differentiate() -> None:
            self.emit("mean_pool_gradient", rows.starts, self._gradient(y), self._accumulator(x))

        return self._record(y, [x], differentiate)

    def add(self, a: Buffer, b: Buffer) -> Buffer:
        y = super().add(a, b)

        def differentiate() -> None:
            self._read_only.add(dy := self._gradient(y))
            self._add_gradient(a, dy)
            self._add_gradient(b, dy)

        return self._record(y, [a, b], differentiate)

    def dropout(self, rows: RowLayout, x: Buffer, dropout: Dropout) -> Buffer:
        y = super().dropout(rows, x, dropout)

        def differentiate() -> None:
            dx = _sparse_like(x)
            self.emit("dropout", rows.keys, self._gradient(y), dx, **dropout._asdict())
            self._add_gradient(x, dx)

        return y if y is x else self._record(y, [x], differentiate)

    def add_norm(
        self,
        rows: RowLayout,
        x: Buffer,
        residual: Buffer,
        gamma: str,
        beta: str | None,
        epsilon: float,
        dropout: Dropout,
    ) -> Buffer:
        y = super().add_norm(rows, x, residual, gamma, beta, epsilon, dropout)
        operands = self.instructions[-1].operands
        normalized = operands[-2] = Buffer(x.rows, x.width)  # Prediction overwrites it with y.
        saved = normalized, operands[-1], self.weight(gamma)

        def differentiate() -> None:
            dy, dx, d_residual = self._gradient(y), _sparse_like(x), _sparse_like(x)
            attributes = dropout._asdict()
            self.emit("add_norm_gradients", rows.keys, *saved, dy, dx, d_residual, **attributes)
            self._add_gradient(x, dx)
            self._add_gradient(residual, d_residual)
            self._queue([gamma, beta], "norm_weight_gradients", normalized, dy)

        return self._record(y, [x, residual, gamma, beta], differentiate)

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
        relative: RelativePositions = NO_RELATIVE_POSITIONS,
    ) -> Buffer:
        y = super().attention(
            query_rows, rows, queries, keys, values, heads, longest, dropout, relative
        )
        forward, inputs = self.instructions[-1], [queries, keys, values, *relative.arrays]

        def differentiate() -> None:
            gradients = list(map(_sparse_like, inputs))
            operands = [self._gradient(y) if each is y else each for each in forward.operands]
            self.emit("attention_gradients", *operands, *gradients, **forward.attributes)
            for x, dx in zip(inputs, gradients, strict=True):
                self._add_gradient(x, dx)

        return self._record(y, inputs, differentiate)

    def cross_entropy(self, rows: RowLayout, logits: Buffer, targets: Argument) -> Buffer:
        y = super().cross_entropy(rows, logits, targets)

        def differentiate() -> None:
            d_logits = _sparse_like(logits)
            self.emit("cross_entropy_gradient", targets, logits, y, self._gradient(y), d_logits)
            self._add_gradient(logits, d_logits)

        return self._record(y, [logits], differentiate)

    def _activation(self, x: Buffer, name: str) -> Buffer:
        return self._record_activation(x, name, super()._activation(x, name))

    def _record_activation(self, x: Buffer, name: str, y: Buffer) -> Buffer:
        def differentiate() -> None:
            gradient = self._accumulator(y)
            self.emit("activation_gradient", x, gradient, activation=ACTIVATIONS.index(name))
            self._add_gradient(x, gradient)

        return self._record(y, [x], differentiate)

    def _dense(
        self,
        rows: RowLayout,
        x: Buffer,
        activation: str,
        kernel: WeightMatrix,
        bias: str | None,
        exact: bool,
    ) -> Buffer:
        y = super()._dense(rows, x, activation, kernel, bias, exact)
        x_squares = self.instructions[-1].operands[1]
        precision = "float32" if exact else self.precision
        # The activation's result is never stored, but it has a gradient.
        activated = x
        if activation != "identity":
            activated = self._record_activation(x, activation, Buffer(x.rows, x.width))
        self._uses[kernel.name] += 1
        salt = zlib.crc32(f"{kernel.name} {self._uses[kernel.name]}".encode())

        def differentiate() -> None:
            dy = self._gradient(y)
            assert dy.present
            for_input = for_weights = dy.present  # each row's factor in the two gradients
            if self._sampling and not exact:
                for_input, for_weights = Buffer(y.rows, 1), Buffer(y.rows, 1)
                operands = rows.starts, rows.keys, x_squares, dy, for_input, for_weights
                _, to_input, to_weights = self._sampling
                thresholds = {"input_threshold": to_input, "weight_threshold": to_weights}
                self.emit("sample_rows", *operands, self.kept_counts, **thresholds, salt=salt)
            if activated in self._gradients:
                weights = self.packed(WeightMatrix(kernel.name, not kernel.transposed), precision)
                dx, code = self._accumulator(activated), PRECISIONS.index(precision)
                self.emit("dense_input_gradient", dy, for_input, weights, dx, precision=code)
            self._dense_weight_gradients(x, activation, dy, for_weights, kernel, bias, precision)

        return self._record(y, [activated, kernel.name, bias], differentiate)

    def _dense_weight_gradients(
        self,
        x: Buffer,
        activation: str,
        dy: Buffer,
        factors: Buffer,
        kernel: WeightMatrix,
        bias: str | None,
        precision: str,
    ) -> None:
        if kernel.name not in self.gradient_slices and bias not in self.gradient_slices:
            return
        library = open_library(self.library)
        code = library.kjbert_weight_gradient_precision(PRECISIONS.index(precision))
        depth, (rows, columns) = self._capacity[str(x.rows)], self.shapes[kernel.name]
        packed = [
            Buffer(1, self.packed_size(PRECISIONS[code], rows, depth, left=True)),
            Buffer(1, self.packed_size(PRECISIONS[code], columns, depth)),
            Buffer(-(-depth // _BLOCK), dy.width),  # each block's sum of dy
            Buffer(1, 1),  # the number of kept rows
        ]
        names = kernel.name, bias
        attributes = {"precision": code, "team_threads": self._team_threads}
        self._queue(names, "dense_weight_gradients", *packed, second=True, **attributes)
        self._read_only.add(dy)
        attributes = {"activation": ACTIVATIONS.index(activation), "precision": code}
        attributes["transposed"] = kernel.transposed
        self._first_stage.append(
            Instruction(
                "pack_gradient_operands", [x, dy, factors, *packed], attributes, self._scope
            )
        )
        if len(self._second_stage) == PRODUCTS_PER_FLUSH:
            self._flush()

    def _record(
        self, y: Buffer, inputs: Collection[object], differentiate: Callable[[], None]
    ) -> Buffer:
        """Put an operation on the tape, if any of its `inputs` needs a gradient."""
        if any(each in self._gradients or each in self.gradient_slices for each in inputs):
            self._gradients[y] = None
            self._tape.append((y, self._scope, differentiate))
        return y

    def _gradient(self, y: Buffer) -> Buffer:
        gradient = self._gradients[y]
        assert gradient
        return gradient

    def _accumulator(self, x: Buffer) -> Buffer:
        """Return the gradient of `x` so far, in a buffer that may be changed in place."""
        gradient = self._gradients[x]
        if gradient and gradient not in self._read_only:
            return gradient
        self.emit("clear", fresh := _sparse_like(x))
        if gradient:
            self.emit("accumulate", gradient, fresh)
        self._gradients[x] = fresh
        return fresh

    def _add_gradient(self, x: Buffer, gradient: Buffer) -> None:
        """Add `gradient` to that of `x`, if `x` needs one."""
        if self._gradients.get(x):
            self.emit("accumulate", gradient, self._accumulator(x))
        elif x in self._gradients:
            self._gradients[x] = gradient

    def _queue(
        self,
        names: Sequence[str | None],
        kernel: str,
        *operands: Buffer,
        second: bool = False,
        **more: float,
    ) -> None:
        """Queue a kernel that computes the gradients of the weights `names` from all devices.

        It runs in the next `_flush`: after the first barrier, or after the `second`.
        """
        trained = [name for name in names if name and name in self.gradient_slices]
        if not trained:
            return
        if self._queued_weights.intersection(trained):  # Two kernels must not add to one at once.
            self._flush()
        # The gradient of a frozen weight, or of a bias that the layer lacks, is thrown away.
        shapes = [self.shapes[name] if name else self.shapes[trained[0]][-1:] for name in names]
        gradients = [
            self.gradient_of(name) if name and name in trained else np.zeros(shape, "f4")
            for name, shape in zip(names, shapes, strict=True)
        ]
        attributes = {"shared": any(name in self.complete_after for name in trained), **more}
        instruction = Instruction(
            kernel, [MICRO_BATCH, *operands, *gradients], attributes, self._scope
        )
        (self._second_stage if second else self._first_stage).append(instruction)
        self._read_only.update(operands)
        self._queued_weights.update(trained)

    def _flush(self) -> None:
        """Record the queued kernels in two stages, each behind a barrier."""
        if self._queued_weights:
            self.instructions += [BARRIER, *self._first_stage, BARRIER, *self._second_stage]
            self._barriers += 2
        self.complete_after |= dict.fromkeys(self._queued_weights, self._barriers + 1)
        self._first_stage, self._second_stage, self._queued_weights = [], [], set()


def _sparse_like(x: Buffer) -> Buffer:
    return Buffer(x.rows, x.width, present=Buffer(x.rows, 1))
