"""Reads brat's standoff files: a .txt file for each document, and an .ann file with its spans."""

import json
import logging
import re
from collections.abc import Iterator, Sequence

from kjbert.data.tables.formats import text_stream
from kjbert.data.tables.table import Row, Table
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.wording import listing

log = logging.getLogger(__name__)

# An id, the type, one or more "start end" with semicolons between, and the span's own text.
_SPAN = re.compile(r"T\w*\s+(.+?) (\d+) (?:\d+;\d+ )*(\d+)(?:\s(.*))?")


def is_brat(files: Sequence[str]) -> bool:
    """Return whether any of `files` holds brat's annotations."""
    return any(file.endswith(".ann") for file in files)


def read_brat(name: str, files: Sequence[str], encoding: str | None) -> Table:
    """Return a table with the id, text and spans of each document that has an .ann in `files`."""
    stems = [file.removesuffix(".ann") for file in files if file.endswith(".ann")]
    texts = {file for file in files if file.endswith(".txt")}
    if unannotated := sorted(texts - {f"{stem}.txt" for stem in stems}):
        log.warning("These have no .ann file and are left out: %s.", listing(unannotated))
    starts: list[tuple[int, str]] = []

    def read(path: str) -> str:
        if not paths.exists(path):
            raise InputError(f"{path} does not exist. Put each text beside its .ann file.")
        return "".join(text_stream.file_blocks(path, encoding))

    def rows() -> Iterator[Row]:
        offset = 0
        for stem in stems:
            text, lines = read(f"{stem}.txt"), read(f"{stem}.ann").split("\n")
            if damaged := text_stream.undecoded_line(text):
                starts.append((offset, f"{stem}.txt"))
                yield Row(offset + damaged, (), text_stream.UNDECODED_PROBLEM)
            else:
                starts.append((offset, f"{stem}.ann"))
                yield _document(offset, stem.removeprefix(f"{name.rstrip('/')}/"), text, lines)
            offset += max(damaged, len(lines))

    return Table(name, ("id", "text", "spans"), True, rows(), starts=starts)


def _document(offset: int, id_: str, text: str, lines: Sequence[str]) -> Row:
    spans = []
    for number, line in enumerate(lines, offset + 1):
        if not line.startswith("T"):  # relations, events, attributes and notes
            continue
        if text_stream.UNDECODED.search(line):
            return Row(number, (), text_stream.UNDECODED_PROBLEM)
        if not (match := _SPAN.fullmatch(line.strip())):
            return Row(number, (), "this is not a span. Write it as in T1<tab>PER 0 3<tab>Ada")
        spans.append(dict(zip(("label", "start", "end", "text"), match.groups(), strict=True)))
    return Row(offset + 1, (id_, text, json.dumps(spans)))
