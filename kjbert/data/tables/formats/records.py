"""Converts typed records (JSON, Parquet, workbooks, TFDS) to cells and tables."""

import datetime
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from kjbert.data.tables import limits
from kjbert.data.tables.columns.names import name_key
from kjbert.data.tables.formats.nested import is_label_studio_task, label_studio_row
from kjbert.data.tables.table import (
    SAMPLE_ROWS,
    Cell,
    CellsWithExtras,
    JsonLiteral,
    NotText,
    Row,
    Table,
)
from kjbert.errors import InputError

# A row's number, its value, and the problem if it could not be parsed.
Record = tuple[int, Any, str | None]

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)  # json.dumps would build one a call
_SURROGATE = re.compile("[\ud800-\udfff]")


def scalar_text(value: Any) -> str:
    """Return any value as the text of a cell. None and NaN become "", and containers JSON."""
    if isinstance(value, str):
        # Half an emoji, left where a program cut a text short, cannot be encoded again.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return JsonLiteral("true" if value else "false")
    if isinstance(value, int | np.integer):
        return JsonLiteral(value)
    if isinstance(value, float | np.floating):
        return JsonLiteral(value) if math.isfinite(value) else "" if value != value else str(value)
    if isinstance(value, bytes):
        text = value.decode("utf-8", "replace")
        return text if text.encode() == value else NotText(text)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, dict | list | tuple):
        return scalar_text(_ENCODER.encode(value))
    return str(value)


def _flatten(record: dict[str, Any], prefix: str, into: dict[str, Cell]) -> dict[str, Cell]:
    for key, value in record.items():
        if type(value) is str and value.isascii():  # a fast path for the common case
            into[prefix + key] = value
        elif isinstance(value, dict) and list(value) == ["choices"]:  # Label Studio's multi-label
            _flatten({key: value["choices"]}, prefix, into)
        elif isinstance(value, dict) and not _maps_to_offsets(value):
            _flatten(value, f"{prefix}{key}.", into)
        elif type(value) is list and {*map(type, value)} == {str} and "".join(value).isascii():
            into[prefix + key] = tuple(value)  # a fast path for words and tags
        elif isinstance(value, list | tuple | np.ndarray):
            into[prefix + key] = tuple(map(scalar_text, value))
            # Each key of a list's objects is a column too, which lists their values.
            gathered: dict[str, list[str]] = {}
            for item in value:
                if isinstance(item, dict):
                    for inner, cell in _flatten(item, f"{prefix}{key}.", {}).items():
                        items = cell if isinstance(cell, tuple) else [cell or ""]
                        gathered.setdefault(inner, []).extend(items)
            into.update((inner, tuple(items)) for inner, items in gathered.items())
        else:
            into[prefix + key] = scalar_text(value)
    return into


def _maps_to_offsets(value: dict[str, Any]) -> bool:
    """Return whether the keys are data, as in {"PER": {"Ada": [[0, 3]]}}, and so no columns."""
    first = next(filter(_is_filled, value.values()), None)
    if isinstance(first, dict):
        return _maps_to_offsets(first)
    pair = first[0] if isinstance(first, list) else None
    return (
        isinstance(pair, list)
        and len(pair) == 2
        and all(str(i).removesuffix(".0").isdecimal() for i in pair)
    )


def _is_filled(value: Any) -> bool:
    return not isinstance(value, list | dict) or bool(value)


def _fields(value: Any) -> dict[str, Cell] | None:
    if isinstance(value, list):
        value = {str(i): item for i, item in enumerate(value, 1)}
    elif type(value) is str:
        value = {"1": value}
    return _flatten(value, "", {}) if isinstance(value, dict) else None


def table_from_records(name: str, records: Iterator[Record], unit: str) -> Table:
    """Build a table whose columns are the first records' keys. Nested keys are "outer.inner"."""
    records = ((number, None if bad else value, bad) for number, value, bad in records)
    first = list(itertools.islice(records, SAMPLE_ROWS))
    if not first:
        raise InputError(f"{name} has no rows. Give a table with a row for each example.")
    if is_label_studio_task(first[0][1]):
        records = ((n, label_studio_row(v), p) for n, v, p in itertools.chain(first, records))
        first = list(itertools.islice(records, SAMPLE_ROWS))
    columns: dict[str, None] = {}
    seen_keys: set[str] = set()
    flattened = [(number, _fields(value), problem) for number, value, problem in first]
    for _, fields, _ in flattened:
        new = [key for key in fields or () if key not in columns]
        columns.update(dict.fromkeys(key for key in new if name_key(key) not in seen_keys))
        seen_keys.update(map(name_key, new))
        limits.check_columns(name, len(columns))
    has_header = any(isinstance(value, dict) for _, value, _ in first)
    later = ((number, _fields(value), problem) for number, value, problem in records)
    rows = _rows(itertools.chain(flattened, later), tuple(columns))
    return Table(name, tuple(map(scalar_text, columns)), has_header, rows, unit)


def _rows(records: Iterator[Record], columns: tuple[str, ...]) -> Iterator[Row]:
    keys, exact = [name_key(column) for column in columns], set(columns)
    known = set(keys)
    for number, fields, problem in records:
        if fields is None:
            yield Row(number, (), problem or 'this is not an object. Write it as {"text": ...}')
            continue
        cells = [fields.get(column) for column in columns]
        if not exact.issuperset(fields):
            others = {key: cell for key, cell in fields.items() if key not in exact}
            loose = {name_key(key): cell for key, cell in others.items()}
            found = (loose.get(k) if c is None else c for k, c in zip(keys, cells, strict=True))
            cells = CellsWithExtras(found)
            cells.extras = {key: cell for key, cell in others.items() if name_key(key) not in known}
        if any(cell and len(cell) > limits.CELL_CHARACTERS for cell in cells):
            problem = limits.LONG_CELL
        yield Row(number, cells, problem)
