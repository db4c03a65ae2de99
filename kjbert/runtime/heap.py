"""Spares a process page faults, by reusing the memory that it frees. It needs glibc."""

import ctypes
import mmap
import os
import platform
from ctypes import c_size_t, c_void_p

from kjbert.runtime.planning.memory import process_limits

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_RESERVE = 4 << 30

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
