"""The hook that decides when to save a checkpoint, and writes it in the background."""

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace

from kjbert.runtime.background import background
from kjbert.storage.checkpoints import CheckpointStore
from kjbert.storage.lock import JobLock
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.history import StepRecord
from kjbert.training.hooks.hook import Hook
from kjbert.training.trainer import Trainer

LONGEST_GAP = 600.0  # seconds between two checkpoints


class Checkpointing(Hook):
    """Saves `every` so many steps, where the schedule says so, and when the run ends or stops.

    The next step waits until the operating system has taken the state's bytes, so the process holds
    no second copy. An upload would take too long for that, so it works on a copy.
    """

    def __init__(
        self, trainer: Trainer, store: CheckpointStore, every: int, lock: JobLock, clock: Clock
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
        if self._trainer.state.step == self._saved_step:
            return
        saved, copied = self._trainer.checkpoint(), threading.Event()
        if self._store.is_remote:
            saved = replace(saved, arrays={name: a.copy() for name, a in saved.arrays.items()})
            copied.set()

        def write() -> None:
            with self._clock.in_background("saves"):
                self._lock.check()
                self._store.save(saved, copied.set)

        self._writing = background(write)
        self._writing.add_done_callback(lambda _: copied.set())
        self._saved_step, self._saved_at = saved.step, time.monotonic()
        if not self._trainer.finished:
            copied.wait()

    def _collect(self, block: bool) -> None:
        """Raise the last write's error, if it has ended with one. With `block`, wait for it."""
        if self._writing is not None and (block or self._writing.done()):
            wait([self._writing])
            writing, self._writing = self._writing, None
            writing.result()
