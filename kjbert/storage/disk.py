"""Reads and writes files and folders on a local or shared disk, atomically and durably."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from kjbert import scratch
from kjbert.errors import InputError, RunError

PROBE = "probe"  # the file that shows whether a folder is writable
_FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

exists = os.path.exists
is_dir = os.path.isdir


def children(path: str) -> list[str]:
    """Return the names of the files and folders in `path`, or none if it is not a folder."""
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def folders(path: str) -> list[str]:
    """Return the names of the subfolders of `path`."""
    return [name for name in children(path) if is_dir(os.path.join(path, name))]


def check_writable(path: str) -> None:
    """Create the folder, and raise InputError unless files can be written and deleted in it."""
    try:
        with reporting_full_disk(path):
            os.makedirs(path, exist_ok=True)
            with scratch.temporary_folder(path, PROBE) as folder:
                (folder / PROBE).write_bytes(b"kjbert")
                (folder / PROBE).unlink()  # Deleting must work too.
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"Cannot write to the folder {path}: {reason}. Choose a folder that you may write to."
        ) from error


def read(path: str) -> bytes:
    """Return the content of a file."""
    with reading(path) as file:
        return file.read()


def reading(path: str) -> IO[bytes]:
    """Open a file for reading bytes."""
    try:
        return open(path, "rb")
    except PermissionError as error:
        message = f"Cannot read {path}: permission denied. Ask its owner for access."
        raise InputError(message) from error


def write(path: str, chunks: Iterable[bytes | memoryview], durable: bool = True) -> None:
    """Replace a file atomically. With `durable`, wait until it would survive a power cut."""
    with writing(path), _folder_beside(path) as folder:
        staged = folder / "file"
        with open(staged, "wb") as file:
            file.writelines(chunks)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(staged, path)
        if durable:
            _sync_folder(os.path.dirname(path))


def remove(path: str) -> None:
    """Remove a file or a folder with its contents, if it exists."""
    if is_dir(path):
        # Rename first, so that a kill leaves no partial folder. A full disk may refuse that.
        with contextlib.suppress(OSError):
            os.rename(path, hidden := scratch.temporary(path))
            path = hidden
    if is_dir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)
    if os.path.lexists(path) and not scratch.parse(os.path.basename(path)):
        raise RunError(f"Cannot remove {path}. Check its permissions, or remove it yourself.")


@contextlib.contextmanager
def staging(path: str) -> Iterator[Path]:
    """Yield an empty local folder in which to build what `publish` will move to `path`."""
    with contextlib.ExitStack() as stack:
        with writing(path):
            staged = stack.enter_context(_folder_beside(path))
        yield staged


def publish(source: Path, path: str) -> None:
    """Replace the folder `path` with the folder `source`, completely or not at all."""
    with writing(path):
        for folder, _, files in os.walk(source):
            for name in files:
                sync(os.path.join(folder, name))
            _sync_folder(folder)
        settle(path)
        try:
            if not os.path.lexists(path):
                os.rename(source, path)
            elif not _exchange(str(source), path):
                os.rename(path, scratch.beside(path, "old"))
                os.rename(source, path)
            _sync_folder(os.path.dirname(path))
        finally:
            settle(path)


def settle(path: str) -> None:
    """Clean up after `publish`, and restore the old folder if it stopped between its renames."""
    old = scratch.beside(path, "old")
    if os.path.lexists(old) and not os.path.lexists(path):
        os.rename(old, path)
    remove(old)


def sync(path: str | Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turn an OSError in the block into a RunError that names `path` and the remedy."""
    try:
        with reporting_full_disk(path):
            yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Check the disk and the folder's "
            "permissions, then run the same command again."
        ) from error


def full_disk_reason(error: BaseException | None) -> str | None:
    """Return the system's message if `error` or one of its causes means a lack of space."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for code in _FULL_DISK_ERRORS:
            # h5py, safetensors and TensorFlow keep the cause only in their own errors' text.
            reason = os.strerror(code)
            in_text = reason in str(error) or re.search(rf"errno = {code}\b", str(error))
            if in_text or (isinstance(error, OSError) and error.errno == code):
                return reason
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def reporting_full_disk(place: object) -> Iterator[None]:
    """Raise a RunError if the block runs out of space while it writes `place`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        reason = full_disk_reason(error)
        if reason is None:
            raise
        raise RunError(
            f"Cannot write {place}: the disk is full or a quota is used up ({reason}). What was "
            "saved before is whole. Free some space there, then run the same command again."
        ) from error


def _folder_beside(path: str) -> contextlib.AbstractContextManager[Path]:
    _make_parent(path)
    return scratch.temporary_folder(*os.path.split(path))


def _make_parent(path: str) -> None:
    parent = os.path.dirname(path)
    if parent and not is_dir(parent):
        _make_parent(parent)
        os.makedirs(parent, exist_ok=True)
        _sync_folder(os.path.dirname(parent))


def _sync_folder(path: str) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        sync(path or ".")


def _exchange(first: str, second: str) -> bool:
    """Swap two paths atomically. Return False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    names = os.fsencode(first), os.fsencode(second)
    return renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0
