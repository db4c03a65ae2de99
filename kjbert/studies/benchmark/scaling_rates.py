"""One of two processes that measure rates, each on a core."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kjbert.config.settings import CoreSettings, HostSettings, TrainingSettings
from kjbert.distributed.group import ProcessGroup, joined
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.kernels.plain import PlainOps
from kjbert.runtime.cores import pin
from kjbert.runtime.signals import Stop
from kjbert.runtime.start import start_runtime
from kjbert.spec import Architecture
from kjbert.studies.benchmark.kernel_rates import cold_kernels, dense_calls, rows_of
from kjbert.studies.benchmark.scaling_model import Rates

_TOKENS = 256
_FLOATS = 1 << 25  # of one array, far more than a cache holds
_SUMMED = 7 << 20  # floats: about a layer of BERT-base
_ROUNDS = 7


def measure(
    hosts: HostSettings, architecture: Architecture, training: TrainingSettings, cpus: list[int]
) -> list[Rates]:
    """For one core, and for two. The process starts pinned to its own among the `cpus`."""
    with Stop("exit") as stop, joined(hosts, stop) as group:
        start_runtime(CoreSettings(1, 1), architecture, None)
        ops = make_ops(choose_form(training.kernels), training.precision)
        return _rates(group, ops, architecture.hidden_size, architecture.intermediate_size, cpus)


def _rates(
    group: ProcessGroup, ops: PlainOps, hidden: int, inner: int, cpus: list[int]
) -> list[Rates]:
    calls = dense_calls(ops, rows_of(np.array([_TOKENS])), cold_kernels(hidden, inner))
    operations = 6 * _TOKENS * hidden * inner
    repeats = max(1, 10**10 // operations if hidden >= 128 else 1)
    first, second = np.ones(_FLOATS, np.float32), np.ones(_FLOATS, np.float32)

    def multiply() -> None:
        for call in calls * repeats:
            jax.block_until_ready(call())

    def seconds(work: Callable[[], Any], cores: int) -> float:
        times = []
        for _ in range(_ROUNDS):
            group.exchange(None)
            started = time.perf_counter()
            if group.process < cores:
                work()
            times.append(max(group.exchange(time.perf_counter() - started)))
        return statistics.median(times)

    rates = [
        {
            "matmul_flops": repeats * operations / seconds(multiply, cores),
            "memory_bytes": 12 * _FLOATS / seconds(lambda: np.add(first, second, first), cores),
        }
        for cores in (1, 2)
    ]
    # The ring sends from a thread of its own, which in a real job finds a free core.
    pin(cpus)
    summing = seconds(lambda: group.sum(first[:_SUMMED]), 2)
    return [Rates(**own, all_reduce_bytes=4 * _SUMMED / summing) for own in rates]
