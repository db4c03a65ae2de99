"""The interface that turns a table's rows into the passages of a token-level task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, Columns
from kjbert.data.tables.columns.lookup import find_column, require_column
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.rows import RowChecker
from kjbert.data.tables.table import Row, Table
from kjbert.tasks import Task, TokenTask
from kjbert.tasks.tokens import Passage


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


def has_classes(table: Table, used: Iterable[int | None]) -> bool:
    """Return whether another column labels whole rows, in which case that is the task."""
    others = set(range(len(table.columns))).difference(used)
    named = (i for i in others if names.name_key(table.columns[i]) in names.LABEL - names.SUBJECT)
    return any(isinstance(cells[i], str) and cells[i] for i in named for cells in table.sample)
