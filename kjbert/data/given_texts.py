"""Checks the texts that a caller of the Python API passes."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from kjbert.errors import InputError

_KINDS = {1: "a string", 2: "a pair of strings", None: "a string or a pair of strings"}


def text_rows(texts: Any, wanted: int | None, function: str) -> list[tuple[str, ...]]:
    """A tuple for each item, of `wanted` texts; of one or two where that is None."""
    if isinstance(texts, str | bytes):
        raise InputError(f"{function} takes a list of texts. For one text, pass [text].")
    # Looping over a dict or a data frame would give its keys.
    if not _is_ordered(texts) or hasattr(texts, "columns"):
        raise InputError(
            f"{function} takes a list of texts or of pairs, not a {type(texts).__name__}. "
            "From a table, pass its column of text."
        )
    rows = []
    for index, item in enumerate(texts):
        row = tuple(item) if _is_ordered(item) and not isinstance(item, str) else (item,)
        fits = len(row) in ((wanted,) if wanted else (1, 2))
        if not (fits and all(isinstance(text, str) for text in row)):
            raise InputError(
                f"Item {index} is {repr(item)[:60]}, but this model takes {_KINDS[wanted]}."
            )
        rows.append(row)
    return rows


def _is_ordered(items: object) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, Mapping | Set)
