"""Trains only those rows of the word embeddings that the training set uses.

The other words are *idle*. They get no gradient and need no moments. Only weight decay changes
them, so it is kept as one factor, and applied when the whole table is needed.
"""

import tempfile
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import numpy as np

from kjbert.data.examples import Examples
from kjbert.scratch import cache_dir

_LARGE = 256 << 20  # bytes


class TrainedVocabulary:
    """The token ids in `train`, and those that scoring needs too: the ids in the `scored` splits.

    If the vocabulary `is_whole`, all `size` ids count as both.
    """

    def __init__(
        self, size: int, train: Examples, scored: Iterable[Examples], is_whole: bool
    ) -> None:
        self.is_whole, used = is_whole, np.full(size, is_whole)
        used[train.token_ids] = True
        self.trained_ids, self.trained_rows = np.flatnonzero(used), _rows_of(used)
        for split in scored:
            used[split.token_ids] = True
        self.scored_ids = slice(None) if is_whole else np.flatnonzero(used)
        self.scored_rows = _rows_of(used)

    def keep_initial(self, table: np.ndarray) -> None:
        """Remember the initial embeddings [size, hidden], which the idle words' rows come from."""
        if not self.is_whole:
            self._initial, self._initial_scored = _OffloadedArray(table), table[self.scored_ids]

    def merge(self, trained: np.ndarray, decay: np.ndarray, for_scoring: bool) -> np.ndarray:
        """Return the `trained` rows among the decayed idle ones: all, or just the `scored_ids`."""
        if self.is_whole:
            return trained
        table = (self._initial_scored if for_scoring else self._initial).copy()
        table *= decay
        table[self.scored_rows[self.trained_ids] if for_scoring else self.trained_ids] = trained
        return table


def _rows_of(used: np.ndarray) -> np.ndarray:
    """Return each token id's row in a table that has only the `used` ids."""
    return np.maximum(np.cumsum(used) - 1, 0).astype(np.uint32)


class _OffloadedArray:
    """Keeps a large array in an unnamed temporary file, or in memory if the disk is full."""

    def __init__(self, array: np.ndarray) -> None:
        self._array: np.ndarray | None = array
        self._shape, self._dtype = array.shape, array.dtype
        if array.nbytes < _LARGE:
            return
        with suppress(OSError), ExitStack() as stack:
            folder = cache_dir("scratch")  # /tmp is often held in memory.
            self._file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            array.tofile(self._file)
            self._array = None
            weakref.finalize(self, stack.pop_all().close)

    def copy(self) -> np.ndarray:
        if self._array is not None:
            return self._array.copy()
        self._file.seek(0)
        return np.fromfile(self._file, self._dtype).reshape(self._shape)
