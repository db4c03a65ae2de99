"""Reads the tables that the Python API is given, without importing pandas, polars or datasets."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from kjbert.config.settings import InMemoryTable
from kjbert.data.annotations import rows_to_predict
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.formats.parquet import class_names
from kjbert.data.tables.formats.records import table_from_records
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.tagged_text import Words
from kjbert.wording import listing

_FORMS = "a DataFrame, a Hugging Face dataset, a list of dicts or a dict of columns"


def in_memory_table(keyword: str, data: Any) -> InMemoryTable:
    """Wrap the argument `keyword`. An iterator becomes a list, since a job may read it twice."""
    return InMemoryTable(keyword, list(data) if isinstance(data, Iterator) else data)


def read_in_memory(source: InMemoryTable) -> Table:
    """Return the rows of `source` as a `Table`, like those of a JSON Lines file."""
    index, rows = _index_and_rows(source.keyword, source.rows)
    records = ((number, _as_json_value(row), None) for number, row in enumerate(rows, 1))
    table = table_from_records(source.keyword, records, "row")
    table.index = index
    if isinstance(features := getattr(source.rows, "features", None), dict):
        notes = {"info": {"features": features.to_dict()}}  # type: ignore[attr-defined]
        table.classes = class_names({b"huggingface": json.dumps(notes, default=str).encode()})
    return table


def is_table(data: Any) -> bool:
    """Return whether `data` is a table, as opposed to a sequence of texts."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return isinstance(data, Mapping) or _has_columns(data)


def _has_columns(data: Any) -> bool:
    return hasattr(type(data), "columns") or hasattr(type(data), "features")


def table_texts(data: Any, task: Task) -> list[tuple[str, ...]]:
    """Return each row's texts, from the columns that `task` was trained on."""
    if isinstance(data, Sized) and not len(data):
        return []
    table = read_in_memory(in_memory_table("texts", data))
    checker = rows_to_predict(table, ColumnFlags(), task, None)
    rows = [checker.texts(row) or () for row in table.rows]
    checker.report()
    return rows


def _index_and_rows(name: str, data: Any) -> tuple[Sequence[Any], Iterable[Any]]:
    """Return the label that the caller knows each row by, and the rows."""
    kind, positions = type(data), range(2**63 - 1)
    if hasattr(kind, "collect"):
        raise InputError(f"{name} is a {kind.__name__}. Pass the result of its collect().")
    if hasattr(kind, "iloc") and hasattr(kind, "columns"):  # pandas
        named = [n for n in data.index.names if n is not None and n not in data.columns]
        columns = [(n, data.index.get_level_values(n)) for n in named] + list(data.items())
        return data.index.tolist(), _rows_of(name, [(n, cells.tolist()) for n, cells in columns])
    if hasattr(kind, "iter_rows"):  # polars
        return positions, data.iter_rows(named=True)
    if hasattr(kind, "to_pylist"):  # Arrow
        return positions, data.to_pylist()
    if hasattr(kind, "features") and hasattr(kind, "iter"):  # datasets
        batches = data.with_format(None).iter(1000)
        return positions, (row for batch in batches for row in _rows_of(name, [*batch.items()]))
    if isinstance(data, Mapping):
        return positions, _rows_of(name, list(data.items()))
    if not _is_list(data):
        raise InputError(f"{name} is of the type {kind.__name__}. Give {_FORMS}.")
    return positions, data


def _rows_of(name: str, columns: list[tuple[Any, Any]]) -> Iterator[dict[str, Any]]:
    keys = [str(key) for key, _ in columns]
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise InputError(f"{name} has two columns named {twice!r}. Rename one.")
    for key, cells in columns:
        if _has_columns(cells):
            raise InputError(f"{name} holds several tables. Pass one, such as {name}[{key!r}].")
        if not _is_list(cells):
            raise InputError(
                f"{name}[{key!r}] is of the type {type(cells).__name__}, but a column is a list "
                f"with a value for each row. Give {_FORMS}."
            )
    lists = [list(cells) for _, cells in columns]
    if len(set(map(len, lists))) > 1:
        sizes = (f"{key!r} has {len(cells):,}" for key, cells in zip(keys, lists, strict=True))
        raise InputError(
            f"The columns of {name} differ in length: {listing(sizes, quote=False)}. "
            "Give each a value for every row."
        )
    return (dict(zip(keys, row, strict=True)) for row in zip(*lists, strict=True))


def _is_list(items: Any) -> bool:
    ordered = not isinstance(items, str | bytes | Mapping | Set)
    return isinstance(items, Iterable) and ordered and getattr(items, "ndim", 1) > 0


def _as_json_value(value: Any) -> Any:
    """Convert a value of NumPy or pandas to what JSON would hold."""
    if type(value) in (str, int, float):
        return value
    if isinstance(value, Words):
        return list(value.words)
    if isinstance(value, Mapping):
        return {str(key): _as_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.str_):
        return _as_json_value(value.tolist())
    if isinstance(value, list | tuple | Set):
        return list(
            map(_as_json_value, sorted(value, key=str) if isinstance(value, Set) else value)
        )
    return None if type(value).__name__ in ("NAType", "NaTType") else value  # pandas's gaps
