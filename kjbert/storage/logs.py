"""Append-only files, on a disk or in a bucket. Both classes have the same three methods.

`append` waits neither for the disk nor for the network. `flush` waits until everything appended
would survive the loss of this machine. `close` writes what is left, and may be called twice.
"""

import logging
import os
import threading

from kjbert.errors import InputError, RunError
from kjbert.storage import bucket, disk

logger = logging.getLogger(__name__)

UPLOAD_SECONDS = 10.0
# An object cannot grow, so each upload sends a whole log. Long logs are sent less often.
_LOG_BYTES_PER_SECOND = 100_000


class DiskLog:
    """Appends to a file. Readers see each piece at once, and never half of one after a failure."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._mutex = threading.Lock()
        with disk.writing(path):
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._size = self._file.tell()

    def append(self, data: bytes) -> None:
        with self._mutex, disk.writing(self._path):
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                self._file.truncate(self._size)
                raise
            self._size += written

    def flush(self) -> None:
        with self._mutex, disk.writing(self._path):
            if not self._file.closed:
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._mutex, disk.writing(self._path):
            self._file.close()


class BucketLog:
    """Appends to a buffer in memory, which a background thread uploads as one object."""

    def __init__(self, url: str, initial: bytes) -> None:
        self._url = url
        self._data = bytearray(initial)
        self._sent = len(initial)
        self._mutex = threading.Lock()
        self._uploading = threading.Lock()  # Separate, so that `append` never waits for a server.
        self._closed = threading.Event()
        threading.Thread(target=self._keep_uploading, name="kjbert-log", daemon=True).start()

    def append(self, data: bytes) -> None:
        with self._mutex:
            if self._closed.is_set():
                raise ValueError(f"{self._url} is closed")
            self._data += data

    def flush(self) -> None:
        with self._uploading:
            with self._mutex:
                if len(self._data) == self._sent:
                    return
                data = bytes(self._data)
            bucket.write(self._url, [data])
            self._sent = len(data)

    def close(self) -> None:
        with self._mutex:
            self._closed.set()
        self.flush()

    def _keep_uploading(self) -> None:
        failing = False
        while not self._closed.wait(max(UPLOAD_SECONDS, self._sent / _LOG_BYTES_PER_SECOND)):
            try:
                self.flush()
                failing = False
            except (InputError, RunError) as error:
                if not failing:
                    logger.warning("An upload failed and will be tried again. %s", error)
                failing = True
