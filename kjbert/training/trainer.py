"""Runs a learner's steps, and the hooks after each."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from kjbert.config.settings import ValidationSettings
from kjbert.errors import InputError, RunError
from kjbert.model.spec import Weights
from kjbert.runtime.background import background
from kjbert.storage.checkpoints import Checkpoint
from kjbert.training.batches import HostBatch
from kjbert.training.hooks.checkpointing import restore
from kjbert.training.hooks.history import History, Scores, StepRecord
from kjbert.training.hooks.hook import Hook, Process
from kjbert.training.hooks.validation import Validation
from kjbert.training.learner import Learner

log = logging.getLogger(__name__)


class Trainer:
    """A loop is `train` and `after_step` for each of `batches`, until `finished`."""

    def __init__(self, learner: Learner, settings: ValidationSettings, process: Process) -> None:
        self.state, self.schedule = learner.state, learner.schedule
        self.history = History(learner.schedule)
        self.validation = Validation(learner, settings, process, self._validated)
        self.batches: Iterator[HostBatch] = iter(())
        self.learner, self._process = learner, process

        def compile_step() -> None:
            with process.clock.beside("compilation"):
                learner.compile()

        self._compiling = background(compile_step)

    @property
    def finished(self) -> bool:
        return self.state.step >= self.schedule.total or self.validation.exhausted

    def load(self, weights: Weights, checkpoint: Checkpoint | None) -> None:
        """Put the weights in place, while the step compiles."""
        self.state.step = checkpoint.step if checkpoint else 0
        self.learner.load(weights, checkpoint.arrays if checkpoint else None)
        if checkpoint:
            restore(checkpoint, self.state, self.history, self.validation, self._process.clock)
            log.info("Resuming after step %d of %d.", checkpoint.step, self.schedule.total)

    def run(self, loop: Callable[["Trainer"], None], hooks: Sequence[Hook]) -> None:
        """Train to the end. The hooks are called in their order, and `validation` is one."""
        (clock, stop), self._hooks = (self._process.clock, self._process.stop), hooks
        with ExitStack() as stack:
            ahead = stack.enter_context(closing(self.learner.batches.ahead(self.state.step + 1)))
            first = list(itertools.islice(ahead, 1))
            self.batches = self._timed(itertools.chain(first, ahead))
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

    def train(self, drawn: HostBatch) -> StepRecord:
        self._process.stop.check()
        return self.learner.train(drawn, self.schedule.learning_rate(self.state.step + 1))

    def after_step(self, record: StepRecord) -> None:
        self.history.add_step(record)
        if record.step == self.schedule.total:
            self.learner.end_training()
        for hook in self._hooks:
            hook.after_step(record)
        self.validation.wait_if_decisive()

    def _validated(self, step: int, scores: Scores) -> None:
        self.history.validations[step] = scores
        for hook in self._hooks:
            hook.after_validation(step, scores)

    def _finish_early(self) -> None:
        # Only a second Ctrl-C can come in the middle of a step's update.
        if not self._process.stop.forced and len(self.history) == self.state.step:
            for hook in self._hooks:
                hook.finish(stopped=True)
            self._process.group.log.info(
                "Stopped after step %d. Run the same command again to go on.", self.state.step
            )

    def _timed(self, batches: Iterator[HostBatch]) -> Iterator[HostBatch]:
        while True:
            with self._process.clock.phase("waiting_for_data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


def custom_loop(trainer: Trainer) -> None:
    for batch in trainer.batches:
        trainer.after_step(trainer.train(batch))
        if trainer.finished:
            break
