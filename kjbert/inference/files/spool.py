"""Lets an input that can be read only once be gone through twice, without holding it in memory."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import TypeVar

from kjbert.storage.disk import reporting_full_disk

_T = TypeVar("_T")


def read_twice(items: Iterator[_T], first_pass: Callable[[Iterator[_T]], None]) -> Iterator[_T]:
    """Give `items` to `first_pass`, which must take them all, and then yield them again."""
    # The file has no name, so what is unpickled is only what this process has just written.
    with reporting_full_disk(tempfile.gettempdir()), tempfile.TemporaryFile() as spool:

        def stored(item: _T) -> _T:
            pickle.dump(item, spool)
            return item

        first_pass(map(stored, items))
        size = spool.tell()
        spool.seek(0)
        while spool.tell() < size:
            yield pickle.load(spool)
