"""Puts the parts of a training run together, and runs them around each step."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

from kjbert.config.settings import JobSettings
from kjbert.data.examples import JobData
from kjbert.errors import InputError, RunError
from kjbert.reports.progress import Progress
from kjbert.reports.summary import describe_scores
from kjbert.runtime.background import background
from kjbert.runtime.plan import CorePlan
from kjbert.runtime.signals import Stop
from kjbert.runtime.team import Team
from kjbert.runtime.team import log as team_log
from kjbert.spec import Architecture, Weights
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
from kjbert.storage.folder import Folder
from kjbert.training.batches import Drawn
from kjbert.training.checkpointing import Checkpointing
from kjbert.training.clock import Clock
from kjbert.training.history import History, Scores, StepRecord
from kjbert.training.learner import Learner
from kjbert.training.schedule import Schedule
from kjbert.training.shared import SharedValidation, UnwrittenHistory
from kjbert.training.validation import Snapshot, Validation

log = logging.getLogger(__name__)


class Trainer:
    """Both loops are `train` and `after_step` for each of `batches`, until `finished`."""

    def __init__(
        self,
        settings: JobSettings,
        architecture: Architecture,
        data: JobData,
        cores: CorePlan,
        folder: Folder,
        store: CheckpointStore,
        clock: Clock,
        stop: Stop,
        check_lock: Callable[[], None],
        team: Team | None = None,
    ) -> None:
        assert data.train is not None
        self.architecture, self.task = architecture, data.task
        self._settings, self._data = settings, data
        self._clock, self._stop, self._check_lock = clock, stop, check_lock
        checks = settings.validation
        self.schedule = Schedule(settings.training, len(data.train), checks.num_eval_per_epoch)
        self._writes = team is None or team.leads
        with clock.phase("compilation"):
            self._learner = Learner(
                self.schedule, architecture, data, cores, checks.eval_batch_size, team
            )
        self.state = self._learner.state
        self.history = (History if self._writes else UnwrittenHistory)(folder, self.schedule)
        validation = partial(SharedValidation, team) if team else Validation
        self.validation = validation(
            self._learner.score,
            data,
            checks,
            checks.overlap_eval is not False,
            clock,
            self._validated,
        )
        self._saves = Checkpointing(
            store, self.state, self.history, self.validation, clock, check_lock
        )
        self._unscored: Snapshot | None = None
        self.batches: Iterator[Drawn] = iter(())

    @property
    def finished(self) -> bool:
        return self.state.step >= self.schedule.total or self.validation.exhausted

    def prepare(self, weights: Weights, checkpoint: Checkpoint | None) -> None:
        """Compile, and meanwhile build the model and put the weights in place."""

        def compile_step() -> None:
            with self._clock.beside("compilation"):
                self._learner.compile()

        self._compiling = background(compile_step)
        self.state.step = checkpoint.step if checkpoint else 0
        self._learner.load(weights, checkpoint.arrays if checkpoint else None)
        if checkpoint:
            self._unscored = self._saves.restore(checkpoint)
            log.info("Resuming after step %d of %d.", checkpoint.step, self.schedule.total)
        if self._settings.cores.log_device_placement:
            self._log_placement()

    def run(self, loop: Callable[["Trainer"], None]) -> None:
        """Train to the end."""
        with ExitStack() as stack:
            for part in (self.validation, self._saves):
                stack.enter_context(closing(part))
            ahead = stack.enter_context(closing(self._learner.batches.ahead(self.state.step + 1)))
            first = list(itertools.islice(ahead, 1))
            self.batches = self._timed(itertools.chain(first, ahead))
            with self._clock.phase("compilation"):
                self._compiling.result()
            self.history.open()
            stack.enter_context(closing(self.history))
            self._progress = stack.enter_context(Progress(self.schedule.total, self.state.step))
            self._clock.enter("steps")
            self._stop.respond("defer")
            try:
                self._catch_up()
                if not self.finished:
                    loop(self)
                with self._clock.phase("validation"):
                    self.validation.collect(block=True)
                self._save(wait=True)
                self._stop.respond("raise")
            except (KeyboardInterrupt, SystemExit):
                self._save_before_stopping()
                raise
            except (InputError, RunError):
                # A full disk fails the log too as it closes, and the first error says more.
                with suppress(InputError, RunError):
                    stack.close()
                raise
        self.history.tidy()

    def train(self, drawn: Drawn) -> StepRecord:
        self._stop.check()
        return self._learner.train(drawn, self.schedule.learning_rate(self.state.step + 1))

    def after_step(self, record: StepRecord) -> None:
        step, schedule = record.step, self.schedule
        self._check_lock()
        self.history.add_step(record)
        loop_loss = self.history.last_loop().loss if schedule.ends_loop(step) else None
        self._progress.update(record.loss, record.tokens, record.seconds, loop_loss)
        self._saves.collect(block=False)
        self._validate()
        if (
            self.finished
            or schedule.ends_epoch(step)
            or step % self._settings.output.save_checkpoints_steps == 0
            or self._saves.overdue(record.seconds)
        ):
            self._save(wait=False)
        self._wait_if_decisive()

    def _catch_up(self) -> None:
        """Start the validations that an earlier process left undone."""
        if self._unscored:
            self.validation.start(self._unscored, self._stop.check)
            self._unscored = None
        if self.state.step and self.state.step not in self.history.validations:
            self._validate()
        self._wait_if_decisive()

    def _validate(self) -> None:
        step = self.state.step
        due = bool(self._data.evals) and self.schedule.validates(step)
        with self._clock.phase("validation"):
            self.validation.collect(block=due)
            if due:
                self.validation.start(Snapshot(step, self.state.snapshot()), self._stop.check)

    def _wait_if_decisive(self) -> None:
        if self.validation.must_wait:
            with self._clock.phase("validation"):
                self.validation.collect(block=True)

    def _validated(self, step: int, scores: Scores) -> None:
        self.history.add_validation(step, scores)
        log.info("Validation at step %d: %s", step, describe_scores(self.task, scores["eval"]))

    def _save(self, wait: bool) -> None:
        if not self._writes:
            return
        with self._clock.phase("saves"):
            self._saves.save()
            self._saves.collect(block=wait)

    def _save_before_stopping(self) -> None:
        # Only a second Ctrl-C can come in the middle of a step's update.
        if self._stop.insisted or len(self.history) != self.state.step:
            return
        self._save(wait=True)
        say = log.info if self._writes else team_log.info
        say("Stopped after step %d. Run the same command again to go on.", self.state.step)

    def _timed(self, batches: Iterator[Drawn]) -> Iterator[Drawn]:
        while True:
            with self._clock.phase("waiting_for_data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _log_placement(self) -> None:
        tiles, moments = self._learner.batches.make(1).batch.tiles, self.state.values.slots.values()
        for device, (examples, tokens) in enumerate(zip(tiles.examples, tiles.tokens, strict=True)):
            log.info(
                "Device %d: %d examples of the first batch, in tiles of %s tokens. It holds a "
                "replica of the weights, and %.1f MB of the optimizer's state.",
                *(device, examples.sum(), ", ".join(map(str, tokens[tokens > 0])) or 0),
                sum(array.addressable_data(device).nbytes for array in moments) / 1e6,
            )


def custom_loop(trainer: Trainer) -> None:
    for batch in trainer.batches:
        trainer.after_step(trainer.train(batch))
        if trainer.finished:
            break
