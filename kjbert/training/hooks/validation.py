"""Scores snapshots of the weights while training goes on, and picks the model to export."""

from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, wait
from typing import NamedTuple

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.errors import DivergedError
from kjbert.model.spec import Weights
from kjbert.runtime.background import background
from kjbert.tasks.task import LOSS, gain
from kjbert.training.hooks.history import History, Scores, StepRecord
from kjbert.training.hooks.hook import Hook, Process
from kjbert.training.learner import Learner


class Snapshot(NamedTuple):
    """The result of `TrainState.snapshot` after a step."""

    step: int
    weights: Weights


class ValidatedModel(NamedTuple):
    """The model of one step, with its validation results."""

    step: int
    scores: Scores
    outcomes: np.ndarray  # on the first validation set
    weights: Weights | None  # kept only for the best model
    logits: Mapping[str, np.ndarray] = {}  # by validation set, where they spare calibration a pass


class Validation(Hook):
    """Validates in a background thread, keeps the best model, and decides on early stopping.

    Each process scores its part of the examples. No decision depends on when a result arrives: the
    main thread waits for it before the next validation, and at once if it could stop the run.
    """

    def __init__(
        self,
        learner: Learner,
        settings: ValidationSettings,
        process: Process,
        on_result: Callable[[int, Scores], None],
    ) -> None:
        self.chosen: ValidatedModel | None = None  # the best so far, or without a metric the latest
        self.without_gain = 0  # validations since the best one
        self.pending: Snapshot | None = None  # the one that is being scored
        self.metric = settings.best_metric
        if settings.early_stopping_patience and not self.metric:
            self.metric = learner.data.task.headline[0]
        self._learner, self._process, self._on_result = learner, process, on_result
        self._patience = settings.early_stopping_patience
        self._overlap = settings.overlap_eval is not False
        self._outcomes: Future[dict[str, np.ndarray]] | None = None
        self._logits: dict[str, np.ndarray] = {}
        self._closed = False

    @property
    def out_of_patience(self) -> bool:
        """Whether early stopping ends the run, because too many validations brought no gain."""
        return 0 < self._patience <= self.without_gain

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
        """Wait for the pending result if it could stop the run, or if overlapping is off."""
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
                weights = learner.state.snapshot(copy=step < learner.schedule.total)
                self._start(Snapshot(step, weights))

    def _start(self, snapshot: Snapshot) -> None:
        process, schedule = self._process, self._learner.schedule
        # Scores that only show progress are computed in the training precision, which is faster.
        needs_float32 = self.metric or snapshot.step == schedule.total
        precision = "float32" if needs_float32 else schedule.settings.precision

        def check() -> None:
            if self._closed:
                raise CancelledError
            process.stop.check()

        def outcomes() -> dict[str, np.ndarray]:
            part = slice(process.group.rank, None, process.group.size)
            kept = self._logits if needs_float32 and process.group.size == 1 else None
            with process.clock.in_background("validation"):
                return self._learner.scorer.outcomes(snapshot.weights, part, check, precision, kept)

        self._logits = {}
        self.pending, self._outcomes = snapshot, background(outcomes)

    def _collect(self, block: bool) -> None:
        """Take in the pending result if it is ready, or with `block` wait for it."""
        group = self._process.group
        if self._outcomes is None or not (block or all(group.exchange(self._outcomes.done()))):
            return
        with self._process.clock.phase("validation"):
            parts = self._outcomes.result()
            group.exchange(None)
            validated = self._score({name: group.sum(part) for name, part in parts.items()})
        if self.chosen is None or self._beats(validated, self.chosen):
            self.chosen, self.without_gain = validated, 0
        else:
            self.without_gain += 1
        self.pending = self._outcomes = None
        self._on_result(validated.step, validated.scores)

    def _score(self, outcomes: dict[str, np.ndarray]) -> ValidatedModel:
        assert self.pending is not None
        step, data = self.pending.step, self._learner.data
        if not all(np.isfinite(array[:, LOSS]).all() for array in outcomes.values()):
            raise DivergedError(
                f"The model of step {step} gives logits that are not finite, so training stopped. "
                "Lower --learning_rate."
            )
        # The last digit of a score may depend on the processor, but all processes must agree.
        scores = self._process.group.from_leader(data.scores(outcomes))
        weights = self.pending.weights if self.metric else None
        return ValidatedModel(step, scores, outcomes["eval"], weights, self._logits)

    def _beats(self, new: ValidatedModel, old: ValidatedModel) -> bool:
        if self.metric is None:
            return True
        # On a small set the metric often ties, so the loss then decides.
        names = [self.metric, "loss"] if self._learner.data.recipe == "auto" else [self.metric]
        split = "tuning" if "tuning" in new.scores else "eval"  # training rows that were set aside
        gains = (gain(name, old.scores[split][name], new.scores[split][name]) for name in names)
        return next(filter(None, gains), 0) > 0
