"""Reads the documents and the queries of a search, from a table, a BEIR folder or a list."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from kjbert.config.settings import DataSource, is_path
from kjbert.data.search.beir import is_beir, read_corpus
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, choose_columns
from kjbert.data.tables.columns.lookup import find_column, require_column
from kjbert.data.tables.formats.folders import open_tables
from kjbert.data.tables.formats.in_memory import read_in_memory
from kjbert.data.tables.formats.workbook import NO_WORKBOOK
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Hints, Table, json_value
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.tasks.embedding import Embedding

log = logging.getLogger(__name__)

HIT_KEYS = ("query_id", "query", "rank", "id", "score", "text")  # No kept column has these names.


@dataclass(frozen=True)
class Corpus:
    """Texts in memory, each with an id."""

    name: str  # for messages
    ids: Sequence[Any]
    texts: Sequence[str]
    kept: dict[str, list[Any]] = field(default_factory=dict)  # further columns, by name


@dataclass(frozen=True)
class TableOptions:
    """How a table of documents or of queries is read. Each field has the name of its flag."""

    text_columns: tuple[str, ...] = ()
    id_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    skip_bad_rows: bool | None = None
    encoding: str | None = None
    sheet: str | None = None


def read_documents(source: DataSource, options: TableOptions) -> Corpus:
    """Read a corpus. Several text columns are joined, as a title and a text are by default."""
    if is_path(source) and paths.is_dir(source) and is_beir(source):
        for flag in ("text_columns", "id_column", "keep_columns", "sheet"):
            if getattr(options, flag):
                raise InputError(
                    f"--{flag} has no use with a BEIR folder. Leave it out, or give the folder's "
                    "corpus file."
                )
        documents = read_corpus(source, options.encoding, options.skip_bad_rows)
        return _not_empty(Corpus(source, list(documents), list(documents.values())))
    with _open(source, options) as table:
        return _not_empty(_read(table, options, with_title=not options.text_columns))


def list_documents(texts: Sequence[str]) -> Corpus:
    """Return the corpus of a list of texts, in which each text's id is its index."""
    return _not_empty(Corpus("corpus", range(len(texts)), texts))


def read_queries(source: str, options: TableOptions) -> Corpus:
    """Read a table of queries. A column with a name such as "query" is preferred."""
    with _open(source, options) as table:
        named = [name for name in table.columns if names.name_key(name) in names.QUERY]
        if not options.text_columns and len(named) == 1:
            options = replace(options, text_columns=tuple(named))
        return _read(table, options)


def _open(source: DataSource, options: TableOptions) -> AbstractContextManager[Table]:
    if not isinstance(source, str):
        return nullcontext(read_in_memory(source))
    expected = [*options.text_columns, options.id_column, *options.keep_columns]
    hints = Hints(expected, encoding=options.encoding, sheet=options.sheet, line_is="row")
    return contextmanager(open_tables)([source], hints)


def _read(table: Table, options: TableOptions, with_title: bool = False) -> Corpus:
    """A row without an id gets its label in a DataFrame, or else its number in a file, from 1."""
    if options.sheet and not table.is_sheet:
        raise InputError(NO_WORKBOOK)
    flags = ColumnFlags(options.text_columns, id_column=options.id_column)
    columns = choose_columns(table, flags, Embedding(), needs_label=False)
    columns = replace(columns, label=None, marks=(), verdict=None)
    title = find_column(table, "title", by_position=False) if with_title else None
    if title is not None and title not in (*columns.texts, columns.id):
        columns = replace(columns, texts=(title, *columns.texts))
    kept = [require_column(table, name, "keep_columns") for name in options.keep_columns]
    log.info("Reading %s: %s.", table.name, columns.describe(table, kept))
    checker = RowChecker(table, columns, options.skip_bad_rows)
    ids, texts, cells = [], [], {index: list[Any]() for index in kept}
    for position, row in enumerate(table.rows):
        if (parts := checker.texts(row)) is None:
            continue
        number = table.index[position] if table.index else position + 1
        ids.append(number if columns.id is None else json_value(row.cells[columns.id]))
        texts.append(" ".join(filter(None, map(str.strip, parts))))
        for index, column in cells.items():
            column.append(json_value(row.cells[index]))
    checker.report()
    by_name: dict[str, list[Any]] = {}
    for index, column in cells.items():
        name = table.columns[index]
        while name in (*HIT_KEYS, *by_name):
            name = f"input_{name}"
        by_name[name] = column
    return Corpus(table.name, ids, texts, by_name)


def _not_empty(corpus: Corpus) -> Corpus:
    if not corpus.texts:
        raise InputError(f"{corpus.name} has no documents. Give a corpus with one or more.")
    return corpus
