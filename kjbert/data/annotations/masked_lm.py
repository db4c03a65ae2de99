"""Reads plain text for masked language modelling: lines, files, or a table's column."""

from kjbert.data.annotations.format import AnnotationFormat
from kjbert.data.tables.columns.choice import ColumnFlags, Columns, choose_columns
from kjbert.data.tables.table import Row, Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.masked_lm import MaskedLm


class TextForm(AnnotationFormat):
    """Unlabelled texts. Several text columns are joined into one text."""

    kind, line_is = MaskedLm, "text"

    @classmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        if flags.label_column:
            raise InputError("--label_column has no effect on masked_lm. Leave it out.")
        found = choose_columns(table, flags, None, needs_label=False)
        return Columns(found.texts, None, found.id)

    def texts(self, row: Row) -> tuple[str, ...] | None:
        texts = super().texts(row)
        return texts and (" ".join(texts),)

    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> None:
        return None


FORM = TextForm
