"""The `Table` that every file format is opened as, and the `Hints` that help to open it."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kjbert.data.tables import limits
from kjbert.data.tables.columns.names import name_key

SAMPLE_ROWS = 500  # A table's layout and columns are inferred from this many rows at its start.


class JsonLiteral(str):
    """The text of a value that its file stores as a number or a boolean."""

    __slots__ = ()


class NotText(str):
    """A cell of bytes that are not UTF-8. Its row is bad only if the cell is used as a text."""

    __slots__ = ()


# A tuple is a list in JSON or Parquet. None is a key that a JSON row lacks; null is "".
Cell = str | tuple[str, ...] | None


class CellsWithExtras(list[Cell]):
    """The cells of a JSON row that also has keys which no row of the sample had."""

    extras: dict[str, Cell]


class Row(NamedTuple):
    """One row of a table, or the reason why it cannot be read."""

    number: int  # its first line in the file, or its row or record number, from 1
    cells: Sequence[Cell]  # one for each column, unless there is a problem
    problem: str | None = None  # what is wrong with the row, and the remedy


@dataclass
class Table:
    """An open table. `rows` can be iterated once; `sample` has the cells of its first good rows."""

    name: str  # the file, as messages name it
    columns: tuple[str, ...]  # a column without a name has its position, from "1"
    has_header: bool
    rows: Iterator[Row]
    unit: str = "line"  # what Row.number counts
    # Row numbers run on through a table of several files. This has each file's offset and name.
    starts: Sequence[tuple[int, str]] = ()
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # class names, by column
    is_sheet: bool = False
    index: Sequence[Any] = ()  # the row labels of a table in memory, such as a DataFrame's index

    def __post_init__(self) -> None:
        self.take_sample()

    def take_sample(self) -> None:
        """Set `first_rows`, `sample` and `first_bad`, without consuming those rows."""
        self.first_rows = first = take_sample_rows(self.rows)
        self.sample = [row.cells for row in first if row.problem is None]
        self.first_bad = next((row for row in first if row.problem), None)
        self.rows = itertools.chain(first, self.rows)

    def widen_sample(self, columns: Iterable[int]) -> None:
        """Sample a later row for each column that changes only then, as in a sorted file."""
        if not self.sample:
            return
        first, buffered = self.sample[0], []
        constant = [i for i in columns if all(cells[i] == first[i] for cells in self.sample)]
        while constant and (row := next(self.rows, None)):
            buffered.append(row)
            if not row.problem and any(row.cells[i] != first[i] for i in constant):
                self.sample.append(row.cells)
                constant = [i for i in constant if row.cells[i] == first[i]]
        self.rows = itertools.chain(buffered, self.rows)

    def origin(self, number: int) -> tuple[str, int]:
        """Return the file that row `number` came from, and the row's number in that file."""
        if not self.starts:
            return self.name, number
        start, file = self.starts[bisect.bisect_left(self.starts, (number,)) - 1]
        return file, number - start

    def where(self, number: int) -> str:
        """Describe row `number` for a message, as in "train.csv, line 7"."""
        file, number = self.origin(number)
        index = f" (index {self.index[number - 1]!r})" if self.index else ""
        return f"{file}, {self.unit} {number}{index}"

    def place(self, number: int) -> str:
        """Describe row `number` without the table's name, as in "line 7"."""
        return self.where(number).removeprefix(f"{self.name}, ")


def take_sample_rows(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the first `SAMPLE_ROWS` rows, or fewer if they are very long."""
    first, size = [], 0
    for row in itertools.islice(rows, SAMPLE_ROWS):
        first.append(row)
        size += sum(len(cell) for cell in row.cells if cell)
        if size > limits.ROW_CHARACTERS:
            break
    return first


def cell_text(cell: Cell) -> str:
    """Return a cell as one string: a list as JSON, and a missing cell as ""."""
    if isinstance(cell, tuple):
        return json.dumps(cell, ensure_ascii=False)
    return cell or ""


@dataclass(frozen=True)
class Hints:
    """What the flags and the task say about a table before it is opened."""

    names: Sequence[str | None] = ()  # column names that its header may hold
    labels: tuple[str, ...] = ()  # the task's labels, if the task is known
    needs_label: bool = False
    split: str = "test"  # which split to read, if the file or folder holds several
    encoding: str | None = None
    sheet: str | None = None
    plain_quotes: bool = False  # whether quotes in a TSV file are ordinary characters, as in GLUE
    one_column: bool = False  # if true, no separator is looked for
    line_is: str | None = None  # what the task expects on a line: a "row", a "word" or a "text"
    legacy: bool = False  # see `ColumnFlags`

    @property
    def keys(self) -> frozenset[str]:
        """The expected column names, normalized by `name_key`."""
        return frozenset(name_key(n) for n in self.names if n and not n.strip().isdecimal())


def json_value(cell: Cell) -> Any:
    """Return a cell as the JSON value that its file held."""
    if isinstance(cell, tuple):
        return [json_value(item) for item in cell]
    if isinstance(cell, JsonLiteral) and len(cell) < 100:
        value = json.loads(cell)
        return value if abs(value) != float("inf") else cell
    return cell
