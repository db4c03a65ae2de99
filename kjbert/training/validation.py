"""Scores snapshots of the weights while training goes on, and picks the model to export."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.data.examples import JobData
from kjbert.errors import RunError
from kjbert.runtime.background import background
from kjbert.spec import Weights
from kjbert.tasks.task import higher_is_better
from kjbert.training.clock import Clock
from kjbert.training.history import Scores


@dataclass(frozen=True)
class Snapshot:
    step: int
    weights: Weights


@dataclass(frozen=True)
class Scored:
    step: int
    scores: Scores
    logits: np.ndarray  # on the first validation set
    weights: Weights | None  # kept only for the best model


class _Cancelled(Exception):
    pass


class Validation:
    """Results count in the order of their steps, and only on the main thread.

    When one arrives changes no decision: it is waited for before the next starts, and at once if
    it could exhaust the patience.
    """

    def __init__(
        self,
        score: Callable[[Weights, slice, Callable[[], None]], dict[str, np.ndarray]],
        data: JobData,
        settings: ValidationSettings,
        overlap: bool,
        clock: Clock,
        on_result: Callable[[int, Scores], None],
    ) -> None:
        self.chosen: Scored | None = None  # the best so far, or without a metric the latest
        self.without_gain = 0
        self.pending: Snapshot | None = None
        self.metric = settings.best_metric
        if settings.early_stopping_patience and not self.metric:
            self.metric = data.task.headline[0]
        self._score, self._data, self._overlap = score, data, overlap
        self._patience = settings.early_stopping_patience
        self._clock, self._on_result = clock, on_result
        self._own = slice(None)  # of each set's examples
        self._result: Future[Scored] | None = None
        self._cancelled = False

    @property
    def exhausted(self) -> bool:
        return 0 < self._patience <= self.without_gain

    @property
    def must_wait(self) -> bool:
        """Whether training may not go on before the pending snapshot is scored."""
        decisive = 0 < self._patience <= self.without_gain + 1 and self.chosen is not None
        return self.pending is not None and (decisive or not self._overlap)

    def start(self, snapshot: Snapshot, check: Callable[[], None]) -> None:
        """Start scoring. The snapshot before must have been collected."""
        assert self.pending is None
        self.pending = snapshot
        self._result = background(lambda: self._judge(snapshot, self._logits(snapshot, check)))

    def collect(self, block: bool) -> None:
        """Count the pending result if it is there, or wait for it. Its errors surface here."""
        if self._result is None or not (block or self._result.done()):
            return
        scored = self._result.result()
        if self.chosen is None or self._beats(scored, self.chosen):
            self.chosen, self.without_gain = scored, 0
        else:
            self.without_gain += 1
        self.pending = self._result = None
        self._on_result(scored.step, scored.scores)

    def close(self) -> None:
        self._cancelled = True
        if self._result is not None:
            wait([self._result])

    def _beats(self, new: Scored, old: Scored) -> bool:
        if self.metric is None:
            return True
        gain = new.scores["eval"][self.metric] - old.scores["eval"][self.metric]
        return gain > 0 if higher_is_better(self.metric) else gain < 0

    def _logits(self, snapshot: Snapshot, check: Callable[[], None]) -> dict[str, np.ndarray]:
        def go_on() -> None:
            if self._cancelled:
                raise _Cancelled
            check()

        with self._clock.beside("validation"):
            return self._score(snapshot.weights, self._own, go_on)

    def _judge(self, snapshot: Snapshot, logits: dict[str, np.ndarray]) -> Scored:
        with self._clock.beside("validation"):
            if not all(np.isfinite(array).all() for array in logits.values()):
                raise RunError(
                    f"The model of step {snapshot.step} gives logits that are not finite, so "
                    "training stopped. Lower --learning_rate."
                )
            task, evals = self._data.task, self._data.evals
            scores = {
                name: task.score(logits[name], e.labels, e.weights) for name, e in evals.items()
            }
        weights = snapshot.weights if self.metric else None
        return Scored(snapshot.step, scores, logits["eval"], weights)
