"""Reads the unlabelled rows that a teacher labels in distillation."""

import logging
from collections.abc import Iterable

import numpy as np

from kjbert.config.settings import DataSettings
from kjbert.data.annotations import rows_to_predict
from kjbert.data.readers.reader import Split
from kjbert.data.rows import TextRows
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.formats.folders import find_tables
from kjbert.data.tables.table import Hints
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)


def read_unlabelled(settings: DataSettings, task: Task, labelled: Iterable[TextRows]) -> Split:
    """Read --unlabelled_dataset_path, without copies of `labelled` rows, such as validation's."""
    name, flags = settings.unlabelled_dataset_path or "", ColumnFlags(settings.text_columns)
    open_tables = find_tables(name, "unlabelled_dataset_path")
    hints = Hints(flags.expected(task), task.labels, False, "train", settings.encoding)
    texts: list[tuple[str, ...]] = []
    for table in open_tables(hints):
        checker = rows_to_predict(table, flags, task, settings.skip_bad_rows)
        texts += filter(None, map(checker.texts, table.rows))
        checker.report()
    rows = TextRows(texts)
    new = np.flatnonzero(~np.isin(rows.keys, np.concatenate([each.keys for each in labelled])))
    if not len(new):
        raise InputError(
            f"--unlabelled_dataset_path={name} has no row that the labelled data lacks. "
            "Give other texts, or leave the flag out."
        )
    dropped = len(texts) - len(new)
    copies = f", without {dropped:,} that are labelled too" if dropped else ""
    log.info("Read %s from %s%s.", count(len(new), "unlabelled row"), name, copies)
    return Split(str(name), None, rows.take(new))
