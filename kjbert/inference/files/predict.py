"""Streams a table through a model, a chunk of rows at a time."""

import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np

from kjbert.config.model_flags import PREDICTION_FORMATS
from kjbert.data.annotations import AnnotationFormat, line_is, rows_to_predict
from kjbert.data.examples import Examples
from kjbert.data.glue.tasks import lookup_task
from kjbert.data.passages import encode_rows
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.columns.lookup import find_column, require_column
from kjbert.data.tables.formats.folders import open_tables
from kjbert.data.tables.formats.sources import STANDARD_STREAM
from kjbert.data.tables.formats.workbook import NO_WORKBOOK
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.table import Cell, Hints, Row, Table
from kjbert.data.tokenizers.tokenizer import Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.inference.files.output import check_output, output_format, write_output
from kjbert.inference.files.scores import FileScores
from kjbert.inference.files.spool import read_twice
from kjbert.inference.files.writers import OutputLayout, OutputRow, Writer
from kjbert.inference.predictor import Predictor
from kjbert.inference.selection import Selection
from kjbert.inference.zero_shot.classifier import ZeroShotClassifier
from kjbert.storage import paths
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)

CHUNK_ROWS = 512
CHUNK_CHARACTERS = 4_000_000
_PROGRESS_SECONDS = 30

Forward = Callable[[Examples], np.ndarray]  # returns a row of logits, or a vector, for each example
Fit = Callable[[Iterator[tuple[str, ...]]], None]


@dataclass(frozen=True)
class PredictRequest:
    """What to read and what to write. Each field but the last has the name of its flag."""

    input: str | None
    output: str
    output_format: str | None = None
    columns: ColumnFlags = field(default_factory=ColumnFlags)
    label_separator: str | None = None
    keep_columns: tuple[str, ...] = ()
    glue_submission: bool = False
    skip_bad_rows: bool = False
    overwrite: bool = False
    tfds_name: str | None = None
    tfds_data_dir: str | None = None
    tfds_split: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    top_k: int | None = None
    min_confidence: float | None = None
    max_unfamiliarity: float | None = None
    explain: bool = False
    task_flags: Mapping[str, Any] = field(default_factory=dict)
    ranks: int = 1  # how many chunks the model can work on at once


class FileSummary(NamedTuple):
    """How many rows of a file were written, how many were bad, and their scores."""

    rows: int
    bad_rows: int
    scores: dict[str, float]  # empty where the input has no labels


def check_request(request: PredictRequest, formats: Sequence[str] = PREDICTION_FORMATS) -> str:
    """Refuse a request that is wrong for any model, and return the output's format."""
    if bool(request.input) == bool(request.tfds_name):
        raise InputError("Give either --input (a file, or - for standard input) or --tfds_name.")
    if not request.tfds_name and (request.tfds_data_dir or request.tfds_split):
        raise InputError("--tfds_data_dir and --tfds_split need --tfds_name. Leave them out.")
    is_binary = request.tfds_name or (request.input or "").lower().endswith((".parquet", ".xlsx"))
    if request.encoding and is_binary:
        raise InputError("--encoding has no effect, since the input is no text file. Leave it out.")
    if request.glue_submission:
        answers = "top_k", "min_confidence", "max_unfamiliarity", "explain"
        for flag in ("keep_columns", "skip_bad_rows", "output_format", *answers):
            if getattr(request, flag):
                raise InputError(f"A GLUE submission has a fixed form. Leave --{flag} out.")
    if request.input and request.input != STANDARD_STREAM and not paths.exists(request.input):
        raise InputError(f"--input={request.input} does not exist. Check the path.")
    check_output(request.output, request.input, request.overwrite)
    chosen = "glue" if request.glue_submission else request.output_format
    return output_format(request.output, chosen, formats)


def predict_file(
    model: Predictor, request: PredictRequest, classes: Mapping[str, str] | None = None
) -> FileSummary:
    """Write a prediction for each row of the input, in order.

    With the `classes` of --labels, `model` is a sentence encoder that sorts the rows into them.
    """
    file_format = check_request(request)
    if request.glue_submission and lookup_task(model.task.name) is None:
        raise InputError(
            "--glue_submission needs a model that was trained with --task_name. Leave it out."
        )
    zero_shot = ZeroShotClassifier(model, classes) if classes else None
    classifier = zero_shot or model
    task = classifier.task.with_separator(request.label_separator)
    selection = Selection.of(task, request.top_k, request.min_confidence, request.task_flags)
    selection = selection.for_model(model, request.max_unfamiliarity)
    if request.explain:
        selection = selection.explaining(classifier)
    fit = zero_shot.fit if zero_shot else None
    return stream(classifier.tokenizer, classifier.outputs, selection, request, file_format, fit)


def stream(
    tokenizer: Tokenizer,
    forward: Forward,
    layout: OutputLayout,
    request: PredictRequest,
    file_format: str,
    fit: Fit | None = None,
) -> FileSummary:
    """Pass each chunk of the input through `forward`, write it, and score it if it has labels.

    If there is a `fit`, it sees the texts of the whole input first.
    """
    with _open_input(request, layout.task) as table:
        if request.sheet and not table.is_sheet:
            raise InputError(NO_WORKBOOK)
        run = _FileRun(layout, table, request)
        kept = tuple(table.columns[index] for index in run.kept)
        by_entity = layout.task.item_fields and file_format in ("csv", "tsv")
        if by_entity:
            run.first_number = 1  # The rows of one text's entities need an id in common.
        has_id = run.columns.id is not None or run.first_number is not None
        writer = Writer(file_format, layout, has_id, kept, request.skip_bad_rows)
        write_output(request.output, writer.pieces(run.outputs(tokenizer, forward, fit)))
    run.checker.report()
    tokenizer.report_truncation(table.name, run.truncated, run.rows)
    place = "standard output" if request.output == STANDARD_STREAM else request.output
    level = logging.INFO if run.rows else logging.WARNING
    log.log(
        level,
        "Wrote %s%s to %s.",
        "the entities of " if by_entity else "",
        count(run.rows, "row"),
        place,
    )
    if run.abstained:
        log.info("Abstained on %s (%.1f%%).", f"{run.abstained:,}", 100 * run.abstained / run.rows)
    return FileSummary(run.rows, run.checker.bad, run.scores.report() if run.scores else {})


def _open_input(request: PredictRequest, task: Task) -> AbstractContextManager[Table]:
    if request.tfds_name:
        from kjbert.data.readers.tfds import tfds_table

        split = request.tfds_split or "test"
        return nullcontext(tfds_table(request.tfds_name, request.tfds_data_dir, split))
    path, glue = request.input or "", lookup_task(task.name)
    glue_files = [basename(split.file) for split in glue.splits.values()] if glue else []
    expected = [*request.columns.expected(task), *request.keep_columns]
    hints = Hints(
        expected,
        task.labels,
        encoding=request.encoding,
        sheet=request.sheet,
        plain_quotes=basename(path) in glue_files,
        line_is=line_is(task.problem_type),
    )
    return contextmanager(open_tables)([path], hints)


def _with_glue_columns(task: Task, table: Table) -> Task:
    """Name GLUE's own columns, if the model was trained on GLUE and the table has them."""
    glue = lookup_task(task.name)
    for split in glue.splits.values() if glue else ():
        texts, label = tuple(split.layout.texts), split.layout.label
        if all(find_column(table, name) is not None for name in texts):
            label_column = label[0] if label and find_column(table, label[0]) is not None else None
            return dataclasses.replace(task, text_columns=texts, label_column=label_column)
    return task


@dataclass
class _Chunk:
    rows: list[OutputRow] = field(default_factory=list)  # still without their predictions
    texts: list[tuple[str, ...]] = field(default_factory=list)  # of the good rows
    # The rows to score: for each index into `texts`, the row's number and its label cell.
    labelled: dict[int, tuple[int, Cell]] = field(default_factory=dict)
    passages: Any = field(default_factory=list)  # of the good rows, for a task that reads tokens


class _FileRun:
    """One pass over the input, with its counts and scores so far."""

    def __init__(self, layout: OutputLayout, table: Table, request: PredictRequest) -> None:
        self._layout, self._table = layout, table
        self._task = task = layout.task
        # Rows without ids are numbered from this, unless it is None.
        self.first_number = 0 if request.glue_submission else None
        self._ranks = request.ranks
        known = _with_glue_columns(task, table)
        self.checker = rows_to_predict(table, request.columns, known, request.skip_bad_rows)
        self.columns = self.checker.columns
        if task.searches:  # Vectors have no scores, and a reranker needs whole queries for its own.
            self.columns = dataclasses.replace(self.columns, label=None, marks=(), verdict=None)
        self.kept = [require_column(table, name, "keep_columns") for name in request.keep_columns]
        label = self.columns.label
        self.scores = None if label is None else FileScores(task, table, label)
        self.rows = self.truncated = self.abstained = 0
        log.info("Reading %s: %s.", table.name, self.columns.describe(table, self.kept))

    def outputs(
        self, tokenizer: Tokenizer, forward: Forward, fit: Fit | None
    ) -> Iterator[list[OutputRow]]:
        """Yield chunks of output rows. The model works on one chunk while the next is read."""
        pool = ThreadPoolExecutor(self._ranks, thread_name_prefix="predict")
        running = deque[tuple[_Chunk, Encoded, Future[np.ndarray]]]()
        reported, chunks = time.monotonic(), self._chunks()
        if fit:
            chunks = read_twice(chunks, lambda each: fit(row for c in each for row in c.texts))
        try:
            for chunk in chunks:
                encoded = encode_rows(self._task, tokenizer, chunk.texts, chunk.passages)
                self.truncated += encoded.truncated
                future = pool.submit(forward, encoded.examples)
                running.append((chunk, encoded, future))
                if len(running) > 8 * self._ranks - 7:  # A quick rank need not wait for a slow one.
                    yield self._finished(*running.popleft())
                if self.rows and time.monotonic() > reported + _PROGRESS_SECONDS:
                    log.info("Predicted %s.", count(self.rows, "row"))
                    reported = time.monotonic()
            while running:
                yield self._finished(*running.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Bad input is reported at once.

    def _chunks(self) -> Iterator[_Chunk]:
        chunk, size = _Chunk(), 0
        id_, label = self.columns.id, self.columns.label
        for index, row in enumerate(self._table.rows):
            texts = self.checker.texts(row)
            # The cells of a row that could not be read may be in the wrong columns.
            cells = [None] * len(self._table.columns) if row.problem else row.cells
            number = None if self.first_number is None else str(self.first_number + index)
            name = number if id_ is None else cells[id_]
            error = self.checker.last_problem if texts is None else None
            chunk.rows.append(OutputRow(name, [cells[i] for i in self.kept], None, error))
            if texts is not None:
                is_labelled = label is not None and self.columns.is_labelled(cells)
                if isinstance(self.checker, AnnotationFormat):
                    chunk.passages.append(self._passage(self.checker, row, texts, is_labelled))
                elif label is not None and is_labelled:
                    chunk.labelled[len(chunk.texts)] = row.number, cells[label]
                chunk.texts.append(texts)
            size += sum(len(cell) for cell in cells if cell)
            if len(chunk.rows) >= CHUNK_ROWS or size >= CHUNK_CHARACTERS:
                yield chunk
                chunk, size = _Chunk(), 0
        if chunk.rows:
            yield chunk

    def _passage(
        self, annotations: AnnotationFormat, row: Row, texts: tuple[str, ...], labelled: bool
    ) -> Any:
        if labelled and self.scores:
            try:
                return annotations.passage(row, texts, True)
            except BadLabel as problem:
                self.scores.leave_out(row.number, problem)
        return annotations.passage(row, texts, False)

    def _finished(
        self, chunk: _Chunk, encoded: Encoded, future: Future[np.ndarray]
    ) -> list[OutputRow]:
        logits, passages = future.result(), encoded.examples.labels
        records = self._layout.records(logits, encoded)
        if isinstance(self._layout, Selection):
            records = self._layout.explained(records, chunk.texts)
        self.abstained += sum(record.get("abstained", 0) for record in records)
        if self.scores and passages is not None:
            known = [i for i, passage in enumerate(passages) if passage.truth is not None]
            self.scores.keep(passages[known], logits[known])
        elif self.scores:
            # An unfamiliarity may follow the logits.
            self.scores.add(
                [*chunk.labelled.values()], logits[[*chunk.labelled], : self._task.num_outputs]
            )
        self.rows += len(chunk.rows)
        remaining = iter(records)
        return [row if row.error else row._replace(record=next(remaining)) for row in chunk.rows]
