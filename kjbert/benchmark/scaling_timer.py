"""Times a plan's steps, alone or as one of several processes, and finds the cost model's rates."""

import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.distributed.group import joined
from kjbert.runtime.heap import keep_heap
from kjbert.runtime.planning.cost_model import KeptShares, Rates, StepWork
from kjbert.runtime.signals import Stop
from kjbert.studies.step_timer import StepTimer, TimedJob

_SUMMED = 7 << 20  # floats: about a layer of BERT-base
# The rate that a kernel counts for, by the start of its name. All others count for `elements`.
_RATE_OF = {
    "matmul": ("dense", "pack_gradient", "activation", "sample_rows"),
    "attention": ("attention",),
    "memory": ("update", "square_gradient", "embedding_gradient"),
}


class Timed(NamedTuple):
    """A step, in seconds."""

    tokens: int
    loss: float
    wall: float
    cpu: float
    by_rate: dict[str, float]  # the time of the kernels that count for each field of `Rates`


class PlanTimer(StepTimer):
    def __init__(self, job: TimedJob, cores: CoreSettings, hosts: HostSettings) -> None:
        keep_heap()
        self._open = ExitStack()
        self._group = self._open.enter_context(
            joined(hosts, self._open.enter_context(Stop("exit")))
        )
        super().__init__(job, cores, self._group)

    def step(self, number: int) -> Timed:
        cpu = time.process_time()
        turn, spent = self.timed_kernels(number, 1)
        by_rate = Counter[str]()
        for (kernel, _), seconds in spent.items():
            rate = next((n for n, starts in _RATE_OF.items() if kernel.startswith(starts)), None)
            by_rate[rate or "elements"] += seconds  # type: ignore[assignment]
        return Timed(turn.tokens, turn.loss, turn.seconds, time.process_time() - cpu, dict(by_rate))

    def kept(self) -> KeptShares:
        """Over all steps so far."""
        return KeptShares(**self._learner.state.kept_shares())

    def summed_bytes_a_second(self) -> float:
        vector, times = np.zeros(_SUMMED, np.float32), []
        for _ in range(5):
            self._group.exchange(None)
            started = time.perf_counter()
            self._group.sum(vector)
            times.append(time.perf_counter() - started)
        return vector.nbytes / float(np.median(times))


def rates_of(work: StepWork, steps: list[Timed], network: float) -> Rates:
    """From steps on one core, which were of the batches of `work`."""
    spent = {name: np.mean([step.by_rate[name] for step in steps]) for name in steps[0].by_rate}
    spent["serial"] = np.mean([step.wall for step in steps]) - sum(spent.values())
    amounts = work.amounts()._asdict()
    return Rates(**{n: float(amounts[n] / spent[n]) for n in spent}, network=network)
