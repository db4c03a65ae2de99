"""Which columns hold the texts, the label and the id."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kjbert.data.tables import names
from kjbert.data.tables.marked_labels import add_marked_labels
from kjbert.data.tables.numbers import is_number
from kjbert.data.tables.table import Table, cell_text
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing

log = logging.getLogger(__name__)

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


@dataclass(frozen=True)
class ColumnFlags:
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    id_column: str | None = None

    def expected(self, task: Task | None) -> list[str | None]:
        """The names that a header may hold."""
        own = [*self.text_columns, self.label_column, self.id_column]
        return own + ([*task.text_columns, task.label_column, task.id_column] if task else [])


@dataclass(frozen=True)
class Columns:
    """Indexes into a row's cells."""

    texts: tuple[int, ...]
    label: int | None
    id: int | None
    marks: tuple[int, ...] = ()  # the columns of 0 and 1 that `label` was made from
    guesses: tuple[str, ...] = ()  # a message for each choice that may be wrong

    def describe(self, table: Table, kept: Sequence[int] = ()) -> str:
        def shown(index: int) -> str:
            return repr(table.columns[index]) if table.has_header else f"column {index + 1}"

        parts = ["text from " + " and ".join(map(shown, self.texts))]
        parts += [f"label from {shown(self.label)}"] if self.label is not None else []
        parts += [f"id from {shown(self.id)}"] if self.id is not None else []
        used = {*self.texts, self.label, self.id, *self.marks, *kept}
        unused = [shown(i) for i in range(len(table.columns)) if i not in used]
        notes = [f"not used: {listing(unused, quote=False)}"] if unused else []
        return "; ".join([", ".join(parts), *notes, *([] if table.has_header else ["no header"])])

    def task_fields(self, table: Table) -> dict[str, Any]:
        """What a task records, to find these columns in another table."""

        def name(index: int) -> str:
            unique = table.columns.count(table.columns[index]) == 1
            return table.columns[index] if unique else str(index + 1)

        return {
            "num_texts": len(self.texts),
            "text_columns": tuple(map(name, self.texts)),
            "label_column": None if self.label is None else name(self.label),
            "id_column": None if self.id is None else name(self.id),
        }


class _Profile:
    """What one column's name and first values suggest."""

    def __init__(self, table: Table, index: int) -> None:
        self.index, self.name = index, table.columns[index]
        self.key = names.name_key(self.name)
        self.is_list = any(isinstance(cells[index], tuple) for cells in table.sample)
        self.values = [v for cells in table.sample if (v := cell_text(cells[index])[:300].strip())]
        self.distinct = len(set(self.values))
        self.unique = self.distinct == len(self.values)

    @cached_property
    def words(self) -> float:
        """Words in a value, on average. Two characters count as one where no spaces are used."""
        counts = (
            sum(any(map(str.isalpha, word)) for word in v.split()) + len(_UNSPACED.findall(v)) / 2
            for v in self.values
        )
        return sum(counts) / max(len(self.values), 1)

    @cached_property
    def is_id(self) -> bool:
        if names.is_id_name(self.name):
            return True
        codes = all(re.fullmatch(r"(?=.*\d)[A-Za-z\d_#/:-]+|[a-f]{6,}", v) for v in self.values)
        return self.key not in names.KNOWN and self.unique and self.distinct > 2 and codes

    @cached_property
    def is_wordy(self) -> bool:
        """Whether it could be text at all."""
        return self.words >= 0.5 and not self.is_id and not self.is_list

    @cached_property
    def is_prose(self) -> bool:
        varied = self.distinct > len(self.values) / 2 or self.words >= 4
        return self.is_wordy and self.words >= 2 and varied


def find_column(table: Table, name: str, *, by_position: bool = True) -> int | None:
    """A column by its name as spelt, then whatever its case and spaces, then by position."""
    for spell in (str.strip, names.name_key):
        found = [i for i, column in enumerate(table.columns) if spell(column) == spell(name)]
        if len(found) > 1:
            raise InputError(
                f"{table.name} has {len(found)} columns named {name!r}. Rename one, or give its "
                f"position ({' or '.join(str(i + 1) for i in found)}) instead of its name."
            )
        if found:
            return found[0]
    if by_position and re.fullmatch(r"\d{1,6}", name.strip()):
        return int(name) - 1 if 1 <= int(name) <= len(table.columns) else None
    return None


def require_column(table: Table, name: str, flag: str) -> int:
    index = find_column(table, name)
    if index is None:
        raise _unclear(table, f"has no column {name!r}", flag)
    return index


def _unclear(table: Table, what: str, flag: str) -> InputError:
    if table.has_header:
        columns = f"Its columns are {listing(table.columns, most=40)}"
    else:
        first = listing(map(cell_text, table.sample[0])) if table.sample else "empty"
        columns = f"It has no header, and its first row is {first}"
    return InputError(
        f"{table.name} {what}. {columns}. Set --{flag} to a name, or to a position from 1."
    )


def choose_columns(
    table: Table, flags: ColumnFlags, task: Task | None, *, needs_label: bool
) -> Columns:
    """Flags come first, then the columns that `task` was trained on, then what is plain to see."""
    marks = _join_marks(table, flags.label_column or (task and task.label_column) or "")
    if not table.sample and table.first_bad:
        raise InputError(f"{table.where(table.first_bad.number)}: {table.first_bad.problem}.")
    if len(flags.text_columns) > 2:
        raise InputError("--text_columns names more than two columns. Give one, or a pair.")
    texts = tuple(require_column(table, name, "text_columns") for name in flags.text_columns)
    label = id_ = None
    if flags.label_column:
        label = require_column(table, flags.label_column, "label_column")
    if flags.id_column:
        id_ = require_column(table, flags.id_column, "id_column")
    if label in texts or len(set(texts)) < len(texts):
        raise InputError("--text_columns and --label_column name a column twice. Name each once.")
    profiles = [_Profile(table, i) for i in range(len(table.columns))]

    def free() -> list[_Profile]:
        taken = {*texts, label, id_, *marks}
        return [p for p in profiles if p.index not in taken and (p.values or p.key in names.KNOWN)]

    def remembered(name: str | None) -> int | None:
        index = find_column(table, name, by_position=False) if name and table.has_header else None
        return None if index in (*texts, label, id_) else index

    if task:
        texts = texts or _trained_texts(table, task, profiles)
        label = remembered(task.label_column) if label is None else label
        id_ = remembered(task.id_column) if id_ is None else id_
    texts = texts or _plain_texts(table, free(), task)
    if task and task.num_texts and len(texts) != task.num_texts:
        kind = "pairs of texts" if task.num_texts == 2 else "single texts"
        raise _unclear(table, f"must give {kind}, as in training", "text_columns")
    if label is None:
        label = _plain_label(table, free(), task, needs_label)
    if id_ is None:
        id_ = _plain_id(free())
    guesses = []
    if not task and table.has_header:
        if label is not None and not flags.label_column and profiles[label].key not in names.LABEL:
            guesses.append(
                f"The labels of {table.name} are taken from {table.columns[label]!r}, which is a "
                "guess. Set --label_column to confirm it, or to choose another column."
            )
        unused = [p.name for p in free() if p.is_prose and p.words >= 4]
        if unused and not flags.text_columns:
            guesses.append(
                f"{table.name} also has sentences in {listing(unused)}, which are not used. Set "
                "--text_columns to the columns to read."
            )
    return Columns(texts, label, id_, marks, tuple(guesses))


def _join_marks(table: Table, label_column: str) -> tuple[int, ...]:
    """Where the label column is a comma list of columns, make one column of them."""
    if "," not in label_column or find_column(table, label_column) is not None:
        return ()
    labels = [name.strip() for name in label_column.split(",")]
    marks = [(name, i) for name in labels if (i := find_column(table, name)) is not None]
    if len(marks) < len(labels):
        return ()
    add_marked_labels(table, label_column, marks)
    return tuple(index for _, index in marks)


def _trained_texts(table: Table, task: Task, profiles: Sequence[_Profile]) -> tuple[int, ...]:
    positional = all(name.isdecimal() for name in task.text_columns)
    found = [find_column(table, name) for name in task.text_columns]
    texts = tuple(index for index in found if index is not None)
    if len(texts) < len(found) or not texts:
        return ()
    # Positions move when a file comes without its labels.
    if positional and not all(profiles[i].is_prose for i in texts):
        return ()
    return texts


def _plain_texts(table: Table, free: Sequence[_Profile], task: Task | None) -> tuple[int, ...]:
    count = task.num_texts if task else None
    by_key = {p.key: p.index for p in free}
    if len(by_key) < len(free):
        for profile in free:
            if profile.key in names.KNOWN:
                find_column(table, profile.name)  # refuses a name that two columns have
    trained = task.text_columns if task else ()
    # Where the trained columns have names, only a usual name may stand in for them.
    strict = table.has_header and not all(name.isdecimal() for name in trained)
    pair = next((pair for pair in names.PAIRS if all(key in by_key for key in pair)), None)
    named = [p for p in free if p.key in names.TEXT and not p.is_list]
    unlabelled = [p for p in free if p.key not in names.LABEL]
    prose = [p for p in unlabelled if p.is_prose]
    wordy = [p for p in unlabelled if p.is_wordy]
    texts: tuple[int, ...] = ()
    if pair and count != 1:
        texts = tuple(by_key[key] for key in pair)
    elif count != 2 and "text" in by_key:
        texts = (by_key["text"],)
    elif count != 2 and len(named) == 1 and all(p is named[0] for p in prose):
        texts = (named[0].index,)
    elif len(table.columns) == 1 and free and not names.is_id_name(free[0].name):
        texts = (0,)
    elif not strict:
        varied = [p for p in wordy if p.distinct > 0.8 * len(p.values)]
        for candidates in (prose, wordy, varied):
            if len(candidates) == (count or 1) and (candidates is prose or not prose):
                texts = tuple(p.index for p in candidates)
                break
    if not texts:
        lacks = f"lacks the text columns of training ({listing(trained)})"
        raise _unclear(
            table, lacks if strict else "does not show which text to read", "text_columns"
        )
    if strict:
        instead = listing(table.columns[i] for i in texts)
        log.warning("%s has no %s, so %s is read.", table.name, listing(trained), instead)
    return texts


def _plain_label(
    table: Table, free: Sequence[_Profile], task: Task | None, needed: bool
) -> int | None:
    groups = [[p for p in free if p.key in names.PLAIN_LABEL]]
    if needed or not (task and task.label_column):
        groups.append([p for p in free if p.key in names.LABEL and p.values])
    others = [p for p in free if p.values and not names.is_id_name(p.name)]
    if task and task.labels and not table.has_header:
        groups.append([p for p in others if set(p.values) <= set(task.labels)])
    if needed:
        groups.append(others if len(others) == 1 else [])
        others = [p for p in others if not p.is_id and not p.is_prose and p.distinct > 1]
        groups.append([p for p in others if not p.unique or all(map(is_number, p.values))])
    found = next((group for group in groups if group), [])
    if len(found) == 1:
        return found[0].index
    if needed:
        raise _unclear(table, "does not show which column holds the labels", "label_column")
    return None


def _plain_id(free: Sequence[_Profile]) -> int | None:
    groups = (
        [p for p in free if p.key == "id"],
        [p for p in free if p.key in names.PLAIN_ID],
        [p for p in free if p.unique and names.is_id_name(p.name)],
        [p for p in free if p.is_id and p.name == "1"],
    )
    return next((group[0].index for group in groups if len(group) == 1), None)
