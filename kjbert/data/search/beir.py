"""Reads a folder in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

import logging
import posixpath
from collections.abc import Iterator, Sequence

from kjbert.config.settings import DataSource, is_path
from kjbert.data.search.judgments import JudgedQuery, SearchSet
from kjbert.data.tables.columns.choice import Columns
from kjbert.data.tables.columns.lookup import find_column
from kjbert.data.tables.formats.sources import open_table
from kjbert.data.tables.labels.cells import number_readings
from kjbert.data.tables.labels.parser import plain
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Cell, Hints, Table, cell_text
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.wording import count, listing, shorten

log = logging.getLogger(__name__)

_QRELS, _CORPUS, _QUERIES = "qrels", "corpus.jsonl", "queries.jsonl"
_QRELS_COLUMNS = "query-id", "corpus-id", "score"


def is_beir(source: DataSource | None) -> bool:
    """Return whether `source` is a folder in BEIR's layout, or one of the files in its qrels/."""
    if not is_path(source):
        return False
    if paths.is_dir(source):
        has_texts = _find(source, _CORPUS) and _find(source, _QUERIES)
        return bool(has_texts) or paths.is_dir(paths.join(source, _QRELS))
    return posixpath.basename(paths.parent(source)) == _QRELS and paths.exists(source)


def read_corpus(
    path: str, encoding: str | None = None, skip_bad_rows: bool | None = None
) -> dict[str, str]:
    """Return each document by its id, from a BEIR folder or its corpus file. Titles come first."""
    path = _require(path, _CORPUS) if paths.is_dir(path) else path
    return {id_: text for id_, text, _ in _texts(path, encoding, skip_bad_rows)}


class BeirFolder:
    """Reads the splits of one folder, which share its corpus and its queries."""

    def __init__(self, folder: str, encoding: str | None, skip_bad_rows: bool) -> None:
        self._folder, self._encoding, self._skip = folder, encoding, skip_bad_rows
        self._queries_file = _require(folder, _QUERIES)
        self._documents = read_corpus(folder, encoding, skip_bad_rows)
        queries = _texts(self._queries_file, encoding, skip_bad_rows)
        self._queries = {id_: (text, line) for id_, text, line in queries}

    def read(self, qrels: str) -> SearchSet:
        """Return the queries that the file `qrels` judges."""
        queries: dict[str, JudgedQuery] = {}
        hints = Hints(_QRELS_COLUMNS, encoding=self._encoding, line_is="row")
        with open_table(qrels, hints) as table:
            columns, checker = _qrels_columns(table), _checker(table, self._skip)
            for row in table.rows:
                if row.problem:
                    checker.reject(row.number, row.problem)
                    continue
                id_, document, grade = (cell_text(row.cells[i]).strip() for i in columns)
                # A spreadsheet or pandas may have written the id 7 as 7.0.
                id_ = id_ if id_ in self._queries else plain(id_)
                document = document if document in self._documents else plain(document)
                if problem := self._problem(id_, document, grade):
                    checker.reject(row.number, problem)
                    continue
                text, line = self._queries[id_]
                query = queries.setdefault(id_, JudgedQuery(text, id_, self._queries_file, line))
                query.grades[document] = max(_grade(grade) or 0, query.grades.get(document, 0))
            checker.report()
        if not queries:
            raise InputError(f"{qrels} has no judgments. Add a row for each relevant document.")
        log.info(
            "Read the judgments of %s from %s.", count(len(queries), "query", "queries"), qrels
        )
        return SearchSet(qrels, list(queries.values()), self._documents, is_table=False)

    def _problem(self, query: str, document: str, grade: str) -> str | None:
        if query not in self._queries:
            return f"{_QUERIES} has no query with the id {shorten(query)!r}. Correct the row"
        if not self._queries[query][0]:
            return f"the query {shorten(query)!r} is empty in {_QUERIES}. Fill it in"
        if document not in self._documents:
            return f"{_CORPUS} has no document with the id {shorten(document)!r}. Correct the row"
        if _grade(grade) is None:
            return f"the score {shorten(grade)!r} is not a whole number. Correct it"
        return None


def folder_of(source: str) -> str:
    """Return the BEIR folder that `source` is, or whose qrels/ holds it."""
    if paths.is_dir(source):
        return source.rstrip("/") or "/"
    return paths.parent(paths.parent(source)) or "."


def qrels_file(source: str, splits: Sequence[str]) -> str | None:
    """Return `source` if it is a file, or else the judgments of the first of `splits` in it."""
    if not paths.is_dir(source):
        return source
    found = (_find(source, f"{_QRELS}/{split}.tsv") for split in splits)
    return next(filter(None, found), None)


def _find(folder: str, name: str) -> str | None:
    return next(filter(paths.exists, (paths.join(folder, n) for n in (name, f"{name}.gz"))), None)


def _require(folder: str, name: str) -> str:
    if not (path := _find(folder, name)):
        raise InputError(
            f"{folder} has no {name}. BEIR's layout is {_CORPUS}, {_QUERIES} and {_QRELS}/*.tsv."
        )
    return path


def _checker(table: Table, skip_bad_rows: bool | None) -> RowChecker:
    return RowChecker(table, Columns((), None, None), skip_bad_rows)


def _texts(path: str, encoding: str | None, skip: bool | None) -> Iterator[tuple[str, str, int]]:
    """Yield the id, the text and the line of each document or query in a file."""
    with open_table(path, Hints(("_id", "text"), encoding=encoding, line_is="row")) as table:
        checker, lines = _checker(table, skip), dict[str, int]()
        if not table.sample and table.first_bad:
            raise InputError(f"{table.where(table.first_bad.number)}: {table.first_bad.problem}.")
        id_, title, text = (find_column(table, name) for name in ("_id", "title", "text"))
        if id_ is None or text is None:
            raise InputError(
                f"{path} must have the fields _id and text, and has {listing(table.columns)}. "
                "Rename them."
            )
        for number, cells, problem in table.rows:
            name = "" if problem else cell_text(cells[id_]).strip()
            if problem := problem or _text_problem(name, cells[text], lines):
                checker.reject(number, problem)
                continue
            lines[name] = number
            parts = (cell_text(cells[i]).strip() for i in (title, text) if i is not None)
            yield name, " ".join(filter(None, parts)), number
        checker.report()


def _text_problem(id_: str, text: Cell, lines: dict[str, int]) -> str | None:
    if not id_:
        return "'_id' is missing. Add it"
    if id_ in lines:
        return f"line {lines[id_]} has the id {shorten(id_)!r} too. Give each row its own"
    if not isinstance(text, str):
        return "'text' is missing. Add it" if text is None else "'text' is a list. Make it one text"
    return None


def _qrels_columns(table: Table) -> list[int]:
    """Return the columns of the query, the document and the grade. TREC's form has one more."""
    found = [find_column(table, name) for name in _QRELS_COLUMNS]
    if None not in found:
        return [index for index in found if index is not None]
    if (width := len(table.columns)) not in (3, 4):
        raise InputError(
            f"{table.name} has {count(width, 'column')}. Give it these three, with tabs between "
            f"them: {', '.join(_QRELS_COLUMNS)}."
        )
    return [0, width - 2, width - 1]


def _grade(text: str) -> int | None:
    whole = {int(n) for n in number_readings(text) if n is not None and n.is_integer()}
    return min(whole, key=abs, default=None)
