"""The real training step of a job, on its first few batches, without files or validation."""

import resource
import sys
import time

from kjbert.runtime.cores import allowed_cpus
from kjbert.runtime.plan import CorePlan
from kjbert.studies.tuning.messages import PROFILED_STEPS, Job, Turn, WarmUp
from kjbert.studies.tuning.parts import profile
from kjbert.training.batches import Drawn
from kjbert.training.history import StepRecord
from kjbert.training.learner import Learner
from kjbert.training.schedule import Schedule
from kjbert.weights.source import open_source

_BATCHES = 6


class Rig:
    """Its public methods are the requests that a candidate's process answers."""

    def __init__(self, job: Job, plan: CorePlan) -> None:
        settings, data = job.settings, job.data
        assert data.train is not None
        schedule = Schedule(settings.training, len(data.train))
        self._learner = learner = Learner(
            schedule, job.architecture, data, plan, settings.validation.eval_batch_size
        )
        learner.compile()
        learner.load(open_source(settings.model).load(data.task, settings.training.seed))
        # An epoch's short last batch is rare in a run, and would not be among so few.
        whole = max(1, len(data.train) // settings.training.train_batch_size)
        self._batches = [learner.batches.make(step + 1) for step in range(min(_BATCHES, whole))]

    def warm_up(self) -> WarmUp:
        """Run the largest batch, so that the memory of a step has been touched. Then profile."""
        batch = max(self._batches, key=lambda drawn: drawn.batch.tiles.tokens.sum())
        times: list[float] = []
        # The first of a quick model's steps is much slower than the rest.
        while sum(times) < 0.2 or (len(times) < 3 and sum(times) < 1):
            record = self._train(batch)
            times.append(record.seconds)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        steps = _BATCHES if min(times) < 0.1 else PROFILED_STEPS
        shares = profile(lambda: self.turn(0, steps), self._learner.step.program.as_text())
        return WarmUp(min(times), peak, record.loss, tuple(allowed_cpus()), shares)

    def turn(self, first: int, steps: int) -> Turn:
        batches = [self._batches[i % len(self._batches)] for i in range(first, first + steps)]
        started = time.perf_counter()
        tokens = sum(self._train(batch).tokens for batch in batches)
        return Turn(steps, tokens, time.perf_counter() - started)

    def _train(self, batch: Drawn) -> StepRecord:
        # The rate is an argument, so 0 does the same work; and the weights stay the same for every
        # candidate, however often these few batches are repeated.
        return self._learner.train(batch, 0.0)
