"""One table, read whole. Its labels stay cells until the task is known."""

import math
from array import array
from collections.abc import Iterator, Sequence

from kjbert.data.tables import labels as labelling
from kjbert.data.tables.columns import Columns
from kjbert.data.tables.names import TOTALS
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Cell, JsonLiteral, Table
from kjbert.tasks import Task


class WholeTable:
    def __init__(self, table: Table, columns: Columns, skip_bad_rows: bool) -> None:
        self.table, self.columns = table, columns
        self.checker = RowChecker(table, columns, skip_bad_rows)
        self.texts: list[tuple[str, ...]] = []
        self.cells: list[Cell] = []
        self.numbers = array("q")
        shared: dict[Cell, Cell] = {}  # a million rows then hold a few strings between them
        for row in table.rows:
            if (texts := self.checker.texts(row)) is not None:
                self.texts.append(texts)
                self.numbers.append(row.number)
                if columns.label is not None:
                    cell = row.cells[columns.label]
                    self.cells.append(shared.setdefault(cell, cell))

    def parse_labels(self, task: Task) -> Iterator[labelling.Label]:
        """Yield the good labels, and keep only their texts."""
        distinct = dict.fromkeys(self.cells)
        parser = labelling.LabelParser(task, (c for c in distinct if type(c) is not JsonLiteral))
        if task.fewest_labels and not task.several_labels:
            labelling.report_trimmed(self.table.name, distinct)
        parsed: dict[Cell, labelling.Label] = {}
        kept: list[tuple[str, ...]] = []
        total = 0.0
        for texts, cell, number in zip(self.texts, self.cells, self.numbers, strict=True):
            if cell not in parsed:
                try:
                    parsed[cell] = parser.parse(cell)
                except labelling.BadLabel as problem:
                    self.checker.reject(number, str(problem))
                    continue
            label = parsed[cell]
            if isinstance(label, float):
                if len(kept) > 2 and number == self.numbers[-1] and _is_total(texts, label, total):
                    self.checker.reject(number, "this is the total of the rows above. Delete it")
                    continue
                total += label
            kept.append(texts)
            yield label
        self.texts = kept


def _is_total(texts: Sequence[str], score: float, total: float) -> bool:
    return (
        " ".join(texts).strip().casefold() in ("", *TOTALS)
        and total != 0
        and math.isclose(score, total)
    )
