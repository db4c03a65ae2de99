"""Finds the rows in a JSON file that is one object."""

from typing import Any

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.header import known_names
from kjbert.data.tables.formats.splits import parts_of_split
from kjbert.data.tables.hints import Hints
from kjbert.errors import InputError
from kjbert.wording import listing

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "common_examples", "results")


def rows_within(name: str, value: Any, hints: Hints) -> list[Any]:
    """Empty if `value` is itself a row."""
    if not isinstance(value, dict) or not value:
        return []
    if any(
        isinstance(v, str) and names.name_key(k) in {"text", *hints.keys} for k, v in value.items()
    ):
        return []
    nested = {key: inner for key, inner in value.items() if isinstance(inner, list | dict)}
    if parts := parts_of_split(name, nested, hints.split):
        found = (nested[key] for key in parts)
        return [
            r for v in found for r in (v if isinstance(v, list) else rows_within(name, v, hints))
        ]
    if isinstance(nested.get("columns"), list) and _is_list_of(nested.get("data"), list):  # pandas
        keys = list(map(str, value["columns"]))
        return [dict(zip(keys, row, strict=False)) for row in value["data"]]
    if not nested:  # {text: label}
        is_mapping = len(value) > 2 and _are_sentences(list(value))
        return [{"text": text, "label": label} for text, label in value.items() if is_mapping]
    if len(nested) == len(value) and (
        rows := _of_classes(value, hints) or _of_columns(value) or _of_ids(value)
    ):
        return rows
    lists = _lists_of_rows(value)
    usual = [key for key in lists if key in _USUAL_KEYS] or list(lists)
    if len(usual) > 1:
        raise InputError(
            f"{name} holds several lists of rows: {listing(usual)}. Save the rows to read as one "
            "array, or one object a line."
        )
    return lists[usual[0]] if usual else []


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(i, kind) for i in value)


def _are_sentences(texts: list[str]) -> bool:
    return len({text for text in texts if " " in text or not text.isascii()}) > len(texts) / 2


def _of_classes(value: dict[str, Any], hints: Hints) -> list[Any]:
    """{label: [text, ...]}, which has no usual names of columns, or lists of several lengths."""
    if len(value) < 2 or not all(_is_list_of(texts, str) for texts in value.values()):
        return []
    named = known_names(list(value), hints.keys)
    if len(set(map(len, value.values()))) > 1:
        is_by_class = named < len(value)
    else:
        is_by_class = not named and all(map(_are_sentences, value.values()))
    pairs = ((text, label) for label, texts in value.items() for text in texts if is_by_class)
    return [{"text": text, "label": label} for text, label in pairs]


def _of_columns(value: dict[str, Any]) -> list[Any]:
    """Whole columns, as pandas writes unless told otherwise."""
    columns = list(value.values())
    if all(isinstance(c, dict) and list(c) == list(columns[0]) for c in columns):
        columns = [list(c.values()) for c in columns if all(map(str.isdecimal, c))]
    if len(columns) < len(value) or all(_is_list_of(c, list | dict) for c in columns):
        return []
    if not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        return []
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _of_ids(value: dict[str, Any]) -> list[Any]:
    """{id: row}"""
    rows = list(value.values())
    if len(rows) < 2 or not _is_list_of(rows, dict) or not set(rows[0]).intersection(*rows):
        return []
    return [{"id": key, **row} for key, row in value.items()]


def _lists_of_rows(value: dict[str, Any]) -> dict[str, list[Any]]:
    found = {key: inner for key, inner in value.items() if _is_list_of(inner, list | dict)}
    for inner in value.values():
        if isinstance(inner, dict):
            found = _lists_of_rows(inner) | found
    return found
