"""Checks the texts that a caller of the Python API passes."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from kjbert.data.annotations import line_is
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.tagged_text import Words

_KINDS = {1: "a string", 2: "a pair of strings", None: "a string or a pair of strings"}


def text_rows(texts: Any, task: Task | None, function: str) -> list[tuple[str, ...]]:
    """Return each item of `texts` as a tuple of the strings that `task` takes, or raise."""
    num_texts = task.num_texts if task else None
    takes_words = task is not None and line_is(task.problem_type) == "word"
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
        row = (item,) if isinstance(item, str) or not _is_ordered(item) else tuple(item)
        fits = takes_words or len(row) in ((num_texts,) if num_texts else (1, 2))
        if not (fits and all(isinstance(text, str) for text in row)):
            kind = "a string or a list of words" if takes_words else _KINDS[num_texts]
            raise InputError(f"Item {index} is {repr(item)[:60]}, but this model takes {kind}.")
        rows.append((Words(row),) if takes_words and not isinstance(item, str) else row)
    return rows


def _is_ordered(items: object) -> bool:
    is_list = isinstance(items, Iterable) and getattr(items, "ndim", 1) > 0
    return is_list and not isinstance(items, Mapping | Set)
