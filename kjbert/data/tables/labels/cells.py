"""Parses lists, 0/1 marks and numbers in cells, however they were typed or printed."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from kjbert.data.tables.table import Cell

_YES = re.compile(r"1(?:\.0*)?|true|yes|x", re.IGNORECASE)
_NO = re.compile(r"(?:0(?:\.0*)?|false|no)?", re.IGNORECASE)
_SHARE = re.compile(r"0?\.\d+|-1(?:\.0*)?")  # not a valid mark, but typical of a vector
_ITEM = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?(?![\d.])|(?i:true|false)"""
_ITEMS = re.compile(rf"\s*(?:(?:{_ITEM})(?:[\s,]+(?:{_ITEM}))*,?\s*)?")
# As Python, NumPy, PyTorch, PostgreSQL and Label Studio print a list.
_BRACKETED = re.compile(
    r'(?:\w+\(|\{"choices":\s*)?[\[({](.*?)[\])}](?:, dtype=[\w.]+)?[)}]?', re.DOTALL
)
_NUMPY_SCALAR = re.compile(r"np\.(?:\w+\(([^()]*)\)|(True|False)_)")


def parse_mark(item: str) -> bool | None:
    """Return True for a mark such as 1, yes or x, False for 0, no or blank, and else None."""
    item = item.strip()
    return True if _YES.fullmatch(item) else False if _NO.fullmatch(item) else None


def as_list(cell: Cell, loosely: bool) -> tuple[str, ...] | None:
    """Return the items of a list cell or of a list printed into a cell, or else None.

    A class may be named "(none)" or "[spam]", so those forms count as lists only if `loosely`.
    """
    if not isinstance(cell, str):
        return cell
    if not loosely and not cell.startswith(("[", '{"choices"')):
        return None
    if not (match := _BRACKETED.fullmatch(_NUMPY_SCALAR.sub(r"\1\2", cell).strip())):
        return None
    if _ITEMS.fullmatch(match[1]):
        return tuple(map(_unquoted, re.findall(_ITEM, match[1])))
    if loosely and not re.search(r"[\[\](){}]", match[1]):
        return tuple(item.strip().strip('"') for item in match[1].split(","))
    return None


def _unquoted(item: str) -> str:
    if item[0] not in "\"'" or "\\" not in item:
        return item[1:-1] if item[0] in "\"'" else item
    try:
        text = json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    except (ValueError, SyntaxError):
        return item[1:-1]
    return text.encode(errors="replace").decode()  # an escape may be half a character


def are_loose_lists(cells: Iterable[Cell]) -> bool:
    """Return whether every cell of a column is in brackets, and some cell has several items."""
    longest = 0
    for cell in cells:
        if isinstance(cell, str) and cell.strip():
            if (items := as_list(cell, loosely=True)) is None:
                return False
            longest = max(longest, len(items))
    return longest > 1


def split_cell(cell: Cell, separator: str | None, loosely: bool) -> tuple[str, ...]:
    """Return the non-blank items of a multi-label cell."""
    items = as_list(cell, loosely)
    if items is None and isinstance(cell, str):
        items = tuple(cell.split(separator)) if separator else (cell,)
    return tuple(item for item in items or () if item.strip())


def as_marks(items: tuple[str, ...]) -> tuple[str, ...]:
    """Split marks that are run together, as in 0110. Other items are returned unchanged."""
    return tuple(items[0]) if len(items) == 1 and re.fullmatch("[01]+", items[0]) else items


def is_vector(items: tuple[str, ...]) -> bool:
    """Return whether `items` look like a multi-hot vector."""
    return len(items) > 1 and all(parse_mark(i) is not None or _SHARE.fullmatch(i) for i in items)


def vector_width(cells: Iterable[tuple[str, ...]]) -> int:
    """Return the length of a column's multi-hot vectors, or 0 if it holds lists of labels.

    One cell cannot tell: [0, 1] may be two labels or two marks. But vectors have the same length in
    every row, or repeat a value within a row, which lists of labels do not.
    """
    filled = [as_marks(items) for items in set(cells) if items]
    vectors = list(filter(is_vector, filled))
    if len(vectors) <= len(filled) / 2:
        return 0
    width, frequency = max(Counter(map(len, vectors)).items(), key=lambda item: item[::-1])
    return width if frequency == len(filled) or any(len(set(v)) < len(v) for v in vectors) else 0


_POINT = re.compile(r"[-+]?(?:(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_COMMA = re.compile(r"[-+]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+)(?:[eE][-+]?\d+)?")


def number_readings(text: str) -> tuple[float | None, float | None]:
    """Return the values of `text` with a decimal point and with a decimal comma, or None."""
    if len(text) > 60:
        return None, None
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text.strip())
    point = comma = None
    if _POINT.fullmatch(text) and not re.match(r"[-+]?0\d*,", text):
        point = float(text.replace(",", ""))
    if _COMMA.fullmatch(text):
        comma = float(text.replace(".", "").replace(",", "."))
    return point, comma


def is_number(text: str) -> bool:
    """Return whether `text` is a number, with either decimal mark."""
    return number_readings(text) != (None, None)
