"""Opens a file as a table. The format is detected from the content, whatever the extension."""

import itertools
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO

from kjbert.data.tables.formats import text_stream
from kjbert.data.tables.formats.conll import read_conll
from kjbert.data.tables.formats.delimited import read_delimited, read_lines
from kjbert.data.tables.formats.json_rows import looks_like_json, read_json
from kjbert.data.tables.formats.parquet import read_parquet
from kjbert.data.tables.formats.workbook import read_workbook
from kjbert.data.tables.table import Hints, Table
from kjbert.errors import InputError
from kjbert.storage import paths

log = logging.getLogger(__name__)

STANDARD_STREAM = "-"
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_YAML = "YAML, which is not read. Save a row for each example as CSV or JSON Lines"
_NOT_READ = (
    (rb"\xd0\xcf\x11\xe0", "an old Excel file (xls), or has a password. Save it as xlsx or CSV"),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "compressed, not with gzip. Unpack it"),
    (rb"%PDF-", "a PDF document. Give CSV, TSV, JSON Lines, JSON, Parquet or xlsx"),
    (rb"\x80[\x02-\x05]", "a pickle, which is never loaded. Save the table as Parquet or CSV"),
    (rb"(?i)\s*<(!doctype html|html|\?xml)", "a web page or XML. Save the table as CSV"),
    (rb"version https://git-lfs", "a Git LFS pointer. Fetch the file with git lfs pull"),
    (rb"ARROW1\0|\xff{4}", "an Arrow file. Save the table as Parquet"),
    (rb"SQLite format 3\0", "an SQLite database. Export the table as CSV"),
    (rb"(?i)(\s|%[^\n]*\n)*+@relation\s", "in Weka's format, ARFF. Save the table as CSV"),
    (rb"(%YAML|---|version: \S+|nlu:)\s*\n[\s-]*\w+:\s", _YAML),
)


@contextmanager
def open_table(path: str, hints: Hints) -> Iterator[Table]:
    """Open a file, or standard input for "-"."""
    with ExitStack() as stack:
        if path == STANDARD_STREAM:
            if sys.stdin is None:
                raise InputError("Standard input is closed. Name a file in place of -.")
            name, file = "standard input", sys.stdin.buffer
        else:
            name, file = path, stack.enter_context(_open(path))
        start = file.read(text_stream.BLOCK)
        is_parquet = start.startswith(b"PAR1") and b"\0" in start
        if is_parquet or start.startswith(b"PK\x03\x04"):
            if hints.encoding:  # another file of the job may need it
                log.warning("--encoding does not apply to %s, which is not a text file.", name)
            if not file.seekable():  # both formats keep their index at the end
                copy = stack.enter_context(tempfile.TemporaryFile())
                copy.write(start)
                shutil.copyfileobj(file, copy)
                file = copy
            file.seek(0)
            yield read_parquet(name, file) if is_parquet else read_workbook(name, file, hints)
            return
        for signature, reason in _NOT_READ:
            if re.match(signature, start):
                raise InputError(f"{name} is {reason}.")
        ending = PurePosixPath(path.lower().removesuffix(".gz")).suffix
        if ending in (".yml", ".yaml"):
            raise InputError(f"{name} is {_YAML}.")
        data = text_stream.byte_blocks(name, start, file)
        blocks = text_stream.text_blocks(name, data, hints.encoding)
        head = next((block for block in blocks if block), "")
        if looks_like_json(head) or (
            ending in _JSON_ENDINGS and re.search(r'^\s*[{\["]', head[:4096], re.MULTILINE)
        ):
            yield read_json(name, head, blocks, hints)
        else:
            lines = text_stream.split_lines(name, itertools.chain([head], blocks))
            table = None
            if hints.line_is in (None, "word"):
                table = read_conll(name, head, lines, ending, hints)
            elif hints.line_is == "text" and ending not in (".csv", ".tsv"):
                table = read_lines(name, lines)
            yield table or read_delimited(name, lines, ending, hints)


def _open(path: str) -> IO[bytes]:
    if not paths.exists(path):
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        return open(paths.local(path), "rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the file.") from None
