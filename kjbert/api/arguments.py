"""Checks the arguments of the Python API, and turns them into settings, tables and texts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kjbert.config.parse import settings_from_values
from kjbert.config.settings import DataSettings, DataSource
from kjbert.data.checks.given_texts import text_rows
from kjbert.data.tables.formats.in_memory import in_memory_table, is_table, table_texts
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing

GivenPath = str | os.PathLike[str]


def data_settings(flags: Mapping[str, Any]) -> DataSettings:
    """Parse keywords that are flags about data, as the command line would."""
    return settings_from_values({**flags, "mode": "eval"}, complete=False).data


def data_source(keyword: str, data: Any) -> DataSource:
    """Return `data` as a path, or as a table that messages call by its `keyword`."""
    is_path = isinstance(data, str | os.PathLike)
    return os.path.expanduser(data) if is_path else in_memory_table(keyword, data)


def check_keywords(function: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a `given` keyword that is not `known`."""
    for name in set(given) - set(known):
        takes = listing(known, quote=False, most=len(known))
        raise InputError(f"{function} has no keyword {name} for this model. It takes {takes}.")


def rows_of_texts(texts: Any, task: Task, function: str) -> list[tuple[str, ...]]:
    """Return each row's texts, from a table or from a list of texts or pairs."""
    if is_table(texts):
        return table_texts(texts, task)
    return text_rows(texts, task, function)
