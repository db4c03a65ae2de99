"""Tunes glibc's allocator to avoid page faults."""

import ctypes
import mmap
import os
import platform
from ctypes import c_size_t, c_void_p

from kjbert.runtime.planning.memory import process_limits

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_RESERVE = 4 << 30


def keep_heap() -> None:
    """Make glibc reuse freed memory instead of returning it, and ask for huge pages.

    Call it before any thread starts. Each thread would leave its own arena to later threads, and
    in such an arena a large block gets new pages every time.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    glibc = ctypes.CDLL(None)
    glibc.malloc.restype = c_void_p
    glibc.mallopt(_TRIM_THRESHOLD, -1)  # never trim
    glibc.mallopt(_MMAP_MAX, 0)
    glibc.mallopt(_ARENA_MAX, 1)
    glibc.malloc_trim(c_size_t(0))
    if process_limits():  # Under a `ulimit`, libraries and threads need the address space.
        return
    # Huge pages are granted for a range of addresses, so reserve one for the heap to grow into.
    size = min(_RESERVE, os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    if block := glibc.malloc(c_size_t(size)):
        glibc.madvise(c_void_p(block - block % mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)
        glibc.free(c_void_p(block))
