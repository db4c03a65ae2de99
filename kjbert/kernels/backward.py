"""The gradient of each native operation, as calls of kernels that go on the tape."""

import zlib
from collections.abc import Sequence

import numpy as np

from kjbert.kernels.library import open_library
from kjbert.kernels.program import (
    Argument,
    Buffer,
    Instruction,
)
from kjbert.kernels.recording import ACTIVATIONS, PRECISIONS, WeightMatrix
from kjbert.kernels.tape import TapeOps, sparse_like
from kjbert.model.dropout import Dropout
from kjbert.model.ops import NO_RELATIVE_POSITIONS, RelativePositions, RowLayout

PRODUCTS_PER_FLUSH = 6  # the dense layers of one transformer layer
_BLOCK = 128  # as in c/packing.h


class TrainingOps(TapeOps):
    """Each operation records its forward pass, and puts its backward pass on the tape."""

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
            dx = sparse_like(x)
            self.emit("rotate", positions, table, self._gradient(y), dx, direction=-1)
            self._add_gradient(x, dx)

        return self._record(y, [x], differentiate)

    def gated_gelu(self, rows: RowLayout, gate: Buffer, x: Buffer, form: str) -> Buffer:
        y = super().gated_gelu(rows, gate, x, form)
        attributes = self.instructions[-1].attributes

        def differentiate() -> None:
            dy, d_gate, dx = self._gradient(y), sparse_like(x), sparse_like(x)
            self.emit("gated_activation_gradients", gate, x, dy, d_gate, dx, **attributes)
            self._add_gradient(gate, d_gate)
            self._add_gradient(x, dx)

        return self._record(y, [gate, x], differentiate)

    def pool_tokens(
        self,
        head_rows: RowLayout,
        rows: RowLayout,
        x: Buffer,
        modes: Sequence[str],
        firsts: Argument | None = None,
    ) -> Buffer:
        y = super().pool_tokens(head_rows, rows, x, modes, firsts)
        layout, saved = self.instructions[-1].operands[:3], [x] if "max" in modes else []

        def differentiate() -> None:
            self.emit("pool_gradient", *layout, self._gradient(y), self._accumulator(x), *saved)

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
            dx = sparse_like(x)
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
            dy, dx, d_residual = self._gradient(y), sparse_like(x), sparse_like(x)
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
            gradients = list(map(sparse_like, inputs))
            operands = [self._gradient(y) if each is y else each for each in forward.operands]
            self.emit("attention_gradients", *operands, *gradients, **forward.attributes)
            for x, dx in zip(inputs, gradients, strict=True):
                self._add_gradient(x, dx)

        return self._record(y, inputs, differentiate)

    def cross_entropy(self, rows: RowLayout, logits: Buffer, targets: Argument) -> Buffer:
        y = super().cross_entropy(rows, logits, targets)

        def differentiate() -> None:
            d_logits = sparse_like(logits)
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
        precision = "float32" if exact else self.backward_precision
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
