"""Loads a compiled library of kernels, and starts the threads that run them."""

import ctypes
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_long, c_void_p
from functools import cache
from pathlib import Path

# Each exported function's result and arguments.
_SIGNATURES = {
    "kjbert_run": (None, c_void_p, c_void_p, c_void_p, c_void_p, c_long),
    "kjbert_packed_size": (c_long, c_long, c_long, c_long, c_bool),
    "kjbert_weight_gradient_precision": (c_long, c_long),
    "kjbert_has_amx": (c_bool,),
    "kjbert_new_team": (c_void_p, c_long, c_long),
    "kjbert_free_team": (None, c_void_p),
    "kjbert_bind": (None, c_void_p, c_long, c_char_p),
    "kjbert_fail": (None, c_void_p),
    "kjbert_has_failed": (c_bool, c_void_p),
    "kjbert_wait_for_barriers": (c_long, c_void_p, c_long),
}
_OUT_OF_MEMORY = "A kernel of kjbert is out of memory."


@cache
def open_library(path: Path) -> ctypes.CDLL:
    """Load the library at `path`, with the types of its functions declared."""
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Team:
    """A thread pool: the devices that run one program together, with `threads` threads each."""

    def __init__(self, library: Path, devices: int, threads: int) -> None:
        self._library, self.devices = open_library(library), devices
        self.all_threads = devices * threads
        self.address = self._library.kjbert_new_team(devices, threads)
        if not self.address:
            raise MemoryError(_OUT_OF_MEMORY)
        weakref.finalize(self, _free, self._library, self.address, os.getpid()).atexit = False

    def bind(self, device: int, cpus: Iterable[int]) -> None:
        """Confine a device's threads to these CPUs, all below 1,024, before the first program."""
        mask = sum(1 << cpu for cpu in set(cpus))
        self._library.kjbert_bind(self.address, device, mask.to_bytes(128, "little"))

    def check(self) -> None:
        """Raise MemoryError if a kernel could not allocate, which has stopped the programs."""
        if self._library.kjbert_has_failed(self.address):
            raise MemoryError(_OUT_OF_MEMORY)

    def fail(self) -> None:
        """Stop the team's programs, and release all who wait for one of its barriers."""
        self._library.kjbert_fail(self.address)

    def wait_for_barriers(self, count: int) -> int:
        """Wait until `count` barriers were passed in all, or a failure. Return how many were."""
        return self._library.kjbert_wait_for_barriers(self.address, count)


def _free(library: ctypes.CDLL, address: int, process: int) -> None:
    if os.getpid() == process:  # A child of `fork` has none of the threads.
        library.kjbert_free_team(address)


_idle_teams: dict[tuple[Path, int, int], list[Team]] = {}


@contextmanager
def borrowed_team(library: Path, threads: int) -> Iterator[Team]:
    """Lend a team of one device to the caller alone. Its threads stay for the next caller."""
    idle = _idle_teams.setdefault((library, threads, os.getpid()), [])
    try:
        team = idle.pop()
    except IndexError:
        team = Team(library, 1, threads)
    yield team
    team.check()
    idle.append(team)
