"""Spares a job page faults, since XLA allocates anew for each step. It needs glibc."""

import ctypes
import mmap
import os
import platform
from collections.abc import Collection
from ctypes import c_size_t, c_void_p

from kjbert.runtime.shortage import process_limits

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_ALIGNMENT_BYTES = 128  # what an aligned block needs beyond its size
_CELL, _RESERVE = 8 << 20, 4 << 30
_LARGE = 512 << 20  # smaller blocks have short steps, which new pages would slow by 8%
_SPREAD = 1.7  # times their own size that they may keep in memory
_POLICY_CALLS, _INTERLEAVE = {"x86_64": (239, 238), "aarch64": (236, 237)}, 3  # get and set

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc:
    _glibc.malloc.restype = c_void_p


def keep_heap() -> None:
    """Reuse all that is freed, and ask for huge pages."""
    if _glibc:
        _glibc.mallopt(_TRIM_THRESHOLD, -1)  # never
        _glibc.mallopt(_MMAP_MAX, 0)
        _glibc.mallopt(_ARENA_MAX, 1)
        release_free_pages()


def release_free_pages() -> None:
    if not _glibc:
        return
    _glibc.malloc_trim(c_size_t(0))
    if process_limits():  # the addresses would be lost to libraries and threads
        return
    # Huge pages are granted by address, so the heap gets addresses to grow into.
    size = min(_RESERVE, os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    if block := _glibc.malloc(c_size_t(size)):
        _glibc.madvise(c_void_p(block - block % mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)
        _glibc.free(c_void_p(block))


def interleave(nodes: Collection[int]) -> bool:
    """Have this thread and those that it starts take new pages from the NUMA `nodes` in turn.

    Otherwise the one thread that loads the weights would put them all on its node. A policy that
    the user set, as with numactl, stays.
    """
    if not _glibc or not (calls := _POLICY_CALLS.get(platform.machine())):
        return False
    mode, bits = ctypes.c_int(), 64 * (max(nodes) // 64 + 1)
    if _glibc.syscall(calls[0], ctypes.byref(mode), None, c_size_t(0), None, c_size_t(0)) or mode:
        return False
    mask = sum(1 << node for node in nodes).to_bytes(bits // 8, "little")
    return not _glibc.syscall(calls[1], _INTERLEAVE, mask, c_size_t(bits + 1))


class Workspace:
    """The blocks, one a device, that XLA allocates for each call of a program and then frees.

    While a few bytes of their place are taken, a call's blocks go elsewhere, and the old place
    stays in memory. They mostly go to and fro between a few places, and new pages for each move
    would cost BERT-base a quarter of its speed. So places are given back only when they add up.
    """

    def __init__(self, size: int, devices: int) -> None:
        self._size, self._devices, self._places = size + _ALIGNMENT_BYTES, devices, set[int]()

    def follow(self) -> None:
        """Before a call: if its blocks will spread too far, give all other free pages back."""
        if not _glibc or self._size < _LARGE:
            return
        blocks = [_glibc.malloc(c_size_t(self._size)) or 0 for _ in range(self._devices)]
        places = {at // _CELL for block in blocks for at in range(block, block + self._size, _CELL)}
        first, self._places = not self._places, self._places | places
        if first or len(self._places) > _SPREAD * len(places):
            self._places = places
            release_free_pages()
        for block in blocks:
            _glibc.free(c_void_p(block))
