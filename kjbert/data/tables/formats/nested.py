"""Finds the rows in nested JSON: a file that is one object, or Label Studio's export."""

import json
from collections.abc import Iterator
from typing import Any

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.header import known_names
from kjbert.data.tables.formats.splits import parts_of_split
from kjbert.data.tables.table import Hints
from kjbert.errors import InputError
from kjbert.wording import listing

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "common_examples", "results")


def rows_within(name: str, value: Any, hints: Hints) -> list[Any]:
    """Return the rows inside the JSON object `value`, or [] if it is itself a row."""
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
        rows := _rows_by_class(value, hints) or _rows_from_columns(value) or _rows_by_id(value)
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


def _rows_by_class(value: dict[str, Any], hints: Hints) -> list[Any]:
    """Read {label: [text, ...]}. Its keys are not column names, or its lists differ in length."""
    if len(value) < 2 or not all(_is_list_of(texts, str) for texts in value.values()):
        return []
    named = known_names(list(value), hints.keys)
    if len(set(map(len, value.values()))) > 1:
        is_by_class = named < len(value)
    else:
        is_by_class = not named and all(map(_are_sentences, value.values()))
    pairs = ((text, label) for label, texts in value.items() for text in texts if is_by_class)
    return [{"text": text, "label": label} for text, label in pairs]


def _rows_from_columns(value: dict[str, Any]) -> list[Any]:
    """Read {column: values}, which pandas writes by default."""
    columns = list(value.values())
    if all(isinstance(c, dict) and list(c) == list(columns[0]) for c in columns):
        columns = [list(c.values()) for c in columns if all(map(str.isdecimal, c))]
    if len(columns) < len(value) or all(_is_list_of(c, list | dict) for c in columns):
        return []
    if not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        return []
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _rows_by_id(value: dict[str, Any]) -> list[Any]:
    """Read {id: row}."""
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


def is_label_studio_task(value: Any) -> bool:
    """Return whether a JSON value is a task of Label Studio's full export."""
    has_data = isinstance(value, dict) and isinstance(value.get("data"), dict)
    return has_data and isinstance(value.get("annotations"), list)


def label_studio_row(task: Any) -> Any:
    """Reduce a task to its data, its annotators' answers, and a verdict in Prodigy's form."""
    if not is_label_studio_task(task):
        return task
    submitted = (
        a for a in task["annotations"] if isinstance(a, dict) and not a.get("was_cancelled")
    )
    annotations = list(submitted)
    answers = list(map(_label_studio_answers, annotations))
    spans = list(map(_label_studio_spans, annotations))
    judged: list[Any] = answers if any(answers) else spans
    agreed = all(each == judged[0] for each in judged)
    fields = {key: task[key] for key in task if key not in ("drafts", "predictions")}
    if any(spans):
        fields["spans"] = (
            json.dumps(spans[0]) if spans.count(spans[0]) == len(spans) else "disputed"
        )
    return fields | {
        "annotations": answers[0] if answers else {},
        "answer": "unanswered" if not answers else "accept" if agreed else "disputed",
    }


def _label_studio_values(annotation: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the name of each question that an annotation answers, and the answer."""
    results = annotation.get("result")
    for result in results if isinstance(results, list) else ():
        if isinstance(result, dict) and isinstance(result.get("value"), dict):
            yield result.get("from_name"), result["value"]


def _label_studio_spans(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    values = (value for _, value in _label_studio_values(annotation))
    return sorted(
        (v for v in values if "start" in v and "labels" in v), key=lambda v: str(v["start"])
    )


def _label_studio_answers(annotation: dict[str, Any]) -> dict[str, list[str]]:
    """Return an annotation's choices and ratings, by the name of their question."""
    answers = {}
    for question, value in _label_studio_values(annotation):
        if "start" not in value:  # which would be about a span
            for kind in value.keys() & {"choices", "taxonomy", "rating", "number"}:
                items = value[kind] if isinstance(value[kind], list) else [value[kind]]
                paths = ("/".join(map(str, i)) if isinstance(i, list) else str(i) for i in items)
                answers[str(question or kind)] = sorted(paths)
    return answers
