"""Records the encoder's operations as the instructions of a `Program`. It imports no framework.

A weight is given by its name, and an activation is a `Buffer`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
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
from kjbert.model.ops import Ops, RowLayout

PRECISIONS = ("float32", "int16", "int8", "bfloat16")  # in the order of c/packing.h
ACTIVATIONS = ("identity", "gelu_tanh", "gelu_erf", "tanh", "relu")  # as in c/activation.h
NOT_PACKED = np.zeros((0, 0), np.float32)


class Kernel(NamedTuple):
    """The weights of a dense layer, which may be another layer's, transposed."""

    name: str
    transposed: bool = False


class RecordingOps(Ops):
    """What prediction and training record alike. `precision` is that of the dense layers."""

    def __init__(self, library: Path, precision: str) -> None:
        self.library, self.precision = library, precision
        self.instructions: list[Instruction] = []
        self._scope = ""

    @abstractmethod
    def weight(self, name: str) -> Any:
        """The operand for a weight, as a matrix."""

    @abstractmethod
    def packed(self, kernel: Kernel, precision: str) -> np.ndarray:
        """The right operand of `x @ kernel`."""

    def emit(self, kernel: str, *operands: Operand, **attributes: float) -> None:
        self.instructions.append(Instruction(kernel, list(operands), attributes, self._scope))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, name
        yield
        self._scope = outer

    def transposed(self, matrix: str) -> Kernel:
        return Kernel(matrix, transposed=True)

    def copy(self, given: Argument) -> Buffer:
        """An argument as a buffer, where the other devices can read it too."""
        self.emit("copy", given, y := Buffer(given.rows, given.width))
        return y

    def look_up(self, rows: RowLayout, table: str | Buffer, indices: Argument) -> Buffer:
        source = table if isinstance(table, Buffer) else self.weight(table)
        self.emit("look_up", indices, source, y := Buffer(rows.count, width_of(source)))
        return y

    def first_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Buffer) -> Buffer:
        return self.look_up(head_rows, x, rows.starts)

    def mean_tokens(self, head_rows: RowLayout, rows: RowLayout, x: Buffer) -> Buffer:
        self.emit("mean_pool", rows.starts, x, y := Buffer(head_rows.count, x.width))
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

    def dense(self, rows: RowLayout, x: Buffer, kernel: str | Kernel, bias: str) -> Buffer:
        return self._dense(rows, x, "identity", _as_kernel(kernel), bias, exact=False)

    def exact_dense(self, rows: RowLayout, x: Buffer, kernel: str | Kernel, bias: str) -> Buffer:
        return self._dense(rows, x, "identity", _as_kernel(kernel), bias, exact=True)

    def dense_of_gelu(
        self, rows: RowLayout, x: Buffer, form: str, kernel: str, bias: str
    ) -> Buffer:
        return self._dense(rows, x, f"gelu_{form}", Kernel(kernel), bias, exact=False)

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
        beta: str,
        epsilon: float,
        dropout: Dropout,
    ) -> Buffer:
        y, given = Buffer(x.rows, x.width), (x, residual, self.weight(gamma), self.weight(beta))
        results = y, y, Buffer(x.rows, 1)
        self.emit("add_norm", rows.keys, *given, *results, epsilon=epsilon, **dropout._asdict())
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
    ) -> Buffer:
        layout, context = (
            (query_rows.starts, rows.starts, query_rows.keys),
            Buffer(queries.rows, keys.width),
        )
        given = queries, keys, values
        self.emit("attention", *layout, *given, context, heads=heads, **dropout._asdict())
        return context

    def cross_entropy(self, rows: RowLayout, logits: Buffer, targets: Argument) -> Buffer:
        self.emit("cross_entropy", targets, logits, scores := Buffer(logits.rows, 2))
        return scores

    def packed_size(self, precision: str, lines: int, depth: int, left: bool = False) -> int:
        """The floats of a packed operand with so many lines."""
        size = open_library(self.library).kjbert_packed_size
        return size(PRECISIONS.index(precision), lines, depth, left)

    def _activation(self, x: Buffer, name: str) -> Buffer:
        self.emit("activation", x, y := Buffer(x.rows, x.width), activation=ACTIVATIONS.index(name))
        return y

    def _dense(
        self, rows: RowLayout, x: Buffer, activation: str, kernel: Kernel, bias: str, exact: bool
    ) -> Buffer:
        precision = "float32" if exact else self.precision
        how = {
            "precision": PRECISIONS.index(precision),
            "activation": ACTIVATIONS.index(activation),
        }
        # The query, key and value read the same rows, which one instruction packs only once.
        last = self.instructions[-1]
        if not (last.kernel == "dense" and last.operands[0] is x and last.attributes == how):
            self.emit("dense", x, Buffer(x.rows, 1), **how)
        y = Buffer(x.rows, width_of(self.weight(bias)))
        self.instructions[-1].operands += [self.packed(kernel, precision), self.weight(bias), y]
        return y


class InferenceOps(RecordingOps):
    """Packs each dense layer when it is first met, and then lets go of its plain weights."""

    def __init__(
        self, library: Path, weights: Mapping[str, np.ndarray], precision: str, threads: int
    ) -> None:
        super().__init__(library, precision)
        self._weights = {name: np.ascontiguousarray(a, np.float32) for name, a in weights.items()}
        self._packed: dict[Kernel, np.ndarray] = {}
        self._threads = threads

    def program(self, result: Buffer) -> Program:
        """The instructions so far. The next program shares their packed weights."""
        instructions, self.instructions = self.instructions, []
        return Program(self.library, instructions, MemoryPlan(instructions, [result]))

    def weight(self, name: str) -> np.ndarray:
        return self._weights[name]

    def packed(self, kernel: Kernel, precision: str) -> np.ndarray:
        if kernel not in self._packed:
            take = self._weights.__getitem__ if kernel.transposed else self._weights.pop
            matrix = take(kernel.name)
            lines, depth = matrix.shape if kernel.transposed else matrix.shape[::-1]
            packed = self._packed[kernel] = aligned_floats(
                self.packed_size(precision, lines, depth)
            )
            forms = [NOT_PACKED, packed] if kernel.transposed else [packed, NOT_PACKED]
            how = {"precision": float(PRECISIONS.index(precision))}
            instructions = [Instruction("pack_weights", [matrix, *forms], how)]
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


def width_of(operand: Operand) -> int:
    return operand.shape[-1] if isinstance(operand, np.ndarray) else operand.width


def _as_kernel(given: str | Kernel) -> Kernel:
    return Kernel(given) if isinstance(given, str) else given
