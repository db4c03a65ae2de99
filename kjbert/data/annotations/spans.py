"""Parses the spans of entities, whichever tool wrote them, and finds their column in a table."""

import ast
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kjbert.data.annotations.offsets import Span, fits
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.lookup import column_error, find_column
from kjbert.data.tables.labels.parser import BadLabel, clean
from kjbert.data.tables.table import Cell, Row, Table, cell_text

SPAN_NAMES = ("spans", "entities", "label", "labels", "ents", "annotations")
# The keys that an object may have for each part of a span, the likeliest first.
_KEYS = {
    "start": "start startoffset startchar charstart startidx startindex startpos startposition "
    "begin beginoffset from offset",
    "end": "end endoffset endchar charend endidx endindex endpos endposition stop to",
    "length": "length len",
    "range": "offsets offset span position range",
    "label": "label labels type entitytype entitygroup tag category class entity name",
    "quote": "text",
    "mention": "word mention surface entity name span",  # the span's text, or something else
}
_INTEGER = re.compile(r"-?\d{1,12}(\.0)?")
_NESTED = re.compile(r"\s*(\[\s*[\[({]|\{)")


def parse_spans(cell: Cell, text: str = "") -> list[Span]:
    """Return the spans in a cell, or raise `BadLabel`. `text` helps to tell a label from a quote.

    A span is a list of two offsets, a label and perhaps its own text, in any order; or an object
    with such keys; or a pair of offsets under the keys of its label and perhaps its text.
    """
    try:
        value = _decode(f"[{','.join(cell)}]" if isinstance(cell, tuple) else cell or "[]")
        return list(_spans_in(value, text))
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError):
        raise BadLabel(
            'the spans cannot be read. Write each as [0, 5, "NAME"] or as '
            '{"start": 0, "end": 5, "label": "NAME"}'
        ) from None


def _decode(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        return ast.literal_eval(cell.strip() or "[]")  # as pandas writes a list to CSV


def _spans_in(value: Any, text: str, keys: tuple[str, ...] = ()) -> Iterator[Span]:
    """Walk down to the spans. `keys` are those of the objects on the way."""
    if isinstance(value, dict):
        roles = _roles(tuple(value))
        if "start" in roles or ("range" in roles and "label" in roles):
            yield from _spans_of_object(
                {role: value[key] for role, key in roles.items()}, text, keys
            )
        elif isinstance(value.get("value"), dict):  # a result of Label Studio
            yield from _spans_in(value["value"], text)
        else:
            for key, inner in value.items():
                yield from _spans_in(inner, text, (*keys, str(key)))
    elif not isinstance(value, list | tuple):
        raise TypeError(value)
    elif all(isinstance(item, list | tuple | dict) for item in value):
        for item in value:
            yield from _spans_in(item, text, keys)
    else:
        yield _span_of_list(value, text, keys)


@functools.lru_cache(256)
def _roles(keys: tuple[str, ...]) -> dict[str, str]:
    """Return which of `keys` holds each part of a span."""
    unused, roles = {names.name_key(str(key)): key for key in keys}, {}
    for role, usual in _KEYS.items():
        if role == "start" and unused.keys().isdisjoint(
            f"{_KEYS['end']} {_KEYS['length']}".split()
        ):
            continue
        if name := next((name for name in usual.split() if name in unused), None):
            roles[role] = unused.pop(name)
    return roles


def _spans_of_object(parts: dict[str, Any], text: str, keys: Sequence[str]) -> Iterator[Span]:
    if "start" not in parts:
        start, end = map(_integer, parts["range"])
    else:
        start = _integer(parts["start"])
        end = _integer(parts["end"]) if "end" in parts else start + _integer(parts["length"])
    quote, mention = parts.get("quote"), parts.get("mention")
    if quote is None and isinstance(mention, str) and mention in text:
        quote = mention
    labels = parts.get("label", keys[:1])
    if not labels and labels != 0:
        raise ValueError(parts)
    for label in labels if isinstance(labels, list | tuple) else [labels]:
        yield Span(start, end, _label(label), str(quote) if quote else None)


def _span_of_list(items: Sequence[Any], text: str, keys: Sequence[str]) -> Span:
    items = [
        part for item in items for part in (item if isinstance(item, list | tuple) else [item])
    ]
    is_offset = [bool(_INTEGER.fullmatch(str(item))) for item in items]
    at = list(itertools.pairwise(is_offset)).index((True, True))
    strings = [*items[:at], *items[at + 2 :]] or list(keys)
    if not 1 <= len(strings) <= 2:
        raise ValueError(items)
    label, quote = strings[0], str(strings[1]) if len(strings) == 2 else None
    if quote is not None and quote not in text and str(label) in text:
        label, quote = quote, str(label)
    return Span(_integer(items[at]), _integer(items[at + 1]), _label(label), quote)


def _integer(value: Any) -> int:
    return int(str(value).removesuffix(".0"))


def _label(value: Any) -> str:
    if not isinstance(value, str | int) or not (label := clean(str(value))):
        raise ValueError(value)
    return label


def sampled_spans(table: Table, column: int) -> Iterator[tuple[Sequence[Cell], list[Span]]]:
    """Yield the cells and the spans of each sampled row that has readable spans in `column`."""
    for cells in table.sample:
        with contextlib.suppress(BadLabel):
            if spans := parse_spans(cells[column]):
                yield cells, spans


def find_span_column(table: Table, label_column: str | None) -> int | None:
    """Return the column that holds spans: the one named, or else the one that shows it."""
    if label_column:
        named = find_column(table, label_column)
        return named if named is not None and _has_spans(table, named) else None
    columns = [i for i in range(len(table.columns)) if _has_spans(table, i)]
    keys = [names.name_key(table.columns[i].rpartition(".")[2]) for i in columns]
    if usual := next((name for name in SPAN_NAMES if name in keys), None):
        return columns[keys.index(usual)]
    columns = [i for i in columns if text_columns_of(table, i)]
    if len(columns) > 1:
        choices = [[i] for i in columns]
        raise column_error(table, "has several columns of spans", "label_column", choices)
    return next(iter(columns), None)


def _has_spans(table: Table, column: int) -> bool:
    filled = (
        cell for cells in table.sample if (cell := cells[column]) and cell not in ("[]", "{}")
    )
    starts = (
        cell if isinstance(cell, str) else f"[{cell[0]}" for cell in itertools.islice(filled, 5)
    )
    return any(map(_NESTED.match, starts)) and any(sampled_spans(table, column))


def text_columns_of(table: Table, column: int) -> list[int]:
    """Return the columns whose texts the spans in `column` could be about."""
    rows = list(itertools.islice(sampled_spans(table, column), 50))

    def could_hold(cell: Cell, spans: Sequence[Span]) -> bool:
        if not isinstance(cell, str):
            return False
        size = len(cell.encode(errors="replace")) + cell.count("\n") + 1
        return all(
            s.end <= size and (not s.quote or s.quote in cell or s.label in cell) for s in spans
        )

    def share(i: int) -> float:
        return sum(could_hold(cells[i], spans) for cells, spans in rows) / max(len(rows), 1)

    return [i for i in range(len(table.columns)) if i != column and share(i) > 0.5]


def find_span_parts(table: Table) -> dict[str, int] | None:
    """Return the columns of a span's start, end, label and text, if each has one of its own.

    The cells are lists for a row's spans, or else each row has one span.
    """
    inner = [name.rpartition(".")[2] for name in table.columns]
    roles = _roles(tuple(inner))
    if not {"start", "end", "label"} <= roles.keys():
        return None
    prefix = table.columns[inner.index(roles["start"])].removesuffix(roles["start"])
    roles = _roles(tuple(c.removeprefix(prefix) for c in table.columns if c.startswith(prefix)))
    if not {"start", "end", "label"} <= roles.keys():
        return None
    parts = {key: table.columns.index(prefix + roles[key]) for key in ("start", "end", "label")}
    rows = [(cells, _gathered(cells, parts)) for cells in table.sample[:50]]
    for text in range(len(table.columns)):
        checks = []
        for cells, objects in rows:
            with contextlib.suppress(BadLabel):
                checks += [fits(cell_text(cells[text]), span) for span in parse_spans(objects)]
        if sum(checks) > 0.8 * len(checks):
            return parts | {"text": text}
    return None


def gather_spans(table: Table, parts: dict[str, int]) -> None:
    """Reshape `table` into a text and its spans in each row, joining rows of the same text."""

    def gathered(rows: Iterator[Row]) -> Iterator[Row]:
        for _, group in itertools.groupby(rows, lambda r: r.problem or r.cells[parts["text"]]):
            same = list(group)
            if same[0].problem:
                yield from same
            else:
                spans = tuple(span for row in same for span in _gathered(row.cells, parts))
                yield Row(same[0].number, [same[0].cells[parts["text"]], spans])

    table.columns, table.rows = (table.columns[parts["text"]], "spans"), gathered(table.rows)
    table.take_sample()


def _gathered(cells: Sequence[Cell], parts: dict[str, int]) -> tuple[str, ...]:
    keys = ("start", "end", "label")
    lists = (c if isinstance(c := cells[parts[key]], tuple) else [c] for key in keys)
    spans = filter(any, itertools.zip_longest(*lists))
    return tuple(json.dumps(dict(zip(keys, span, strict=True))) for span in spans)
