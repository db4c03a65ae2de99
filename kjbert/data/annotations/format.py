"""The interface that turns a table's rows into the passages of a token-level task."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, Columns
from kjbert.data.tables.columns.lookup import find_column, require_column
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Row, Table
from kjbert.tasks import Task, TokenTask
from kjbert.tasks.tokens import Passage
from kjbert.wording import count

log = logging.getLogger(__name__)


class BadPart(BadLabel):
    """A bad label on line `number`, which may be later than its row's first line."""

    def __init__(self, problem: str, number: int) -> None:
        super().__init__(problem)
        self.number = number


class AnnotationFormat(RowChecker, ABC):
    """Reads one table's rows. `task` is the model's or the training file's, once it is known."""

    kind: ClassVar[type[TokenTask]]
    line_is: ClassVar[str] = "row"  # see `Hints`

    def __init__(
        self,
        table: Table,
        flags: ColumnFlags,
        task: Task | None,
        labelled: bool,
        skip_bad_rows: bool | None,
    ) -> None:
        super().__init__(table, self.choose_columns(table, flags, task, labelled), skip_bad_rows)
        self.task = task
        self.has_offsets = False  # whether --offset_unit applies
        self._notes: dict[tuple[str, str], tuple[int, int]] = {}  # how often, and first where

    def note(self, noun: str, repair: str, row: Row) -> None:
        """Count an annotation of `row` that needed a repair, for the warnings of `report`."""
        times, first = self._notes.get((noun, repair), (0, row.number))
        self._notes[noun, repair] = times + 1, first

    def report(self) -> None:
        super().report()
        for (noun, repair), (times, first) in self._notes.items():
            name, place = self._table.name, self._table.place(first)
            log.warning("%s: %s %s. The first is at %s.", name, count(times, noun), repair, place)

    @classmethod
    def check_task(cls, name: str, task: Task, is_confirmed: bool) -> None:
        """Check the task inferred from the table `name`. --problem_type confirms a doubtful one."""

    @classmethod
    def preview(cls, passages: Sequence[Any], task: Task) -> Iterator[str]:
        """Describe each annotation of labelled `passages`, for the log."""
        return iter(())

    @classmethod
    def fits(cls, table: Table, flags: ColumnFlags) -> bool:
        """Return whether the table's content shows that it has this format."""
        return False

    @classmethod
    @abstractmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        """Choose the columns of the texts and annotations. This may reshape the table."""

    @abstractmethod
    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> Passage | None:
        """Return the row's passage, with its annotations if `labelled`. May raise `BadLabel`."""


def named_column(table: Table, given: str | None, flag: str, usual: Iterable[str]) -> int | None:
    """Return the column that `flag` has `given`, or else the first with a `usual` name."""
    if given:
        return require_column(table, given, flag)
    found = (find_column(table, name, by_position=False) for name in usual)
    return next((index for index in found if index is not None), None)


def has_classes(table: Table, used: Collection[int | None]) -> bool:
    """Return whether another column labels whole rows, in which case that is the task."""
    others = set(range(len(table.columns))).difference(used)
    inner = tuple(f"{table.columns[i]}." for i in used if i is not None)
    others = {i for i in others if not table.columns[i].startswith(inner)}
    # Label Studio's choices are lists, under the name of their question.
    if "spans" in table.columns and any(
        table.columns[i].startswith("annotations.") for i in others
    ):
        return True
    named = (i for i in others if names.name_key(table.columns[i]) in names.LABEL - names.SUBJECT)
    return any(isinstance(cells[i], str) and cells[i] for i in named for cells in table.sample)
