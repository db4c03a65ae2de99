"""The sizes above which a table is refused. docs/data.md states them."""

from kjbert.errors import InputError

CELL_CHARACTERS = 5_000_000
ROW_CHARACTERS = 20_000_000
COLUMNS = 16_384  # as many as a spreadsheet holds
JSON_DEPTH = 64
CLASSES = 10_000
LABEL_CHARACTERS = 1_000
MULTI_LABEL_CELLS = 1_000_000_000  # rows times labels, 4 bytes each
# A compressed file may always expand to FREE_BYTES, and beyond that to EXPANSION times its size.
FREE_BYTES = 256 * 2**20
EXPANSION = 200
WORKBOOK_BYTES = 4 * 2**30
SHEET_ROWS = 1_048_576

LONG_CELL = f"a cell has more than {CELL_CHARACTERS:,} characters, the limit. Shorten it"


def check_expansion(name: str, stored: int, expanded: int) -> None:
    """Refuse a file of `stored` bytes that unpacks to implausibly many `expanded` bytes."""
    if expanded > max(FREE_BYTES, EXPANSION * stored):
        raise InputError(
            f"{name} expands to more than {FREE_BYTES >> 20} MiB and over {EXPANSION} times its "
            "size, the limit for a compressed file. If it is sound, save it uncompressed, as CSV "
            "or JSON Lines."
        )


def long_row(name: str, line: int) -> InputError:
    """Return the error for a row of more than `ROW_CHARACTERS`."""
    return InputError(
        f"{name}, line {line}: the row has more than {ROW_CHARACTERS:,} characters, the limit. "
        "Check that the file is a table, and shorten the row."
    )


def check_columns(name: str, count: int) -> None:
    """Refuse a table that has more than `COLUMNS` columns."""
    if count > COLUMNS:
        raise InputError(
            f"{name} has more than {COLUMNS:,} columns, the limit. Give each example a row."
        )
