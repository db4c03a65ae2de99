"""Takes the texts out of rows, and keeps count of the rows that are bad or empty."""

import logging

from kjbert.data.tables.columns.choice import Columns
from kjbert.data.tables.table import NotText, Row, Table
from kjbert.errors import InputError
from kjbert.wording import count

log = logging.getLogger(__name__)


class RowChecker:
    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool | None) -> None:
        """`skip_bad_rows` is None where there is no such flag."""
        self._table, self._indexes, self._skip = table, columns.texts, skip_bad_rows
        self.columns = columns
        self.bad = 0
        self.last_problem = ""
        self._shown: list[str] = []
        self._empty = self._first_empty = 0

    def texts(self, row: Row) -> tuple[str, ...] | None:
        """The row's one or two texts, or None for a bad row that may be skipped."""
        if row.problem:
            self.reject(row.number, row.problem)
            return None
        if len(self._indexes) == 1:  # nearly every row, so it takes the shortest way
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
        if not self._skip:
            other = "" if self._skip is None else ", or set --skip_bad_rows"
            raise InputError(f"{self._table.where(number)}: {problem}{other}.")
        self.bad += 1
        self.last_problem = f"{self._table.place(number)}: {problem}"
        if len(self._shown) < 3:
            self._shown.append(self.last_problem)

    def report(self) -> None:
        name = self._table.name
        if self.bad:
            shown = ". ".join(f"At {problem}" for problem in self._shown)
            log.warning("%s: skipped %s. %s.", name, count(self.bad, "bad row"), shown)
        if self._empty:
            log.warning(
                "%s has %s with an empty text, the first at %s. Such rows are kept.",
                name,
                count(self._empty, "row"),
                self._table.place(self._first_empty),
            )
