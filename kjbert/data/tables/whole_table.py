"""One table, read whole. Its labels stay cells until the task is known."""

import itertools
import logging
import math
from array import array
from collections.abc import Iterator, Sequence

from kjbert.data.rows import TextRows
from kjbert.data.tables.columns.choice import Columns
from kjbert.data.tables.columns.names import TOTALS
from kjbert.data.tables.labels import parser as labelling
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Cell, Row, Table, cell_text
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)


class WholeTable:
    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool) -> None:
        self.table, self.columns = table, columns
        self.checker = RowChecker(table, columns, skip_bad_rows)
        self.texts: list[tuple[str, ...]] = []
        self.cells: list[Cell] = []
        self.ids: list[str] = []
        self.numbers = array("q")
        self.respelt = False
        shared: dict[Cell, Cell] = {}  # a million rows then hold a few strings between them
        texts_of, label, id_ = self.checker.texts, columns.label, columns.id
        for row in table.rows if columns.verdict is None or label is None else self._accepted():
            if (texts := texts_of(row)) is None:
                continue
            number, cells, _ = row
            self.texts.append(texts)
            self.numbers.append(number)
            if label is not None:
                self.cells.append(shared.setdefault(cell := cells[label], cell))
            if id_ is not None:
                self.ids.append(cell if type(cell := cells[id_]) is str else cell_text(cell))

    def _accepted(self) -> Iterator[Row]:
        refused = 0
        for row in self.table.rows:
            if row.problem or self.columns.is_labelled(row.cells):
                yield row
            else:
                refused += 1
        if refused:
            log.warning(
                "%s: left out %s whose label was rejected, disputed or not given.",
                *(self.table.name, count(refused, "row")),
            )

    def parse_labels(self, task: Task) -> list[labelling.Label]:
        """Return the good labels, and keep only their rows."""
        distinct = dict.fromkeys(self.cells)
        if distinct and not any(distinct) and not task.several_labels:
            raise InputError(
                f"No row of {self.table.name} has a label. Give labelled rows, and these as "
                "--test_dataset_path to predict theirs."
            )
        parser = labelling.LabelParser(task, distinct)
        if task.fewest_labels and not task.several_labels:
            labelling.report_trimmed(self.table.name, distinct)
        parsed: dict[Cell, labelling.Label] = {}
        problems: dict[Cell, str] = {}
        for cell in distinct:
            try:
                parsed[cell] = parser.parse(cell)
            except labelling.BadLabel as problem:
                problems[cell] = str(problem)
        self.respelt = parser.respelt
        if problems:
            for cell, number in zip(self.cells, self.numbers, strict=True):
                if cell in problems:
                    self.checker.reject(number, problems[cell])
            self._keep([cell in parsed for cell in self.cells])
        labels = list(map(parsed.__getitem__, self.cells))
        if len(labels) > 3 and _is_total(self.texts[-1], labels):
            self.checker.reject(self.numbers[-1], "this is the total of the rows above. Delete it")
            labels.pop()
            self._keep([True] * len(labels))
        return labels

    def _keep(self, wanted: Sequence[bool]) -> None:
        self.texts = list(itertools.compress(self.texts, wanted))
        self.cells = list(itertools.compress(self.cells, wanted))
        self.ids = list(itertools.compress(self.ids, wanted))
        self.numbers = array("q", itertools.compress(self.numbers, wanted))


def joined_rows(parts: Sequence[WholeTable]) -> TextRows:
    texts: list[tuple[str, ...]] = []
    files: list[str] = []
    ids: list[str] = []
    lines = array("q")
    has_ids = any(part.ids for part in parts)
    for part in parts:
        texts += part.texts
        if part.table.starts:
            for file, line in map(part.table.origin, part.numbers):
                files.append(file)
                lines.append(line)
        else:
            files += [part.table.name] * len(part.texts)
            lines += part.numbers
        if has_ids:
            ids += part.ids or [""] * len(part.texts)
    return TextRows(texts, files, lines, ids)


def _is_total(texts: Sequence[str], labels: Sequence[labelling.Label]) -> bool:
    """Whether the last row, which has `texts`, sums the scores above it."""
    last = labels[-1]
    if not isinstance(last, float) or " ".join(texts).strip().casefold() not in ("", *TOTALS):
        return False
    total = sum(label for label in labels[:-1] if isinstance(label, float))
    return total != 0 and math.isclose(last, total)
