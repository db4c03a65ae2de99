"""Multi-label data with a column of 0 and 1 for each label."""

from collections.abc import Sequence

from kjbert.data.tables.table import Row, Table, cell_text
from kjbert.wording import shorten

_YES = {"1", "1.0", "true", "yes", "x"}
_NO = {"0", "0.0", "false", "no", ""}


def add_marked_labels(table: Table, name: str, marks: Sequence[tuple[str, int]]) -> None:
    """Give `table` a last column `name` that lists the labels marked in each row.

    `marks` has each label and the index of its column.
    """

    def extended(row: Row) -> Row:
        if row.problem:
            return row
        held = []
        for label, index in marks:
            mark = cell_text(row.cells[index]).strip().lower()
            if mark in _YES:
                held.append(label)
            elif mark not in _NO:
                return row._replace(problem=f"{label!r} is {shorten(mark)!r}. Write 0 or 1")
        return Row(row.number, [*row.cells, tuple(held)])

    table.columns = (*table.columns, name)
    table.rows = map(extended, table.rows)
    table.take_sample()
