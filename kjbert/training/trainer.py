"""Runs a learner's steps with their hooks, in a plain loop or in `fit()`, and saves progress."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import jax
import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.errors import InputError, RunError
from kjbert.model.spec import Weights
from kjbert.runtime.background import background
from kjbert.runtime.keras_import import import_keras
from kjbert.storage.checkpoints import Checkpoint
from kjbert.training.batches import HostBatch
from kjbert.training.hooks.history import History, Scores, StepRecord
from kjbert.training.hooks.hook import Hook, Process
from kjbert.training.hooks.validation import Snapshot, ValidatedModel, Validation
from kjbert.training.learner import Learner
from kjbert.training.steps.common import StepState

log = logging.getLogger(__name__)


class Trainer:
    """Holds a run's learner, history and validation. Making one starts compiling the step.

    A loop calls `train` and `after_step` for each of `batches`, until the run is `finished`.
    """

    def __init__(self, learner: Learner, settings: ValidationSettings, process: Process) -> None:
        self.state, self.schedule = learner.state, learner.schedule
        self.history = History(learner.schedule)
        self.validation = Validation(learner, settings, process, self._after_validation)
        self.batches: Iterator[HostBatch] = iter(())
        self.initial_head: Weights = {}  # if this process has fitted one on the frozen encoder
        self.learner, self._process = learner, process
        self._compiling = background(process.clock.in_background("compilation")(learner.compile))

    @property
    def finished(self) -> bool:
        """Whether the last step is done, or early stopping has ended the run."""
        return self.state.step >= self.schedule.total or self.validation.out_of_patience

    def load(self, weights: Weights, checkpoint: Checkpoint | None) -> None:
        """Start from the initial `weights`, or resume from `checkpoint` if there is one."""
        self.state.step = checkpoint.step if checkpoint else 0
        self.learner.load(weights, checkpoint.arrays if checkpoint else None)
        if checkpoint:
            self._restore(checkpoint)
            log.info("Resuming after step %d of %d.", checkpoint.step, self.schedule.total)

    def checkpoint(self) -> Checkpoint:
        """Return all that a resume needs. Its arrays are views, valid until the next step.

        The step's number is also the position in the data, since it decides batches and dropout.
        """
        state, validation, chosen = self.state, self.validation, self.validation.chosen
        arrays = {**state.to_arrays(), "history": self.history.steps()}
        if chosen:
            arrays["chosen_outcomes"] = chosen.outcomes
        meta = {
            "idle_word_factor": state.idle_word_factor,
            "validations": {str(step): scores for step, scores in self.history.validations.items()},
            "chosen_step": chosen and chosen.step,
            "without_gain": validation.without_gain,
            "time": self._process.clock.totals(),
        }
        # A snapshot of the present step is not stored, because the state gives it again.
        earlier = [
            each for each in (chosen, validation.pending) if each and each.step != state.step
        ]
        attachments = {f"weights-{each.step}": each.weights for each in earlier if each.weights}
        return Checkpoint(state.step, meta, arrays, attachments)

    def run(self, loop: Callable[["Trainer"], None], hooks: Sequence[Hook]) -> None:
        """Train to the end with `loop`. The `hooks` run in order, and must include `validation`."""
        clock, stop, self._hooks = self._process.clock, self._process.stop, hooks
        with ExitStack() as stack:
            prefetched = self.learner.batches.prefetch(self.state.step + 1)
            stack.callback(prefetched.close)
            first = list(itertools.islice(prefetched, 1))  # It is made while the step compiles.
            batches = itertools.chain(first, prefetched)
            self.batches = iter(clock.phase("waiting_for_data")(lambda: next(batches, None)), None)
            with clock.phase("compilation"):
                self._compiling.result()
            for hook in hooks:
                hook.open()
                stack.callback(hook.close)
            clock.enter("steps")
            try:
                stop.respond("defer")
                self.validation.catch_up(self.history)
                if not self.finished:
                    loop(self)
                for hook in hooks:
                    hook.finish(stopped=False)
                stop.respond("raise")
            except (KeyboardInterrupt, SystemExit):
                self._finish_early()
                raise
            except (InputError, RunError):
                # A full disk fails the log too as it closes, and the first error says more.
                with suppress(InputError, RunError):
                    stack.close()
                raise

    def train(self, batch: HostBatch) -> StepRecord:
        """Take the next step at the schedule's learning rate, unless a signal asks to stop."""
        self._process.stop.check()
        return self.learner.train(batch, self.schedule.learning_rate(self.state.step + 1))

    def after_step(self, record: StepRecord) -> None:
        """Add a finished step to the history, and call the hooks."""
        self.history.add_step(record)
        if record.step == self.schedule.total:
            self.learner.end_training()
        for hook in self._hooks:
            hook.after_step(record)
        self.validation.wait_if_decisive()

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Put back what `checkpoint` stored, apart from the state's arrays, which are loaded."""
        meta, arrays, validation = checkpoint.meta, checkpoint.arrays, self.validation
        if "time" in meta:
            self._process.clock.add(meta["time"])
        self.state.idle_word_factor = meta["idle_word_factor"]
        validation.without_gain = meta["without_gain"]
        self.history.restore(arrays["history"], meta["validations"])
        snapshots = {int(name.rsplit("-", 1)[1]): w for name, w in checkpoint.attachments.items()}
        if step := meta["chosen_step"]:
            weights: Weights | None = None
            if validation.metric:
                weights = self.state.snapshot() if step == self.state.step else snapshots.pop(step)
            if "chosen_logits" in arrays:  # Version 1 of the format stored logits.
                data, logits = self.learner.data, arrays["chosen_logits"]
                outcomes = data.task.outcomes_in_parts(data.evals["eval"].truth, logits.__getitem__)
            else:
                outcomes = np.array(arrays["chosen_outcomes"])
            scores = self.history.validations[step]
            validation.chosen = ValidatedModel(step, scores, outcomes, weights)
        if snapshots:
            validation.pending = Snapshot(*snapshots.popitem())

    def _after_validation(self, step: int, scores: Scores) -> None:
        self.history.validations[step] = scores
        for hook in self._hooks:
            hook.after_validation(step, scores)

    def _finish_early(self) -> None:
        # Only a second Ctrl-C can come in the middle of a step's update.
        if not self._process.stop.forced and len(self.history) == self.state.step:
            for hook in self._hooks:
                hook.finish(stopped=True)
            log.info("Stopped after step %d. Run the same command again to go on.", self.state.step)


def custom_loop(trainer: Trainer) -> None:
    """Run the default loop, which is the alternative to Keras's `fit()`."""
    for batch in trainer.batches:
        trainer.after_step(trainer.train(batch))
        if trainer.finished:
            break


def fit_loop(trainer: Trainer) -> None:
    """Train with `fit()`, which gets the trainer's packed batches and its compiled step."""
    state, structure = trainer.state, None

    def inputs() -> Iterator[Any]:
        nonlocal structure
        for batch in trainer.batches:
            arrays, structure = jax.tree.flatten(batch)
            yield (tuple(arrays),)

    def train_function(keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        weights, others, slots, metrics = keras_state
        pairs = zip(state.variables, (weights, slots), strict=True)
        state.values = StepState(*(dict(zip(*pair, strict=True)) for pair in pairs))
        record = trainer.train(jax.tree.unflatten(structure, map(np.asarray, next(iterator)[0])))
        pairs = zip(state.variables, state.values, strict=True)
        weights, slots = ([values[name] for name in names] for names, values in pairs)
        return record._asdict(), (weights, others, slots, metrics)

    def after_step(batch: int, logs: dict[str, float]) -> None:
        types = StepRecord.__annotations__  # Keras has made floats of all logs.
        trainer.after_step(StepRecord(*(cast(logs[key]) for key, cast in types.items())))
        model.stop_training = trainer.finished

    model, steps = trainer.learner.keras_model(), trainer.schedule.total - state.step
    model.train_function = train_function
    hooks = import_keras().callbacks.LambdaCallback(on_train_batch_end=after_step)
    hooks.async_safe = False  # or Keras might call it from another thread, too late to stop
    model.fit(inputs(), steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[hooks])
