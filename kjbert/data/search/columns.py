"""Chooses the columns of a table of queries and documents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.columns.lookup import column_error, require_column
from kjbert.data.tables.columns.profiles import ColumnProfile, profile_columns
from kjbert.data.tables.labels.cells import as_list, is_number, parse_mark
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.wording import listing

# These match a column's `name_key`. A list of objects has a column for each of their keys.
_NOUN = "(passage|document|doc|text|ctx|context|answer|example|sample)s?"
_TEXT = "(text|passagetext|content)?"
_QUERY = re.compile("query|queries|searchquery|querytext|question|anchor|claim")
_POSITIVE = re.compile(rf"(positives?|pos|relevant)({_NOUN})?\d*{_TEXT}")
_NEGATIVE = re.compile(rf"(hard)?(negatives?|negs?|irrelevant)({_NOUN})?\d*{_TEXT}")
_DOCUMENT = re.compile(rf"(candidates?|sentences?|responses?|{_NOUN}){_TEXT}")
_GRADE = re.compile(
    "(candidates|passages|documents|docs)?"
    "(labels?|goldlabel|scores?|similarity|relevance|grades?|(is)?(relevant|selected|duplicate))"
)
_INDEX = re.compile("(answer|correct|relevant|positive|gold)s?(idx|ids?|index|indices|indexes)?")
# So that a header is recognized, even above short texts.
HEADER_NAMES = ("anchor", "claim", "positive", "negative", "pos", "neg", "answer", "relevance")


@dataclass(frozen=True)
class SearchColumns:
    """The chosen columns, as indexes into a row's cells. A cell may list several documents."""

    query: int
    positives: tuple[int, ...] = ()
    negatives: tuple[int, ...] = ()
    judged: int | None = None  # documents whose relevance is in `label`
    label: int | None = None
    label_is_index: bool = False  # whether it names the relevant ones of a list, from 0
    id: int | None = None

    def describe(self, table: Table) -> str:
        """Say for the log which columns are used, and which are not."""

        def shown(indexes: Sequence[int | None]) -> list[str]:
            present = (i for i in indexes if i is not None)
            return [
                repr(table.columns[i]) if table.has_header else f"column {i + 1}" for i in present
            ]

        roles = {
            "queries": [self.query],
            "positives": self.positives,
            "negatives": self.negatives,
            "documents": [self.judged],
            "labels": [self.label],
            "ids": [self.id],
        }
        used = {index for indexes in roles.values() for index in indexes}
        parts = [f"{role} from {' and '.join(shown(i))}" for role, i in roles.items() if shown(i)]
        unused = shown([i for i in range(len(table.columns)) if i not in used])
        return ", ".join(parts) + (f"; not used: {listing(unused, quote=False)}" if unused else "")


def suggested_problem(table: Table, flags: ColumnFlags) -> str | None:
    """Return the search task that a table's column names show, or None if they show none."""
    if flags.legacy or flags.label_column or not table.has_header:
        return None
    columns = profile_columns(table, ())
    if not _named(columns, _QUERY):
        return None
    if not flags.text_columns and _candidates(columns):
        return "ranking"
    positives = [p.index for p in _named(columns, _POSITIVE)]
    if flags.text_columns:
        given = (require_column(table, name, "text_columns") for name in flags.text_columns)
        positives = [index for index in given if index in positives]
    has_classes = any(p.key in names.LABEL for p in columns)
    return "embedding" if positives and not has_classes else None


def choose_search_columns(table: Table, flags: ColumnFlags) -> SearchColumns:
    """Choose the columns by the flags, else by their names, else by their order."""
    if not table.sample and table.first_bad:
        raise InputError(f"{table.where(table.first_bad.number)}: {table.first_bad.problem}.")
    id_ = require_column(table, flags.id_column, "id_column") if flags.id_column else None
    label = (
        require_column(table, flags.label_column, "label_column") if flags.label_column else None
    )
    texts = [require_column(table, name, "text_columns") for name in flags.text_columns]
    if len({*texts, label, id_} - {None}) < len(texts) + (label is not None) + (id_ is not None):
        raise InputError("The flags of the columns name a column twice. Name each once.")
    free = profile_columns(table, {label, id_, *texts})
    if id_ is None:
        id_ = next((p.index for p in free if p.key in ("id", "qid", "queryid", "questionid")), None)
    free = [p for p in free if p.index != id_ and not names.is_id_name(p.name)]

    if not texts:
        queries = _named(free, _QUERY)[:1]
        positives = tuple(p.index for p in _named(free, _POSITIVE))
        if queries and positives and label is None:
            negatives = tuple(p.index for p in _named(free, _NEGATIVE))
            return SearchColumns(queries[0].index, positives, negatives, id=id_)
        texts = _text_columns(table, free, queries)
    if len(texts) < 2:
        raise column_error(table, "needs a column of queries and one of documents", "text_columns")
    free = [p for p in free if p.index not in texts]
    if len(texts) > 2:
        if label is not None:
            raise InputError(
                "--label_column needs just two --text_columns: the query and the document."
            )
        return SearchColumns(texts[0], (texts[1],), tuple(texts[2:]), id=id_)
    documents = ColumnProfile(table, texts[1])
    if label is None and not _POSITIVE.fullmatch(documents.key):
        label = _label_column(table, free, is_list(documents))
    if label is None:
        return SearchColumns(texts[0], (texts[1],), id=id_)
    is_index = is_list(documents) and _is_index(ColumnProfile(table, label))
    return SearchColumns(texts[0], judged=texts[1], label=label, label_is_index=is_index, id=id_)


def is_list(column: ColumnProfile) -> bool:
    """Return whether a column holds lists: JSON's and Parquet's, or lists printed into a CSV."""
    filled = [cell for cell in column.cells if cell]
    return column.is_list or (bool(filled) and all(as_list(c, False) is not None for c in filled))


def _items(column: ColumnProfile) -> list[str]:
    """Return the sampled cells that are not blank, with lists replaced by their items."""
    lists = (as_list(cell, False) or (cell or "",) for cell in column.cells)
    return [item for items in lists for item in items if isinstance(item, str) and item.strip()]


def _has_texts(column: ColumnProfile) -> bool:
    """Return whether the cells, or the items of their lists, are texts and not numbers or marks."""
    items = _items(column)
    is_objects = all(item.startswith('{"') for item in items)  # Their keys are columns too.
    is_worded = any(character.isalpha() for item in items[:100] for character in item[:100])
    return is_worded and not (is_objects or column.is_binary)


def _has_numbers(column: ColumnProfile) -> bool:
    """Return whether most cells or items are numbers or marks. The others are then bad rows."""
    items = _items(column)
    return 2 * sum(is_number(item) or parse_mark(item) is not None for item in items) > len(items)


def _named(columns: Sequence[ColumnProfile], name: re.Pattern[str]) -> list[ColumnProfile]:
    return [p for p in columns if name.fullmatch(p.key) and _has_texts(p)]


def _is_index(label: ColumnProfile) -> bool:
    return bool(_INDEX.fullmatch(label.key)) or not is_list(label)


def _candidates(columns: Sequence[ColumnProfile]) -> ColumnProfile | None:
    """Return the column that lists a query's candidates, if another says which are relevant."""
    lists = [p for p in _named(columns, _DOCUMENT) if is_list(p)]
    labels = [p for p in columns if _GRADE.fullmatch(p.key) or _INDEX.fullmatch(p.key)]
    return lists[0] if lists and any(map(_has_numbers, labels)) else None


def _text_columns(
    table: Table, free: Sequence[ColumnProfile], queries: list[ColumnProfile]
) -> list[int]:
    """Return the query's column and the documents', in a table that names no positives."""
    texts = [p for p in free if _has_texts(p) and not _GRADE.fullmatch(p.key) and not p.is_id]
    others = [p for p in texts if p not in queries]
    if queries and (candidates := _candidates(free)):
        return [queries[0].index, candidates.index]
    if queries and len(documents := _named(others, _DOCUMENT)) == 1:
        return [queries[0].index, *(p.index for p in (*documents, *_named(others, _NEGATIVE)))]
    by_key = {p.key: p.index for p in texts}
    for pair in names.PAIRS:
        if by_key.keys() >= set(pair):
            return [by_key[key] for key in pair]
    # A column of positives or negatives never stands in for a missing query or positive.
    positives, negatives = _named(others, _POSITIVE), _named(others, _NEGATIVE)
    ordered = [*queries, *(p for p in others if p not in (*positives, *negatives)), *positives]
    if len(ordered) < 2 or ordered[0] in positives:
        return []
    if len(ordered) > 2 and table.has_header:
        raise column_error(
            table,
            "has several columns of text. Name the query, its positive, and then any negatives",
            "text_columns",
        )
    return [p.index for p in (*ordered, *negatives)]


def _label_column(table: Table, free: Sequence[ColumnProfile], for_lists: bool) -> int | None:
    """Return the column of relevance or similarity. Without one, every pair would be a positive."""
    filled = [p for p in free if p.values]
    labels = [p for p in filled if _GRADE.fullmatch(p.key)]
    labels = labels or [p for p in filled if for_lists and _INDEX.fullmatch(p.key)]
    labels = labels or [p for p in filled if p.is_binary or (p.is_numeric and not p.is_id)]
    if len(labels) > 1:
        choices = [[p.index] for p in labels]
        raise column_error(table, "has several columns that may be labels", "label_column", choices)
    return labels[0].index if labels else None
