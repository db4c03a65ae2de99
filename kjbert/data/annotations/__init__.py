"""Reads the annotations of token-level tasks. Each task has a `FORM` in the file of its name."""

import pkgutil

from kjbert.data.annotations.format import AnnotationFormat
from kjbert.data.tables.columns.choice import ColumnFlags, choose_columns
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Table
from kjbert.tasks import TASKS, Task

FORMS: dict[str, type[AnnotationFormat]] = {
    name: pkgutil.resolve_name(f"{__name__}.{name}:FORM")
    for name, task in TASKS.items()
    if task.per_token
}


def line_is(problem_type: str | None) -> str | None:
    """Return what a task expects on a line of plain text, for `Hints.line_is`."""
    return FORMS[problem_type].line_is if problem_type in FORMS else problem_type and "row"


def form_of(
    table: Table, flags: ColumnFlags, problem_type: str | None
) -> type[AnnotationFormat] | None:
    """Return the format of a token-level task that `table` has, or None for one label in a row."""
    if problem_type:
        return FORMS.get(problem_type)
    return next((form for form in FORMS.values() if form.fits(table, flags)), None)


def rows_to_predict(
    table: Table, flags: ColumnFlags, task: Task, skip_bad_rows: bool | None
) -> RowChecker:
    """Choose the columns of a table to predict on, and return the extractor of its texts."""
    if form := FORMS.get(task.problem_type):
        return form(table, flags, task, False, skip_bad_rows)
    return RowChecker(table, choose_columns(table, flags, task, needs_label=False), skip_bad_rows)
