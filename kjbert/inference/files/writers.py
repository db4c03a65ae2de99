"""Rows of output as JSON Lines, CSV, TSV, a GLUE submission, Parquet or NumPy's format."""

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
from kjbert.data.tables.table import Cell, JsonLiteral, cell_text
from kjbert.data.tokenizers.tokenizer import Encoded
from kjbert.inference.files.binary import npy_pieces, parquet_pieces
from kjbert.spreadsheet import as_text
from kjbert.tasks import Task

Record = dict[str, Any]

TRUNCATED = "truncated"  # a record has this key only if its text was cut


class Layout(Protocol):
    """What is written of a model's outputs."""

    @property
    def task(self) -> Task: ...

    @property
    def keys(self) -> Sequence[str]:
        """Of a record. The first is that of its answer."""

    @property
    def columns(self) -> Sequence[str]: ...

    def records(self, logits: np.ndarray, encoded: Encoded) -> list[Record]:
        """Return a record for each encoded row, given the model's outputs for them."""

    def cells(self, record: Record) -> list[Any]:
        """For the `columns`."""


def mark_truncated(records: list[Record], encoded: Encoded) -> list[Record]:
    """Add `"truncated": True` to the record of each encoded row that lost tokens."""
    for row in encoded.truncated_rows:
        records[row][TRUNCATED] = True
    return records


class OutputRow(NamedTuple):
    id: Cell
    kept: Sequence[Cell]
    record: Record | None  # None for a bad row
    error: str | None = None


@dataclass(frozen=True)
class Writer:
    format: str  # the ending without its dot, or "glue"
    layout: Layout
    has_id: bool = False
    kept_columns: tuple[str, ...] = ()
    has_errors: bool = False  # whether bad rows are let through

    def pieces(self, chunks: Iterable[Sequence[OutputRow]]) -> Iterator[bytes]:
        """The output. Not even its header comes before the first chunk."""
        own, names = self.layout.columns, self._kept_names()
        columns = [*self._own_columns(), *names]
        if self.format == "npy":
            rows = ([(row.record or {}).get(own[0]) for row in chunk] for chunk in chunks)
            yield from npy_pieces(rows, self.layout.task.num_outputs)
        elif self.format == "parquet":
            yield from parquet_pieces(columns, own, ([*map(self._cells, c)] for c in chunks))
        elif self.format == "jsonl":
            for chunk in chunks:
                yield "".join(self._json_line(row, names) for row in chunk).encode()
        else:
            is_glue = self.format == "glue"
            header = [["index", "prediction"] if is_glue else columns]
            for chunk in itertools.chain(chunks, [()]):
                lines = map(self._submitted if is_glue else self._texts, chunk)
                yield delimited([*header, *lines], "," if self.format == "csv" else "\t").encode()
                header = []

    def _own_columns(self) -> list[str]:
        own = self.layout.keys if self.format == "jsonl" else self.layout.columns
        return [*["id"] * self.has_id, *own, *["error"] * self.has_errors]

    def _kept_names(self) -> list[str]:
        """A kept column such as the true "label" must not pass for the prediction."""
        taken = {name.casefold() for name in self._own_columns()}
        names = []
        for name in self.kept_columns:
            while name.casefold() in taken:
                name = f"input_{name}"
            taken.add(name.casefold())
            names.append(name)
        return names

    def _json_line(self, row: OutputRow, kept_names: Sequence[str]) -> str:
        line = {"id": _typed(row.id)} if self.has_id else {}
        line.update(row.record or {self.layout.keys[0]: None, "error": row.error})
        line.update(zip(kept_names, map(_typed, row.kept), strict=True))
        text = json.dumps(line, ensure_ascii=False, default=_shortest)
        # Some readers of lines also break at these.
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"

    def _cells(self, row: OutputRow) -> list[Any]:
        own = self.layout.cells(row.record) if row.record else [None] * len(self.layout.columns)
        id_, *kept = (None if cell is None else cell_text(cell) for cell in (row.id, *row.kept))
        return [*[id_] * self.has_id, *own, *[row.error] * self.has_errors, *kept]

    def _texts(self, row: OutputRow) -> list[str]:
        task, cells = self.layout.task, self._cells(row)
        if task.several_labels and (chosen := cells[self.has_id]) is not None:
            separator = task.label_separator or ";"
            clear = not any(separator in name for name in task.labels)
            cells[self.has_id] = separator.join(chosen) if clear else cell_text(tuple(chosen))
        return list(map(scalar_text, cells))

    def _submitted(self, row: OutputRow) -> list[str]:
        task = self.layout.task
        assert row.record is not None
        return [cell_text(row.id), task.glue_answer(row.record[task.prediction_key])]


def delimited(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    lines = []
    for cells in rows:
        # Only with both characters as its line end does the csv module quote either.
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter).writerow(map(as_text, cells))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _typed(cell: Cell) -> Any:
    """A cell as the JSON value that its file held."""
    if isinstance(cell, tuple):
        return [_typed(item) for item in cell]
    if isinstance(cell, JsonLiteral) and len(cell) < 100:
        value = json.loads(cell)
        return value if abs(value) != float("inf") else cell
    return cell


def _shortest(vector: np.ndarray) -> list[float]:
    """With the fewest digits that give the same float32."""
    return list(map(float, vector.astype(str)))
