"""The operations as the steps of a `Program`, for prediction. Imports no framework.

A weight is given by its name. The fields of a `Rows`, and indices, are the names of inputs.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.kernels.dropout import Dropout
from kjbert.kernels.ops import Ops, Rows
from kjbert.kernels.program import Operand, Program, Step, Value, empty, open_library

PRECISIONS = ("float32", "int16", "int8")  # in the order of c/packed.h
_GELU_FORMS = (None, "tanh", "erf")  # in the order of c/packed_dense.c


class RecordedOps(Ops):
    """Packs each dense layer when it is first met, and then lets go of its plain weights."""

    def __init__(
        self, library: Path, weights: Mapping[str, np.ndarray], precision: str, threads: int
    ) -> None:
        self._library, self._precision, self._threads = library, precision, threads
        self._weights = {name: np.ascontiguousarray(a, np.float32) for name, a in weights.items()}
        self._packed: dict[str, np.ndarray] = {}
        self._steps: list[Step] = []

    def program(self, result: Value) -> Program:
        """Of the steps so far. The next program shares its packed weights."""
        steps, self._steps = self._steps, []
        return Program(self._library, steps, result)

    def look_up(self, rows: Rows, table: str | Value, indices: str) -> Value:
        if isinstance(table, Value):
            return self._record("look_up", rows.count, table.width, indices, table)
        array = self._weights[table]
        return self._record("look_up", rows.count, array.shape[1], indices, array)

    def first_tokens(self, firsts: Rows, rows: Rows, x: Value) -> Value:
        return self.look_up(firsts, x, rows.starts)

    def mean_tokens(self, firsts: Rows, rows: Rows, x: Value) -> Value:
        return self._record("mean_of_runs", firsts.count, x.width, rows.starts, x)

    def add(self, a: Value, b: Value) -> Value:
        return self._record("add", a.rows, a.width, a, b)

    def tanh(self, x: Value) -> Value:
        return self._record("tanh", x.rows, x.width, x)

    def relu(self, x: Value) -> Value:
        return self._record("relu", x.rows, x.width, x)

    def gelu(self, rows: Rows, x: Value, form: str) -> Value:
        return self._record("gelu", x.rows, x.width, x, erf=form == "erf")

    def dense(self, rows: Rows, x: Value, kernel: str, bias: str) -> Value:
        return self._dense(x, kernel, bias, self._precision)

    def exact_dense(self, rows: Rows, x: Value, kernel: str, bias: str) -> Value:
        return self._dense(x, kernel, bias, "float32")

    def can_keep(self, x: Value, times: int) -> bool:
        return False

    def dense_of_gelu(self, rows: Rows, x: Value, form: str, kernel: str, bias: str) -> Value:
        return self._dense(x, kernel, bias, self._precision, form)

    def add_norm(
        self, rows: Rows, x: Value, residual: Value, gamma: str, beta: str, epsilon: float, *_: Any
    ) -> Value:
        given = rows.keys, x, residual, self._weights[gamma], self._weights[beta]
        y = self._record("add_norm", x.rows, x.width, *given, epsilon=epsilon, **_NO_DROPOUT)
        self._steps[-1].results += [y, Value(x.rows, 1)]  # what a gradient would need
        return y

    def attention(
        self, asking: Rows, rows: Rows, q: Value, k: Value, v: Value, heads: int, *_: Any
    ) -> Value:
        context = Value(q.rows, q.width)
        given = [rows.examples, asking.starts, rows.starts, asking.keys, q, k, v]
        self._steps.append(Step("attention", given, [context], {"heads": heads, **_NO_DROPOUT}))
        return context

    def _record(self, kernel: str, rows: str, width: int, *given: Operand, **more: float) -> Value:
        result = Value(rows, width)
        self._steps.append(Step(kernel, [rows, *given], [result], more))
        return result

    def _dense(
        self, x: Value, kernel: str, bias: str, precision: str, gelu: str | None = None
    ) -> Value:
        code, outputs = PRECISIONS.index(precision), self._weights[bias].size
        if kernel not in self._packed:
            self._packed[kernel] = self._pack(self._weights.pop(kernel), self._weights[bias], code)
        how = {"precision": code, "gelu": _GELU_FORMS.index(gelu)}
        y = self._record("packed_dense", x.rows, outputs, x, self._packed[kernel], **how)
        # The query, key and value read the same rows, which one step packs only once.
        before, step = self._steps[-2:]
        alike = before.attributes == how and vars(before.results[0]) == vars(y)
        if alike and before.arguments[1] is x:
            before.arguments.append(step.arguments[2])
            before.results.append(y)
            self._steps.pop()
        return y

    def _pack(self, kernel: np.ndarray, bias: np.ndarray, code: int) -> np.ndarray:
        shape = kernel.size // bias.size, bias.size
        packed = empty(open_library(self._library).kjbert_packed_size(code, *shape))
        step = Step("pack_weights", [kernel, bias], [packed], {"precision": code})
        Program(self._library, [step])({}, self._threads)
        return packed


_NO_DROPOUT = Dropout()._asdict()
