"""Finds the columns that a flag names, and suggests flags that name given columns."""

import re
import shlex
from collections.abc import Iterable, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.profiles import ColumnProfile
from kjbert.data.tables.formats.text_stream import UNDECODED_PROBLEM
from kjbert.data.tables.table import Table, cell_text
from kjbert.errors import InputError
from kjbert.wording import listing


def find_column(table: Table, name: str, *, by_position: bool = True) -> int | None:
    """Return the index of a column: by exact name, else by `name_key`, else by position from 1."""
    for normalize in (str.strip, names.name_key):
        matches = [
            i for i, column in enumerate(table.columns) if normalize(column) == normalize(name)
        ]
        if len(matches) > 1:
            raise InputError(
                f"{table.name} has {len(matches)} columns named {name!r}. Rename one, or give its "
                f"position ({' or '.join(str(i + 1) for i in matches)}) instead of its name."
            )
        if matches:
            return matches[0]
    if by_position and re.fullmatch(r"\d{1,6}", name.strip()):
        return int(name) - 1 if 1 <= int(name) <= len(table.columns) else None
    return None


def require_column(table: Table, name: str, flag: str) -> int:
    """Return the index of the column that `flag` names, or raise an `InputError`."""
    index = find_column(table, name)
    if index is None:
        raise column_error(table, f"has no column {name!r}", flag)
    return index


def find_labels(table: Table, name: str, *, by_position: bool = True) -> dict[int, str]:
    """Return the label column that `name` means, or its columns of 0 and 1, as {index: label}."""
    index = find_column(table, name, by_position=by_position)
    inner = [
        ColumnProfile(table, i) for i, c in enumerate(table.columns) if c.startswith(f"{name}.")
    ]
    if index is not None and not (inner and ColumnProfile(table, index).is_list):
        return {index: name}
    if len(inner) > 1 and not all(p.is_binary for p in inner):
        inner = [p for p in inner if p.inner_key in names.INNER_LABEL]
        inner = inner if len(inner) == 1 else []
    if inner or "," not in name:
        return {p.index: p.name.removeprefix(f"{name}.") for p in inner}
    labels = [label.strip() for label in name.split(",")]
    found = {i: label for label in labels if (i := find_column(table, label)) is not None}
    return found if len(found) == len(labels) else {}


def flag_value(table: Table, indexes: Sequence[int]) -> str:
    """Return a comma list that selects these columns: by name if possible, else by position."""
    given = ((i, table.columns[i]) for i in indexes)
    return ",".join(
        name if table.columns.count(name) == 1 and "," not in name else str(i + 1)
        for i, name in given
    )


def suggest_flags(table: Table, flag: str, choices: Iterable[Sequence[int]]) -> str:
    """Spell each choice of columns as a flag, as in "--flag=a or --flag=b,c"."""
    return " or ".join(f"--{flag}={shlex.quote(flag_value(table, r))}" for r in choices)


def column_error(
    table: Table, problem: str, flag: str, choices: Sequence[Sequence[int]] = ()
) -> InputError:
    """Return an error that states the `problem`, lists the columns, and suggests `flag`."""
    if table.has_header:
        columns = f"Its columns are {listing(table.columns, most=40)}"
    else:
        first = listing(map(cell_text, table.sample[0])) if table.sample else "empty"
        columns = f"It has no header, and its first row is {first}"
    remedy = (
        suggest_flags(table, flag, choices[:8]) or f"--{flag} to a name, or to a position from 1"
    )
    message = f"{table.name} {problem}. {columns}. Set {remedy}."
    if (bad := table.first_bad) and UNDECODED_PROBLEM in str(bad.problem):  # which may be the cause
        message += f" Also, at {table.place(bad.number)}: {bad.problem}."
    return InputError(message)
