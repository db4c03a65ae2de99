"""Takes the texts, labels and ids out of a table's rows, and reports bad and empty rows."""

import copy
import itertools
import logging
import math
from array import array
from collections.abc import Iterator, Sequence

from kjbert.data.rows import TextRows
from kjbert.data.tables.columns.choice import Columns
from kjbert.data.tables.columns.names import TOTALS
from kjbert.data.tables.labels import parser as labelling
from kjbert.data.tables.labels.cells import split_cell
from kjbert.data.tables.table import Cell, NotText, Row, Table, cell_text
from kjbert.data.to_label import SUGGESTION, unescaped
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)


class RowChecker:
    """Extracts each row's texts. `skip_bad_rows` is None if the caller has no such flag."""

    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool | None) -> None:
        self._table, self._indexes, self._skip = table, columns.texts, skip_bad_rows
        self.columns = columns
        self.bad = 0
        self.last_problem = ""
        self._shown: list[str] = []
        self._empty = self._first_empty = 0

    def texts(self, row: Row) -> tuple[str, ...] | None:
        """Return the row's one or two texts, or None for a bad row that is skipped."""
        if row.problem:
            self.reject(row.number, row.problem)
            return None
        if len(self._indexes) == 1:  # a fast path for the common case
            cell = row.cells[self._indexes[0]]
            if type(cell) is str and cell and not cell.isspace():
                return (cell,)
        texts = []
        for index in self._indexes:
            cell = row.cells[index]
            if not isinstance(cell, str):
                state = "is missing. Add it" if cell is None else "is a list. Make it one text"
                self.reject(row.number, f"{self._table.columns[index]!r} {state}")
                return None
            if isinstance(cell, NotText):
                self.reject(row.number, f"{self._table.columns[index]!r} is not UTF-8. Correct it")
                return None
            texts.append(str(cell))
        if len(texts) > 2:
            texts = [" ".join(text for text in texts if text.strip())]
        if not all(map(str.strip, texts)):
            self._empty += 1
            self._first_empty = self._first_empty or row.number
        return tuple(texts)

    def reject(self, number: int, problem: str) -> None:
        """Raise an `InputError` for the bad row `number`, or count it if bad rows are skipped."""
        if not self._skip:
            other = "" if self._skip is None else ", or set --skip_bad_rows"
            raise InputError(f"{self._table.where(number)}: {problem}{other}.")
        self.bad += 1
        self.last_problem = f"{self._table.place(number)}: {problem}"
        if len(self._shown) < 3:
            self._shown.append(self.last_problem)

    def report(self) -> None:
        """Log the numbers of skipped rows and of rows with an empty text."""
        name = self._table.name
        if self.bad:
            shown = ". ".join(f"At {problem}" for problem in self._shown)
            log.warning("%s: skipped %s. %s.", name, count(self.bad, "bad row"), shown)
        if self._empty:
            rows, first = count(self._empty, "row"), self._table.place(self._first_empty)
            message = "%s has %s with an empty text, the first at %s. Such rows are kept."
            log.warning(message, name, rows, first)


class LoadedTable:
    """All the good rows of a table, in memory. Labels stay raw cells until the task is known."""

    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool) -> None:
        self.table, self.columns = table, columns
        self.checker = RowChecker(table, columns, skip_bad_rows)
        self.texts: list[tuple[str, ...]] = []
        self.cells: list[Cell] = []
        self.ids: list[str] = []
        self.numbers = array("q")
        self.unified_numbers = False
        shared: dict[Cell, Cell] = {}  # equal labels share one string, to save memory
        texts_of, label, id_ = self.checker.texts, columns.label, columns.id
        for row in table.rows if columns.verdict is None or label is None else self._accepted():
            if (texts := texts_of(row)) is None:
                continue
            number, cells, _ = row
            self.texts.append(texts)
            self.numbers.append(number)
            if label is not None:
                self.cells.append(shared.setdefault(cells[label], cells[label]))
            if id_ is not None:
                cell = cells[id_]
                self.ids.append(cell if type(cell) is str else cell_text(cell))
        if SUGGESTION in table.columns:  # a to_label.csv that was filled in
            self.texts = [tuple(map(unescaped, texts)) for texts in self.texts]
            self.cells = [unescaped(cell) if type(cell) is str else cell for cell in self.cells]

    def take_unlabelled(self) -> "LoadedTable":
        """Remove the rows whose label cell is blank, and return a table that has only those."""
        blanks = {cell for cell in set(self.cells) if not split_cell(cell, None, loosely=False)}
        is_blank, unlabelled = [cell in blanks for cell in self.cells if blanks], copy.copy(self)
        unlabelled._keep(is_blank)
        if blanks:
            self._keep([not blank for blank in is_blank])
        return unlabelled

    def _accepted(self) -> Iterator[Row]:
        refused = 0
        for row in self.table.rows:
            if row.problem or self.columns.is_labelled(row.cells):
                yield row
            else:
                refused += 1
        if refused:
            message = "%s: left out %s whose label was rejected, disputed or not given."
            log.warning(message, self.table.name, count(refused, "row"))

    def parse_labels(self, task: Task) -> list[labelling.Label]:
        """Parse the label cells for `task`, reject the rows with bad ones, and return the rest."""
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
        self.unified_numbers = parser.unified_numbers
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


def concatenate_rows(parts: Sequence[LoadedTable]) -> TextRows:
    """Return the texts, files, lines and ids of several tables, one table after another."""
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
    """Return whether the last row, which has `texts`, is the sum of the scores above it."""
    last = labels[-1]
    if not isinstance(last, float) or " ".join(texts).strip().casefold() not in ("", *TOTALS):
        return False
    total = sum(label for label in labels[:-1] if isinstance(label, float))
    return total != 0 and math.isclose(last, total)
