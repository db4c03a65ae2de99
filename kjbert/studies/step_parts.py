"""Divides the time of a step that runs in XLA among the parts of the model, by JAX's profile."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kjbert import scratch

PARTS = ("attention", "feed_forward", "embeddings", "optimizer", "summing", "waiting", "other")

# The first pattern that an instruction's line matches gives its part. The scopes are kjbert's, or
# with --nopack the names of KerasNLP's layers.
_PATTERNS = {
    "nested": r" (while|call|conditional)\(",  # ignored: its body has events of its own
    "summing": r" (all-[a-z-]+|reduce-scatter|collective-permute)\(",
    "optimizer": r'op_name="[^"]*optimizer',
    "embeddings": r'op_name="[^"]*embedding',
    "feed_forward": r'op_name="[^"]*feed_?forward',
}


class Operation(NamedTuple):
    """One device's run of one XLA instruction."""

    name: str
    run: int  # identifies one execution of the whole program
    start: float  # in seconds
    end: float


def profile(work: Callable[[], object], program: str) -> dict[str, float]:
    """Profile `work`, which runs the XLA `program` (as text), and return each part's share."""
    import jax  # not above: a timer imports this file before it has chosen its devices

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with scratch.temporary_folder(None, "profile") as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            started = time.perf_counter()
            work()
            seconds = time.perf_counter() - started
        trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    module = re.split(r"[ ,]", program, maxsplit=2)[1]
    return divide(_operations(trace, module), program, seconds)


def divide(operations: Iterable[Operation], program: str, seconds: float) -> dict[str, float]:
    """Return each part's share of `seconds`, given the profiled operations of `program`."""
    kinds = {}
    for name, line in re.findall(r"^\s*(?:ROOT )?%(\S+) =(.*)", program, re.MULTILINE):
        kinds[name] = next((k for k in _PATTERNS if re.search(_PATTERNS[k], line)), "attention")
    durations: dict[tuple[int, str], list[float]] = defaultdict(list)
    spans: dict[int, tuple[float, float]] = {}
    for name, run, start, end in operations:
        durations[run, name].append(end - start)
        first, last = spans.get(run, (start, end))
        spans[run] = min(first, start), max(last, end)
    busy = dict.fromkeys(PARTS, 0.0)
    for (_, name), each in durations.items():
        kind = kinds.get(name, "attention")
        if kind == "summing":  # the last device to arrive does not wait
            busy[kind] += min(each) * len(each)
            busy["waiting"] += sum(duration - min(each) for duration in each)
        elif kind != "nested":
            busy[kind] += sum(each)
    # Operations overlap, so their times only say in which proportion to divide the program's.
    in_program = min(1.0, sum(last - first for first, last in spans.values()) / seconds)
    scale = in_program / (sum(busy.values()) or 1.0)
    return {part: scale * duration for part, duration in busy.items()} | {"other": 1 - in_program}


def _operations(trace: Any, module: str) -> Iterator[Operation]:
    threads = [line for plane in trace.planes for line in plane.lines]
    events = [(event, dict(event.stats)) for thread in threads for event in thread.events]
    # An operation that hands work to the pool returns early. A second event, linked to the first
    # as consumer to producer, marks its real end.
    ends = {stats.get("_c"): e.end_ns for e, stats in events if e.name.startswith("end: ")}
    for event, stats in events:
        if stats.get("hlo_module") == module and "hlo_op" in stats:
            end = max(event.end_ns, ends.get(stats.get("_p", ""), 0))
            yield Operation(stats["hlo_op"], stats["run_id"], event.start_ns / 1e9, end / 1e9)
