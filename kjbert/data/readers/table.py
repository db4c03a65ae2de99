"""Reads tables of text. The first labelled split defines the columns, problem type and classes."""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kjbert import tasks
from kjbert.config.settings import DataSettings
from kjbert.data.annotations import AnnotationFormat, form_of, line_is
from kjbert.data.readers.passages import read_passages
from kjbert.data.readers.reader import Reader, ReadRequest, Source, Split
from kjbert.data.rows import TextRows
from kjbert.data.search.beir import is_beir
from kjbert.data.search.columns import HEADER_NAMES
from kjbert.data.search.reader import SearchReader
from kjbert.data.tables.columns.choice import ColumnFlags, choose_columns
from kjbert.data.tables.formats.folders import find_tables
from kjbert.data.tables.formats.sources import STANDARD_STREAM
from kjbert.data.tables.formats.workbook import NO_WORKBOOK
from kjbert.data.tables.labels import parser as labelling
from kjbert.data.tables.labels.problems import infer_problem
from kjbert.data.tables.rows import LoadedTable, concatenate_rows
from kjbert.data.tables.table import Cell, Hints, Table
from kjbert.data.to_label import new_rows
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.tasks import MultiLabel, PooledTask, SingleLabel, Task
from kjbert.wording import count

log = logging.getLogger(__name__)

_KEYS = ("train", "eval", "test")


class Tables(NamedTuple):
    """The tables of one split: their name in messages, and a function that opens them."""

    name: str
    open: Callable[[Hints], Iterable[Table]]
    label_order: tuple[str, ...] = ()  # where the source states its classes


class TableReader(Reader):
    """Reads a user's own tables, for any task."""

    reads = "a table"
    unused_flags = ("tfds_data_dir", "input_meta_data_path", "data_dir")
    follows_head, reads_user_rows = False, True

    def __init__(self, request: ReadRequest) -> None:
        self._settings = settings = request.settings
        self.tokenizer, self._task = request.tokenizer(), request.inherited
        self._positions = request.architecture.max_position_embeddings
        self._search = SearchReader(request)
        if self._task and not _searches(settings.problem_type):  # Any model can embed.
            self._task.check_problem(settings.problem_type, "the model, which was trained as")
            self._task = self._task.with_separator(settings.label_separator)
        given = [getattr(settings, f"{key}_dataset_path") for key in _KEYS]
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
        self.needs_training_rows = self._infers_task = self._task is None
        self._classes: tuple[str, ...] = ()  # the training file's names for its class numbers
        # The splits that may still turn out to be a workbook, or one that is.
        self._may_have_sheets = {key for key, path in zip(_KEYS, given, strict=True) if path}

    def task(self) -> Task:
        if self._task is None:
            raise InputError(
                "The model records no labels, and no labelled rows were given. Give "
                "--train_dataset_path or --eval_dataset_path."
            )
        length, truncation = self.tokenizer.max_seq_length, self.tokenizer.truncation
        return dataclasses.replace(self._task, max_seq_length=length, truncation=truncation)

    def adopt(self, task: Task) -> None:
        self._task = task

    def find(self, key: str) -> Source | None:
        return functools.partial(self._read, key, self._tables(key)) if self._has(key) else None

    def _has(self, key: str) -> bool:
        return bool(getattr(self._settings, f"{key}_dataset_path"))

    def _tables(self, key: str) -> Tables:
        flag = f"{key}_dataset_path"
        source = getattr(self._settings, flag)
        name = "standard input" if source == STANDARD_STREAM else str(source)
        return Tables(name, find_tables(source, flag))

    def _read(self, key: str, tables: Tables, labelled: bool) -> Split:
        known = self.task() if key == "test" else self._task
        labelled = labelled or known is None
        settings, search = self._settings, self._search
        if key != "test" and is_beir(folder := getattr(settings, f"{key}_dataset_path")):
            self._adopt_search(search.task_of_folder(folder, known))
            return search.read_folder(key, folder)
        flags = ColumnFlags.of(settings, labelled)
        expected, names = [*flags.expected(known), settings.label_column], known and known.labels
        problem = known.problem_type if known else settings.problem_type
        expected += HEADER_NAMES if _searches(settings.problem_type or problem) else ()
        needs_label = labelled and line_is(problem) != "text"
        hints = Hints(expected, names or (), needs_label, key, settings.encoding, settings.sheet)
        hints = dataclasses.replace(hints, line_is=line_is(problem), legacy=settings.legacy)
        opened = self._opened(key, tables, hints)
        peeked = next(opened)
        opened = itertools.chain([peeked], opened)
        if key != "test" and (search_task := search.task_of_table(peeked, known)):
            self._adopt_search(search_task)
            return search.read_tables(tables.name, opened)
        if form := form_of(peeked, flags, problem):
            return self._read_passages(form, tables.name, opened, labelled)
        parts, task = self._load_tables(tables.name, opened, flags, expected, known, labelled)
        if known is None and (first := parts[0]).columns.label is not None:
            self._classes = first.table.classes.get(first.table.columns[first.columns.label], ())
        order = tables.label_order or self._classes
        task = known or self._with_problem(tables.name, task, parts, bool(order))
        assert isinstance(task, PooledTask)
        unlabelled = TextRows()
        if key == "train" and not task.several_labels:  # There, a blank means that none applies.
            unlabelled = _without_labels(tables.name, parts)
        labels = [label for part in parts if labelled for label in part.parse_labels(task)]
        for part in parts:
            size, described = count(len(part.texts), "row"), part.columns.describe(part.table)
            log.info("Read %s from %s: %s.", size, part.table.name, described)
            part.checker.report()
        findings = [Finding("guessed_column", g) for part in parts for g in part.columns.guesses]
        for finding in findings:
            log.warning("%s", finding.message)
        rows = concatenate_rows(parts)
        texts = rows.texts
        if not texts:
            raise InputError(f"No row of {tables.name} can be used. Correct the rows named above.")
        if not any(text.strip() for row in texts for text in row):
            raise InputError(f"Every text of {tables.name} is empty. Check --text_columns.")
        if not labelled:
            return Split(tables.name, None, rows, findings=findings)
        if known is None:
            labels = labelling.unify_numbers(labels)
            found = set(labels)
            found.update(self.old_classes if len(found) == 1 and task.fewest_labels > 1 else ())
            classes = labelling.class_names(tables.name, found, task)
            are_confirmed = bool(order or settings.problem_type or settings.legacy)
            labelling.check_lookalikes(tables.name, classes, task, are_confirmed)
            if classes and set(classes) <= set(order):
                classes = order
            self._task = task = dataclasses.replace(task, labels=classes)
        elif self._infers_task and any(part.unified_numbers for part in parts):
            # The files agree on the value, 1 or 1.0, so the class gets its plain name.
            plain = tuple(map(labelling.plain, task.labels))
            if len(set(plain)) == len(plain):
                self._task = dataclasses.replace(task, labels=plain)
        labelling.check_matrix_size(tables.name, len(texts), task)
        return Split(tables.name, task.label_array(labels), rows, None, findings, unlabelled)

    def _adopt_search(self, task: Task) -> None:
        self._task, tokenizer = task, self.tokenizer
        tokenizer.max_seq_length, tokenizer.truncation = task.max_seq_length, task.truncation

    def _opened(self, key: str, tables: Tables, hints: Hints) -> Iterator[Table]:
        has_sheet = False
        for table in tables.open(hints):
            has_sheet |= table.is_sheet
            yield table
        if not has_sheet:
            self._may_have_sheets.discard(key)
        if self._settings.sheet and not self._may_have_sheets:
            raise InputError(NO_WORKBOOK)

    def _read_passages(
        self, form: type[AnnotationFormat], name: str, tables: Iterable[Table], labelled: bool
    ) -> Split:
        settings, tokenizer = self._settings, self.tokenizer
        if self._task is None and not settings.max_seq_length:
            tokenizer.max_seq_length = min(form.kind.usual_length, self._positions)
        tokenizer.truncation, tokens = "windows", tokenizer.vocabulary.tokens
        split, self._task = read_passages(
            form, name, tables, settings, self._task, labelled, tokens
        )
        return split

    def _load_tables(
        self,
        name: str,
        tables: Iterable[Table],
        flags: ColumnFlags,
        expected: list[str | None],
        task: Task | None,
        labelled: bool,
    ) -> tuple[list[LoadedTable], Task]:
        """Load `tables`. Without `task`, the first one's columns are `expected` in the others."""
        settings, parts = self._settings, []
        for table in tables:
            if not (table.sample or table.first_bad):
                continue
            if task and task.label_column and self._classes:
                _share_class_names(table, task.label_column, self._classes)
            columns = choose_columns(table, flags, task, needs_label=labelled)
            if not labelled:
                columns = dataclasses.replace(columns, label=None)
            parts.append(LoadedTable(table, columns, settings.skip_bad_rows))
            if task is None:
                task = SingleLabel(**columns.task_fields(table))
                expected += flags.expected(task)
        if not parts or task is None:
            raise InputError(f"{name} has a header but no rows. Add a row for each example.")
        return parts, task

    def _with_problem(self, name: str, task: Task, parts: list[LoadedTable], named: bool) -> Task:
        """Return `task` as the kind that its labels need. A `named` source lists its classes."""
        counts: Counter[Cell] = Counter()
        for part in parts:
            counts.update(part.cells)
        stated = tasks.TASKS.get(self._settings.problem_type or "")
        if parts[0].columns.marks:
            stated = stated or MultiLabel
        if named and not any(isinstance(cell, tuple) for cell in counts):
            stated = stated or SingleLabel
        kind, separator = infer_problem(name, counts, stated, self._settings.label_separator)
        return dataclasses.replace(kind(**vars(task)), label_separator=separator)


def _searches(problem_type: str | None) -> bool:
    return problem_type is not None and tasks.TASKS[problem_type].searches


def _without_labels(name: str, parts: list[LoadedTable]) -> TextRows:
    """Take the rows whose label is blank out of the training tables, and return them."""
    unlabelled = concatenate_rows([part.take_unlabelled() for part in parts])
    if unlabelled.texts and parts[1:]:  # The rows of a to_label.csv are in the first file too.
        known = concatenate_rows(parts)
        unlabelled = unlabelled.take(new_rows(unlabelled, known.keys))
    labelled, others = sum(len(part.texts) for part in parts), len(unlabelled.texts)
    if others and not labelled:
        raise InputError(
            f"No row of {name} has a label. Label a few rows of each class, and leave the others "
            "blank. Until then, `kjbert predict --labels=a,b,c` sorts rows by the classes' names."
        )
    if others:
        message = "Of %s, %s a label. The other %s, from %s on, are not trained on."
        have = "1 has" if labelled == 1 else f"{labelled:,} have"
        log.info(message, count(labelled + others, "row"), have, f"{others:,}", unlabelled.place(0))
    return unlabelled


def _share_class_names(table: Table, column: str, classes: tuple[str, ...]) -> None:
    """Give a split the training file's class names, unless they could clash with its numbers."""
    if not any(name.lstrip("-").isdecimal() for name in classes):
        table.classes.setdefault(column, classes)
