"""Reads tables of queries and documents: positives and negatives, candidates, or scored pairs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kjbert.data.search.columns import SearchColumns, choose_search_columns, is_list
from kjbert.data.search.judgments import JudgedQuery, SearchSet, text_ids
from kjbert.data.tables.columns.choice import ColumnFlags, Columns
from kjbert.data.tables.columns.lookup import find_column
from kjbert.data.tables.columns.profiles import ColumnProfile
from kjbert.data.tables.labels.cells import as_list, parse_mark
from kjbert.data.tables.labels.parser import BadLabel, LabelParser
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Cell, NotText, Table, cell_text
from kjbert.errors import InputError
from kjbert.tasks import Regression
from kjbert.wording import count, shorten

log = logging.getLogger(__name__)

_RELEVANT_SCORE = 0.75  # A scored pair counts as relevant in the top quarter of the scores' range.


class _Pair(NamedTuple):
    """A query and one document, with the row that they came from."""

    query: str
    document: str
    label: float
    origin: tuple[str, str, int]  # the id, the file and the line


def read_tables(name: str, tables: Iterable[Table], flags: ColumnFlags, skip: bool) -> SearchSet:
    """Return the queries and documents of a split's `tables`. `skip` leaves bad rows out."""
    pairs, has_labels = list[_Pair](), False
    for table in filter(lambda table: table.sample or table.first_bad, tables):
        columns = choose_search_columns(table, flags)
        has_labels |= columns.label is not None
        pairs += _TableRows(table, columns).pairs(skip)
    if not pairs:
        raise InputError(f"{name} has no row that can be used. Add a row for each query.")
    labels = {pair.label for pair in pairs}
    if max(labels) <= 0 and len(labels) == 1:
        raise InputError(f"{name} has no relevant document: every label is 0. Check the labels.")
    query_ids = text_ids(pair.query for pair in pairs)
    document_ids = text_ids(pair.document for pair in pairs)
    documents: dict[str, str] = {}
    for id_, pair in zip(document_ids, pairs, strict=True):
        documents.setdefault(id_, pair.document)
    rows = list(zip(query_ids, document_ids, pairs, strict=True))
    # Grades are whole numbers that start at 0, and are given to several documents for each query.
    are_grades = all(map(float.is_integer, labels)) and min(labels) <= 0 < max(labels)
    has_labels &= len(labels) > 1
    if has_labels and not (are_grades and len(pairs) >= 2 * len(set(query_ids))):
        return SearchSet(name, _scored_pairs(rows, min(labels), max(labels)), documents)
    queries: dict[str, JudgedQuery] = {}
    for query_id, document, pair in rows:
        grades = queries.setdefault(query_id, JudgedQuery(pair.query, *pair.origin)).grades
        grade = int(pair.label) if len(labels) > 1 else 1
        grades[document] = max(grade, grades.get(document, 0))
    return SearchSet(name, list(queries.values()), documents, lists_candidates=has_labels)


def _scored_pairs(
    rows: Sequence[tuple[str, str, _Pair]], lowest: float, highest: float
) -> list[JudgedQuery]:
    """Make a query of each row. For a similar pair, all such partners of its text are relevant."""
    similar: dict[str, dict[str, int]] = {}
    queries = []
    for query_id, document, pair in rows:
        score, grades = (pair.label - lowest) / (highest - lowest), {}
        if score >= _RELEVANT_SCORE:
            grades = similar.setdefault(query_id, {})
            grades[document] = 1
        queries.append(JudgedQuery(pair.query, *pair.origin, grades, (document, score)))
    return queries


class _TableRows:
    """Takes the pairs out of one table's rows."""

    def __init__(self, table: Table, columns: SearchColumns) -> None:
        self._table, self._columns = table, columns
        read = (*columns.positives, *columns.negatives, columns.judged, columns.label)
        self._lists = {i for i in read if i is not None and is_list(ColumnProfile(table, i))}
        # Documents that are JSON objects may have a title beside their text.
        self._titles = {
            i: find_column(table, table.columns[i].removesuffix("text") + "title")
            for i in read
            if i is not None and table.columns[i].endswith(".text")
        }
        label = columns.label
        seen = [] if label is None else [cells[label] for cells in table.sample]
        self._numbers = LabelParser(Regression(), (cell for cell in seen if type(cell) is str))

    def pairs(self, skip_bad_rows: bool) -> Iterator[_Pair]:
        table, columns, rows = self._table, self._columns, 0
        checker = RowChecker(table, Columns((), None, None), skip_bad_rows)
        for number, cells, problem in table.rows:
            try:
                if problem:
                    raise BadLabel(problem)
                query, documents = self._query(cells), self._documents(cells)
            except BadLabel as bad:
                checker.reject(number, str(bad))
                continue
            id_ = "" if columns.id is None else cell_text(cells[columns.id])
            rows += 1
            yield from (_Pair(query, *each, (id_, *table.origin(number))) for each in documents)
        log.info("Read %s from %s: %s.", count(rows, "row"), table.name, columns.describe(table))
        checker.report()

    def _query(self, cells: Sequence[Cell]) -> str:
        if isinstance(cells[self._columns.query], tuple):
            raise BadLabel(f"{self._name(self._columns.query)} is a list. Make it one text")
        if not any(texts := self._texts(cells, self._columns.query)):
            raise BadLabel(f"the query, {self._name(self._columns.query)}, is empty. Fill it in")
        return texts[0]

    def _documents(self, cells: Sequence[Cell]) -> list[tuple[str, float]]:
        """Return the row's documents with their labels. A negative's cell may be empty."""
        columns = self._columns
        if columns.judged is None:
            positives, negatives = (
                [text for index in indexes for text in self._texts(cells, index) if text]
                for indexes in (columns.positives, columns.negatives)
            )
            if not positives:
                empty = self._name(columns.positives[0])
                raise BadLabel(f"the positive, {empty}, is empty. Fill it in")
            return [*((text, 1.0) for text in positives), *((text, 0.0) for text in negatives)]
        assert columns.label is not None
        texts, labels = self._texts(cells, columns.judged), self._items(cells, columns.label)
        if not any(texts):
            raise BadLabel(f"the document, {self._name(columns.judged)}, is empty. Fill it in")
        if columns.label_is_index:
            named = labels if cells[columns.label] else ()  # An empty cell names none.
            relevant = {self._index(item, texts) for item in named}
            values = [float(index in relevant) for index in range(len(texts))]
        else:
            values = list(map(self._number, labels))
        if len(values) != len(texts):
            raise BadLabel(
                f"the row has {count(len(texts), 'document')} and {count(len(values), 'label')}. "
                "Give each document a label"
            )
        return [(text, value) for text, value in zip(texts, values, strict=True) if text]

    def _items(self, cells: Sequence[Cell], index: int) -> tuple[str, ...]:
        cell = cells[index]
        items = as_list(cell, False) if index in self._lists or isinstance(cell, tuple) else None
        return (cell_text(cell),) if items is None else items

    def _texts(self, cells: Sequence[Cell], index: int) -> list[str]:
        items = self._items(cells, index)
        if any(isinstance(item, NotText) for item in (cells[index], *items)):
            raise BadLabel(f"{self._name(index)} is not UTF-8. Correct it")
        title = self._titles.get(index)
        if title is not None and len(titles := self._items(cells, title)) == len(items):
            items = tuple(map(" ".join, zip(titles, items, strict=True)))
        return [str(item).strip() for item in items]

    def _number(self, cell: str) -> float:
        if cell.strip() and (mark := parse_mark(cell)) is not None:
            return float(mark)
        return self._numbers.score(cell)

    def _index(self, item: str, texts: list[str]) -> int:
        """Return which of a row's documents a label names, by its position from 0 or its text."""
        if item.strip() and item.strip() in texts and not item.strip().isdecimal():
            return texts.index(item.strip())
        if (position := self._numbers.score(item)) not in range(len(texts)):
            raise BadLabel(
                f"the label {shorten(item)!r} is not the position, from 0, of one of the row's "
                f"{count(len(texts), 'document')}. Correct it"
            )
        return int(position)

    def _name(self, index: int) -> str:
        table = self._table
        return repr(table.columns[index]) if table.has_header else f"column {index + 1}"
