"""Calls a program of kernels from a JAX function, once on each device of a team."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import jax
import numpy as np

from kjbert.kernels.library import Team, open_library
from kjbert.kernels.program import Program
from kjbert.model.dropout import Array


class XlaCall:
    """A program as a JAX operation, with the team that runs it and the memory of its slots.

    The devices share that memory, which lasts from call to call. XLA knows nothing of it, and could
    reorder the calls. So each call takes the device's number from the result of the call before.
    """

    def __init__(self, program: Program, team: Team, slots: Sequence[np.ndarray]) -> None:
        self.program, self._team, self._slots = program, team, slots
        structure = program.structure
        structure.team, structure.slot_count = team.address, len(slots)
        structure.slots = (ctypes.c_void_p * len(slots))(*(slot.ctypes.data for slot in slots))

    def __call__(
        self, device: Array, arguments: Mapping[str, Array], *output_shapes: tuple[int, ...]
    ) -> Sequence[Array]:
        """Return the device's number, and the program's outputs. Call it under `shard_map`."""
        results = [jax.ShapeDtypeStruct((), np.int32)]
        results += [jax.ShapeDtypeStruct(shape, np.float32) for shape in output_shapes]
        call = jax.ffi.ffi_call(_target(self.program.library), results)
        inputs = [arguments[name] for name in self.program.inputs]
        address = np.uint64(ctypes.addressof(self.program.structure))
        return call(device, arguments.get("tile", device), *inputs, program=address)


@cache
def _target(library: Path) -> str:
    name, handler = f"kjbert.{library.stem}", open_library(library).kjbert_xla_call
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
