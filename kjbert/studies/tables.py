"""Writes the CSV tables of `sweep` and `tune`."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from kjbert.wording import as_text


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `rows` as CSV, with the columns in order of appearance. None is an empty cell."""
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
