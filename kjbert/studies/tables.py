"""Tables as text: CSV for programs, Markdown for the docs, and columns for a terminal."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kjbert.spreadsheet import as_text


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """The columns are in the order in which they first appear. None is an empty cell."""
    text = io.StringIO()
    columns = list({name: None for row in rows for name in row})
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return as_text(value) if isinstance(value, str) else value


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(str, cells))} |"

    rule = "|---" * len(rows[0]) + "|"
    return "\n".join([line(rows[0]), rule, *(line(row.values()) for row in rows)])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
    )
