"""One of two processes that measure rates, each on a core: `scaling_rates JOB_JSON`."""

import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kjbert import cli
from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.kernels.plain import PlainOps
from kjbert.runtime.signals import Stop
from kjbert.runtime.start import start_runtime
from kjbert.runtime.team import Team, joined
from kjbert.spec import Architecture
from kjbert.studies.benchmark.kernel_rates import cold_kernels, dense_calls, rows_of

_TOKENS = 256
_FLOATS = 1 << 25  # of one array, far more than a cache holds
_SUMMED = 7 << 20  # floats: about a layer of BERT-base
_ROUNDS = 7


def main(argv: list[str]) -> None:
    job = json.loads(argv[0])
    _pin([job["cpus"][job["id"]]])
    architecture = Architecture(**job["architecture"])
    with Stop("exit") as stop, joined(HostSettings(job["address"], 2, job["id"]), stop) as team:
        assert team is not None
        start_runtime(CoreSettings(1, 1), architecture, None)
        ops = make_ops(choose_form(job["kernels"]), job["precision"])
        hidden, inner = architecture.hidden_size, architecture.intermediate_size
        rates = _measure(team, ops, hidden, inner, job["cpus"])
        if team.leads:
            Path(job["result"]).write_text(json.dumps(rates))


def _pin(cpus: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def _measure(
    team: Team, ops: PlainOps, hidden: int, inner: int, cpus: list[int]
) -> list[dict[str, float]]:
    """The fields of `Rates` for one core, and for two."""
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
            team.exchange(None)
            started = time.perf_counter()
            if team.process < cores:
                work()
            times.append(max(team.exchange(time.perf_counter() - started)))
        return statistics.median(times)

    rates = [
        {
            "matmul_flops": repeats * operations / seconds(multiply, cores),
            "memory_bytes": 12 * _FLOATS / seconds(lambda: np.add(first, second, first), cores),
        }
        for cores in (1, 2)
    ]
    # The ring sends from a thread of its own, which in a real job finds a free core.
    _pin(cpus)
    summing = seconds(lambda: team.sum(first[:_SUMMED]), 2)
    return [{**own, "all_reduce_bytes": 4 * _SUMMED / summing} for own in rates]


if __name__ == "__main__":
    cli.run(main)
