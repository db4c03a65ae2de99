"""A program is a list of kernel calls, which c/program.c runs on any number of rows.

It needs no compilation and no JAX. xla_call.py calls one from a JAX function.
"""

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from ctypes import POINTER, Structure, c_char_p, c_double, c_long, c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kjbert.kernels.library import borrowed_team, open_library

# The kinds of rows whose number changes from run to run, in the order of `Tile.extents`.
TOKENS, EXAMPLES, SELECTED = ROW_KINDS = ("tokens", "examples", "selected")
LINE_FLOATS = 16  # in a cache line
_NO_ROWS = np.zeros((len(ROW_KINDS), 4), np.int32)


@dataclass(eq=False)
class Buffer:
    """A float32 matrix that kernels write. `rows` is one of ROW_KINDS, or a number."""

    rows: str | int
    width: int
    present: "Buffer | None" = None  # of a sparse gradient: whether each row holds anything


@dataclass(frozen=True)
class Argument:
    """A matrix of 32-bit numbers that the caller gives to each run, or gets from it."""

    name: str
    rows: str | int
    width: int = 1
    is_shared: bool = False  # whether it has the rows of all devices, and not only the caller's


Operand = Buffer | Argument | np.ndarray


@dataclass
class Instruction:
    """A call of a kernel. A comment above the kernel's C function lists its operands."""

    kernel: str
    operands: list[Operand]
    attributes: dict[str, float] = field(default_factory=dict)
    scope: str = ""  # the part of the model that a profile counts it in

    def buffers(self) -> Iterator[Buffer]:
        """Yield the buffers among the operands, with the row masks of the sparse ones."""
        for operand in self.operands:
            if isinstance(operand, Buffer):
                yield from filter(None, (operand, operand.present))


BARRIER = Instruction("barrier", [], scope="waiting")  # Each device waits there for the others.


def aligned_floats(count: int, zeros: bool = False) -> np.ndarray:
    """Return a float32 vector that starts at a cache line. Its pages are mapped on first use."""
    memory = (np.zeros if zeros else np.empty)(count + LINE_FLOATS, np.float32)
    start = -memory.ctypes.data // 4 % LINE_FLOATS
    return memory[start : start + count]


class MemoryPlan:
    """Gives each buffer a slot of memory. Unless it is `kept`, later buffers reuse the slot."""

    def __init__(self, instructions: Sequence[Instruction], kept: Collection[Buffer] = ()) -> None:
        last_use = {each: n for n, step in enumerate(instructions) for each in step.buffers()}
        self.slots: dict[Buffer, int] = {}
        self.shapes: list[tuple[str | int, int]] = []
        free: dict[tuple[str | int, int], list[int]] = {}
        for number, instruction in enumerate(instructions):
            used = dict.fromkeys(instruction.buffers())
            for buffer in used:
                shape = buffer.rows, buffer.width
                if buffer not in self.slots:
                    if not free.setdefault(shape, []):
                        free[shape].append(len(self.shapes))
                        self.shapes.append(shape)
                    self.slots[buffer] = free[shape].pop()
            for buffer in used:
                if last_use[buffer] == number and buffer not in kept:
                    free[buffer.rows, buffer.width].append(self.slots[buffer])

    def allocate(self, rows: Mapping[str, int]) -> list[np.ndarray]:
        """Return the memory of each slot, for so many `rows` of each of the ROW_KINDS."""
        sizes = [(rows[n] if isinstance(n, str) else n) * width for n, width in self.shapes]
        memory, start, slots = aligned_floats(sum(sizes) + LINE_FLOATS * len(sizes)), 0, []
        for size in sizes:
            slots.append(memory[start : start + size])
            start += size + -size % LINE_FLOATS
        return slots


# These four mirror the structures of the same names in c/program.c and c/kernel.h.
class _Operand(Structure):
    _fields_ = (("offset", c_size_t), ("numbers", c_long * 6))


class _Attribute(Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class _Instruction(Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("operands", POINTER(_Operand)),
        ("attributes", POINTER(_Attribute)),
        ("counts", c_long * 2),
        ("nanoseconds", c_long),
    )


class _Program(Structure):
    _fields_ = (
        ("instructions", POINTER(_Instruction)),
        ("count", c_long),
        ("team", c_void_p),
        ("slots", POINTER(c_void_p)),
        ("slot_count", c_long),
    )


class Program:
    """A list of instructions, converted to the structures that c/program.c reads.

    A run has a table of addresses: first those of the `plan`'s slots, and then those of the
    arguments, among which the `outputs` come last. The arguments that `tile_fields` names are parts
    of the one argument "tile", and start so many numbers into it.
    """

    def __init__(
        self,
        library: Path,
        instructions: Sequence[Instruction],
        plan: MemoryPlan,
        outputs: Sequence[str] = (),
        tile_fields: Mapping[str, int] | None = None,
    ) -> None:
        self._tile_fields = tile_fields or {}
        self.library, self.instructions, self.plan = library, instructions, plan
        operands = (each for step in instructions for each in step.operands)
        names = dict.fromkeys(self._source(each) for each in operands if isinstance(each, Argument))
        self.inputs = [name for name in names if name not in outputs]
        self._slots = {n: i for i, n in enumerate([*self.inputs, *outputs], len(plan.shapes))}
        self._compiled = (_Instruction * len(instructions))(*map(self._compile, instructions))
        self.structure = _Program(self._compiled, len(instructions))

    def run(self, arguments: Mapping[str, np.ndarray], threads: int) -> list[np.ndarray]:
        """Run on one device, and return the slots' memory. Several threads may call this at once.

        `arguments` has contiguous arrays, and "extents" if any rows are of the ROW_KINDS.
        """
        extents = arguments.get("extents", _NO_ROWS)
        slots = self.plan.allocate(dict(zip(ROW_KINDS, extents[:, 1].tolist(), strict=True)))
        arrays = [*slots, *(arguments[name] for name in self._slots)]
        table = (c_void_p * len(arrays))(*(a.__array_interface__["data"][0] for a in arrays))
        with borrowed_team(self.library, threads) as team:
            run = open_library(self.library).kjbert_run
            run(ctypes.byref(self.structure), table, extents.ctypes.data, team.address, 0)
        return slots

    def seconds(self) -> list[float]:
        """Return each instruction's time so far, summed over the runs and the devices."""
        return [instruction.nanoseconds / 1e9 for instruction in self._compiled]

    def _source(self, argument: Argument) -> str:
        return "tile" if argument.name in self._tile_fields else argument.name

    def _compile(self, instruction: Instruction) -> _Instruction:
        kernel = getattr(open_library(self.library), f"{instruction.kernel}_kernel")
        operands = list(map(self._operand, instruction.operands))
        attributes = [_Attribute(key.encode(), n) for key, n in instruction.attributes.items()]
        return _Instruction(
            ctypes.cast(kernel, c_void_p),
            (_Operand * len(operands))(*operands),
            (_Attribute * len(attributes))(*attributes),
            (len(operands), len(attributes)),
        )

    def _operand(self, operand: Operand) -> _Operand:
        if isinstance(operand, np.ndarray):
            assert operand.flags.c_contiguous
            shape = operand.shape if operand.ndim == 2 else (1, operand.size)
            return _Operand(operand.ctypes.data, (-1, -1, -1, *shape, False))
        kind = operand.rows
        rows = (ROW_KINDS.index(kind), 0) if isinstance(kind, str) else (-1, kind)
        if isinstance(operand, Argument):
            offset = 4 * self._tile_fields.get(operand.name, 0)
            slot = self._slots[self._source(operand)]
            return _Operand(offset, (slot, -1, *rows, operand.width, operand.is_shared))
        present = self.plan.slots[operand.present] if operand.present else -1
        return _Operand(0, (self.plan.slots[operand], present, *rows, operand.width, True))
