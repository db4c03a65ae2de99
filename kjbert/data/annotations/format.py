"""How a table's rows become those of a task that reads tokens."""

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
    """A label's problem on a later line than its row's first."""

    def __init__(self, problem: str, number: int) -> None:
        super().__init__(problem)
        self.number = number


class AnnotationFormat(RowChecker, ABC):
    """For one table. `task` is the model's or the training file's, once that is known."""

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
        """Whether the table shows by itself that it is of this form."""
        return False

    @classmethod
    @abstractmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns: ...

    @abstractmethod
    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> Passage | None:
        """With its label if `labelled`, which may raise `BadLabel`."""


def named_column(table: Table, given: str | None, flag: str, usual: Iterable[str]) -> int | None:
    """The one that the flag names, or else the first of the `usual` names."""
    if given:
        return require_column(table, given, flag)
    found = (find_column(table, name, by_position=False) for name in usual)
    return next((index for index in found if index is not None), None)


def has_classes(table: Table, used: Iterable[int | None]) -> bool:
    """Whether another column gives whole rows a label, which is then what is to be learnt."""
    others = set(range(len(table.columns))).difference(used)
    named = (i for i in others if names.name_key(table.columns[i]) in names.LABEL - names.SUBJECT)
    return any(isinstance(cells[i], str) and cells[i] for i in named for cells in table.sample)
