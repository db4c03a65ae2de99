"""Streams bytes into lines of text (gzip, encoding, line ends) in one pass, so pipes work too."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from kjbert.data.tables import limits
from kjbert.errors import InputError
from kjbert.storage import paths

BLOCK = 1 << 18
# Bytes that the encoding does not allow become a lone surrogate, so that their row can be named.
_MARK_UNDECODED = "kjbert.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]
UNDECODED = re.compile("[\udc80-\udcff]")
UNDECODED_PROBLEM = (
    "some bytes are damaged or in another encoding. Save the file as UTF-8, or name its encoding "
    "with --encoding (such as cp1252); if only this line is damaged, correct it"
)


class _PrefixedStream:
    """Reads the bytes `start` and then the stream `rest`, and counts the bytes read."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest
        self.count = 0

    def read(self, size: int) -> bytes:
        data = self._start.read(size) or self._rest.read(size)
        self.count += len(data)
        return data


def byte_blocks(name: str, start: bytes, rest: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's content, unpacked if it is gzip. `start` has been read from it already."""
    if not start.startswith(b"\x1f\x8b"):
        return itertools.chain([start], iter(lambda: rest.read(BLOCK), b""))
    if rest.seekable():
        # Unpacking is far quicker than reading rows, so an oversized file is refused at once.
        position, source = rest.tell(), _PrefixedStream(start, rest)
        for _ in _unpacked(name, source):
            if source.count * limits.EXPANSION > 2 * limits.FREE_BYTES:
                break
        rest.seek(position)
    return _unpacked(name, _PrefixedStream(start, rest))


def _unpacked(name: str, source: _PrefixedStream) -> Iterator[bytes]:
    size = 0
    try:
        with gzip.GzipFile(fileobj=source, mode="rb") as file:  # type: ignore[call-overload]
            while block := file.read(BLOCK):
                size += len(block)
                limits.check_expansion(name, source.count, size)
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


def text_blocks(name: str, blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """Decode `blocks`, without a byte-order mark. Every kind of line end becomes a line feed.

    Without `encoding` the text is UTF-8, or UTF-16 if it starts with that byte-order mark. Nothing
    is guessed from the content. Look for bad bytes with `UNDECODED`.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    start = next(blocks, b"")
    encoding = encoding or json.detect_encoding(start[:3])  # in three bytes it sees only a mark
    try:
        "".encode(encoding)  # refuses codecs that give no text, such as hex
    except LookupError:
        raise InputError(
            f"--encoding={encoding} is unknown. Give one such as utf-8, cp1252 or shift_jis."
        ) from None
    texts = codecs.iterdecode(itertools.chain([start], blocks), encoding, _MARK_UNDECODED)
    try:
        first = next(texts, "").removeprefix("\ufeff")
    except UnicodeError as error:  # as for utf-16 without its byte-order mark
        raise InputError(f"{name} is not in {encoding} ({error}). Check --encoding.") from None
    if len(re.findall("[\x00-\x08\x0e-\x19]", first[:4096])) > len(first[:4096]) / 25 + 4:
        raise InputError(
            f"{name} is not a table of text in {encoding}, from line 1 on. Give CSV, TSV, JSON "
            "Lines, JSON, Parquet or xlsx, or name the file's encoding with --encoding."
        )
    yield from map(newlines.decode, itertools.chain([first], texts))
    yield newlines.decode("", final=True)


def file_blocks(path: str, encoding: str | None) -> Iterator[str]:
    """Yield the text of the file at `path`, as `text_blocks` does."""
    try:
        with open(paths.local(path), "rb") as file:
            yield from text_blocks(path, byte_blocks(path, file.read(BLOCK), file), encoding)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None


def undecoded_line(text: str) -> int:
    """Return the line of `text` with its first undecoded byte, from 1, or 0 if it has none."""
    found = None if text.isascii() else UNDECODED.search(text)
    return text.count("\n", 0, found.start()) + 1 if found else 0


def split_lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yield the lines without their ends. Unlike in str.splitlines, only a line feed ends one."""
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
