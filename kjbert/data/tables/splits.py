"""Reads one split whole: the files of a glob, or a split of a TFDS set."""

import dataclasses
import logging
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from kjbert import tasks
from kjbert.config.settings import DataSettings
from kjbert.data.tables import labels as labelling
from kjbert.data.tables.columns import ColumnFlags, Columns, choose_columns
from kjbert.data.tables.names import TOTALS
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Cell, JsonLiteral, Table
from kjbert.errors import InputError
from kjbert.tasks import SingleLabel, Task
from kjbert.wording import count

log = logging.getLogger(__name__)

Opener = Callable[[Sequence[str | None]], AbstractContextManager[Table]]


@dataclass(frozen=True)
class Source:
    name: str
    tables: Sequence[Opener]  # each takes the names that its header may hold
    label_order: tuple[str, ...] = ()  # where the source states its classes


@dataclass(frozen=True)
class Split:
    name: str
    texts: list[tuple[str, ...]]
    labels: np.ndarray | None

    def subset(self, name: str, mask: np.ndarray) -> "Split":
        texts = [texts for texts, chosen in zip(self.texts, mask, strict=True) if chosen]
        return Split(name, texts, None if self.labels is None else self.labels[mask])


class _Part:
    """One table, with its labels still as cells."""

    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool) -> None:
        self.table, self.columns = table, columns
        self.checker = RowChecker(table, columns, skip_bad_rows)
        self.texts: list[tuple[str, ...]] = []
        self.cells: list[Cell] = []
        self.numbers = array("q")
        shared: dict[Cell, Cell] = {}  # a million rows then hold a few strings between them
        for row in table.rows:
            if (texts := self.checker.texts(row)) is not None:
                self.texts.append(texts)
                self.numbers.append(row.number)
                if columns.label is not None:
                    cell = row.cells[columns.label]
                    self.cells.append(shared.setdefault(cell, cell))

    def parse_labels(self, task: Task) -> Iterator[labelling.Label]:
        """Yield the good labels, and keep only their texts."""
        distinct = dict.fromkeys(self.cells)
        parser = labelling.LabelParser(task, (c for c in distinct if type(c) is not JsonLiteral))
        if task.fewest_labels and not task.several_labels:
            labelling.report_trimmed(self.table.name, distinct)
        parsed: dict[Cell, labelling.Label] = {}
        kept: list[tuple[str, ...]] = []
        total = 0.0
        for texts, cell, number in zip(self.texts, self.cells, self.numbers, strict=True):
            if cell not in parsed:
                try:
                    parsed[cell] = parser.parse(cell)
                except labelling.BadLabel as problem:
                    self.checker.reject(number, str(problem))
                    continue
            label = parsed[cell]
            if isinstance(label, float):
                if len(kept) > 2 and number == self.numbers[-1] and _is_total(texts, label, total):
                    self.checker.reject(number, "this is the total of the rows above. Delete it")
                    continue
                total += label
            kept.append(texts)
            yield label
        self.texts = kept


def _is_total(texts: Sequence[str], score: float, total: float) -> bool:
    return (
        " ".join(texts).strip().casefold() in ("", *TOTALS)
        and total != 0
        and math.isclose(score, total)
    )


def read_split(
    source: Source, settings: DataSettings, task: Task | None, *, labelled: bool = True
) -> tuple[Split, Task]:
    """Without `task`, the split defines it: its columns, problem and classes."""
    flags = ColumnFlags(
        settings.text_columns, settings.label_column if labelled else None, settings.id_column
    )
    defines_task = task is None
    parts = []
    for opener in source.tables:
        with opener([*flags.expected(task), settings.label_column]) as table:
            columns = choose_columns(table, flags, task, needs_label=labelled)
            if not labelled:
                columns = dataclasses.replace(columns, label=None)
            task = task or _column_task(table, columns)
            parts.append(_Part(table, columns, settings.skip_bad_rows))
    assert task is not None
    if not any(part.texts or part.checker.bad for part in parts):
        raise InputError(f"{source.name} has a header but no rows. Add a row for each example.")

    labels: list[labelling.Label] = []
    if labelled:
        if defines_task:
            task = _with_problem(source, task, settings, parts)
        labels = [label for part in parts for label in part.parse_labels(task)]
    for part in parts:
        described = part.columns.describe(part.table)
        log.info("Read %s from %s: %s.", count(len(part.texts), "row"), part.table.name, described)
        part.checker.report()
    texts = [texts for part in parts for texts in part.texts]
    if not texts:
        raise InputError(f"Every row of {source.name} is bad. Correct the rows named above.")
    if not any(text.strip() for row in texts for text in row):
        raise InputError(f"Every text of {source.name} is empty. Check --text_columns.")
    if not labelled:
        return Split(source.name, texts, None), task
    if defines_task:
        classes = labelling.class_names(source.name, set(labels), task)
        if classes and set(classes) <= set(source.label_order):
            classes = source.label_order
        task = dataclasses.replace(task, labels=classes)
    labelling.check_matrix_size(source.name, len(texts), task)
    return Split(source.name, texts, task.label_array(labels)), task


def _column_task(table: Table, columns: Columns) -> Task:
    def name(index: int) -> str:
        unique = table.columns.count(table.columns[index]) == 1
        return table.columns[index] if unique else str(index + 1)

    return SingleLabel(
        num_texts=len(columns.texts),
        text_columns=tuple(map(name, columns.texts)),
        label_column=None if columns.label is None else name(columns.label),
        id_column=None if columns.id is None else name(columns.id),
    )


def _with_problem(
    source: Source, task: Task, settings: DataSettings, parts: Iterable[_Part]
) -> Task:
    counts = Counter(cell for part in parts for cell in part.cells)
    stated = tasks.TASKS.get(settings.problem_type or "")
    if source.label_order and not any(isinstance(cell, tuple) for cell in counts):
        stated = stated or SingleLabel
    kind, mark = labelling.infer_problem(source.name, counts, stated, settings.label_separator)
    return dataclasses.replace(kind(**vars(task)), label_separator=mark)
