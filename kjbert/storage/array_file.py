"""Writes and reads named arrays as one checksummed file, without copying them.

The file is valid safetensors. Its metadata holds the format version and a JSON manifest, and its
last tensor is the XXH3-128 hash of every byte before it. The safetensors library is not used
because it can neither hash on the way nor stream to a bucket.
"""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import xxhash

from kjbert import formats
from kjbert.storage.folder import Folder

_CHECKSUM = "__checksum__"
_CHECKSUM_BYTES = 16
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.
# A piece is still in the CPU's cache after hashing, yet so large that waits for the GIL are rare.
_PIECE_BYTES = 8 * 2**20
_DTYPES: dict[str, np.dtype] = {  # by their codes in safetensors
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class DamagedError(Exception):
    """A file is missing, truncated or corrupted."""


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """Holds the verified contents of one file."""

    manifest: dict[str, Any]
    arrays: dict[str, np.ndarray]
    checksum: str


def write(
    folder: Folder,
    name: str,
    arrays: Mapping[str, np.ndarray],
    manifest: Mapping[str, Any],
    on_taken: Callable[[], None] = lambda: None,
) -> str:
    """Replace the file `name` atomically and durably, and return its checksum.

    `on_taken` is called once the caller may change the arrays again, before the wait for the disk.
    """
    arrays = {key: np.asarray(array) for key, array in arrays.items()}
    # Widest items first, so that every array is aligned though the format allows no gaps.
    order = sorted(arrays, key=lambda key: -arrays[key].itemsize)
    header = _header(arrays, order, manifest)
    digest = xxhash.xxh3_128(header)

    def pieces() -> Iterator[bytes | memoryview]:
        yield header
        for key in order:
            for piece in _pieces(np.ascontiguousarray(arrays[key])):
                digest.update(piece)
                yield piece
        on_taken()
        yield digest.digest()

    folder.write_chunks(name, pieces())
    return digest.hexdigest()


def read(folder: Folder, name: str, *, keep_arrays: bool = True) -> ArrayFile:
    """Read and verify a file, or raise DamagedError. Without `keep_arrays`, only verify it."""
    url = folder.url(name)
    try:
        with folder.reading(name) as file:
            return _read(file, url, keep_arrays)
    except FileNotFoundError:
        raise DamagedError(f"{url} is missing") from None
    except OSError as error:
        raise DamagedError(f"{url} cannot be read ({error.strerror})") from error


def _header(
    arrays: Mapping[str, np.ndarray], order: list[str], manifest: Mapping[str, Any]
) -> bytes:
    entries: dict[str, Any] = dict.fromkeys(arrays)  # Readers get the arrays in the given order.
    end = 0
    for key in order:
        array = arrays[key]
        entries[key] = _entry(_CODES[array.dtype], array.shape, end, array.nbytes)
        end += array.nbytes
    entries[_CHECKSUM] = _entry("U8", (_CHECKSUM_BYTES,), end, _CHECKSUM_BYTES)
    metadata = {
        # The version is there twice, so that a flipped bit cannot pass for a newer format.
        "format": f"kjbert-{formats.ARRAYS.version}",
        "format_version": str(formats.ARRAYS.version),
        "manifest": json.dumps(manifest),
    }
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _entry(code: str, shape: tuple[int, ...], start: int, size: int) -> dict[str, Any]:
    return {"dtype": code, "shape": shape, "data_offsets": (start, start + size)}


def _read(file: IO[bytes], url: str, keep_arrays: bool) -> ArrayFile:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if len(prefix) < 8 or length > min(size - 8, _MAX_HEADER_BYTES):
        raise DamagedError(f"{url} is cut short or has a damaged header")
    header = file.read(length)
    try:
        entries = json.loads(header)
        metadata = entries.pop("__metadata__")
        if metadata["format"] == f"kjbert-{metadata['format_version']}":
            formats.ARRAYS.check(int(metadata["format_version"]), url)
        manifest = json.loads(metadata["manifest"])
        del entries[_CHECKSUM]
        layout = {key: (_DTYPES[e["dtype"]], tuple(e["shape"])) for key, e in entries.items()}
        if not all(type(n) is int and n >= 0 for _, shape in layout.values() for n in shape):
            raise ValueError("bad shape")
        order = sorted(entries, key=lambda key: entries[key]["data_offsets"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{url} has a damaged header") from None
    # Checked before anything is allocated, since a damaged shape may be huge.
    data_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())
    expected = 8 + length + data_bytes + _CHECKSUM_BYTES
    if size != expected:
        raise DamagedError(f"{url} has {size:,} bytes instead of {expected:,}")

    arrays = {}
    if keep_arrays:
        arrays = {key: np.empty(shape, dtype) for key, (dtype, shape) in layout.items()}
        pieces = [piece for key in order for piece in _pieces(arrays[key])]
    else:
        buffer = memoryview(bytearray(min(data_bytes, _PIECE_BYTES)))
        pieces = [buffer[: data_bytes - start] for start in range(0, data_bytes, _PIECE_BYTES)]
    digest = xxhash.xxh3_128(prefix + header)
    for piece in pieces:
        file.readinto(piece)  # type: ignore[attr-defined]
        digest.update(piece)
    if file.read(_CHECKSUM_BYTES) != digest.digest():
        raise DamagedError(f"{url} does not match its checksum")
    return ArrayFile(manifest, arrays, digest.hexdigest())


def _pieces(array: np.ndarray) -> list[memoryview]:
    """Cut a contiguous array's own memory into views."""
    data = array.reshape(-1).view(np.uint8).data
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
