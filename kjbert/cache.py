"""Finds the user's private cache folder."""

import atexit
import contextlib
import functools
import os
from pathlib import Path

from kjbert import scratch


def cache_dir(name: str) -> Path:
    """Return the folder for one kind of cached thing, readable by this user alone.

    Where the home folder is read-only, as on some clusters, the folder lasts for this process.
    """
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kjbert"
    try:
        base.mkdir(mode=0o700, parents=True, exist_ok=True)
        (base / name).mkdir(mode=0o700, exist_ok=True)
        if os.access(base / name, os.W_OK):
            return base / name
    except OSError:
        pass
    folder = _fallback() / name
    folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _fallback() -> Path:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch.temporary_folder(None, "cache"))
