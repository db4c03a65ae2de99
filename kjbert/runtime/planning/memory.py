"""Manages the process's memory: checks that a job fits, tunes malloc, and explains a shortage."""

import ctypes
import errno
import logging
import mmap
import os
import platform
import re
import sys
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

from kjbert.errors import InputError
from kjbert.runtime.planning.cores import cgroup_memory, memory_limit

log = logging.getLogger(__name__)

_MB = 1 << 20
# Lower bounds for the memory of a process. The key says whether it trains, and so loads Keras.
_MIN_WRITTEN = {False: 60 * _MB, True: 160 * _MB}
_MIN_MAPPED = {False: 370 * _MB, True: 560 * _MB}  # with the libraries' code, on x86
_LIBRARIES = 400 * _MB  # more than a toy job keeps in memory; it takes twice that in addresses
_BLAS_BUFFER = 40 * _MB  # a little more than OpenBLAS maps
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_HEAP_RESERVE = 4 << 30
_SYMPTOMS = re.compile(
    "RESOURCE_EXHAUSTED|bad_alloc|out of memory|cannot allocate memory|can't start new thread"
    "|failed to map segment|cannot map zero-fill pages",
    re.IGNORECASE,
)
_REMEDY = (
    "Give it more memory, or use a smaller model, or fewer --num_cores and --num_devices. In "
    "training, --freeze_layers=0.5 --frozen_cache_gb=0 also saves some."
)


class _Limit(NamedTuple):
    size: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} allows {_as_mb(self.size)}"


def process_limits() -> dict[int, _Limit]:
    """Return the `ulimit` memory limits that are set. They count addresses, used or not."""
    try:
        import resource
    except ImportError:  # `bundle` also runs on Windows
        return {}

    names = {resource.RLIMIT_AS: "`ulimit -v`", resource.RLIMIT_DATA: "`ulimit -d`"}
    limits = {kind: _Limit(resource.getrlimit(kind)[0], name) for kind, name in names.items()}
    # Only Linux enforces them.
    return {k: v for k, v in limits.items() if sys.platform == "linux" and v.size >= 0}


def limit_blas_threads() -> None:
    """Under a `ulimit`, keep OpenBLAS from reserving 40 MB a core. Call it before NumPy loads."""
    if process_limits():
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def reserve_blas_buffer(matmul: Callable[[Any, Any], Any]) -> None:
    """Under a `ulimit`, make `matmul`'s OpenBLAS allocate its buffer now, or raise OSError.

    OpenBLAS allocates at its first large product, and keeps the buffer. If that fails, NumPy's copy
    ends the process with a message of its own, and SciPy's retries for ever.
    """
    if process_limits():
        import numpy as np

        square = np.ones((256, 256))
        mmap.mmap(-1, _BLAS_BUFFER, mmap.MAP_PRIVATE).close()
        matmul(square, square)


def check_memory(threads: int, trains: bool, minimum: int, peak: int) -> None:
    """Refuse a job with so many `threads` that cannot fit, and warn of one that may not.

    `minimum` is the bytes of the arrays that it surely holds, and `peak` an estimate of the most.
    """
    import resource

    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = 2 * _MB if stack < 0 else min(stack, 8 * _MB)  # for each thread
    written, stacks = minimum + _MIN_WRITTEN[trains], stack * (12 + threads)
    mapped = minimum + _MIN_MAPPED[trains] if platform.machine() == "x86_64" else written
    tightest = _tightest_limit()
    peak += _LIBRARIES + (_LIBRARIES + stacks if tightest in process_limits().values() else 0)
    needs = [
        (limit, stacks + (mapped if kind == resource.RLIMIT_AS else written))
        for kind, limit in process_limits().items()
    ]
    if size := cgroup_memory():
        import psutil

        needs.append((_Limit(size, "its cgroup"), written - psutil.swap_memory().total))
    for limit, need in needs:
        if need > limit.size:
            raise InputError(
                f"This job needs at least {_as_mb(need)} of memory and may need "
                f"{_as_mb(max(need, peak))}, but {limit}. {_REMEDY}"
            )
    if peak > tightest.size:
        log.warning(
            "This job may need up to %s of memory, and %s. If it is killed or aborts, that is "
            "why. %s",
            *(_as_mb(peak), tightest, _REMEDY),
        )


def explain_shortage(cause: BaseException | None) -> str | None:
    """Return a message for the user if a lack of memory caused the error, and else None."""
    while cause is not None:
        # Some of CPython's own code, when it gets no memory, fails without saying so.
        silent = isinstance(cause, SystemError) and process_limits()
        explicit = isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM
        symptom = _SYMPTOMS.search(str(cause))
        if explicit or silent or symptom:
            detail = f" ({symptom[0]})" if symptom else ""
            hint = " A low `ulimit -u` has the same effect." if "thread" in detail else ""
            return f"The process ran out of memory{detail}; {_tightest_limit()}. {_REMEDY}{hint}"
        cause = cause.__context__
    return None


def _tightest_limit() -> _Limit:
    machine = _Limit(memory_limit(), "the machine or its allocation")
    return min([machine, *process_limits().values()])


def _as_mb(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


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
    size = min(_HEAP_RESERVE, os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    if block := glibc.malloc(c_size_t(size)):
        glibc.madvise(c_void_p(block - block % mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)
        glibc.free(c_void_p(block))
