"""Records the encoder's operations as the instructions of a `Program`. It imports no framework.

A weight is given by its name, and an activation is a `Buffer`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kjbert.kernels.library import open_library
from kjbert.kernels.program import (
    EXAMPLES,
    SELECTED,
    TOKENS,
    Argument,
    Buffer,
    Instruction,
    MemoryPlan,
    Operand,
    Program,
    aligned_floats,
)
from kjbert.model.context import ModelInputs
from kjbert.model.dropout import Dropout
from kjbert.model.ops import NO_RELATIVE_POSITIONS, Ops, RelativePositions, RowLayout
from kjbert.tasks.sentence_encoder import POOLING_MODES

PRECISIONS = ("float32", "int16", "int8", "bfloat16")  # in the order of c/packing.h
ACTIVATIONS = ("identity", "gelu_tanh", "gelu_erf", "tanh", "relu")  # as in c/kernel.h
NOT_PACKED = np.zeros((0, 0), np.float32)


class WeightMatrix(NamedTuple):
    """The name of a dense layer's weights. Tied weights are another layer's, transposed."""

    name: str
    transposed: bool = False


class RecordingOps(Ops):
    """The `Ops` that append kernel calls to `instructions`. `precision` is the dense layers'."""

    def __init__(
        self, library: Path, precision: str, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.library, self.shapes = library, shapes
        # Of the forward product, and of the one for the input's gradient.
        both = ("int16", "int8") if precision == "int8_backward" else (precision, precision)
        self.precision, self.backward_precision = both
        self.instructions: list[Instruction] = []
        self._scope = ""
        self._allocate: Callable[[int], np.ndarray] = aligned_floats  # for packed weights

    @abstractmethod
    def weight(self, name: str) -> Any:
        """Return the operand that stands for a weight, as a matrix."""

    @abstractmethod
    def packed(self, kernel: WeightMatrix, precision: str) -> np.ndarray:
        """Return the memory of `kernel` when packed as the right operand of `x @ kernel`."""

    def emit(self, kernel: str, *operands: Operand, **attributes: float) -> None:
        """Append a call of the C kernel with this name."""
        self.instructions.append(Instruction(kernel, list(operands), attributes, self._scope))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def transposed(self, matrix: str) -> WeightMatrix:
        return WeightMatrix(matrix, transposed=True)

    def copy(self, x: Argument | Buffer) -> Buffer:
        """Copy an argument into a buffer, which the other devices can read too."""
        self.emit("copy", x, y := Buffer(x.rows, x.width))
        return y

    def look_up(self, rows: RowLayout, table: str | Buffer, indices: Argument | Buffer) -> Buffer:
        source = table if isinstance(table, Buffer) else self.weight(table)
        self.emit("look_up", indices, source, y := Buffer(rows.count, _width_of(source)))
        return y

    def map_indices(self, mapping: np.ndarray, indices: Argument) -> Buffer:
        table = mapping.astype(np.int32)[:, None]
        self.emit("look_up", indices, table, y := Buffer(indices.rows, 1))
        return y

    def rotate(self, x: Buffer, positions: Argument, table: np.ndarray) -> Buffer:
        self.emit("rotate", positions, table, x, y := Buffer(x.rows, x.width), direction=1)
        return y

    def first_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Buffer) -> Buffer:
        return self.look_up(head_rows, x, rows.starts)

    def pool_tokens(
        self,
        head_rows: RowLayout,
        rows: RowLayout,
        x: Buffer,
        modes: Sequence[str],
        firsts: Argument | None = None,
    ) -> Buffer:
        codes = np.array(list(map(POOLING_MODES.index, modes)), np.int32)
        y = Buffer(head_rows.count, len(modes) * x.width)
        self.emit("pool", codes, rows.starts, firsts or rows.starts, x, y)
        return y

    def add(self, a: Buffer, b: Buffer) -> Buffer:
        self.emit("add", a, b, y := Buffer(a.rows, a.width))
        return y

    def tanh(self, x: Buffer) -> Buffer:
        return self._activation(x, "tanh")

    def relu(self, x: Buffer) -> Buffer:
        return self._activation(x, "relu")

    def gelu(self, rows: RowLayout, x: Buffer, form: str) -> Buffer:
        return self._activation(x, f"gelu_{form}")

    def gated_gelu(self, rows: RowLayout, gate: Buffer, x: Buffer, form: str) -> Buffer:
        y, activation = Buffer(x.rows, x.width), ACTIVATIONS.index(f"gelu_{form}")
        self.emit("gated_activation", gate, x, y, activation=activation)
        return y

    def dense(
        self, rows: RowLayout, x: Buffer, kernel: str | WeightMatrix, bias: str | None
    ) -> Buffer:
        return self._dense(rows, x, "identity", _as_matrix(kernel), bias, exact=False)

    def exact_dense(
        self, rows: Any, x: Buffer, kernel: str | WeightMatrix, bias: str | None
    ) -> Buffer:
        return self._dense(rows, x, "identity", _as_matrix(kernel), bias, exact=True)

    def dense_of_gelu(
        self, rows: Any, x: Buffer, form: str, kernel: str, bias: str | None
    ) -> Buffer:
        return self._dense(rows, x, f"gelu_{form}", WeightMatrix(kernel), bias, exact=False)

    def dropout(self, rows: RowLayout, x: Buffer, dropout: Dropout) -> Buffer:
        if not dropout.threshold:
            return x
        self.emit("dropout", rows.keys, x, y := Buffer(x.rows, x.width), **dropout._asdict())
        return y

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
        y = Buffer(x.rows, x.width)
        inputs = x, residual, self.weight(gamma), self._bias(beta, x.width)
        results = y, y, Buffer(x.rows, 1)  # Only training keeps the normalized rows apart from y.
        self.emit("add_norm", rows.keys, *inputs, *results, epsilon=epsilon, **dropout._asdict())
        return y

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
        layout, context = (
            (query_rows.starts, rows.starts, query_rows.keys),
            Buffer(queries.rows, keys.width),
        )
        attributes = {"heads": heads, "window": relative.window, **dropout._asdict()}
        attributes["relative_arrays"] = len(relative.arrays)
        inputs = queries, keys, values, *relative.arrays
        self.emit("attention", *layout, context, *inputs, **attributes)
        return context

    def cross_entropy(self, rows: RowLayout, logits: Buffer, targets: Argument) -> Buffer:
        self.emit("cross_entropy", targets, logits, scores := Buffer(logits.rows, 2))
        return scores

    def packed_size(self, precision: str, lines: int, depth: int, left: bool = False) -> int:
        """Return how many floats a packed operand takes. c/packing.h explains the terms."""
        size = open_library(self.library).kjbert_packed_size
        return size(PRECISIONS.index(precision), lines, depth, left)

    def _empty_packed(self, shape: tuple[int, ...], transposed: bool, precision: str) -> np.ndarray:
        lines, depth = shape if transposed else shape[::-1]
        return self._allocate(self.packed_size(precision, lines, depth))

    def _bias(self, name: str | None, width: int) -> Operand:
        return self.weight(name) if name else np.zeros(width, np.float32)

    def _activation(self, x: Buffer, name: str) -> Buffer:
        self.emit("activation", x, y := Buffer(x.rows, x.width), activation=ACTIVATIONS.index(name))
        return y

    def _dense(
        self,
        rows: RowLayout,
        x: Buffer,
        activation: str,
        kernel: WeightMatrix,
        bias: str | None,
        exact: bool,
    ) -> Buffer:
        precision = "float32" if exact else self.precision
        attributes = {"precision": PRECISIONS.index(precision)}
        attributes["activation"] = ACTIVATIONS.index(activation)
        # The query, key and value read the same rows, which one instruction packs only once.
        last = self.instructions[-1]
        if not (last.kernel == "dense" and last.operands[0] is x and last.attributes == attributes):
            self.emit("dense", x, Buffer(x.rows, 1), **attributes)
        y = Buffer(x.rows, self.shapes[kernel.name][0 if kernel.transposed else -1])
        operands = self.packed(kernel, precision), self._bias(bias, y.width), y
        self.instructions[-1].operands += operands
        return y


class InferenceOps(RecordingOps):
    """Records for prediction. It packs a dense layer at first use, and drops its plain weights."""

    def __init__(
        self, library: Path, weights: Mapping[str, np.ndarray], precision: str, threads: int
    ) -> None:
        super().__init__(library, precision, {name: a.shape for name, a in weights.items()})
        self._weights = {name: np.ascontiguousarray(a, np.float32) for name, a in weights.items()}
        self._packed: dict[WeightMatrix, np.ndarray] = {}
        self._threads = threads

    def program(self, *results: Buffer) -> Program:
        """Return the instructions so far as a program. The next shares their packed weights."""
        instructions, self.instructions = self.instructions, []
        return Program(self.library, instructions, MemoryPlan(instructions, results))

    def weight(self, name: str) -> np.ndarray:
        return self._weights[name]

    def packed(self, kernel: WeightMatrix, precision: str) -> np.ndarray:
        if kernel not in self._packed:
            # A transposed matrix is also an embedding table, which look-ups still read.
            name, transposed = kernel
            matrix = self._weights[name] if transposed else self._weights.pop(name)
            packed = self._packed[kernel] = self._empty_packed(matrix.shape, transposed, precision)
            forms = [NOT_PACKED, packed] if transposed else [packed, NOT_PACKED]
            code = float(PRECISIONS.index(precision))
            attributes = {"columns_precision": code, "rows_precision": code}
            instructions = [Instruction("pack_weights", [matrix, *forms], attributes)]
            Program(self.library, instructions, MemoryPlan(())).run({}, self._threads)
        return self._packed[kernel]


def recorded_inputs() -> ModelInputs:
    """Return the inputs of a forward pass on `RecordingOps`: arguments named as in `Tile`."""
    ids, positions, segments, keys = (
        Argument(name, TOKENS) for name in ("token_ids", "positions", "segments", "keys")
    )
    selected, selected_keys, targets = (
        Argument(name, SELECTED) for name in ("selected", "selected_keys", "targets")
    )
    rows = RowLayout(TOKENS, keys, EXAMPLES, Argument("starts", EXAMPLES))
    head_rows = RowLayout(SELECTED, selected_keys, EXAMPLES, Argument("selected_starts", EXAMPLES))
    return ModelInputs(
        ids, positions, segments, rows, head_rows, selected=selected, targets=targets
    )


def _width_of(operand: Operand) -> int:
    return operand.shape[-1] if isinstance(operand, np.ndarray) else operand.width


def _as_matrix(kernel: str | WeightMatrix) -> WeightMatrix:
    return WeightMatrix(kernel) if isinstance(kernel, str) else kernel
