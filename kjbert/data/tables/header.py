"""Turns rows of cells into a table: finds the header, below a title or absent."""

import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import cast

from kjbert.data.tables import limits, names
from kjbert.data.tables.numbers import is_number
from kjbert.data.tables.table import Row, Table, peek
from kjbert.errors import InputError
from kjbert.wording import count, shorten

log = logging.getLogger(__name__)

TITLE_ROWS = 20  # how far down a header is looked for
Grid = Sequence[Sequence[str]]


def known_names(cells: Sequence[str], expected: Collection[str]) -> int:
    """How many of `cells` are usual names of columns, or among the keys `expected`."""
    keys = {names.name_key(cell) for cell in cells if len(cell) < 200}
    return sum(key in names.KNOWN or key in expected for key in keys)


def table_from_grid(
    name: str, rows: Iterator[Row], expected: Collection[str], *, is_sheet: bool = False
) -> Table:
    """`rows` has no blank row. A sheet's rows stop at their last value; a file's must be whole."""
    unit = "row" if is_sheet else "line"
    first = peek(rows)
    if not first:
        raise InputError(f"{name} is empty. Give a table with a row for each example.")
    grid = cast(Grid, [row.cells for row in first])
    limits.check_columns(name, min(map(len, grid)))
    top, has_header = _find_top(grid, expected)
    for row, cells in zip(first[:top], grid, strict=False):
        shown = shorten(" ".join(filter(None, cells)))
        log.warning(
            "%s, %s %d is above the table and is left out: %r", name, unit, row.number, shown
        )
    header = [cell.strip().strip("\ufeff") for cell in grid[top]] if has_header else []
    if not has_header and _could_be_names(grid, top):
        log.warning(
            "%s, %s %d is read as data: %r. If it is a header, name its column in --text_columns.",
            name,
            unit,
            first[top].number,
            shorten(" ".join(grid[top])),
        )
    start = top + has_header
    width = _width(header, grid[start:], is_sheet)
    limits.check_columns(name, width)
    header = (header + [""] * width)[:width]
    columns = tuple(cell or str(i) for i, cell in enumerate(header, 1))
    body = _fitted(name, itertools.chain(first[start:], rows), header, is_sheet)
    return Table(name, columns, has_header, body, unit)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _extent(cells: Sequence[str]) -> int:
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _width(header: Sequence[str], body: Grid, is_sheet: bool) -> int:
    """Trailing separators make no column, and nor do the extra cells of a few bad rows."""
    extents = [_extent(cells) for cells in body] or [0]
    if header:
        return max(_extent(header), min(statistics.median_low(extents), len(header)))
    if is_sheet:
        return max(extents)
    usual = Counter(map(len, body)).most_common(1)[0][0]
    return max(1, *(_extent(cells) for cells in body if len(cells) == usual))


def _find_top(grid: Grid, expected: Collection[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    usual = statistics.median_high(map(_filled, grid))
    best, most = 0, 0
    only_titles = True
    for i, cells in enumerate(grid[:TITLE_ROWS]):
        # A label such as "question" is no column name: it comes again below.
        fresh = [cell for c, cell in enumerate(cells) if not _recurs(grid, i, c)]
        named = known_names(fresh, expected)
        if named == 1 and (_filled(cells) < min(usual, 2) or _has_data(grid, i)):
            named = 0
        if named > most and (only_titles or named > 1):
            best, most = i, named
        only_titles = only_titles and _is_title(cells, usual)
    if most:
        # "Details, Values" above the names can match one of them; data below never matches more.
        return best, True
    top = 0
    while top < min(TITLE_ROWS, len(grid) - 1) and _is_title(grid[top], usual):
        top += 1
    if _looks_like_header(grid, top):
        return top, True
    # Without a header below it, a short row may be a bad row of data: only comments are skipped.
    comments = itertools.takewhile(_is_comment, grid[:top])
    return len(list(comments)), False


def _is_comment(cells: Sequence[str]) -> bool:
    return bool(cells) and cells[0].startswith(("# ", "```"))


def _is_title(cells: Sequence[str], usual: int) -> bool:
    filled = _filled(cells)
    return (filled < usual and filled <= max(1, usual // 2)) or (
        _is_comment(cells) and (filled != usual or usual == 1)
    )


def _column(grid: Grid, below: int, c: int) -> list[str]:
    return [v for cells in grid[below + 1 :] if c < len(cells) and (v := cells[c].strip())]


def _recurs(grid: Grid, i: int, c: int) -> bool:
    """Whether the cell comes again in its column, other than in a copy of its whole row."""
    cell = grid[i][c]
    return any(c < len(row) and row[c] == cell and row != grid[i] for row in grid[i + 1 :])


def _has_data(grid: Grid, i: int) -> bool:
    """Whether row i holds a number above numbers, or a value that comes again."""
    for c, cell in enumerate(grid[i]):
        if not cell.strip():
            continue
        if is_number(cell):
            below = _column(grid, i, c)[:20]
            if sum(map(is_number, below)) * 2 >= len(below):
                return True
        elif _recurs(grid, i, c) and not known_names([cell], ()):
            return True
    return False


def _could_be_names(grid: Grid, i: int) -> bool:
    short = all(len(cell.split()) <= 2 and len(cell) <= 30 for cell in grid[i])
    return short and len(grid) > i + 1 and not _has_data(grid, i)


def _looks_like_header(grid: Grid, i: int) -> bool:
    """Judge a row without any usual name by how it differs from the rows below."""
    cells = [cell.strip() for cell in grid[i]]
    if len(cells) > 1 and [c for c in cells if c] == list(map(str, range(_filled(cells)))):
        # pandas numbers the columns that have no names.
        return _filled(cells) > 1 and not all(
            is_number(cell) for row in grid[i + 1 :] for cell in row
        )
    if _filled(cells) < 2 or _has_data(grid, i):
        return False
    columns = [(cell, _column(grid, i, c)) for c, cell in enumerate(cells) if cell]
    columns = [(cell, below) for cell, below in columns if below]
    if any(all(map(is_number, below[:50])) and not is_number(cell) for cell, below in columns):
        return True
    if any(len(cell) > 80 or re.search(r"[.!。！]$", cell) for cell in cells):
        return False
    # In a column of a few repeated values, the one value that never comes again is its name.
    for _, below in columns:
        if len(below) >= 20 and min(Counter(below).values()) >= 3:
            return True
    return all(len(cell.split()) <= 3 for cell in cells) and any(
        len(cell) < min(map(len, below)) and 2 * len(cell) < statistics.median(map(len, below))
        for cell, below in columns
    )


def _fitted(name: str, rows: Iterable[Row], header: list[str], is_sheet: bool) -> Iterator[Row]:
    width = len(header)
    cells: list[str] = []
    for row in rows:
        cells = cast(list[str], row.cells)
        if row.problem is None:
            if len(cells) != width:
                row = _fit(row, cells, width, is_sheet)
            if (
                width > 1
                and cells[0].lstrip("\ufeff") == header[0]
                and cells[1:width] == header[1:]
            ):
                row = row._replace(problem="the header comes again here. Delete the row")
        yield row
    values = [cell.strip() for cell in cells if cell.strip()]
    if len(values) > 1 and values[0].casefold() in names.TOTALS:
        log.warning("The last row of %s looks like a total. If it is one, delete it.", name)


def _fit(row: Row, cells: list[str], width: int, is_sheet: bool) -> Row:
    if len(cells) > width and (is_sheet or not any(cell.strip() for cell in cells[width:])):
        return Row(row.number, cells[:width])  # a sheet's notes beside the table shift nothing
    if is_sheet:
        return Row(row.number, cells + [""] * (width - len(cells)))
    remedy = (
        "Put a text that holds the separator in double quotes"
        if len(cells) > width
        else "Add the missing cells, or put a text that holds a line break in double quotes"
    )
    found = count(len(cells), "cell")
    return row._replace(problem=f"the row has {found} and the table {width} columns. {remedy}")
