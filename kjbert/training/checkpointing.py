"""What a checkpoint holds, and when one is written."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import numpy as np

from kjbert.runtime.background import background
from kjbert.spec import Weights
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
from kjbert.training.clock import Clock
from kjbert.training.history import History
from kjbert.training.state import TrainState
from kjbert.training.validation import Scored, Snapshot, Validation

LONGEST_GAP = 600.0  # seconds


class Checkpointing:
    """Copies the state on the main thread, and writes the copy in the background.

    The step number is also the data position: batches and dropout depend on nothing else.
    """

    def __init__(
        self,
        store: CheckpointStore,
        state: TrainState,
        history: History,
        validation: Validation,
        clock: Clock,
        check_lock: Callable[[], None],
    ) -> None:
        self._store, self._state, self._history = store, state, history
        self._validation, self._clock, self._check_lock = validation, clock, check_lock
        self._writing: Future[None] | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()

    def overdue(self, step_seconds: float) -> bool:
        """Whether another step would make the gap between checkpoints too long."""
        return time.monotonic() + step_seconds - self._saved_at >= LONGEST_GAP

    def save(self) -> None:
        """Start writing the present state, unless its step is saved already."""
        self.collect(block=True)  # so that only one copy is in memory
        state, chosen, pending = self._state, self._validation.chosen, self._validation.pending
        step = state.step
        if step == self._saved_step:
            return
        arrays = {**state.to_arrays(), "history": self._history.steps()}
        # A snapshot of this very step is made again from the state.
        snapshots = [s for s in (chosen, pending) if s and s.weights and s.step != step]
        attachments = {_name(s.step): s.weights for s in snapshots}
        if chosen:
            arrays["chosen_logits"] = chosen.logits
        meta = {
            "idle_word_factor": state.idle_word_factor,
            "validations": {str(at): scores for at, scores in self._history.validations.items()},
            "chosen_step": chosen and chosen.step,
            "without_gain": self._validation.without_gain,
        }

        def write() -> None:
            with self._clock.beside("saves"):
                self._check_lock()
                self._store.save(step, arrays, meta, attachments)

        self._writing = background(write)
        self._saved_step, self._saved_at = step, time.monotonic()

    def collect(self, block: bool) -> None:
        """Raise the error of a write that has ended, or wait for it to end."""
        if self._writing is not None and (block or self._writing.done()):
            wait([self._writing])
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        if self._writing is not None:
            wait([self._writing])

    def restore(self, checkpoint: Checkpoint) -> Snapshot | None:
        """Put back all but the state's arrays, which are loaded already.

        Returns an earlier step's snapshot that is still to be scored.
        """
        state, meta, self._saved_step = self._state, checkpoint.meta, checkpoint.step
        state.idle_word_factor = meta["idle_word_factor"]
        self._history.restore(checkpoint.arrays["history"], meta["validations"])
        self._validation.without_gain = meta["without_gain"]
        stored = dict(checkpoint.attachments)

        def weights_at(step: int) -> Weights:
            return state.snapshot() if step == state.step else stored.pop(_name(step))

        if step := meta["chosen_step"]:
            self._validation.chosen = Scored(
                step,
                self._history.validations[step],
                np.array(checkpoint.arrays["chosen_logits"]),
                weights_at(step) if self._validation.metric else None,
            )
        unscored = [int(name.rsplit("-", 1)[1]) for name in stored]
        return Snapshot(unscored[0], weights_at(unscored[0])) if unscored else None


def _name(step: int) -> str:
    return f"weights-{step}"
