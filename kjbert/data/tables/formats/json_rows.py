"""Reads JSON Lines, and streams JSON arrays of any size."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kjbert.data.tables import limits
from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.nested import rows_within
from kjbert.data.tables.formats.records import Record, table_from_records
from kjbert.data.tables.formats.splits import split_of
from kjbert.data.tables.formats.text_stream import (
    UNDECODED,
    UNDECODED_PROBLEM,
    split_lines,
    undecoded_line,
)
from kjbert.data.tables.table import Hints, JsonLiteral, Table
from kjbert.errors import InputError

log = logging.getLogger(__name__)

_TOO_DEEP = f"the JSON is nested more than {limits.JSON_DEPTH} deep, the limit. Flatten it"
# As in {"data": [{...}]}. SQuAD may state its version first.
_WRAPPER = re.compile(
    r'\s*\{\s*(?:"version"\s*:[^,\[{]*,\s*(?="data"))?"([^"\\]*)"\s*:\s*(?=\[\s*\{)'
)
_SPACE = re.compile(r"(?:\s+|(?://|```)[^\n]*\n|```\Z)*+")  # with comments and Markdown's fences
_TRAILING_COMMA = re.compile(r",\s*(?=[\]}])")
_MAX_TRAILING_COMMAS = 100  # in one value, which is parsed again for each


class _RepeatedKey(Exception):
    """A JSON object has the same key twice."""


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise _RepeatedKey
    return value


# Numbers stay as they are spelt: 1.10 may be a label, and a long id must not be rounded.
_DECODER = json.JSONDecoder(
    parse_int=JsonLiteral,
    parse_float=JsonLiteral,
    parse_constant=lambda word: None if word == "NaN" else word,
    object_pairs_hook=_object_with_unique_keys,
    strict=False,
)


def _without_lead(head: str) -> str:
    """Replace comments and a Markdown fence at the start with blank lines."""
    lead = _SPACE.match(head)
    return "\n" * lead[0].count("\n") + head[lead.end() :] if lead else head


def looks_like_json(head: str) -> bool:
    """Return whether the start of a file looks like a JSON object or array."""
    return re.match(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*[{\["])', _without_lead(head)) is not None


def _decode(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at `start` and its end, allowing trailing commas."""
    for _ in range(_MAX_TRAILING_COMMAS):
        try:
            return _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # From Python 3.13 on, the error is at the comma, and no longer at the bracket.
            comma = text.rfind(",", start, error.pos + 1)
            if (
                comma < 0
                or not (last := _TRAILING_COMMA.match(text, comma))
                or last.end() < error.pos
            ):
                raise
            text = f"{text[:comma]} {text[comma + 1 :]}"
    return _DECODER.raw_decode(text, start)


def read_json(name: str, head: str, rest: Iterable[str], hints: Hints) -> Table:
    """Return the table in a JSON file, given its first block of text and the later blocks."""
    head = _without_lead(head)
    blocks = itertools.chain([head], rest)
    # The first list is read as it comes, unless its key shows that the rows are in a later one.
    wrapper = _WRAPPER.match(head)
    if wrapper and (
        split_of(wrapper[1]) not in (None, hints.split) or names.name_key(wrapper[1]) in names.LABEL
    ):
        wrapper = None
    if _has_a_value_a_line(head):
        records = _line_records(split_lines(name, blocks))
    else:
        records = _Document(name, blocks).records(wrapper)
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and (rows := rows_within(name, first[0][1], hints)):
        return table_from_records(name, _inner_records(rows, first[0]), "row")
    return table_from_records(name, itertools.chain(first, records), "line")


def _has_a_value_a_line(head: str) -> bool:
    lines = [line for line in map(str.strip, head.split("\n", 50)[:50]) if line]
    if len(lines) < 2:
        return bool(lines) and lines[0][0] == "{" and not _WRAPPER.match(head)
    if lines[0][0] == "[":
        return lines[0][-1] == "]" and lines[1][0] == "["
    if lines[0][0] == "{":
        return (lines[1][0] == "{" and not lines[0].endswith("[")) or lines[0][-1] == "}"
    return True


def _depth_problem(text: str, value: Any) -> str | None:
    if text.count("[") + text.count("{") <= limits.JSON_DEPTH:
        return None
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    return _TOO_DEEP if any(isinstance(item, dict | list) for item in level) else None


def _record(number: int, text: str, value: Any) -> Record:
    if problem := _depth_problem(text, value):
        return number, None, problem
    if line := undecoded_line(text):  # the value stays, since it may hold many sound rows
        return number + line - 1, value, UNDECODED_PROBLEM
    return number, value, None


def _inner_records(rows: Iterable[Any], outer: Record) -> Iterator[Record]:
    """Number the `rows` within one value. A damaged byte in it spoils only its own row."""
    line, _, problem = outer
    for number, row in enumerate(rows, 1):
        is_damaged = problem and UNDECODED.search(json.dumps(row, ensure_ascii=False))
        yield number, row, f"from line {line} on, {problem}" if is_damaged else None


def _line_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        line = line.strip().lstrip("\ufeff")  # concatenated files keep byte-order marks
        if not line or line.startswith(("//", "```")):
            continue
        try:
            value, end = _decode(line, 0)
            if line[end:].strip() not in ("", ","):
                raise json.JSONDecodeError("Extra data", line, end)
            yield _record(number, line, value)
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            yield number, None, f"this is not valid JSON ({reason}). Correct the line"
        except RecursionError:
            yield number, None, _TOO_DEEP
        except _RepeatedKey:
            yield number, None, "an object has the same key twice. Keep one"


class _Document:
    """Streams the values of a JSON array, or of objects that span several lines.

    A syntax error ends the reading, since nothing shows where the next row starts. ijson is not
    used: it refuses NaN, raw tabs and trailing commas, respells numbers, and gives no line numbers.
    """

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self._name, self._blocks = name, filter(None, blocks)
        self._text, self._at, self._line = next(self._blocks, ""), 0, 1

    def records(self, wrapper: re.Match[str] | None) -> Iterator[Record]:
        if wrapper:
            self._advance(wrapper.end())
        if not self._take("["):
            while self._next_character():
                yield self._value()
                self._take(",")
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._next_character() != "]":
                raise self._error("a comma or the closing ] is missing. Correct the file")
        if wrapper:
            self._skip_other_keys(may_hold_rows=split_of(wrapper[1]) is not None)
        if self._next_character():
            raise self._error("more follows the array. Save one array, or one object a line")

    def _skip_other_keys(self, may_hold_rows: bool) -> None:
        while self._take(",") and self._next_character() != "}":
            key = self._value()[1]
            self._take(":")
            value = self._value()[1]
            if isinstance(value, list) and any(isinstance(item, dict) for item in value):
                if not (may_hold_rows or names.name_key(str(key)) in names.LABEL):
                    raise self._error(f"{key!r} holds more rows. Save all the rows as one array")
                log.info("Of %s, %r is not read here.", self._name, key)
        self._take("}")

    def _error(self, problem: str, line_offset: int = 0) -> InputError:
        return InputError(f"{self._name}, line {self._line + line_offset}: {problem}.")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling what is held keeps a long value from being parsed once for every block.
        parts, size = [self._text[self._at :]], 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size >= len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return size > 0

    def _next_character(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _value(self) -> Record:
        self._next_character()
        while True:
            try:
                value, end = _decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                line_offset = self._text.count("\n", self._at, error.pos)
                may_be_cut = "Unterminated" in error.msg or error.pos > len(self._text) - 20
                if may_be_cut and len(self._text) - self._at > limits.ROW_CHARACTERS:
                    raise limits.long_row(self._name, self._line) from None
                if not (may_be_cut and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    problem = f"this is not valid JSON ({reason}). Correct the file"
                    raise self._error(problem, line_offset) from None
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except _RepeatedKey:
                raise self._error("an object has the same key twice. Keep one") from None
        record = _record(self._line, self._text[self._at : end], value)
        self._advance(end)
        return record
