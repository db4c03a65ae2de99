"""Scores snapshots of the weights while training goes on, and picks the model to export."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.errors import DivergedError
from kjbert.model.spec import Weights
from kjbert.runtime.background import background
from kjbert.tasks.task import LOSS, gain
from kjbert.training.hooks.history import History, Scores, StepRecord
from kjbert.training.hooks.hook import Hook, Process
from kjbert.training.learner import Learner


@dataclass(frozen=True)
class Snapshot:
    step: int
    weights: Weights  # `TrainState.changes`


@dataclass(frozen=True)
class Scored:
    step: int
    scores: Scores
    outcomes: np.ndarray  # on the first validation set
    weights: Weights | None  # kept only for the best model


class Validation(Hook):
    """Each process scores its part of the examples, in the background.

    Results count in the order of their steps, and only on the main thread. When one arrives changes
    no decision: it is waited for before the next starts, and at once if it could end the patience.
    """

    def __init__(
        self,
        learner: Learner,
        settings: ValidationSettings,
        process: Process,
        on_result: Callable[[int, Scores], None],
    ) -> None:
        self.chosen: Scored | None = None  # the best so far, or without a metric the latest
        self.without_gain = 0
        self.pending: Snapshot | None = None
        self.metric = settings.best_metric
        if settings.early_stopping_patience and not self.metric:
            self.metric = learner.data.task.headline[0]
        self._learner, self._process, self._on_result = learner, process, on_result
        self._patience = settings.early_stopping_patience
        self._overlap = settings.overlap_eval is not False
        self._outcomes: Future[dict[str, np.ndarray]] | None = None
        self._closed = False

    @property
    def exhausted(self) -> bool:
        return 0 < self._patience <= self.without_gain

    def outcomes_of(self, logits: np.ndarray) -> np.ndarray:
        data = self._learner.data
        return data.task.outcomes_in_parts(data.evals["eval"].truth, logits.__getitem__)

    def catch_up(self, history: History) -> None:
        """Start the validations that an earlier process left undone."""
        if self.pending:
            self._start(self.pending)
        step = self._learner.state.step
        if step and step not in history.validations:
            self._validate(step)
        self.wait_if_decisive()

    def after_step(self, record: StepRecord) -> None:
        self._validate(record.step)

    def wait_if_decisive(self) -> None:
        decisive = 0 < self._patience <= self.without_gain + 1 and self.chosen is not None
        if decisive or not self._overlap:
            self._collect(block=True)

    def finish(self, stopped: bool) -> None:
        if not stopped:
            self._collect(block=True)

    def close(self) -> None:
        self._closed = True
        if self._outcomes is not None:
            wait([self._outcomes])

    def _validate(self, step: int) -> None:
        learner = self._learner
        due = bool(learner.data.evals) and learner.schedule.validates(step)
        self._collect(block=due)
        if due:
            with self._process.clock.phase("validation"):
                self._start(
                    Snapshot(step, learner.state.snapshot(copy=step < learner.schedule.total))
                )

    def _start(self, snapshot: Snapshot) -> None:
        process, schedule = self._process, self._learner.schedule
        # Scores that only show progress may have the step's rounding, and with it its speed.
        counts = self.metric or snapshot.step == schedule.total
        precision = "float32" if counts else schedule.settings.precision

        def go_on() -> None:
            if self._closed:
                raise CancelledError
            process.stop.check()

        def outcomes() -> dict[str, np.ndarray]:
            own = slice(process.group.process, None, process.group.size)
            with process.clock.beside("validation"):
                return self._learner.scorer.outcomes(snapshot.weights, own, go_on, precision)

        self.pending, self._outcomes = snapshot, background(outcomes)

    def _collect(self, block: bool) -> None:
        """Count the pending result if it is there, or wait for it. Its errors surface here."""
        group = self._process.group
        if self._outcomes is None or not (block or all(group.exchange(self._outcomes.done()))):
            return
        with self._process.clock.phase("validation"):
            parts = self._outcomes.result()
            group.exchange(None)
            scored = self._judge({name: group.sum(part) for name, part in parts.items()})
        if self.chosen is None or self._beats(scored, self.chosen):
            self.chosen, self.without_gain = scored, 0
        else:
            self.without_gain += 1
        self.pending = self._outcomes = None
        self._on_result(scored.step, scored.scores)

    def _judge(self, outcomes: dict[str, np.ndarray]) -> Scored:
        assert self.pending is not None
        step, data = self.pending.step, self._learner.data
        if not all(np.isfinite(array[:, LOSS]).all() for array in outcomes.values()):
            raise DivergedError(
                f"The model of step {step} gives logits that are not finite, so training stopped. "
                "Lower --learning_rate."
            )
        own = data.scores(outcomes)
        # The last digit of a score may depend on the processor, and no decision must.
        scores = self._process.group.from_leader(own)
        weights = self.pending.weights if self.metric else None
        return Scored(step, scores, outcomes["eval"], weights)

    def _beats(self, new: Scored, old: Scored) -> bool:
        if self.metric is None:
            return True
        # On a small set scores are often equal, and the earliest of those models is no better.
        names = [self.metric, "loss"] if self._learner.data.recipe == "auto" else [self.metric]
        split = "tuning" if "tuning" in new.scores else "eval"  # see `fitting.start`
        gains = (gain(name, old.scores[split][name], new.scores[split][name]) for name in names)
        return next(filter(None, gains), 0) > 0
