"""One of two processes that measure the cost model's rates on single kernels, each on a core."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from kjbert.config.settings import CoreSettings, HostSettings
from kjbert.distributed.group import joined
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.runtime.signals import Stop
from kjbert.runtime.start import start_runtime
from kjbert.studies.benchmark.kernel_rates import cold_kernels, dense_calls, rows_of, token_cases
from kjbert.training.cost import Rates, Work

_FEW, _MANY = 64, 512  # tokens
_FLOATS = 1 << 25  # of one array, far more than a cache holds
_SUMMED = 7 << 20  # floats: about a layer of BERT-base


class RateTimer:
    def __init__(self, hosts: HostSettings, work: Work, precision: str) -> None:
        self._open = ExitStack()
        self._group = self._open.enter_context(
            joined(hosts, self._open.enter_context(Stop("exit")))
        )
        self._work, arch = work, work.architecture
        start_runtime(CoreSettings(1, 1), arch, None)
        ops = make_ops(choose_form("native"), precision)
        hidden, inner = arch.hidden_size, arch.intermediate_size
        square, *wide = (cold_kernels(*s) for s in ([hidden] * 2, (hidden, inner), (inner, hidden)))
        self._layers = []
        for tokens in (_FEW, _MANY):
            rows = rows_of(np.array([tokens]))
            first, *others = (dense_calls(ops, rows, kernels) for kernels in (square, *wide))
            self._layers.append([*first * 4, *others[0], *others[1]])
        lengths = work.batches.ravel()
        self._lengths = lengths[: np.searchsorted(np.cumsum(lengths), _MANY) + 1]
        cases = token_cases(arch, self._lengths, int(lengths.max()), {"native": ops})
        calls = [case.call for case in cases]
        # A step computes GELU again for its backward pass.
        self._attention, self._elements = calls[:2], [calls[2], *calls[2:], *calls[4:]]
        self._arrays = np.ones(_FLOATS, np.float32), np.ones(_FLOATS, np.float32)

    def seconds(self, cores: int) -> list[float]:
        """Of each kind of work once, for the slower of that many processes. See `rates`."""
        group, (first, second) = self._group, self._arrays

        def timed(calls: list[Callable[[], Any]], cores: int = cores) -> float:
            group.exchange(None)
            started = time.perf_counter()
            for call in calls if group.process < cores else ():
                jax.block_until_ready(call())
            return float(max(group.exchange(time.perf_counter() - started)))

        kernels = map(timed, (*self._layers, self._attention, self._elements))
        adding = timed([lambda: np.add(first, second, first)])
        return [*kernels, adding, timed([lambda: group.sum(first[:_SUMMED])], 2)]

    def rates(self, seconds: list[float]) -> Rates:
        few, many, attention, elements, adding, summing = seconds
        arch, weights, lengths = self._work.architecture, self._work.layer_weights, self._lengths
        token = np.clip((many - few) / (_MANY - _FEW), many / _MANY / 100, 0.99 * few / _FEW)
        return Rates(
            float(6 * weights / token),
            float(weights / (few - _FEW * token)),
            12 * arch.hidden_size * int(lengths @ lengths) / attention,
            int(lengths.sum()) * (arch.intermediate_size + 2 * arch.hidden_size) / elements,
            12 * _FLOATS / adding,
            4 * _SUMMED / summing,
        )
