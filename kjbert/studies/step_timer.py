"""Times the real training step of a job, on its first few batches, without files or validation."""

import resource
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kjbert.config.settings import CoreSettings, JobSettings
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.distributed.group import ProcessGroup
from kjbert.kernels.choice import choose_arithmetic
from kjbert.model.spec import Architecture
from kjbert.model.weights import parameter_count
from kjbert.runtime.children import peak_bytes
from kjbert.runtime.planning.cores import allowed_cpus, pin, restrict_to
from kjbert.runtime.start import start_runtime
from kjbert.studies.step_parts import PARTS, profile
from kjbert.training.schedule import Schedule
from kjbert.weights.source import Source, open_source

PROFILED_STEPS = 2  # or `_BATCHES` of them, if a step is quick
_BATCHES = 6  # the most that a timer cycles through


@dataclass(frozen=True)
class TimedJob:
    """A job whose precision is decided and whose data is tokenized, once for all timers."""

    settings: JobSettings
    model: str  # a description for reports
    architecture: Architecture
    data: JobData

    @property
    def replicated(self) -> int:
        """The number of weights of which each device holds a copy."""
        return parameter_count(self.architecture) * self.settings.training.has_replicas

    @property
    def batch_count(self) -> int:
        """The number of batches that a timer cycles through. A short last batch is left out."""
        whole = self.data.epoch_size // self.settings.training.train_batch_size
        return min(_BATCHES, max(1, whole))


def read_data(settings: JobSettings, source: Source) -> JobData:
    """Read and tokenize the job's data for the model `source`."""
    return load_job_data(
        settings.data,
        settings.stages,
        architecture=settings.training.applied_to(source.architecture),
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
        encoder=partial(source.embedding_task, settings.training.pooling),
    )


def read_job(settings: JobSettings) -> TimedJob:
    """Open the job's model, decide its precision, and read its training examples."""
    source = open_source(settings.model)
    architecture = settings.training.applied_to(source.architecture)
    data = replace(read_data(settings, source), test=None, evals={}, tuning=None, rows={})
    training = choose_arithmetic(settings.training, architecture, data.epoch_size, data.task)
    return TimedJob(replace(settings, training=training), source.description, architecture, data)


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
    cpu_seconds: float = 0.0
    # The seconds in the native kernels, summed over devices: by kernel, and by part of the model.
    by_kernel: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    by_part: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))


class StepTimer:
    """Trains at a learning rate of 0, which is the same work and leaves the weights unchanged."""

    _group = ProcessGroup()  # this process alone, unless a subclass joins others

    def __init__(self, job: TimedJob, cores: CoreSettings) -> None:
        settings, training, cpus = job.settings, job.settings.training, allowed_cpus()
        plan = start_runtime(cores, job.architecture, training.train_batch_size)
        # It compiles on any core, and picks its own only when the other timers are idle.
        pin(cpus)
        self._cores = cores.num_cores or len(cpus)

        from kjbert.training.learner import Learner  # only now may JAX load

        schedule = Schedule(training, job.data.epoch_size)
        eval_batch = settings.validation.eval_batch_size
        learner = Learner(schedule, job.architecture, job.data, plan, eval_batch, self._group)
        learner.compile()
        self._learner, self._devices = learner, plan.devices
        self._programs = getattr(learner.step, "programs", [])  # Only the native step has them.
        learner.load(open_source(settings.model).load(job.data.task, training.seed))
        self._batches = [learner.batches.make(step + 1) for step in range(job.batch_count)]

    def warm_up(self) -> WarmUp:
        """Train on the largest batch, which touches all of a step's memory, then profile a step."""
        restrict_to(self._cores)
        batch = max(self._batches, key=lambda each: each.counts[2])
        times: list[float] = []
        # The first of a quick model's steps is much slower than the rest.
        while sum(times) < 0.2 or (len(times) < 3 and sum(times) < 1):
            record = self._learner.train(batch, 0.0)
            times.append(record.seconds)
        peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        steps = _BATCHES if min(times) < 0.1 else PROFILED_STEPS
        step: Any = self._learner.step
        if self._programs:
            turn = self.turn(0, steps)
            shares = {part: turn.by_part[part] / (turn.seconds * self._devices) for part in PARTS}
            shares["other"] = max(0.0, 1 - sum(shares.values()))
        else:
            shares = profile(lambda: self.turn(0, steps), step.program.as_text())
        return WarmUp(min(times), peak, record.loss, tuple(allowed_cpus()), shares)

    def turn(self, first: int, steps: int) -> Turn:
        """Time `steps` training steps, starting at batch number `first`."""
        batches = [self._batches[i % len(self._batches)] for i in range(first, first + steps)]
        before = [program.seconds() for program in self._programs]
        started, cpu_started = time.perf_counter(), time.process_time()
        records = [self._learner.train(batch, 0.0) for batch in batches]
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        turn = Turn(steps, sum(r.tokens for r in records), seconds, records[-1].loss, cpu_seconds)
        for program, starts in zip(self._programs, before, strict=True):
            ends = program.seconds()
            for call, start, end in zip(program.instructions, starts, ends, strict=True):
                turn.by_kernel[call.kernel] += end - start
                turn.by_part[call.scope or "attention"] += end - start
        return turn
