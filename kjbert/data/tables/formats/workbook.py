"""Reads Excel workbooks (xlsx), a row at a time."""

import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

from kjbert.data.tables import limits
from kjbert.data.tables.columns.names import name_key
from kjbert.data.tables.formats.header import TITLE_ROWS, known_names, table_from_grid
from kjbert.data.tables.formats.records import scalar_text
from kjbert.data.tables.formats.splits import parts_of_split
from kjbert.data.tables.table import Hints, JsonLiteral, Row, Table
from kjbert.errors import InputError
from kjbert.wording import listing

log = logging.getLogger(__name__)

NO_WORKBOOK = "--sheet has no effect, since no file of the data is a workbook. Leave it out."


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which are not read
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl has no error type of its own for a damaged file
        raise InputError(
            f"{name} cannot be read as an xlsx workbook ({error}). Save it again as xlsx or CSV."
        ) from None


def read_workbook(name: str, file: IO[bytes], hints: Hints) -> Table:
    """Return the table on the requested or likeliest sheet. Formulas give their stored values."""
    import openpyxl

    with _reporting_damage(name):
        _check_archive(name, file)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if hints.sheet:
        sheet = _requested_sheet(name, book.worksheets, sheets, hints.sheet)
    elif not sheets:
        raise InputError(f"{name} has no visible sheet. Unhide the one with the examples.")
    else:
        titles = parts_of_split(name, [sheet.title for sheet in sheets], hints.split)
        sheet = _best_sheet(name, [s for s in sheets if s.title in titles] or sheets, hints.keys)
    if len(sheets) > 1:
        name = f"{name} (sheet {sheet.title!r})"
    return table_from_grid(name, _rows(name, sheet), hints.keys, separator=None)


def _requested_sheet(name: str, sheets: list[Any], visible: list[Any], requested: str) -> Any:
    """Find a sheet by its name, or else by its position among the visible tabs."""
    matches = [sheet for sheet in sheets if sheet.title == requested]
    matches += [sheet for sheet in sheets if name_key(sheet.title) == name_key(requested)]
    matches += [sheet for i, sheet in enumerate(visible, 1) if str(i) == requested.strip()]
    if not matches:
        raise InputError(
            f"{name} has no sheet {requested!r}. Set --sheet to one of "
            f"{listing(sheet.title for sheet in visible or sheets)}, or to a position from 1."
        )
    return matches[0]


def _best_sheet(name: str, sheets: list[Any], expected: Collection[str]) -> Any:
    """Return the first sheet that looks most like a table, and warn of the others."""
    ranks = [_rank(name, sheet, expected) for sheet in sheets]
    sheet = sheets[ranks.index(max(ranks))]
    others = [s.title for s, r in zip(sheets, ranks, strict=True) if s is not sheet and r[1]]
    if others:
        log.warning(
            "Only the sheet %r of %s is read, not %s. To read another, set --sheet.",
            *(sheet.title, name, listing(others)),
        )
    return sheet


def _check_archive(name: str, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
    if not any(part.filename.startswith("xl/") for part in parts):
        raise InputError(
            f"{name} is a zip archive but no xlsx workbook. Unpack it, or save it as xlsx or CSV."
        )
    # zipfile never gives more of a part than its stated size.
    expanded = sum(part.file_size for part in parts)
    limits.check_expansion(name, sum(part.compress_size for part in parts), expanded)
    if expanded > limits.WORKBOOK_BYTES:
        raise InputError(
            f"{name} expands to more than {limits.WORKBOOK_BYTES >> 30} GiB, the limit for a "
            "workbook. Save it as CSV."
        )


def _rank(name: str, sheet: Any, expected: Collection[str]) -> tuple[int, bool, bool]:
    top = itertools.islice(_rows(name, sheet), TITLE_ROWS)
    grid = [[str(cell) for cell in row.cells if cell] for row in top]
    named = max((known_names(cells, expected) for cells in grid), default=0)
    return min(named, 2), sum(len(cells) > 1 for cells in grid) > 1, bool(grid)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return JsonLiteral(f"{value:.15g}")  # the digits that a spreadsheet shows
    if isinstance(value, str) and "_x00" in value:  # how a workbook spells control characters
        value = re.sub("_x(00[01][0-9A-F])_", lambda found: chr(int(found[1], 16)), value)
        value = value.replace("\r\n", "\n")
    return scalar_text(value)


def _rows(name: str, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state a size that would cut rows off
    numbered = enumerate(sheet.iter_rows(values_only=True), 1)
    while True:
        with _reporting_damage(name):
            batch = list(itertools.islice(numbered, 256))
        if not batch:
            return
        for number, values in batch:
            if number > limits.SHEET_ROWS:
                raise InputError(
                    f"{name} has more than {limits.SHEET_ROWS:,} rows, the limit for a sheet. "
                    "Save it as CSV."
                )
            cells = [_text(value) for value in values]
            if any(cell.strip() for cell in cells):
                too_long = max(map(len, cells)) > limits.CELL_CHARACTERS
                yield Row(number, cells, limits.LONG_CELL if too_long else None)
