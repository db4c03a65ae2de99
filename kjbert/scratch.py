"""Gives the cache folder and hidden places for unfinished work, and cleans up after kills."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_NAME = re.compile(r"\.(?P<target>.+)\.kjbert-(?P<role>new|old|ready|tmp[0-9a-f]+)")
_ABANDONED_SECONDS = 24 * 3600  # how long a folder without a usable lock must be unchanged


def beside(path: str, role: str) -> str:
    """Return the path of `path`'s "new" content, its "old" content or its "ready" marker."""
    head, slash, name = path.rpartition("/")
    return f"{head}{slash}.{name}.kjbert-{role}"


def temporary(path: str) -> str:
    """Return a path beside `path` that no other thread or process uses."""
    return beside(path, f"tmp{os.urandom(6).hex()}")


def parse(name: str) -> tuple[str, str] | None:
    """Return the target's name and the role, if `name` is one of these files."""
    match = _NAME.fullmatch(name)
    return (match["target"], match["role"]) if match else None


@contextlib.contextmanager
def temporary_folder(parent: str | Path | None, name: str) -> Iterator[Path]:
    """Give a private, empty folder within `parent`, or within the system's temporary folder.

    The folder is deleted after the block, unless the block has moved it. If the process is killed,
    the next call with the same `parent` deletes it. `name` says what the folder is for.
    """
    parent = Path(tempfile.gettempdir() if parent is None else parent)
    remove_abandoned(parent)
    outer = Path(temporary(str(parent / name)))
    outer.mkdir(0o700)
    try:
        with open(outer / "unlocked", "wb") as lock:
            if _try_lock(lock):  # first, so that nobody finds the lock's final name free
                os.rename(lock.name, outer / _lock_name())
            (outer / "work").mkdir()
            yield outer / "work"
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Delete the temporary files and folders that killed processes have left in `parent`."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if (parsed := parse(name)) and parsed[1].startswith("tmp"):
                _remove_if_abandoned(parent / name)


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
    folder = _temporary_cache() / name
    folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _temporary_cache() -> Path:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(temporary_folder(None, "cache"))


def _remove_if_abandoned(path: Path) -> None:
    """Delete `path` if no process holds its lock, which the kernel frees when the owner dies.

    Some shared file systems do not show one machine's locks to another. So a free lock is proof
    only on the machine that took it, and other folders must also have stopped changing.
    """
    with contextlib.suppress(OSError):  # It is gone already, or it is another user's.
        locks = list(path.glob("lock-*"))  # once, since the owner may be renaming its lock now
        for lock in locks:
            with open(lock, "r+b") as file:
                if not _try_lock(file):
                    return
        if path / _lock_name() not in locks:
            changed = max(each.lstat().st_mtime for each in (path, *path.rglob("*")))
            if time.time() - changed < _ABANDONED_SECONDS:
                return
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _lock_name() -> str:
    """Return a lock name that identifies the running kernel, which containers share."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"lock-{boot.read_text().strip() if boot.exists() else socket.gethostname()}"


def _try_lock(file: IO[bytes]) -> bool:
    try:
        import fcntl  # Windows, where only `bundle` runs, lacks it.

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):  # Another process holds it, or the system has no locks.
        return False
    return True
