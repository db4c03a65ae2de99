"""Measures how long each phase of a job takes, for `time` in metrics.json."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

_PHASES = "startup compilation head steps waiting_for_data validation saves export verdict"


class Clock:
    """Counts each second of the main thread in one phase, and other threads' work apart."""

    def __init__(self, from_process_start: bool = False) -> None:
        age = max(0.0, time.time() - psutil.Process().create_time()) if from_process_start else 0.0
        self._since = time.perf_counter() - age
        self._cpu_before = 0.0 if from_process_start else time.process_time()
        self._phase = "startup"
        self._seconds = dict.fromkeys(_PHASES.split(), 0.0)
        self.background: dict[str, float] = defaultdict(float)

    def enter(self, phase: str) -> None:
        """Count the time from now on in `phase`."""
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        """Count a `with` block, or a decorated function, in `phase`. Then return to the last."""
        before = self._phase
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    @contextmanager
    def in_background(self, name: str) -> Iterator[None]:
        """Count a `with` block, or a decorated function, on another thread under `name`."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.background[name] += time.perf_counter() - started

    def totals(self) -> dict[str, Any]:
        """Return the seconds so far, in the form that a checkpoint stores."""
        self.enter(self._phase)
        cpu = time.process_time() - self._cpu_before
        return {"phases": dict(self._seconds), "background": dict(self.background), "cpu": cpu}

    def add(self, earlier: dict[str, Any]) -> None:
        """Add the `totals` of an earlier process of the same job."""
        for sums, key in ((self._seconds, "phases"), (self.background, "background")):
            for name, seconds in earlier[key].items():
                sums[name] += seconds
        self._cpu_before -= earlier["cpu"]

    def report(self, cores: int) -> dict[str, Any]:
        """Return the seconds of each phase, and the share of the `cores` that was in use."""
        cpu, total = self.totals()["cpu"], sum(self._seconds.values())
        return {
            "total": round(total, 3),
            **{phase: round(seconds, 3) for phase, seconds in self._seconds.items()},
            "background": {name: round(seconds, 3) for name, seconds in self.background.items()},
            "core_use": round(cpu / (total * cores), 3),
        }
