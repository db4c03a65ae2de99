"""Keeps a large array out of memory until it is needed again."""

import tempfile
import weakref

import numpy as np

from kjbert.cache import cache_dir

_LARGE = 256 << 20  # bytes


class OffloadedArray:
    """The file has no name, so it goes with the process. If the disk is full, memory serves."""

    def __init__(self, array: np.ndarray) -> None:
        self._array: np.ndarray | None = array
        self._shape, self._dtype = array.shape, array.dtype
        if array.nbytes < _LARGE:
            return
        try:
            # Not in /tmp, which is often held in memory.
            self._file = tempfile.TemporaryFile(buffering=0, dir=cache_dir("scratch"))  # noqa: SIM115
            close = weakref.finalize(self, self._file.close)
        except OSError:
            return
        try:
            array.tofile(self._file)
            self._array = None
        except OSError:
            close()

    def copy(self) -> np.ndarray:
        if self._array is not None:
            return self._array.copy()
        self._file.seek(0)
        return np.fromfile(self._file, self._dtype).reshape(self._shape)
