"""Spares a job page faults, since XLA allocates anew for each step. It needs glibc."""

import ctypes
import mmap
import os
import platform
from ctypes import c_size_t, c_void_p

from kjbert.runtime.shortage import process_limits

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_ALIGNMENT_BYTES = 128  # what an aligned block needs beyond its size
_CELL, _RESERVE = 8 << 20, 4 << 30
_LARGE = 512 << 20  # smaller blocks have short steps, which new pages would slow by 8%
_SPREAD = 1.7  # times their own size that they may keep in memory

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc:
    _glibc.malloc.restype = c_void_p


def keep_heap() -> None:
    """Reuse all that is freed, and ask for huge pages.

    Call it before threads start. Each would leave a heap of its own to later threads, and there a
    large block gets new pages every time.
    """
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
