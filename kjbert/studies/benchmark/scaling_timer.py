"""Times a plan's steps, and measures what does not depend on the number of cores at hand."""

import ctypes
import time
from contextlib import ExitStack
from typing import NamedTuple

from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.distributed.group import Connected, joined
from kjbert.kernels.build import library_path
from kjbert.kernels.choice import choose_form
from kjbert.runtime.heap import keep_heap
from kjbert.runtime.signals import Stop
from kjbert.studies.step_timer import Job, StepTimer


class Timed(NamedTuple):
    """A step, in seconds."""

    tokens: int
    loss: float
    wall: float
    cpu: float


class Serial(NamedTuple):
    """Of a step, in seconds of CPU time. Devices run side by side, so each counts for its share."""

    outside: float  # all that the kernels do not share out, Python and XLA's own operations too
    longest: float  # of that, without a break
    path: float  # with the busiest thread of each fork: the step, given a core for each thread
    forks: float  # their number


class PlanTimer(StepTimer):
    def __init__(self, job: Job, cores: CoreSettings, hosts: HostSettings) -> None:
        keep_heap()
        self._open, self._devices = ExitStack(), cores.num_devices
        group = self._open.enter_context(joined(hosts, self._open.enter_context(Stop("exit"))))
        super().__init__(job, cores, group)
        self._group = group

    def step(self, number: int) -> Timed:
        wall, cpu = time.perf_counter(), time.process_time()
        record = self._learner.train(self._batches[number % len(self._batches)], 0.0)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return Timed(record.tokens, record.loss, wall, cpu)

    def linked(self, number: int, link: int | None, overlaps: bool, sparse: bool) -> Timed:
        """A step of several processes, over a `link` of so many bytes a second."""
        from kjbert.training.shared_step import SharedStep  # JAX has loaded by now

        step = self._learner.step
        assert isinstance(step, SharedStep) and isinstance(self._group, Connected)
        step.overlaps, step.sparse = overlaps, sparse
        self._group.ring.slow_to(link)
        return self.step(number)

    def serial(self, number: int) -> Serial:
        """See `kjbert_tally` in threads.c."""
        form = choose_form("native")
        assert form is not None
        tally = (ctypes.c_long * 5).in_dll(ctypes.CDLL(str(library_path(form))), "kjbert_tally")
        tally[:] = [number + 1, 0, 0, 0, 0]
        python = time.thread_time()
        total = self.step(number).cpu
        python = time.thread_time() - python
        _, forks, in_ranges, path, longest = tally
        tally[0] = 0
        outside = python + max(total - python - in_ranges / 1e9, 0) / self._devices
        whole = outside + path / 1e9 / self._devices
        return Serial(outside, max(longest / 1e9, python), whole, forks / self._devices)
