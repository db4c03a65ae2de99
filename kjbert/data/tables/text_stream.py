"""Bytes to text: gzip, encodings and line ends, in one pass, so that a pipe works too."""

import codecs
import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from kjbert.data.tables import limits
from kjbert.errors import InputError
from kjbert.wording import shorten

log = logging.getLogger(__name__)

BLOCK = 1 << 18
# Bytes that the encoding does not allow are kept as lone surrogates, so that their row is named.
UNDECODED = re.compile("[\udc80-\udcff]")
UNDECODED_PROBLEM = (
    "some bytes are not in the encoding of the rest. Name the file's encoding with --encoding "
    "(such as cp1252), or correct the row"
)
_GUESSED_BLOCKS = 4
# What Windows, Excel and the Mac save text in. Among all that chardet knows, it mistakes short
# files for rare code pages: cp850 alone would take a tenth of single lines in cp1252.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman", "ascii"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "big5"),
)
_NO_TEXT = "is not a table of text. Give CSV, TSV, JSON Lines, JSON, Parquet or xlsx"

Warn = Callable[[str], None]  # takes the message about a guessed encoding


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


def text_blocks(
    name: str, blocks: Iterator[bytes], encoding: str | None, warn: Warn = log.warning
) -> Iterator[str]:
    """Decode `blocks`, without a byte-order mark. Every kind of line end becomes a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    texts = _decoded(name, blocks, encoding, warn)
    first = next(texts, "").removeprefix("\ufeff")
    if len(re.findall("[\x01-\x08\x0e-\x19]", first[:4096])) > len(first[:4096]) / 25 + 4:
        raise InputError(f"{name} {_NO_TEXT}.")
    yield from map(newlines.decode, itertools.chain([first], texts))
    yield newlines.decode("", final=True)


def _decoded(name: str, blocks: Iterator[bytes], encoding: str | None, warn: Warn) -> Iterator[str]:
    data = b"".join(itertools.islice(blocks, 1 if encoding else _GUESSED_BLOCKS))
    encoding = encoding or _guess(name, data, warn)
    try:
        "".encode(encoding)  # refuses codecs that give no text, such as hex
        decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        yield from map(decoder.decode, itertools.chain([data], blocks))
        yield decoder.decode(b"", final=True)
    except LookupError:
        raise InputError(
            f"--encoding={encoding} is unknown. Give one such as utf-8, cp1252 or shift_jis."
        ) from None
    except UnicodeError:
        raise InputError(
            f"{name} starts as {encoding} but is damaged or cut short. Save it again as UTF-8."
        ) from None


def _guess(name: str, data: bytes, warn: Warn) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if found in (None, "ascii"):  # the start names no encoding for what may follow
        return "utf-8"
    if not found.lower().startswith("utf"):
        shown = re.search(r"\w{0,20}[^\0-\x7f].{0,30}", data.decode(found, "replace"))
        sample = shorten(shown[0].strip()) if shown else ""
        warn(
            f"{name} is not UTF-8 and is read as {found}, which gives {sample!r}. If that is "
            "wrong, set --encoding."
        )
    return found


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
