"""Cells that hold several labels, or a mark for each, however they were typed or printed."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable

from kjbert.data.tables.table import Cell

_YES = re.compile(r"1(?:\.0*)?|true|yes|x", re.IGNORECASE)
_NO = re.compile(r"(?:0(?:\.0*)?|false|no)?", re.IGNORECASE)
_SHARE = re.compile(r"0?\.\d+|-1(?:\.0*)?")  # no mark, but it shows a vector all the same
_ITEM = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?(?![\d.])|(?i:true|false)"""
_ITEMS = re.compile(rf"\s*(?:(?:{_ITEM})(?:[\s,]+(?:{_ITEM}))*,?\s*)?")
# As Python, NumPy, PyTorch, PostgreSQL and Label Studio print a list.
_BRACKETED = re.compile(
    r'(?:\w+\(|\{"choices":\s*)?[\[({](.*?)[\])}](?:, dtype=[\w.]+)?[)}]?', re.DOTALL
)
_NUMPY_SCALAR = re.compile(r"np\.(?:\w+\(([^()]*)\)|(True|False)_)")


def marked(item: str) -> bool | None:
    """None for what is no mark."""
    item = item.strip()
    return True if _YES.fullmatch(item) else False if _NO.fullmatch(item) else None


def as_list(cell: Cell, loosely: bool) -> tuple[str, ...] | None:
    """A real list, or one that was printed into a cell.

    A class may be named "(none)" or "[spam]", so those forms are lists only `loosely`.
    """
    if not isinstance(cell, str):
        return cell
    if not loosely and not cell.startswith(("[", '{"choices"')):
        return None
    if not (found := _BRACKETED.fullmatch(_NUMPY_SCALAR.sub(r"\1\2", cell).strip())):
        return None
    if _ITEMS.fullmatch(found[1]):
        return tuple(map(_unquoted, re.findall(_ITEM, found[1])))
    if loosely and not re.search(r"[\[\](){}]", found[1]):
        return tuple(item.strip().strip('"') for item in found[1].split(","))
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
    """Whether all of a column is in brackets, and some cell has several items."""
    longest = 0
    for cell in cells:
        if isinstance(cell, str) and cell.strip():
            if (items := as_list(cell, loosely=True)) is None:
                return False
            longest = max(longest, len(items))
    return longest > 1


def split_cell(cell: Cell, separator: str | None, loosely: bool) -> tuple[str, ...]:
    """The items of a multi-label cell."""
    items = as_list(cell, loosely)
    if items is None and isinstance(cell, str):
        items = tuple(cell.split(separator)) if separator else (cell,)
    return tuple(item for item in items or () if item.strip())


def as_marks(items: tuple[str, ...]) -> tuple[str, ...]:
    """Marks may also be run together, as in 0110."""
    return tuple(items[0]) if len(items) == 1 and re.fullmatch("[01]+", items[0]) else items


def is_vector(items: tuple[str, ...]) -> bool:
    return len(items) > 1 and all(marked(i) is not None or _SHARE.fullmatch(i) for i in items)


def vector_width(cells: Iterable[tuple[str, ...]]) -> int:
    """The number of marks in a cell, or 0 if the column lists labels.

    One cell cannot tell: [0, 1] may be two labels or two marks. Marks are as many in every row,
    or come twice in a row, which labels do not.
    """
    filled = [as_marks(items) for items in set(cells) if items]
    vectors = list(filter(is_vector, filled))
    if len(vectors) <= len(filled) / 2:
        return 0
    width, most = max(Counter(map(len, vectors)).items(), key=lambda item: item[::-1])
    return width if most == len(filled) or any(len(set(v)) < len(v) for v in vectors) else 0
