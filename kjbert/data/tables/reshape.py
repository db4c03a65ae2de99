"""Rewrites an open table so that each row has one text and one label cell."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.lookup import find_column
from kjbert.data.tables.columns.profiles import profile_columns
from kjbert.data.tables.labels.cells import parse_mark
from kjbert.data.tables.table import Cell, CellsWithExtras, Row, Table, cell_text
from kjbert.wording import shorten


def add_marked_labels(table: Table, name: str, marks: Mapping[int, str], is_open: bool) -> None:
    """Append a column `name` that lists the labels which are set in each row.

    `marks` maps each column of 0 and 1 to its label. If `is_open`, those columns are the keys of
    the JSON object `name`, and a key that first appears after the sample is a label too.
    """

    def with_labels(row: Row) -> Iterator[Row]:
        labels = []
        cells = {label: row.cells[index] for index, label in marks.items()}
        if is_open and isinstance(row.cells, CellsWithExtras):
            late = (item for item in row.cells.extras.items() if item[0].startswith(f"{name}."))
            cells |= {key.removeprefix(f"{name}."): cell for key, cell in late}
        for label, cell in cells.items():
            mark = cell_text(cell)
            if (is_set := parse_mark(mark)) is None:
                yield row._replace(problem=f"{label!r} is {shorten(mark)!r}. Write 0 or 1")
                return
            if is_set:
                labels.append(label)
        yield Row(row.number, [*row.cells, tuple(labels)])

    table.columns = (*table.columns, name)
    _rewrite(table, with_labels)


def name_classes(table: Table, column: int, labels: Sequence[str]) -> None:
    """Replace the class numbers in `column` with the file's class names, and -1 with no label."""
    class_names = table.classes[table.columns[column]]
    numbers = [str(i) for i in range(len(class_names))]
    # A task that was learnt from bare numbers goes on reading them.
    is_numbered = set(labels) <= set(numbers) and not set(labels) <= set(class_names)
    name_of = {"-1": "", **dict(zip(numbers, numbers if is_numbered else class_names, strict=True))}

    def renamed(row: Row) -> Iterator[Row]:
        cell = row.cells[column] or ""
        new = (
            name_of.get(cell, cell) if isinstance(cell, str) else (name_of.get(i, i) for i in cell)
        )
        yield _with_cell(row, column, new if isinstance(new, str) else tuple(new))

    _rewrite(table, renamed)


def spread_examples(table: Table, text_columns: Sequence[str]) -> tuple[int, ...]:
    """If each row is a class with a list of example texts, give each text a row of its own.

    Return the column of those texts, or () if the table has another shape. A list of one example's
    words is not mistaken for this, because the labels of such rows repeat.
    """
    if not any(isinstance(cell, tuple) for cells in table.sample for cell in cells):
        return ()
    profiles = profile_columns(table, ())
    requested = [i for name in text_columns if (i := find_column(table, name)) is not None]
    lists = [p for p in profiles if p.is_list]
    lists = [p for p in lists if ([p.index] == requested if requested else p.key in names.EXAMPLES)]
    classes = (p for p in profiles if p.key in names.INNER_LABEL and not p.is_list)
    if len(lists) != 1 or not any(p.values and p.unique and not p.is_numeric for p in classes):
        return ()
    column = lists[0].index

    def spread(row: Row) -> Iterator[Row]:
        cell = row.cells[column]
        for text in cell if isinstance(cell, tuple) else [cell]:
            yield _with_cell(row, column, text)

    _rewrite(table, spread)
    return (column,)


def _with_cell(row: Row, column: int, cell: Cell) -> Row:
    return Row(row.number, [*row.cells[:column], cell, *row.cells[column + 1 :]])


def _rewrite(table: Table, change: Callable[[Row], Iterator[Row]]) -> None:
    table.rows = (new for row in table.rows for new in ([row] if row.problem else change(row)))
    table.take_sample()
