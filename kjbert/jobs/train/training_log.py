"""Reports on a run while it trains: in the log, in history.jsonl and in TensorBoard's events."""

import json
import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from kjbert.jobs.files.directory import HISTORY, SUMMARIES, JobDirectory
from kjbert.reports.progress import ProgressDisplay
from kjbert.reports.summary import describe_scores
from kjbert.reports.tensorboard import EventWriter
from kjbert.storage.lock import JobLock
from kjbert.tasks import Task
from kjbert.training.hooks.history import History, Scores, StepRecord
from kjbert.training.hooks.hook import Hook

log = logging.getLogger(__name__)


class TrainingLog(Hook):
    """The hook that logs steps and validations. A resume rewrites its files from the history."""

    def __init__(
        self, history: History, task: Task, directory: JobDirectory, lock: JobLock
    ) -> None:
        self._history, self._task, self._directory, self._lock = history, task, directory, lock
        self._schedule, self._opened = history.schedule, ExitStack()

    def open(self) -> None:
        history, directory, enter = self._history, self._directory, self._opened.enter_context
        self._lines = enter(closing(directory.open_log(HISTORY, _encoded(history.lines()))))
        self._train_events = enter(closing(EventWriter(directory, f"{SUMMARIES}/train")))
        self._eval_events = enter(closing(EventWriter(directory, f"{SUMMARIES}/eval")))
        self._progress = enter(ProgressDisplay(self._schedule.total, len(history)))
        for step in range(1, len(history) + 1):
            self._end_loop(step)
        for step, scores in history.validations.items():
            self._eval_events.scalars(step, _by_curve(scores))

    def after_step(self, record: StepRecord) -> None:
        self._lock.check()
        self._lines.append(_encoded([record.line()]))
        loop_loss = self._end_loop(record.step)
        self._progress.update(record.loss, record.tokens, record.seconds, loop_loss)

    def after_validation(self, step: int, scores: Scores) -> None:
        self._lines.append(_encoded([{"step": step, **scores}]))
        self._eval_events.scalars(step, _by_curve(scores))
        log.info("Validation at step %d: %s", step, describe_scores(self._task, scores["eval"]))

    def close(self) -> None:
        self._opened.close()

    def sort_history(self) -> None:
        """Rewrite history.jsonl in the order of steps. Background validations were logged late."""
        self._directory.write_bytes(HISTORY, _encoded(self._history.lines()))

    def _end_loop(self, step: int) -> float | None:
        """After each --steps_per_loop steps, write their means as an event, and return the loss."""
        if not self._schedule.ends_loop(step):
            return None
        means = self._history.loop_means(step)
        values = {
            "loss": means.loss,
            "learning_rate": self._schedule.learning_rate(step),
            "tokens_per_second": means.tokens / means.seconds,
        }
        self._train_events.scalars(step, values)
        return means.loss


def _encoded(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _by_curve(scores: Scores) -> dict[str, float]:
    return {
        metric if split == "eval" else f"{split}/{metric}": value
        for split, of_split in scores.items()
        for metric, value in of_split.items()
        if metric != "examples"
    }
