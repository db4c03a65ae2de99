"""Opens several files as one split: shards of a table, or a file or a folder for each class."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from kjbert.config.settings import DataSource, InMemoryTable
from kjbert.data.tables import limits
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.profiles import ColumnProfile
from kjbert.data.tables.formats import text_stream
from kjbert.data.tables.formats.brat import is_brat, read_brat
from kjbert.data.tables.formats.in_memory import read_in_memory
from kjbert.data.tables.formats.sources import STANDARD_STREAM, open_table
from kjbert.data.tables.formats.splits import SPLIT_WORD, parts_of_split
from kjbert.data.tables.table import Hints, Row, Table
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.wording import listing

log = logging.getLogger(__name__)

FILE_LABEL = "file_name"  # as --label_column, it asks for each row's file as its class
_TABLE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|xlsx)(\.gz)?$", re.IGNORECASE)
_NO_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|unsup|unlabell?ed", re.IGNORECASE)


def files_under(folder: str) -> list[str]:
    """Return the sorted relative paths of the files in `folder`, except hidden and system ones."""

    def visible(entries: list[str]) -> list[str]:
        system_files = ("__MACOSX", "Thumbs.db", "desktop.ini")
        return [e for e in entries if not e.startswith((".", "~$")) and e not in system_files]

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}). Check the folder.")

    root = paths.local(folder)
    relative_paths: list[str] = []
    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = visible(folders)
        inner = Path(parent).relative_to(root)
        relative_paths += [(inner / file).as_posix() for file in visible(files)]
    return sorted(relative_paths)


def find_tables(source: DataSource, flag: str) -> Callable[[Hints], Iterator[Table]]:
    """Check that the data given as `flag` exists, and return a function that opens its tables."""
    if isinstance(source, InMemoryTable):
        return functools.partial(_open_in_memory, source)
    files = [STANDARD_STREAM] if source == STANDARD_STREAM else expand_paths(source, flag)
    return functools.partial(open_tables, files)


def _open_in_memory(source: InMemoryTable, hints: Hints) -> Iterator[Table]:
    if hints.encoding:
        log.warning("--encoding does not apply to %s, which is not a file.", source)
    yield read_in_memory(source)


def open_tables(given: Sequence[str], hints: Hints) -> Iterator[Table]:
    """Yield the tables at the `given` paths. Each stays open until the next is requested.

    A single path, even that of a folder, always gives exactly one table.
    """
    folder = next((path for path in given if path != STANDARD_STREAM and paths.is_dir(path)), None)
    if folder and len(given) > 1:
        raise InputError(
            f"{folder} is a folder, among other paths. Give only files, or one folder: for a "
            f"folder for each class, that is {paths.parent(folder)}."
        )
    if folder:
        yield from _open_folder(folder, hints)
        return
    if is_brat(given):
        yield read_brat(listing(given, quote=False, most=3), given, hints.encoding)
        return
    with open_table(given[0], hints) as first:
        if len(given) > 1 and hints.needs_label and _file_is_class(first, hints):
            yield _joined(listing(given, quote=False, most=3), first, given, (), hints)
            return
        yield first
    for path in given[1:]:
        with open_table(path, hints) as table:
            yield table


def _open_folder(folder: str, hints: Hints) -> Iterator[Table]:
    files = files_under(folder)
    tops = [top for top in dict.fromkeys(map(_top_folder, files)) if not _NO_DATA.fullmatch(top)]
    parts = parts_of_split(folder, tops, hints.split)
    if len(parts or tops) == 1:
        yield from open_tables([paths.join(folder, (parts or tops)[0])], hints)
        return
    wanted = set(parts or tops)
    if is_brat(files) and hints.line_is in (None, "word") and not hints.legacy:
        given = [paths.join(folder, file) for file in files if _top_folder(file) in wanted]
        yield read_brat(folder, given, hints.encoding)
        return
    inner = [file for file in files if _top_folder(file) in wanted and "/" in file]
    chosen = inner or [file for file in files if file in wanted]
    if not chosen:
        raise InputError(f"{folder} is a folder with no files to read. Check the path.")
    if not parts and (unread := sorted({*map(_top_folder, files)} - {*map(_top_folder, chosen)})):
        log.warning("In %s, these are no class and are left out: %s.", folder, listing(unread))
    classes = list(map(_top_folder, inner))
    has_lines = len(set(classes)) == len(classes) if inner else hints.needs_label
    is_known = {*_class_names(chosen)} & {*hints.labels} and not inner
    if has_lines or is_known or any(map(_TABLE.search, chosen)):
        given = [paths.join(folder, file) for file in chosen]
        with open_table(given[0], hints) as first:
            yield _joined(folder, first, given, classes, hints)
    else:
        yield _documents(folder, chosen, hints)


def _top_folder(file: str) -> str:
    return file.partition("/")[0]


def _file_is_class(table: Table, hints: Hints) -> bool:
    key = names.name_key(FILE_LABEL)
    is_asked = key in hints.keys and key not in map(names.name_key, table.columns)
    return is_asked or len(table.columns) == 1


def _class_names(files: Sequence[str]) -> list[str]:
    """Return the part of each path that tells the files apart, or [] if those are not classes."""
    file_paths = [PurePosixPath(file.removesuffix(".gz")) for file in files]
    if 1 < len({file.parent for file in file_paths}) < len(files):  # the folders may be the classes
        return []
    for parts in zip(*((f.stem, f.suffix[1:], f.parent.name) for f in file_paths), strict=True):
        classes = [SPLIT_WORD.sub("_", part).strip("_") or part for part in parts]
        if len(set(classes)) == len(files) and all(classes):
            stems = {re.sub(r"\d+", "", name) for name in classes}
            is_numbered = len(stems) == 1 and (stems != {""} or len(files) > 10)
            return [] if is_numbered or all(map(SPLIT_WORD.fullmatch, parts)) else classes
    return []


def _joined(
    name: str, first: Table, files: Sequence[str], classes: Sequence[str], hints: Hints
) -> Table:
    """Concatenate `files`, of which `first` is open. If they are classes, add a label column."""
    columns, has_lines = first.columns, len(first.columns) == 1
    if _file_is_class(first, hints):
        classes = classes or _class_names(files)
        if not classes and hints.needs_label:
            raise InputError(
                f"The rows of {name} have no labels, and the names of the files are no classes. "
                "Name each file after its class, or give the folder that holds a folder for each."
            )
        if classes:
            columns = ("text", "label") if has_lines else (*columns, FILE_LABEL)
    else:
        classes = ()
    starts: list[tuple[int, str]] = []

    def tables() -> Iterator[Table]:
        yield first
        for file in files[1:]:
            with open_table(file, dataclasses.replace(hints, one_column=has_lines)) as table:
                yield table

    def rows() -> Iterator[Row]:
        number = 0
        for index, table in enumerate(tables()):
            _check_shard(table, first, hints)
            starts.append((start := number, table.name))
            for row in table.rows:
                number = start + row.number
                yield Row(number, [*row.cells, *classes[index : index + 1]], row.problem)

    has_header = first.has_header or columns == ("text", "label")
    return dataclasses.replace(
        first, name=name, columns=columns, has_header=has_header, rows=rows(), starts=starts
    )


def _check_shard(table: Table, first: Table, hints: Hints) -> None:
    if not len(table.columns) == len(first.columns) == 1:
        if table.columns != first.columns:
            raise InputError(
                f"{table.name} has other columns than {first.name}. Give only the files to read, "
                "as a glob or a comma list."
            )
    elif hints.needs_label:
        lines = ColumnProfile(table, 0)
        if lines.words < 2 and 0 < lines.distinct <= len(lines.values) / 2:
            raise InputError(
                f"{table.name} looks like the labels of another file, which are not read from a "
                "second file. Join the two into one table: paste texts.txt labels.txt > table.tsv"
            )


def _documents(folder: str, files: Sequence[str], hints: Hints) -> Table:
    """Return a table in which each file is one text, and its folder, if any, is its class."""
    root, width = paths.local(folder), 3 if "/" in files[0] else 2
    starts: list[tuple[int, str]] = []

    def text(file: str) -> str:
        name, content = paths.join(folder, file), ""
        with open(root / file, "rb") as stream:
            data = text_stream.byte_blocks(name, stream.read(text_stream.BLOCK), stream)
            for block in text_stream.text_blocks(name, data, hints.encoding):
                if len(content := content + block) > limits.CELL_CHARACTERS:
                    break
        return content

    def rows() -> Iterator[Row]:
        number = 0
        for file in files:
            starts.append((number, paths.join(folder, file)))
            try:
                content = text(file)
            except (OSError, InputError):
                yield Row(number := number + 1, (), "the file cannot be read as text. Move it away")
                continue
            problem = limits.LONG_CELL if len(content) > limits.CELL_CHARACTERS else None
            if line := text_stream.undecoded_line(file + content):
                problem = text_stream.UNDECODED_PROBLEM
            number += line or 1
            yield Row(number, (file, content.strip(), _top_folder(file))[:width], problem)

    return Table(folder, ("id", "text", "label")[:width], True, rows(), starts=starts)
