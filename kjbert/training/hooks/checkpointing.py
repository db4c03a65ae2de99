"""What a checkpoint holds, and when one is written.

The step number is also the data position: batches and dropout depend on nothing else.
"""

import threading
import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

import numpy as np

from kjbert.model.spec import Weights
from kjbert.runtime.background import background
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
from kjbert.storage.lock import JobLock
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.history import History, StepRecord
from kjbert.training.hooks.hook import Hook
from kjbert.training.hooks.validation import Scored, Snapshot, Validation
from kjbert.training.state import TrainState

if TYPE_CHECKING:
    from kjbert.training.trainer import Trainer

LONGEST_GAP = 600.0  # seconds


class Checkpointing(Hook):
    """Writes in the background. Steps wait only until the system has taken the state's bytes, so
    that no second copy of it is held. An upload takes too long for that, so a bucket gets a
    copy."""

    def __init__(
        self, trainer: "Trainer", store: CheckpointStore, every: int, lock: JobLock, clock: Clock
    ) -> None:
        self._trainer, self._store, self._every = trainer, store, every
        self._lock, self._clock = lock, clock
        self._writing: Future[None] | None = None
        self._saved_step, self._saved_at = trainer.state.step, time.monotonic()

    def after_step(self, record: StepRecord) -> None:
        self._collect(block=False)
        if (
            self._trainer.finished
            or self._trainer.schedule.saves(record.step)
            or record.step % self._every == 0
            or time.monotonic() + record.seconds - self._saved_at >= LONGEST_GAP
        ):
            with self._clock.phase("saves"):
                self._save()

    def finish(self, stopped: bool) -> None:
        with self._clock.phase("saves"):
            self._save()
            self._collect(block=True)

    def close(self) -> None:
        if self._writing is not None:
            wait([self._writing])

    def _save(self) -> None:
        self._collect(block=True)
        trainer = self._trainer
        if trainer.state.step == self._saved_step:
            return
        made = capture(trainer.state, trainer.history, trainer.validation, self._clock)
        arrays, taken = made.arrays, threading.Event()
        if self._store.is_remote:
            arrays = {name: array.copy() for name, array in arrays.items()}
            taken.set()

        def write() -> None:
            with self._clock.beside("saves"):
                self._lock.check()
                self._store.save(made.step, arrays, made.meta, made.attachments, taken.set)

        self._writing = background(write)
        self._writing.add_done_callback(lambda _: taken.set())
        self._saved_step, self._saved_at = made.step, time.monotonic()
        if not trainer.finished:
            taken.wait()

    def _collect(self, block: bool) -> None:
        """Raise the error of a write that has ended, or wait for it to end."""
        if self._writing is not None and (block or self._writing.done()):
            wait([self._writing])
            writing, self._writing = self._writing, None
            writing.result()


def capture(
    state: TrainState, history: History, validation: Validation, clock: Clock
) -> Checkpoint:
    chosen = validation.chosen
    held = [snapshot for snapshot in (chosen, validation.pending) if snapshot]
    arrays = {**state.to_arrays(), "history": history.steps()}
    if chosen:
        arrays["chosen_outcomes"] = chosen.outcomes
    # A snapshot of this very step is made again from the state.
    snapshots = [s for s in held if s.step != state.step]
    meta = {
        "idle_word_factor": state.idle_word_factor,
        "validations": {str(step): scores for step, scores in history.validations.items()},
        "chosen_step": chosen and chosen.step,
        "without_gain": validation.without_gain,
        "time": clock.so_far(),
    }
    attachments = {f"weights-{s.step}": s.weights for s in snapshots if s.weights}
    return Checkpoint(state.step, meta, arrays, attachments)


def restore(
    checkpoint: Checkpoint,
    state: TrainState,
    history: History,
    validation: Validation,
    clock: Clock,
) -> None:
    """Put back all but the state's arrays, which are loaded already."""
    meta, arrays = checkpoint.meta, checkpoint.arrays
    if "time" in meta:
        clock.add(meta["time"])
    state.idle_word_factor, validation.without_gain = meta["idle_word_factor"], meta["without_gain"]
    history.restore(checkpoint.arrays["history"], meta["validations"])
    stored = {int(name.rsplit("-", 1)[1]): kept for name, kept in checkpoint.attachments.items()}
    if step := meta["chosen_step"]:
        weights: Weights | None = None
        if validation.metric:
            weights = state.snapshot() if step == state.step else stored.pop(step)
        if "chosen_logits" in arrays:  # format version 1
            outcomes = validation.outcomes_of(arrays["chosen_logits"])
        else:
            outcomes = np.array(arrays["chosen_outcomes"])
        validation.chosen = Scored(step, history.validations[step], outcomes, weights)
    if stored:
        validation.pending = Snapshot(*stored.popitem())
