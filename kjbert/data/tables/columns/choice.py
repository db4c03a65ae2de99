"""Chooses the columns of a table that hold the texts, the label and the id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kjbert.config.settings import DataSettings
from kjbert.data.tables import reshape
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.label_choice import guess_labels
from kjbert.data.tables.columns.lookup import (
    column_error,
    find_column,
    find_labels,
    flag_value,
    require_column,
)
from kjbert.data.tables.columns.profiles import ColumnProfile, profile_columns
from kjbert.data.tables.columns.text_choice import guess_texts, trained_texts, unused_sentences
from kjbert.data.tables.formats.sentences import LINES
from kjbert.data.tables.table import Cell, Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing


@dataclass(frozen=True)
class ColumnFlags:
    """The flags that name a table's columns."""

    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    id_column: str | None = None
    # True when resuming a job that kjbert 0.1 began, which must read its table as it did then.
    legacy: bool = False
    offset_unit: str | None = None

    @classmethod
    def of(cls, settings: DataSettings, labelled: bool) -> "ColumnFlags":
        """Return the flags in `settings`, without --label_column unless rows are `labelled`."""
        label = settings.label_column if labelled else None
        return cls(
            settings.text_columns, label, settings.id_column, settings.legacy, settings.offset_unit
        )

    def expected(self, task: Task | None) -> list[str | None]:
        """Return the column names that these flags and `task` lead one to expect in a header."""
        given = [*self.text_columns, self.label_column, self.id_column]
        return given + ([*task.text_columns, task.label_column, task.id_column] if task else [])


@dataclass(frozen=True)
class Columns:
    """The chosen columns, as indexes into a row's cells."""

    texts: tuple[int, ...]  # two are a pair, and more are joined into one text
    label: int | None
    id: int | None
    marks: tuple[int, ...] = ()  # the columns of 0 and 1 that `label` was made from
    guesses: tuple[str, ...] = ()  # a message for each choice that may be wrong
    verdict: int | None = None  # the column in which an annotator accepted or rejected the label

    def is_labelled(self, cells: Sequence[Cell]) -> bool:
        """Return whether the annotator's verdict, if there is one, lets the row's label count."""
        if self.verdict is None:
            return True
        verdict = cells[self.verdict]
        return verdict == "accept" or (verdict == "reject" and self.verdict == self.label)

    def describe(self, table: Table, kept: Sequence[int] = ()) -> str:
        """Say for the log which columns are used, and which are neither used nor `kept`."""

        def shown(index: int) -> str:
            return repr(table.columns[index]) if table.has_header else f"column {index + 1}"

        parts = ["text from " + " and ".join(map(shown, self.texts))]
        parts += [f"label from {shown(self.label)}"] if self.label is not None else []
        parts += [f"id from {shown(self.id)}"] if self.id is not None else []
        used = {*self.texts, self.label, self.id, self.verdict, *self.marks, *kept}
        unused = [
            shown(i) for i, name in enumerate(table.columns) if i not in used and name != LINES
        ]
        notes = [f"not used: {listing(unused, quote=False)}"] if unused else []
        return "; ".join([", ".join(parts), *notes, *([] if table.has_header else ["no header"])])

    def task_fields(self, table: Table) -> dict[str, Any]:
        """Return the fields that a task stores to find these columns in another table."""

        def name(index: int) -> str:
            unique = table.columns.count(table.columns[index]) == 1
            return table.columns[index] if unique else str(index + 1)

        return {
            "num_texts": _num_texts(self.texts),
            "text_columns": tuple(map(name, self.texts)),
            "label_column": None if self.label is None else name(self.label),
            "id_column": None if self.id is None else name(self.id),
        }


def choose_columns(
    table: Table, flags: ColumnFlags, task: Task | None, *, needs_label: bool
) -> Columns:
    """Choose columns by the flags, else as `task` was trained, else by their names and content.

    This may reshape the table's rows.
    """
    if not table.sample and table.first_bad:
        raise InputError(f"{table.where(table.first_bad.number)}: {table.first_bad.problem}.")
    trained = task.text_columns if task else ()
    examples = reshape.spread_examples(table, flags.text_columns or trained)
    texts = tuple(require_column(table, name, "text_columns") for name in flags.text_columns)
    id_ = require_column(table, flags.id_column, "id_column") if flags.id_column else None
    labels = find_labels(table, flags.label_column) if flags.label_column else {}
    if flags.label_column and not labels:
        raise column_error(table, f"has no column {flags.label_column!r} of labels", "label_column")
    if len({*texts, *labels}) < len(texts) + len(labels):
        raise InputError("--text_columns and --label_column name a column twice. Name each once.")

    if task:
        texts = texts or trained_texts(table, task)
        labels = labels or _trained_labels(table, task, {*texts, id_})
        if id_ is None and task.id_column and table.has_header:
            id_ = find_column(table, task.id_column, by_position=False)
            id_ = None if id_ in (*texts, *labels) else id_
    texts = texts or examples
    texts = texts or guess_texts(table, profile_columns(table, {*labels, id_}), task, flags.legacy)
    if task and task.num_texts and _num_texts(texts) != task.num_texts:
        kind = "pairs of texts" if task.num_texts == 2 else "single texts"
        raise column_error(table, f"must give {kind}, as in training", "text_columns")
    guesses: list[str] = []
    if not labels:
        labels, guesses = guess_labels(table, {*texts, id_}, task, needs_label, flags.legacy)
    free = profile_columns(table, {*texts, *labels, id_})
    if not (task or flags.text_columns):
        guesses += unused_sentences(table, texts, free)
    id_ = _plain_id(table, free) if id_ is None else id_
    verdict = _verdict(table, [*labels])
    label = _one_label_column(table, labels, task.labels if task else (), flags.legacy)
    marks = tuple(labels) if len(labels) > 1 else ()
    return Columns(texts, label, id_, marks, tuple(guesses), verdict)


def _num_texts(columns: Sequence[int]) -> int:
    return 2 if len(columns) == 2 else 1


def _trained_labels(table: Table, task: Task, taken: set[int | None]) -> dict[int, str]:
    name = task.label_column or ""
    if not (name and table.has_header) and "," not in name:
        return {}
    labels = find_labels(table, name, by_position=False)
    return {} if taken.intersection(labels) else labels


def _one_label_column(
    table: Table, labels: dict[int, str], known: Sequence[str], legacy: bool
) -> int | None:
    if len(labels) > 1:
        # A position stands for its column's name, unless the task was learnt with the number.
        marks = {
            i: table.columns[i] if label == str(i + 1) and label not in known else label
            for i, label in labels.items()
        }
        outer = table.columns[min(marks)].partition(".")[0]
        is_object = all(table.columns[i] == f"{outer}.{label}" for i, label in marks.items())
        comma_list = ",".join(marks.values())
        name = outer if is_object else comma_list if find_labels(table, comma_list) else ""
        name = name or flag_value(table, [*marks])
        reshape.add_marked_labels(table, name, marks, is_open=is_object and not legacy)
        return len(table.columns) - 1
    label = next(iter(labels), None)
    if label is not None and table.columns[label] in table.classes:
        reshape.name_classes(table, label, known)
    return label


def _verdict(table: Table, labels: Sequence[int]) -> int | None:
    if "answer" not in table.columns or len(labels) != 1:
        return None
    answer = ColumnProfile(table, table.columns.index("answer"))
    label_key = names.name_key(table.columns[labels[0]].partition(".")[0])
    is_export = label_key in (*names.OUTER_LABEL, "accept") or "_task_hash" in table.columns
    is_verdict = answer.values and set(answer.values) <= names.VERDICTS
    return answer.index if is_export and is_verdict else None


def _plain_id(table: Table, free: Sequence[ColumnProfile]) -> int | None:
    groups = (
        [p for p in free if p.key == "id"],
        [p for p in free if p.key in names.PLAIN_ID],
        [p for p in free if p.unique and names.is_id_name(p.name)],
        [p for p in free if p.is_id and p.name == "1"],
        [p for p in free if p.is_id and not (table.has_header or p.is_numeric or p.is_date)],
    )
    return next((group[0].index for group in groups if len(group) == 1), None)
