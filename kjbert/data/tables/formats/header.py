"""Builds a table from rows of cells. The header may be below a title, or absent."""

import functools
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import cast

from kjbert.data.tables import limits
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.profiles import word_count
from kjbert.data.tables.formats.text_stream import UNDECODED_PROBLEM
from kjbert.data.tables.labels.cells import is_number
from kjbert.data.tables.table import Row, Table, take_sample_rows
from kjbert.errors import InputError
from kjbert.wording import count, shorten

log = logging.getLogger(__name__)

TITLE_ROWS = 20  # how far down a header is looked for
Grid = Sequence[Sequence[str]]


def known_names(cells: Sequence[str], expected: Collection[str]) -> int:
    """Count the `cells` that are common column names, or whose `name_key` is `expected`."""
    keys = {names.name_key(cell) for cell in cells if len(cell) < 200}
    return sum(key in names.KNOWN or key in expected for key in keys)


def table_from_grid(
    name: str, rows: Iterator[Row], expected: Collection[str], *, separator: str | None
) -> Table:
    """Find the header among non-blank `rows`, and fit the rows below it to its columns.

    `separator` is None for a spreadsheet, whose rows stop at their last value.
    """
    is_sheet = separator is None
    unit = "row" if is_sheet else "line"
    first = take_sample_rows(rows)
    if not first:
        raise InputError(f"{name} is empty. Give a table with a row for each example.")
    grid = cast(Grid, [row.cells for row in first])
    limits.check_columns(name, min(map(len, grid)))
    top, has_header = _find_top(grid, expected)
    decodable = first[: top + 1] + [r for r in first[top + 1 :] if r.problem != UNDECODED_PROBLEM]
    if len(decodable) < len(first):  # a damaged label would pass for one that never comes again
        grid = cast(Grid, [row.cells for row in decodable])
        top, has_header = _find_top(grid, expected)
    if has_header and decodable[top].problem == UNDECODED_PROBLEM:
        raise InputError(f"{name}, line {decodable[top].number}: {UNDECODED_PROBLEM}.")
    for row, cells in zip(decodable[:top], grid, strict=False):
        shown = shorten(" ".join(filter(None, cells)))
        place = f"{name}, {unit} {row.number}"
        log.warning("%s is above the table and is left out: %r", place, shown)
    header = [cell.strip().strip("\ufeff") for cell in grid[top]] if has_header else []
    if not has_header and _could_be_names(grid, top):
        place, shown = f"{name}, {unit} {decodable[top].number}", shorten(" ".join(grid[top]))
        remedy = "If it is a header, name its column in --text_columns."
        log.warning("%s is read as data: %r. %s", place, shown, remedy)
    start = top + has_header
    width = _width(header, grid[start:], is_sheet)
    limits.check_columns(name, width)
    # A text in the last column may hold the separator without shifting any other cell.
    inner_separator = (
        separator if width > 1 and _has_sentences(grid, start - 1, width - 1) else None
    )
    fit = functools.partial(
        _fit,
        width=width,
        header_cells=len(header),
        is_sheet=is_sheet,
        inner_separator=inner_separator,
    )
    header = (header + [""] * width)[:width]
    columns = tuple(cell or str(i) for i, cell in enumerate(header, 1))
    below = first[first.index(decodable[top]) + has_header :]
    body = _fitted(name, itertools.chain(below, rows), header, fit)
    return Table(name, columns, has_header, body, unit, is_sheet=is_sheet)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _extent(cells: Sequence[str]) -> int:
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _width(header: Sequence[str], body: Grid, is_sheet: bool) -> int:
    """Count the columns, ignoring trailing separators and the extra cells of a few bad rows."""
    extents = [_extent(cells) for cells in body] or [0]
    if header:
        return max(_extent(header), min(statistics.median_low(extents), len(header)))
    if is_sheet:
        return max(extents)
    usual = Counter(map(len, body)).most_common(1)[0][0]
    return max(1, *(_extent(cells) for cells in body if len(cells) == usual))


def _find_top(grid: Grid, expected: Collection[str]) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    usual = statistics.median_high(map(_filled, grid))
    best, best_count = 0, 0
    only_titles = True
    for i, cells in enumerate(grid[:TITLE_ROWS]):
        # A label such as "question" is no column name: it comes again below.
        unrepeated = [cell for c, cell in enumerate(cells) if not _recurs(grid, i, c)]
        named = known_names(unrepeated, expected)
        if named == 1 and (
            _filled(cells) < min(usual, 2)
            or (_has_data(grid, i) and not _names_a_text(grid, i, expected))
        ):
            named = 0
        if named > best_count and (only_titles or named > 1):
            best, best_count = i, named
        only_titles = only_titles and _is_title(cells, usual)
    if best_count:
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
    """Return whether cell `c` of row `i` recurs in its column, except in a copy of the row."""
    cell = grid[i][c]
    return any(c < len(row) and row[c] == cell and row != grid[i] for row in grid[i + 1 :])


def _has_data(grid: Grid, i: int) -> bool:
    """Return whether row `i` holds a number above numbers, or a value that recurs."""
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


def _has_sentences(grid: Grid, below: int, c: int) -> bool:
    counts = [word_count(value[:300]) for value in _column(grid, below, c)[:50]]
    return bool(counts) and statistics.median(counts) >= 3


def _names_a_text(grid: Grid, i: int, expected: Collection[str]) -> bool:
    """Return whether row `i` has the name of a text column above a column of sentences."""
    keys = enumerate(names.name_key(cell[:200]) for cell in grid[i])
    return any(
        (key in names.TEXT or key in expected) and _has_sentences(grid, i, c) for c, key in keys
    )


def _could_be_names(grid: Grid, i: int) -> bool:
    if len(grid) <= i + 1 or any(len(cell.split()) > 2 or len(cell) > 30 for cell in grid[i]):
        return False
    words = (c for c, cell in enumerate(grid[i]) if cell.isidentifier())
    return not _has_data(grid, i) or any(_has_sentences(grid, i, c) for c in words)


def _looks_like_header(grid: Grid, i: int) -> bool:
    """Judge a row without any common column name by how it differs from the rows below."""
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


def _fitted(
    name: str, rows: Iterable[Row], header: list[str], fit: Callable[[Row], Row]
) -> Iterator[Row]:
    width, rest = len(header), header[1:]
    cells: list[str] = []
    for row in rows:
        _, cells, problem = row  # type: ignore[assignment]
        if problem is None:
            if len(cells) != width:
                if cells == ["```"]:  # the end of a table that was copied from Markdown
                    continue
                row = fit(row)
            if rest and cells[1:width] == rest and cells[0].lstrip("\ufeff") == header[0]:
                row = row._replace(problem="the header comes again here. Delete the row")
        yield row
    values = [cell.strip() for cell in cells if cell.strip()]
    if len(values) > 1 and values[0].casefold() in names.TOTALS:
        log.warning("The last row of %s looks like a total. If it is one, delete it.", name)


def _fit(
    row: Row, width: int, header_cells: int, is_sheet: bool, inner_separator: str | None
) -> Row:
    """Trim, join or pad the cells of `row` to `width`, or mark the row as bad."""
    cells = cast(list[str], row.cells)
    beyond = cells[width : _extent(cells)]
    if len(cells) > width and (is_sheet or not beyond):
        return Row(row.number, cells[:width])  # a sheet's notes beside the table shift nothing
    # In a sentence a space follows a comma; between cells none does.
    is_spaced = all(cell.startswith(" ") for cell in beyond)
    if beyond and inner_separator and (len(cells) <= header_cells or is_spaced):
        return Row(
            row.number, [*cells[: width - 1], inner_separator.join([cells[width - 1], *beyond])]
        )
    if is_sheet:
        return Row(row.number, cells + [""] * (width - len(cells)))
    remedy = (
        "Put a text that holds the separator in double quotes"
        if len(cells) > width
        else "Add the missing cells, or put a text that holds a line break in double quotes"
    )
    found = count(len(cells), "cell")
    return row._replace(problem=f"the row has {found} and the table {width} columns. {remedy}")
