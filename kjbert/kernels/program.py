"""A list of kernels that c/program.c runs in one call, on any number of rows and without JAX."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_long, c_void_p
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_LINE = 16  # floats of a cache line


@dataclass(eq=False)
class Value:
    """An array that a step computes. `rows` names the input that counts them."""

    rows: str
    width: int


Operand = Value | np.ndarray | str  # computed, constant, or the name of an input


@dataclass
class Step:
    """A call of a kernel. The C file lists the arguments."""

    kernel: str
    arguments: list[Operand]
    results: list[Operand]
    attributes: dict[str, float] = field(default_factory=dict)


class _Operand(Structure):
    _fields_ = (("data", c_void_p), ("size", c_long), ("width", c_long), ("slot", c_long))


class _Attribute(Structure):
    _fields_ = (("name", c_char_p), ("length", c_long), ("value", c_double))


class _Step(Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("operands", POINTER(_Operand)),
        ("attributes", POINTER(_Attribute)),
        ("counts", c_long * 3),
    )


@cache
def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.kjbert_run.argtypes = POINTER(_Step), c_long, POINTER(c_void_p), c_long
    library.kjbert_run.restype = c_bool
    library.kjbert_packed_size.argtypes = c_long, c_long, c_long
    library.kjbert_packed_size.restype = c_long
    return library


def empty(floats: int) -> np.ndarray:
    """It starts at a cache line."""
    memory = np.empty(floats + _LINE, np.float32)
    start = -memory.ctypes.data // 4 % _LINE
    return memory[start : start + floats]


class Program:
    """Threads may share one: each run has memory of its own, for just the rows that it is given."""

    def __init__(self, library: Path, steps: Sequence[Step], result: Value | None = None) -> None:
        self._library, self._result = open_library(library), result
        self._steps = steps  # holds on to the constants
        self._inputs = sorted({a for step in steps for a in step.arguments if isinstance(a, str)})
        self._slots, self._shapes = _share_memory(steps, result)
        self._compiled = (_Step * len(steps))(*map(self._compile, steps))

    def __call__(self, inputs: Mapping[str, Any], threads: int) -> Any:
        """`inputs` has contiguous arrays of 32-bit integers. A count is one of a single number."""
        sizes = [inputs[rows].item() * width for rows, width in self._shapes]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _LINE)
        memory = empty(starts[-1])
        origin = memory.ctypes.data
        addresses = [origin + 4 * start for start in starts[:-1]]
        addresses += [inputs[name].ctypes.data for name in self._inputs]
        table = (c_void_p * len(addresses))(*addresses)
        if not self._library.kjbert_run(self._compiled, len(self._compiled), table, threads):
            raise MemoryError("A kernel of kjbert is out of memory.")
        if self._result is None:
            return None
        slot = self._slots[self._result]
        return memory[starts[slot] :][: sizes[slot]].reshape(-1, self._result.width).copy()

    def _compile(self, step: Step) -> _Step:
        operands = [self._operand(each) for each in (*step.arguments, *step.results)]
        attributes = [_Attribute(key.encode(), len(key), n) for key, n in step.attributes.items()]
        return _Step(
            ctypes.cast(getattr(self._library, f"{step.kernel}_kernel"), c_void_p),
            (_Operand * len(operands))(*operands),
            (_Attribute * len(attributes))(*attributes),
            (len(step.arguments), len(step.results), len(attributes)),
        )

    def _operand(self, given: Operand) -> _Operand:
        if isinstance(given, np.ndarray):
            assert given.flags.c_contiguous and given.itemsize == 4
            return _Operand(given.ctypes.data, given.size, given.shape[-1], -1)
        if isinstance(given, str):
            return _Operand(None, 0, 0, len(self._shapes) + self._inputs.index(given))
        # Only a look-up reads a size, to keep a user's ids within a table.
        return _Operand(None, 1 << 62, given.width, self._slots[given])


def _share_memory(
    steps: Sequence[Step], result: Value | None
) -> tuple[dict[Value, int], list[tuple[str, int]]]:
    """Each value's slot, and each slot's shape. A slot is free once its value is last read."""
    last = {
        each: number
        for number, step in enumerate(steps)
        for each in (*step.arguments, *step.results)
        if isinstance(each, Value)
    }
    slots: dict[Value, int] = {}
    holders: list[Value] = []
    for number, step in enumerate(steps):
        for value in step.results:
            if isinstance(value, Value) and value not in slots:
                free = (
                    slot
                    for slot, old in enumerate(holders)
                    if last[old] < number and old is not result and vars(old) == vars(value)
                )
                slot = slots[value] = next(free, len(holders))
                holders[slot : slot + 1] = [value]
    return slots, [(value.rows, value.width) for value in holders]
