"""Times the real training step of a job, on its first few batches, without files or validation."""

import resource
import time
from dataclasses import dataclass, replace

from kjbert.config.settings import CoreSettings, JobSettings
from kjbert.data.examples import Examples, JobData
from kjbert.data.load import load_job_data
from kjbert.distributed.group import ProcessGroup
from kjbert.kernels.choice import choose_form, choose_precision
from kjbert.runtime.children import peak_bytes
from kjbert.runtime.cores import allowed_cpus, pin, restrict_to
from kjbert.runtime.start import start_runtime
from kjbert.spec import Architecture
from kjbert.studies.step_parts import profile
from kjbert.studies.worker import Worker
from kjbert.training.schedule import Schedule
from kjbert.weights.source import open_source

PROFILED_STEPS = 2  # unless they are quick
_BATCHES = 6
_ALONE = ProcessGroup()


@dataclass(frozen=True)
class Job:
    """The user's job, with its precision decided, read and tokenized once for all timers."""

    settings: JobSettings
    model: str  # in words
    architecture: Architecture
    data: JobData

    @property
    def train(self) -> Examples:
        return self.data.lessons

    def start_timer(self, cores: CoreSettings) -> Worker:
        """A `StepTimer` in a process of its own."""
        return Worker(f"{__name__}:StepTimer", self, cores)


def read_job(settings: JobSettings) -> Job:
    training = settings.training
    precision = choose_precision(training.precision, choose_form(training.kernels, training.pack))
    settings = replace(settings, training=replace(training, precision=precision))
    source = open_source(settings.model)
    architecture = settings.training.applied_to(source.architecture)
    data = load_job_data(
        settings.data,
        settings.stages,
        architecture=architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
    )
    data = replace(data, test=None, evals={}, tuning=None, rows={})
    return Job(settings, source.description, architecture, data)


@dataclass(frozen=True)
class WarmUp:
    step_seconds: float
    peak_bytes: int
    loss: float  # of one batch: the same for all settings, up to rounding
    cpus: tuple[int, ...]  # that the process may run on
    shares: dict[str, float]  # of a step's time, by PARTS


@dataclass(frozen=True)
class Turn:
    steps: int
    tokens: int
    seconds: float


class StepTimer:
    """Trains at a rate of 0, which does the same work and keeps the weights equal in all timers."""

    def __init__(self, job: Job, cores: CoreSettings, group: ProcessGroup = _ALONE) -> None:
        settings, training, cpus = job.settings, job.settings.training, allowed_cpus()
        plan = start_runtime(cores, job.architecture, training.train_batch_size)
        # It compiles on any core, and picks its own only when the other timers are idle.
        pin(cpus)
        self._cores = cores.num_cores or len(cpus)

        from kjbert.training.learner import Learner  # only now may JAX load

        schedule = Schedule(training, len(job.train))
        self._learner = learner = Learner(
            schedule, job.architecture, job.data, plan, settings.validation.eval_batch_size, group
        )
        learner.compile()
        learner.load(open_source(settings.model).load(job.data.task, training.seed))
        # An epoch's short last batch is rare in a run, and would not be among so few.
        whole = max(1, len(job.train) // training.train_batch_size)
        self._batches = [learner.batches.make(step + 1) for step in range(min(_BATCHES, whole))]

    def warm_up(self) -> WarmUp:
        """Run the largest batch, so that the memory of a step has been touched. Then profile."""
        restrict_to(self._cores)
        batch = max(self._batches, key=lambda drawn: drawn.batch.tiles.tokens.sum())
        times: list[float] = []
        # The first of a quick model's steps is much slower than the rest.
        while sum(times) < 0.2 or (len(times) < 3 and sum(times) < 1):
            record = self._learner.train(batch, 0.0)
            times.append(record.seconds)
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        steps = _BATCHES if min(times) < 0.1 else PROFILED_STEPS
        shares = profile(lambda: self.turn(0, steps), self._learner.step.program.as_text())
        return WarmUp(min(times), peak, record.loss, tuple(allowed_cpus()), shares)

    def turn(self, first: int, steps: int) -> Turn:
        batches = [self._batches[i % len(self._batches)] for i in range(first, first + steps)]
        started = time.perf_counter()
        tokens = sum(self._learner.train(batch, 0.0).tokens for batch in batches)
        return Turn(steps, tokens, time.perf_counter() - started)
