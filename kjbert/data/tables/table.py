"""What every table reader yields."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kjbert.data.tables import limits

SAMPLE_ROWS = 500  # the first rows, from which a table's layout and columns are judged


class JsonLiteral(str):
    """A number or a truth value that its file stores as one. It is text that keeps its type."""

    __slots__ = ()


class NotText(str):
    """A cell of bytes that are not UTF-8. It spoils its row only if it is read as a text."""

    __slots__ = ()


# A tuple is a list in JSON or Parquet. None is a key that a JSON row lacks; null is "".
Cell = str | tuple[str, ...] | None


class CellsWithExtras(list[Cell]):
    """The cells of a JSON row with keys that the table has no columns for, as they came late."""

    extras: dict[str, Cell]


class Row(NamedTuple):
    number: int  # of its first line, or of the row or record, from 1
    cells: Sequence[Cell]  # one a column, unless there is a problem
    problem: str | None = None  # why the row cannot be read, and the remedy


@dataclass
class Table:
    """An open table, whose rows can be read once."""

    name: str  # the file, as messages give it
    columns: tuple[str, ...]  # a column without a name has its position, from "1"
    has_header: bool
    rows: Iterator[Row]
    unit: str = "line"  # what Row.number counts
    # Where several files make the table, the numbers run on: each file's start after this one.
    starts: Sequence[tuple[int, str]] = ()
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of a column's numbers
    is_sheet: bool = False
    index: Sequence[Any] = ()  # of a table in memory: what its owner knows each row by

    def __post_init__(self) -> None:
        self.take_sample()

    def take_sample(self) -> None:
        first = peek(self.rows)
        self.sample = [row.cells for row in first if row.problem is None]
        self.first_bad = next((row for row in first if row.problem), None)
        self.rows = itertools.chain(first, self.rows)

    def widen_sample(self, columns: Iterable[int]) -> None:
        """Sample a later row for each column that changes only then, as in a sorted file."""
        if not self.sample:
            return
        first, held = self.sample[0], []
        steady = [i for i in columns if all(cells[i] == first[i] for cells in self.sample)]
        while steady and (row := next(self.rows, None)):
            held.append(row)
            if not row.problem and any(row.cells[i] != first[i] for i in steady):
                self.sample.append(row.cells)
                steady = [i for i in steady if row.cells[i] == first[i]]
        self.rows = itertools.chain(held, self.rows)

    def origin(self, number: int) -> tuple[str, int]:
        """The file of a row, and its number there."""
        if not self.starts:
            return self.name, number
        start, file = self.starts[bisect.bisect_left(self.starts, (number,)) - 1]
        return file, number - start

    def where(self, number: int) -> str:
        file, number = self.origin(number)
        known_as = f" (index {self.index[number - 1]!r})" if self.index else ""
        return f"{file}, {self.unit} {number}{known_as}"

    def place(self, number: int) -> str:
        """`where`, for a message that names the table already."""
        return self.where(number).removeprefix(f"{self.name}, ")


def peek(rows: Iterator[Row]) -> list[Row]:
    """Take the sample off `rows`: fewer rows where they are very long."""
    first, size = [], 0
    for row in itertools.islice(rows, SAMPLE_ROWS):
        first.append(row)
        size += sum(len(cell) for cell in row.cells if cell)
        if size > limits.ROW_CHARACTERS:
            break
    return first


def cell_text(cell: Cell) -> str:
    if isinstance(cell, tuple):
        return json.dumps(cell, ensure_ascii=False)
    return cell or ""
