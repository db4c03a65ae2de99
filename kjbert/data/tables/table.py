"""What every table reader yields."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kjbert.data.tables import limits

SAMPLE_ROWS = 500  # the first rows, from which a table's layout and columns are judged


class JsonLiteral(str):
    """A number or a truth value that its file stores as one. It is text that keeps its type."""

    __slots__ = ()


# A tuple is a list in JSON or Parquet. None is a key that a JSON row lacks; null is "".
Cell = str | tuple[str, ...] | None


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

    def __post_init__(self) -> None:
        self.take_sample()

    def take_sample(self) -> None:
        first = peek(self.rows)
        self.sample = [row.cells for row in first if row.problem is None]
        self.first_bad = next((row for row in first if row.problem), None)
        self.rows = itertools.chain(first, self.rows)

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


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
