"""Scores of the predictions for a file that has labels."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from kjbert.data.glue.tasks import lookup_task
from kjbert.data.tables.labels.parser import BadLabel, LabelParser
from kjbert.data.tables.table import Cell, Table
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)

# Rank correlation needs every value, so memory is bounded by scoring a sample of a longer file.
MOST_VALUES = 8_000_000  # of the outcomes and the labels together


class FileScores:
    """Collects the outcomes of a file's labelled rows, and scores them at the end."""

    def __init__(self, task: Task, table: Table, column: int) -> None:
        self._task, self._table = task, table
        self._glue = lookup_task(task.name)
        self._sample = [cells[column] for cells in table.sample]
        self._outcomes: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []
        self._kept = self._unusable = 0
        self._sampled_share, self._random = 1.0, np.random.default_rng(0)
        self._first_problem = ""

    @functools.cached_property
    def _parser(self) -> LabelParser:
        return LabelParser(self._task, self._sample)

    def add(self, labelled: Sequence[tuple[int, Cell]], logits: np.ndarray) -> None:
        """Parse and keep labelled rows: a row's number and label cell for each row of `logits`."""
        rows, labels = [], []
        for row, (number, cell) in enumerate(labelled):
            if self._glue and isinstance(cell, str) and cell not in self._task.labels:
                cell = self._glue.label_named(cell) or cell
            try:
                labels.append(self._parser.parse(cell))
                rows.append(row)
            except BadLabel as problem:
                if cell:  # a row without a label is simply one to predict
                    self.leave_out(number, problem)
        self.keep(self._task.label_array(labels), logits[rows])

    def keep(self, labels: np.ndarray, logits: np.ndarray) -> None:
        """Keep these rows for scoring, or a uniform sample of them once the file is too long."""
        chosen = self._random.random(len(labels)) < self._sampled_share
        labels, outcomes = labels[chosen], self._task.outcomes(labels[chosen], logits[chosen])
        # Passages would hold the whole file, and their outcomes have all that scores need.
        labels = np.zeros(len(labels)) if labels.dtype == object else labels
        self._outcomes.append(outcomes)
        self._labels.append(labels)
        self._kept += len(labels)
        if self._kept * (outcomes[:1].size + labels[:1].size) > MOST_VALUES:
            half = self._random.random(self._kept) < 0.5
            self._outcomes = [np.concatenate(self._outcomes)[half]]
            self._labels = [np.concatenate(self._labels)[half]]
            self._kept, self._sampled_share = int(half.sum()), self._sampled_share / 2

    def leave_out(self, number: int, problem: BadLabel) -> None:
        """Count a row whose label cannot be used."""
        self._unusable += 1
        self._first_problem = self._first_problem or f"At {self._table.place(number)}: {problem}"

    def report(self) -> dict[str, float]:
        """Log and return the scores. They are empty if no row had a label."""
        if self._unusable:
            rows = count(self._unusable, "row")
            log.warning("%s: %s not scored. %s.", self._table.name, rows, self._first_problem)
        if not self._kept:
            return {}
        labels = np.concatenate(self._labels)
        if self._task.several_labels and not labels.any():  # the column was left empty
            return {}
        scores = self._task.score(np.concatenate(self._outcomes), labels)
        shown = ", ".join(f"{k} {value:.4f}" for k, value in scores.items() if k != "examples")
        sample = "a random sample of " if self._sampled_share < 1 else ""
        log.info("Scores on %s%s: %s.", sample, count(self._kept, "labelled row"), shown)
        return scores
