"""Bytes to text: gzip, encodings and line ends, in one pass, so that a pipe works too."""

import codecs
import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from kjbert.data.tables import limits
from kjbert.data.tables.encodings import guess_encoding, marked_encoding
from kjbert.errors import InputError
from kjbert.wording import shorten

log = logging.getLogger(__name__)

BLOCK = 1 << 18
# Bytes that the encoding does not allow are kept as lone surrogates, so that their row is named.
UNDECODED = re.compile("[\udc80-\udcff]")
UNDECODED_PROBLEM = "some bytes are not in the encoding of the rest. Save the file as UTF-8"


class _Rejoined:
    """A stream with the bytes that were already taken from it, and a count of all it gave."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self._start.read(size) or self._rest.read(size)
        self.count += len(data)
        return data


def byte_blocks(name: str, start: bytes, rest: IO[bytes]) -> Iterator[bytes]:
    """The content of a file whose first bytes were read already, unpacked if it is gzip."""
    if not start.startswith(b"\x1f\x8b"):
        return itertools.chain([start], iter(lambda: rest.read(BLOCK), b""))
    if rest.seekable():
        # Unpacking is far quicker than reading rows, so an oversized file is refused at once.
        position, source = rest.tell(), _Rejoined(start, rest)
        for _ in _unpacked(name, source):
            if source.count * limits.EXPANSION > 2 * limits.FREE_BYTES:
                break
        rest.seek(position)
    return _unpacked(name, _Rejoined(start, rest))


def _unpacked(name: str, source: _Rejoined) -> Iterator[bytes]:
    size = 0
    try:
        with gzip.GzipFile(fileobj=source, mode="rb") as file:  # type: ignore[call-overload]
            while block := file.read(BLOCK):
                size += len(block)
                limits.check_expansion(name, source.count, size)
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


def text_blocks(name: str, blocks: Iterator[bytes]) -> Iterator[str]:
    """Decode `blocks`. Every kind of line end becomes a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in _decoded(name, blocks):
        yield newlines.decode(text)
    yield newlines.decode("", final=True)


def _decoded(name: str, blocks: Iterator[bytes]) -> Iterator[str]:
    data = next(blocks, b"")
    encoding = marked_encoding(data)
    if encoding is None:
        if len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:4096])) > len(data[:4096]) / 25 + 4:
            raise InputError(
                f"{name} is not a table of text. Give CSV, TSV, JSON Lines, JSON, Parquet or xlsx."
            )
        # The choice waits for the first bytes that depend on it.
        while data.isascii():
            yield data.decode("ascii")
            if not (data := next(blocks, b"")):
                return
        data += b"".join(itertools.islice(blocks, 3))
        encoding = _guess(name, data)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    try:
        for block in itertools.chain([data], blocks):
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise InputError(
            f"{name} starts as {encoding} but is damaged or cut short. Save it again as UTF-8."
        ) from None


def _guess(name: str, data: bytes) -> str:
    encoding = guess_encoding(data)
    if encoding is None:
        raise InputError(f"{name} is not UTF-8, and its encoding is unclear. Save it as UTF-8.")
    if encoding != "utf-8":
        found = re.search(r"\w{0,20}[^\0-\x7f].{0,30}", data.decode(encoding, "replace"))
        log.warning(
            "%s is not UTF-8 and is read as %s, which gives %r. If that is wrong, save it as "
            "UTF-8.",
            name,
            encoding,
            shorten(found[0].strip()) if found else "",
        )
    return encoding


def split_lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Lines without their ends. Unlike str.splitlines, only a line feed ends one."""
    parts: list[str] = []  # of the line that is not yet complete
    size = count = 0
    for block in blocks:
        *whole, last = block.split("\n")
        if whole:
            whole[0] = "".join(parts) + whole[0]
            parts, size = [], 0
            count += len(whole)
            yield from whole
        parts.append(last)
        size += len(last)
        if size > limits.ROW_CHARACTERS:
            raise limits.long_row(name, count + 1)
    # DOS programs end a file with Ctrl-Z.
    if last := "".join(parts).removesuffix("\x1a"):
        yield last
