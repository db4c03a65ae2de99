"""Times the real training step of a job, on its first few batches, without files or validation."""

import resource
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from kjbert.config.settings import CoreSettings, JobSettings
from kjbert.data.examples import Examples, JobData
from kjbert.data.load import load_job_data
from kjbert.distributed.group import ProcessGroup
from kjbert.kernels.choice import choose_arithmetic
from kjbert.model.spec import Architecture
from kjbert.model.weights import parameter_count
from kjbert.runtime.children import peak_bytes
from kjbert.runtime.planning.cores import allowed_cpus, pin, restrict_to
from kjbert.runtime.start import start_runtime
from kjbert.studies.step_parts import divide_kernels, profile
from kjbert.studies.worker import Worker
from kjbert.training.schedule import Schedule
from kjbert.weights.source import Source, open_source

PROFILED_STEPS = 2  # A model with quick steps gets `_BATCHES` of them.
_BATCHES = 6


@dataclass(frozen=True)
class TimedJob:
    """A job whose precision is decided and whose data is tokenized, once for all timers."""

    settings: JobSettings
    model: str  # a description for reports
    architecture: Architecture
    data: JobData

    @property
    def train(self) -> Examples:
        """The training examples."""
        return self.data.training_examples

    @property
    def replicated(self) -> int:
        """The number of weights of which each device holds a copy."""
        return parameter_count(self.architecture) * self.settings.training.has_replicas

    @property
    def batch_count(self) -> int:
        """The number of batches that a timer cycles through. A short last batch is left out."""
        return min(_BATCHES, max(1, len(self.train) // self.settings.training.train_batch_size))

    def start_timer(self, cores: CoreSettings) -> Worker:
        """Start a `StepTimer` for this job in a process of its own."""
        return Worker(f"{__name__}:StepTimer", self, cores)


def read_data(settings: JobSettings, source: Source) -> JobData:
    """Read and tokenize the job's data for the model `source`."""
    return load_job_data(
        settings.data,
        settings.stages,
        architecture=settings.training.applied_to(source.architecture),
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
    )


def read_job(settings: JobSettings) -> TimedJob:
    """Open the job's model, decide its precision, and read its training examples."""
    settings = replace(settings, training=choose_arithmetic(settings.training))
    source = open_source(settings.model)
    architecture = settings.training.applied_to(source.architecture)
    data = read_data(settings, source)
    data = replace(data, test=None, evals={}, tuning=None, rows={})
    return TimedJob(settings, source.description, architecture, data)


@dataclass(frozen=True)
class WarmUp:
    """What a timer measured in its first steps."""

    step_seconds: float
    peak_bytes: int
    loss: float  # of one batch: the same for all settings, up to rounding
    cpus: tuple[int, ...]  # that the process may run on
    shares: dict[str, float]  # of a step's time, by PARTS


@dataclass(frozen=True)
class Turn:
    """The steps that a timer ran in one go, and how long they took."""

    steps: int
    tokens: int
    seconds: float
    loss: float = 0.0  # of its last step


class StepTimer:
    """Trains at a learning rate of 0, which is the same work and leaves the weights unchanged."""

    _group = ProcessGroup()  # this process alone

    def __init__(self, job: TimedJob, cores: CoreSettings) -> None:
        settings, training, cpus = job.settings, job.settings.training, allowed_cpus()
        plan = start_runtime(cores, job.architecture, training.train_batch_size)
        # It compiles on any core, and picks its own only when the other timers are idle.
        pin(cpus)
        self._cores = cores.num_cores or len(cpus)

        from kjbert.training.learner import Learner  # only now may JAX load

        schedule = Schedule(training, len(job.train))
        self._learner = learner = Learner(
            schedule,
            job.architecture,
            job.data,
            plan,
            settings.validation.eval_batch_size,
            self._group,
        )
        learner.compile()
        self._programs, self._devices = getattr(learner.step, "programs", []), plan.devices
        learner.load(open_source(settings.model).load(job.data.task, training.seed))
        self._batches = [learner.batches.make(step + 1) for step in range(job.batch_count)]

    def warm_up(self) -> WarmUp:
        """Train on the largest batch, which touches all of a step's memory, then profile a step."""
        restrict_to(self._cores)
        batch = max(self._batches, key=lambda each: each.totals[2])
        times: list[float] = []
        # The first of a quick model's steps is much slower than the rest.
        while sum(times) < 0.2 or (len(times) < 3 and sum(times) < 1):
            record = self._learner.train(batch, 0.0)
            times.append(record.seconds)
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        steps = _BATCHES if min(times) < 0.1 else PROFILED_STEPS
        step: Any = self._learner.step
        if self._programs:
            turn, spent = self.timed_kernels(0, steps)
            shares = divide_kernels(spent, turn.seconds * self._devices)
        else:
            shares = profile(lambda: self.turn(0, steps), step.program.as_text())
        return WarmUp(min(times), peak, record.loss, tuple(allowed_cpus()), shares)

    def turn(self, first: int, steps: int) -> Turn:
        """Time `steps` training steps, starting at batch number `first`."""
        batches = [self._batches[i % len(self._batches)] for i in range(first, first + steps)]
        started = time.perf_counter()
        records = [self._learner.train(batch, 0.0) for batch in batches]
        seconds = time.perf_counter() - started
        return Turn(steps, sum(record.tokens for record in records), seconds, records[-1].loss)

    def timed_kernels(self, first: int, steps: int) -> tuple[Turn, dict[tuple[str, str], float]]:
        """Run a `turn`, and also return the seconds by (kernel, scope), summed over devices."""
        before = [program.seconds() for program in self._programs]
        turn, spent = self.turn(first, steps), defaultdict[tuple[str, str], float](float)
        for program, earlier in zip(self._programs, before, strict=True):
            for each, start, end in zip(
                program.instructions, earlier, program.seconds(), strict=True
            ):
                spent[each.kernel, each.scope] += end - start
        return turn, dict(spent)
