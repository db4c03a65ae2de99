"""Reads and writes TFRecord files without TensorFlow.

A record is its length (8 bytes), the length's checksum (4), the data, and the data's checksum (4).
"""

import gzip
import io
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from kjbert.config.settings import DataSource, InMemoryTable, is_path
from kjbert.errors import FlagName, InputError
from kjbert.storage import paths

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_LARGEST_RECORD = 1 << 28
_RECORD_NAME = re.compile(r"\.tf_?records?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)


def expand_paths(patterns: DataSource, flag: str) -> list[str]:
    """Return the files of a path, a glob, or a list of them with commas between."""
    if isinstance(patterns, InMemoryTable):
        raise InputError(
            f"{patterns.keyword} is a table in memory, but a GLUE task and TFRecords are read from "
            "files. Give a path, or leave task_name out."
        )
    if paths.exists(patterns):  # a file's own name may hold a comma or a bracket
        return [patterns]
    if patterns and not is_path(patterns):
        raise InputError(
            f"The job's {patterns[1:-1]} was a table in Python's memory, and was not stored. Pass "
            f"it to kjbert.fine_tune again, or give a file as --{flag}."
        )
    files = []
    for pattern in filter(None, map(str.strip, patterns.split(","))):
        found = [pattern] if paths.exists(pattern) else paths.glob(pattern)
        if not found:
            raise InputError(FlagName(flag), f": there is no file {pattern}. Check the path.")
        files += found
    if not files:
        raise InputError(FlagName(flag), f"={patterns} names no file. Check the path.")
    return files


def is_tfrecord(path: str) -> bool:
    """Recognize a file by its first checksum, or by its name, so that damage is reported."""
    if paths.is_dir(path):
        return False
    if _RECORD_NAME.search(path):
        return True
    local = paths.local(path)
    if not local.is_file():  # a pipe can be read only once
        return False
    try:
        with _open(local) as file:
            return _is_header(file.read(_HEADER.size))
    except (OSError, EOFError, zlib.error):
        return False


def read_records(path: str) -> Iterator[bytes]:
    """Yield the data of each record of a plain or gzipped file, with both checksums verified."""
    from google_crc32c import value as crc32c

    number = 1

    def damaged(problem: str) -> InputError:
        return InputError(f"{path}, record {number}: {problem}. Copy or write the file again.")

    try:
        with _open(paths.local(path)) as file:
            while header := file.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise damaged("the file is cut short")
                length, checksum = _HEADER.unpack(header)
                if _masked(crc32c(header[:8])) != checksum:
                    what = "is not a TFRecord file, or " if number == 1 else ""
                    raise damaged(f"the length's checksum is wrong, so the file {what}is corrupt")
                if length > _LARGEST_RECORD:
                    raise damaged(f"it claims {length:,} bytes, which no example of text has")
                data, footer = file.read(length), file.read(_CHECKSUM.size)
                if len(footer) < _CHECKSUM.size:
                    raise damaged("the file is cut short")
                if _masked(crc32c(data)) != _CHECKSUM.unpack(footer)[0]:
                    raise damaged("the checksum is wrong, so the file is corrupt")
                yield data
                number += 1
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(f"the gzip stream is cut short or corrupt ({error})") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None


def frame_records(records: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of a TFRecord file, a record at a time."""
    from google_crc32c import value as crc32c

    for data in records:
        header = _HEADER.pack(len(data), _masked(crc32c(struct.pack("<Q", len(data)))))
        yield header + data + _CHECKSUM.pack(_masked(crc32c(data)))


def _open(path: Path) -> io.BufferedIOBase:
    with open(path, "rb") as file:
        start = file.read(_HEADER.size)
    # A plain file starts like gzip if its first record has 35,615 bytes.
    if start.startswith(b"\x1f\x8b") and not _is_header(start):
        return gzip.open(path, "rb")
    return io.BufferedReader(io.FileIO(path), 1 << 20)


def _is_header(start: bytes) -> bool:
    from google_crc32c import value as crc32c

    return len(start) == _HEADER.size and _masked(crc32c(start[:8])) == _HEADER.unpack(start)[1]


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
