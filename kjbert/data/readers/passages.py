"""Reads the tables of a token-level task: tagging, question answering or masked words."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

from kjbert.config.settings import DataSettings
from kjbert.data.annotations import AnnotationFormat
from kjbert.data.annotations.format import BadPart
from kjbert.data.readers.reader import Split
from kjbert.data.rows import TextRows
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.table import Table, cell_text
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.tokens import object_array
from kjbert.wording import count

log = logging.getLogger(__name__)

_PREVIEWED = 5  # entities, tags or answers in the log, where a user can spot a misreading


def read_passages(
    kind: type[AnnotationFormat],
    name: str,
    tables: Iterable[Table],
    settings: DataSettings,
    task: Task | None,
    labelled: bool,
    tokens: tuple[str, ...],
) -> tuple[Split, Task]:
    """Return the rows of `tables` as a split, and its task, which is inferred if `task` is None.

    `tokens` is the model's vocabulary.
    """
    flags = ColumnFlags.of(settings, labelled)
    read, fields = list[tuple[Any, ...]](), dict[str, Any]()
    for table in filter(lambda table: table.sample or table.first_bad, tables):
        form = kind(table, flags, task, labelled, settings.skip_bad_rows)
        columns, before, refused = form.columns, len(read), 0
        for row in table.rows:
            if labelled and not (row.problem or columns.is_labelled(row.cells)):
                refused += 1
            elif (texts := form.texts(row)) is not None:
                try:
                    passage = form.passage(row, texts, labelled)
                except BadLabel as problem:
                    number = problem.number if isinstance(problem, BadPart) else row.number
                    form.reject(number, str(problem))
                    continue
                id_ = "" if columns.id is None else cell_text(row.cells[columns.id])
                read.append((passage, texts, *table.origin(row.number), id_))
        size = count(len(read) - before, "row")
        log.info("Read %s from %s: %s.", size, table.name, columns.describe(table))
        if refused:
            log.warning("%s: left out %s that was not accepted.", table.name, count(refused, "row"))
        form.report()
        if flags.offset_unit and task is None and not form.has_offsets:
            raise InputError(
                f"--offset_unit has no effect on {table.name}, which has no spans. Leave it out."
            )
        fields = fields or columns.task_fields(table)
    if not any(text.strip() for _, texts, *_ in read for text in texts):
        raise InputError(f"No row of {name} has a text that can be used. Check the file.")
    passages, *columns_read = map(list, zip(*read, strict=True))
    if task is None:
        task = kind.kind.of_data(passages, tokens, **fields)
        kind.check_task(name, task, is_confirmed=bool(settings.problem_type or settings.legacy))
    given = {flag: value for flag, value in settings.task_flags.items() if flag in task.flag_names}
    task = task.with_flags(name, passages if labelled else (), given)
    if labelled and (first := list(itertools.islice(kind.preview(passages, task), _PREVIEWED))):
        log.info("The first annotations of %s, as read: %s.", name, "; ".join(first))
    return Split(name, object_array(passages), TextRows(*columns_read)), task
