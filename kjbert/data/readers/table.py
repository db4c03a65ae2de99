"""Tables of text. The first labelled split defines the task: its columns, problem and classes."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from kjbert import tasks
from kjbert.config.settings import DataSettings
from kjbert.data.readers.reader import Reader, Request, Source, Split
from kjbert.data.tables import labels as labelling
from kjbert.data.tables.columns import ColumnFlags, choose_columns
from kjbert.data.tables.sources import STANDARD_STREAM, open_table
from kjbert.data.tables.table import Table
from kjbert.data.tables.whole_table import WholeTable, joined_rows
from kjbert.data.tfrecord import expand_paths
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.tasks import SingleLabel, Task
from kjbert.wording import count

log = logging.getLogger(__name__)


class Tables(NamedTuple):
    """Those of one split. Each opener takes the names that its header may hold."""

    name: str
    openers: Sequence[Callable[[Sequence[str | None]], AbstractContextManager[Table]]]
    label_order: tuple[str, ...] = ()  # where the source states its classes


class TableReader(Reader):
    reads = "a table"
    unused_flags = ("tfds_data_dir", "input_meta_data_path", "data_dir")
    follows_head, own_rows = False, True

    def __init__(self, request: Request) -> None:
        self._settings = settings = request.settings
        self.tokenizer, self._task = request.tokenizer(), request.inherited
        if self._task:
            self._task.check_problem(settings.problem_type, "the model, which was trained as")
            self._task = self._task.with_separator(settings.label_separator)
        given = [getattr(settings, f"{key}_dataset_path") for key in ("train", "eval", "test")]
        if given.count(STANDARD_STREAM) > 1:
            raise InputError(
                "Standard input (-) can be read once. Give files for the other splits."
            )
        share = settings.validation_fraction
        if settings.eval_dataset_path and share not in (0, DataSettings.validation_fraction):
            raise InputError(
                "--validation_fraction has no effect when --eval_dataset_path is given. "
                "Leave one out."
            )
        self.held_out_share = 0 if self._has("eval") else share
        self.needs_training_rows = self._task is None

    def task(self) -> Task:
        if self._task is None:
            raise InputError(
                "The model records no labels, and no labelled rows were given. Give "
                "--train_dataset_path or --eval_dataset_path."
            )
        length, truncation = self.tokenizer.max_seq_length, self.tokenizer.truncation
        return dataclasses.replace(self._task, max_seq_length=length, truncation=truncation)

    def find(self, key: str) -> Source | None:
        return functools.partial(self._read, key, self._tables(key)) if self._has(key) else None

    def _has(self, key: str) -> bool:
        return bool(getattr(self._settings, f"{key}_dataset_path"))

    def _tables(self, key: str) -> Tables:
        flag = f"{key}_dataset_path"
        pattern = getattr(self._settings, flag)
        is_piped = pattern == STANDARD_STREAM
        files = [pattern] if is_piped else expand_paths(pattern, flag)
        encoding = self._settings.encoding
        openers = [functools.partial(open_table, file, encoding=encoding) for file in files]
        return Tables("standard input" if is_piped else pattern, openers)

    def _read(self, key: str, tables: Tables, labelled: bool) -> Split:
        known = self.task() if key == "test" else self._task
        labelled = labelled or known is None
        parts, task = self._read_whole(tables, known, labelled)
        if not any(part.texts or part.checker.bad for part in parts):
            raise InputError(f"{tables.name} has a header but no rows. Add a row for each example.")
        task = known or self._with_problem(tables, task, parts)
        labels = [label for part in parts if labelled for label in part.parse_labels(task)]
        for part in parts:
            size, described = count(len(part.texts), "row"), part.columns.describe(part.table)
            log.info("Read %s from %s: %s.", size, part.table.name, described)
            part.checker.report()
        findings = [Finding("guessed_column", g) for part in parts for g in part.columns.guesses]
        for finding in findings:
            log.warning("%s", finding.message)
        rows = joined_rows(parts)
        texts = rows.texts
        if not texts:
            raise InputError(f"Every row of {tables.name} is bad. Correct the rows named above.")
        if not any(text.strip() for row in texts for text in row):
            raise InputError(f"Every text of {tables.name} is empty. Check --text_columns.")
        if not labelled:
            return Split(tables.name, None, rows, findings=findings)
        if known is None:
            classes = labelling.class_names(tables.name, set(labels), task)
            if classes and set(classes) <= set(tables.label_order):
                classes = tables.label_order
            self._task = task = dataclasses.replace(task, labels=classes)
        labelling.check_matrix_size(tables.name, len(texts), task)
        return Split(tables.name, task.label_array(labels), rows, findings=findings)

    def _read_whole(
        self, tables: Tables, task: Task | None, labelled: bool
    ) -> tuple[list[WholeTable], Task]:
        """Without `task`, the first table's columns are looked for in the others."""
        settings, parts = self._settings, []
        label_column = settings.label_column if labelled else None
        flags = ColumnFlags(settings.text_columns, label_column, settings.id_column)
        for opener in tables.openers:
            with opener([*flags.expected(task), settings.label_column]) as table:
                columns = choose_columns(table, flags, task, needs_label=labelled)
                if not labelled:
                    columns = dataclasses.replace(columns, label=None)
                parts.append(WholeTable(table, columns, settings.skip_bad_rows))
            task = task or SingleLabel(**columns.task_fields(table))
        assert task is not None
        return parts, task

    def _with_problem(self, tables: Tables, task: Task, parts: list[WholeTable]) -> Task:
        counts = Counter(cell for part in parts for cell in part.cells)
        stated = tasks.TASKS.get(self._settings.problem_type or "")
        if tables.label_order and not any(isinstance(cell, tuple) for cell in counts):
            stated = stated or SingleLabel
        separator = self._settings.label_separator
        kind, separator = labelling.infer_problem(tables.name, counts, stated, separator)
        return dataclasses.replace(kind(**vars(task)), label_separator=separator)
