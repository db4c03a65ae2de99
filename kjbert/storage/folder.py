"""Gives one interface to a job directory, whether it is on a disk or in a bucket."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from kjbert import scratch
from kjbert.storage import bucket, disk, paths
from kjbert.storage.logs import BucketLog, DiskLog

LOCK_PREFIX = ".lock-"
# How many folders down `recover` looks. The deepest files are like summaries/train/events.
_RECOVERY_DEPTH = 2


class Folder:
    """A folder whose files are replaced atomically. Several threads may use it at once.

    Names are relative and use "/". Reading an absent file raises FileNotFoundError.

    >>> job = Folder("gs://my-bucket/runs/rte")
    >>> with job.publishing("model") as local_dir:
    ...     model.save_to_preset(local_dir)
    """

    def __init__(self, path: paths.AnyPath) -> None:
        self.is_remote = paths.is_remote(path)
        self.path = os.fspath(path).rstrip("/") or os.fspath(path) or "."
        self._backend = paths.backend(path)
        self._replacing = threading.Lock()

    def url(self, name: str) -> str:
        """Return the full path or URL of `name`."""
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{name!r} is not a name inside {self.path}")
        return paths.join(self.path, name.rstrip("/")) if name else self.path

    def check_writable(self) -> None:
        """Create the folder, and raise InputError if files cannot be written and deleted in it."""
        self._backend.check_writable(self.path)

    def exists(self, name: str) -> bool:
        """Return whether `name` is a file or a folder."""
        return self._backend.exists(self.url(name))

    def list(self, name: str = "") -> list[str]:
        """Return the sorted names in a subfolder, without temporary files; none if it is absent."""
        children = self._backend.children(self.url(name))
        return sorted(child for child in children if not scratch.parse(child))

    def read_bytes(self, name: str) -> bytes:
        """Return the content of a file."""
        return self._backend.read(self.url(name))

    def read_text(self, name: str) -> str:
        """Return the content of a UTF-8 file."""
        return self.read_bytes(name).decode()

    def reading(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open a file for reading bytes, which spares a large file a second copy in memory."""
        return self._backend.reading(self.url(name))

    def write_bytes(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Replace a file atomically. Unless `durable`, a power cut may still lose it."""
        self._backend.write(self.url(name), [data], durable)

    def write_text(self, name: str, data: str) -> None:
        """Replace a file atomically with UTF-8 text."""
        self.write_bytes(name, data.encode())

    def write_chunks(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Replace a file atomically with the concatenation of `chunks`."""
        self._backend.write(self.url(name), chunks)

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        self._backend.remove(self._child_url(name))

    def open_log(self, name: str, initial: bytes = b"") -> DiskLog | BucketLog:
        """Replace a file atomically with `initial`, and keep it open for appending."""
        self.write_bytes(name, initial, durable=bool(initial))
        return BucketLog(self.url(name), initial) if self.is_remote else DiskLog(self.url(name))

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Yield an empty local folder, which replaces `name` if the block ends normally."""
        target = self._child_url(name)
        place = f"the local copy of {target} in kjbert's cache" if self.is_remote else target
        with disk.reporting_full_disk(place), self._backend.staging(target) as work:
            yield work
            with self._replacing:
                self._backend.publish(work, target)

    def recover(self) -> None:
        """Finish or undo what a killed process left. Call it with the lock, before any write."""
        if self.is_remote:
            scratch.remove_abandoned(scratch.cache_dir(bucket.UPLOADS))
        self._recover(self.path, 0)

    def _recover(self, path: str, depth: int) -> None:
        try:
            children = self._backend.children(path)
        except PermissionError:  # Such as lost+found.
            return
        if depth and any(child.startswith(LOCK_PREFIX) for child in children):
            return  # Another job's directory, such as a sweep's trial.
        for child in children:
            if (parsed := scratch.parse(child)) is None:
                continue
            target, role = parsed
            if not role.startswith("tmp"):
                self._backend.settle(paths.join(path, target))
            # Other processes may be writing a heartbeat or a probe right now.
            elif not (
                target.startswith(LOCK_PREFIX) or (target == disk.PROBE and not self.is_remote)
            ):
                self._backend.remove(paths.join(path, child))
        if depth < _RECOVERY_DEPTH:
            for child in self._backend.folders(path):
                if not child.startswith("."):
                    self._recover(paths.join(path, child), depth + 1)

    def _child_url(self, name: str) -> str:
        if not name.strip("./"):
            raise ValueError(f"{self.path} itself cannot be removed or replaced")
        return self.url(name)
