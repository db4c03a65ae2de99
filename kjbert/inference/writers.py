"""Predictions as JSON Lines, CSV, TSV or a GLUE submission."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kjbert.data.tables.records import scalar_text
from kjbert.data.tables.table import Cell, JsonLiteral, cell_text
from kjbert.tasks import PooledTask, Task

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


class OutputRow(NamedTuple):
    id: Cell
    kept: Sequence[Cell]
    record: dict[str, Any] | None  # None for a bad row
    error: str | None = None


@dataclass(frozen=True)
class Writer:
    """Gives the text of an output: `header()`, then `text(rows)` for each chunk."""

    format: str  # "jsonl", "csv", "tsv" or "glue"
    task: Task
    has_id: bool = False
    kept_columns: tuple[str, ...] = ()
    has_errors: bool = False  # whether bad rows are let through

    def header(self) -> str:
        if self.format == "jsonl":
            return ""
        if self.format == "glue":
            return "index\tprediction\n"
        return self._delimited([[*self._own_columns(), *self._kept_names()]])

    def text(self, rows: Iterable[OutputRow]) -> str:
        if self.format == "jsonl":
            names = self._kept_names()
            return "".join(self._json_line(row, names) for row in rows)
        return self._delimited(map(self._submitted if self.format == "glue" else self._cells, rows))

    def _own_columns(self) -> list[str]:
        pooled = isinstance(self.task, PooledTask)
        shares = [f"probability_{name}" for name in self.task.labels if pooled]
        if self.format == "jsonl":
            shares = ["probabilities"]
        return [
            *["id"] * self.has_id,
            *self.task.prediction_fields,
            *shares,
            *["error"] * self.has_errors,
        ]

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
        line.update(row.record or {self.task.prediction_key: None, "error": row.error})
        line.update(zip(kept_names, map(_typed, row.kept), strict=True))
        text = json.dumps(line, ensure_ascii=False)
        # Some readers of lines also break at these.
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"

    def _cells(self, row: OutputRow) -> list[str]:
        cells = [cell_text(row.id)] if self.has_id else []
        if row.record is None:
            cells += [""] * (len(self._own_columns()) - self.has_id - self.has_errors)
        elif not isinstance(self.task, PooledTask):
            cells += (scalar_text(row.record[key]) for key in self.task.prediction_fields)
        else:
            chosen = row.record[self.task.prediction_key]
            if isinstance(chosen, list):
                separator = self.task.label_separator or ";"
                clear = not any(separator in name for name in self.task.labels)
                chosen = separator.join(chosen) if clear else cell_text(tuple(chosen))
            cells += map(str, [chosen, *row.record.get("probabilities", {}).values()])
        return [*cells, *[row.error or ""] * self.has_errors, *map(cell_text, row.kept)]

    def _submitted(self, row: OutputRow) -> list[str]:
        assert row.record is not None and isinstance(self.task, PooledTask)
        return [cell_text(row.id), self.task.glue_answer(row.record[self.task.prediction_key])]

    def _delimited(self, rows: Iterable[Sequence[str]]) -> str:
        return delimited(rows, "," if self.format == "csv" else "\t")


def delimited(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    lines = []
    for cells in rows:
        # Only with both characters as its line end does the csv module quote either.
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter).writerow(map(as_text, cells))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def _typed(cell: Cell) -> Any:
    """A cell as the JSON value that its file held."""
    if isinstance(cell, tuple):
        return [_typed(item) for item in cell]
    if isinstance(cell, JsonLiteral) and len(cell) < 100:
        value = json.loads(cell)
        return value if abs(value) != float("inf") else cell
    return cell
