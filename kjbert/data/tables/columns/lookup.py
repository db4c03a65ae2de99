"""From the value of a flag to a table's columns, and back."""

import re
import shlex
from collections.abc import Iterable, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.profiles import Profile
from kjbert.data.tables.formats.text_stream import UNDECODED_PROBLEM
from kjbert.data.tables.table import Table, cell_text
from kjbert.errors import InputError
from kjbert.wording import listing


def find_column(table: Table, name: str, *, by_position: bool = True) -> int | None:
    """A column by its name as spelt, then whatever its case and spaces, then by position."""
    for spell in (str.strip, names.name_key):
        found = [i for i, column in enumerate(table.columns) if spell(column) == spell(name)]
        if len(found) > 1:
            raise InputError(
                f"{table.name} has {len(found)} columns named {name!r}. Rename one, or give its "
                f"position ({' or '.join(str(i + 1) for i in found)}) instead of its name."
            )
        if found:
            return found[0]
    if by_position and re.fullmatch(r"\d{1,6}", name.strip()):
        return int(name) - 1 if 1 <= int(name) <= len(table.columns) else None
    return None


def require_column(table: Table, name: str, flag: str) -> int:
    index = find_column(table, name)
    if index is None:
        raise unclear(table, f"has no column {name!r}", flag)
    return index


def find_labels(table: Table, name: str, *, by_position: bool = True) -> dict[int, str]:
    """The column of labels that `name` stands for, or several of marks, each with its label."""
    index = find_column(table, name, by_position=by_position)
    inner = [Profile(table, i) for i, c in enumerate(table.columns) if c.startswith(f"{name}.")]
    if index is not None and not (inner and Profile(table, index).is_list):
        return {index: name}
    if len(inner) > 1 and not all(p.is_marks for p in inner):
        inner = [p for p in inner if p.inner_key in names.INNER_LABEL]
        inner = inner if len(inner) == 1 else []
    if inner or "," not in name:
        return {p.index: p.name.removeprefix(f"{name}.") for p in inner}
    labels = [label.strip() for label in name.split(",")]
    found = {i: label for label in labels if (i := find_column(table, label)) is not None}
    return found if len(found) == len(labels) else {}


def flag_value(table: Table, indexes: Sequence[int]) -> str:
    """Columns by name, or by position where the name would not find them in a comma list."""
    given = ((i, table.columns[i]) for i in indexes)
    return ",".join(
        name if table.columns.count(name) == 1 and "," not in name else str(i + 1)
        for i, name in given
    )


def as_flags(table: Table, flag: str, readings: Iterable[Sequence[int]]) -> str:
    return " or ".join(f"--{flag}={shlex.quote(flag_value(table, r))}" for r in readings)


def unclear(
    table: Table, what: str, flag: str, readings: Sequence[Sequence[int]] = ()
) -> InputError:
    if table.has_header:
        columns = f"Its columns are {listing(table.columns, most=40)}"
    else:
        first = listing(map(cell_text, table.sample[0])) if table.sample else "empty"
        columns = f"It has no header, and its first row is {first}"
    remedy = as_flags(table, flag, readings[:8]) or f"--{flag} to a name, or to a position from 1"
    message = f"{table.name} {what}. {columns}. Set {remedy}."
    if (bad := table.first_bad) and UNDECODED_PROBLEM in str(bad.problem):  # which may be the cause
        message += f" Also, at {table.place(bad.number)}: {bad.problem}."
    return InputError(message)
