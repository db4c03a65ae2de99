"""Encodes output rows as JSON Lines, CSV, TSV, a GLUE submission, Parquet or .npy."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kjbert.data.tables.formats.records import scalar_text
from kjbert.data.tables.table import Cell, cell_text, json_value
from kjbert.data.tokenizers.tokenizer import Encoded
from kjbert.inference.files.binary import npy_pieces, parquet_pieces
from kjbert.tasks import Task
from kjbert.wording import as_text

Record = dict[str, Any]

TRUNCATED = "truncated"  # a record has this key only if its text was cut


class OutputLayout(Protocol):
    """Turns a model's outputs into records for JSON, and into cells for a table."""

    @property
    def task(self) -> Task: ...

    @property
    def keys(self) -> Sequence[str]:
        """The keys that a record may have, beginning with that of its answer."""

    @property
    def columns(self) -> Sequence[str]: ...

    def records(self, logits: np.ndarray, encoded: Encoded) -> list[Record]:
        """Return a record for each encoded row, given the model's outputs for them."""

    def cells(self, record: Record) -> list[Any]:
        """Return a record's value for each of `columns`."""


def mark_truncated(records: list[Record], encoded: Encoded) -> list[Record]:
    """Add `"truncated": True` to the record of each encoded row that lost tokens."""
    for row in encoded.truncated_rows:
        records[row][TRUNCATED] = True
    return records


class OutputRow(NamedTuple):
    """One row of the output: the cells copied from the input, and its prediction or its error."""

    id: Cell
    kept: Sequence[Cell]
    record: Record | None  # None for a bad row
    error: str | None = None


@dataclass(frozen=True)
class Writer:
    """Encodes output rows in one format."""

    format: str  # the ending without its dot, or "glue"
    layout: OutputLayout
    has_id: bool = False
    kept_columns: tuple[str, ...] = ()
    has_errors: bool = False  # whether bad rows are let through

    def pieces(self, chunks: Iterable[Sequence[OutputRow]]) -> Iterator[bytes]:
        """Yield the file's bytes. Even the header waits until the first chunk has been computed."""
        predicted, names = self.layout.columns, self._kept_names()
        columns = [*self._fixed_columns(), *names]
        if self.format == "npy":
            rows = ([(row.record or {}).get(predicted[0]) for row in chunk] for chunk in chunks)
            encoder = self.layout.task.sentence_encoder
            assert encoder, "Only vectors are written as .npy."
            yield from npy_pieces(rows, encoder.dimensions)
        elif self.format == "parquet":
            yield from parquet_pieces(columns, predicted, ([*map(self._cells, c)] for c in chunks))
        elif self.format == "jsonl":
            for chunk in chunks:
                yield "".join(self._json_line(row, names) for row in chunk).encode()
        else:
            is_glue = self.format == "glue"
            header = [["index", "prediction"] if is_glue else columns]
            for chunk in itertools.chain(chunks, [()]):
                lines = map(self._glue_cells if is_glue else self._texts, self._table_rows(chunk))
                yield delimited([*header, *lines], "," if self.format == "csv" else "\t").encode()
                header = []

    @property
    def _item_fields(self) -> Sequence[str]:
        """The columns of a CSV or TSV file that has a row for each entity. Otherwise empty."""
        return self.layout.task.item_fields if self.format in ("csv", "tsv") else ()

    def _table_rows(self, chunk: Sequence[OutputRow]) -> Iterator[OutputRow]:
        """Give each entity a row of its own. A text without entities keeps one empty row."""
        for row in chunk:
            if self._item_fields and row.record:
                items = row.record[self.layout.task.prediction_key] or [None]
                yield from (row._replace(record=item) for item in items)
            else:
                yield row

    def _fixed_columns(self) -> list[str]:
        predicted = self.layout.keys if self.format == "jsonl" else self.layout.columns
        predicted = self._item_fields or predicted
        return [*["id"] * self.has_id, *predicted, *["error"] * self.has_errors]

    def _kept_names(self) -> list[str]:
        """Rename kept columns, so that the true "label" is not mistaken for the predicted one."""
        taken = {name.casefold() for name in self._fixed_columns()}
        names = []
        for name in self.kept_columns:
            while name.casefold() in taken:
                name = f"input_{name}"
            taken.add(name.casefold())
            names.append(name)
        return names

    def _json_line(self, row: OutputRow, kept_names: Sequence[str]) -> str:
        line = {"id": json_value(row.id)} if self.has_id else {}
        line.update(row.record or {self.layout.keys[0]: None, "error": row.error})
        line.update(zip(kept_names, map(json_value, row.kept), strict=True))
        return json_line(line)

    def _cells(self, row: OutputRow) -> list[Any]:
        layout = self.layout
        if self._item_fields:
            predicted = [(row.record or {}).get(field) for field in self._item_fields]
        else:
            predicted = layout.cells(row.record) if row.record else [None] * len(layout.columns)
        id_, *kept = (None if cell is None else cell_text(cell) for cell in (row.id, *row.kept))
        return [*[id_] * self.has_id, *predicted, *[row.error] * self.has_errors, *kept]

    def _texts(self, row: OutputRow) -> list[str]:
        task, cells, answer = self.layout.task, self._cells(row), 1 if self.has_id else 0
        if task.several_labels and (chosen := cells[answer]) is not None:
            separator = task.label_separator or ";"
            is_unambiguous = not any(separator in name for name in task.labels)
            cells[answer] = separator.join(chosen) if is_unambiguous else cell_text(tuple(chosen))
        return list(map(scalar_text, cells))

    def _glue_cells(self, row: OutputRow) -> list[str]:
        task = self.layout.task
        assert row.record is not None
        return [cell_text(row.id), task.glue_answer(row.record[task.prediction_key])]


def delimited(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    """Return rows as CSV or TSV, with any cell that a spreadsheet would run made into text."""
    lines = []
    for cells in rows:
        # The csv module quotes both \r and \n only if its line terminator is \r\n.
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter).writerow(map(as_text, cells))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def json_line(value: Any) -> str:
    """Return a value as one line of JSON Lines, with its line end."""
    text = json.dumps(value, ensure_ascii=False, default=_shortest)
    # Some readers of lines also break at these.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _shortest(vector: np.ndarray) -> list[float]:
    """Return a vector's values with the fewest digits that read back as the same float32."""
    return list(map(float, vector.astype(str)))
