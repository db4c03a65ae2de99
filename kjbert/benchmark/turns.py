"""Runs programs one at a time, in short turns, so that the machine's drift affects all alike."""

import json
import logging
import signal
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil

from kjbert.errors import InputError, RunError
from kjbert.runtime.children import Child

logger = logging.getLogger(__name__)

# The bounds of a turn, as multiples of the usual one. No program sits a round out, because XLA
# aborts when a collective operation waits too long.
SHORTEST, LONGEST = 0.2, 4.0
_POLL_SECONDS, _REPORT_SECONDS = 0.005, 30.0
_OVERRUN_SECONDS = 2.0  # A turn that is this much too long means that the benchmark was suspended.


@dataclass(frozen=True)
class Contestant:
    """A command that is timed in turns with others."""

    name: str
    command: Sequence[str]
    log: Path
    progress: Path | None = None  # it appends lines like those of history.jsonl to this file
    environment: Mapping[str, str] | None = None
    endless: bool = False  # it gives a reference speed, and is ended when the others have finished
    share: float = 1.0  # of a usual turn, if it is endless or has no progress file
    loaded: Path | None = None  # a file that appears once the model is loaded


class ProgressLine(NamedTuple):
    """A line of a progress file, with the time at which it appeared."""

    clock: float  # on the contestant's own clock, which runs only in its turns
    wall: float
    line: dict[str, Any]


@dataclass
class Measurement:
    """What was observed of one contestant's run. `seconds` is the sum of its turns."""

    events: list[ProgressLine] = field(default_factory=list)
    seconds: float = 0.0
    loaded_seconds: float | None = None
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    ended: float = 0.0  # in wall-clock time
    overrun_seconds: float = 0.0  # by which turns ran over while the benchmark was suspended

    def lines_with(self, key: str) -> list[ProgressLine]:
        """Return the lines that have `key`: "tokens" marks a step, and "eval" a validation."""
        return [event for event in self.events if key in event.line]


class ContestantProcess(ExitStack):
    """A process group that starts in its first turn, stops between turns, and dies on closing."""

    def __init__(self, contestant: Contestant) -> None:
        super().__init__()
        self.contestant, self.measurement, self.finished = contestant, Measurement(), False
        self._child: Child | None = None
        self._progress: BinaryIO | None = None
        self._partial_line = b""

    def start(self) -> Child:
        """Start the process unless it has been started, and return it."""
        if self._child is None:
            contestant = self.contestant
            log = self.enter_context(contestant.log.open("a+b"))
            try:
                self._child = Child(contestant.command, log, environment=contestant.environment)
            except OSError as error:
                raise RunError(f"{contestant.name} could not be started: {error}") from None
            self.callback(self._end, self._child)
        return self._child

    def take_turn(self, seconds: float) -> None:
        """Let the process run for `seconds`, or to its end. Raise an error if it fails."""
        start, run = time.monotonic(), self.measurement
        origin, child = start - run.seconds, self.start()
        child.send(signal.SIGCONT)
        while not self.finished and time.monotonic() - start < seconds:
            time.sleep(_POLL_SECONDS)
            self.finished = child.poll() is not None
            self._read_progress(origin)
        child.send(signal.SIGSTOP)
        self._read_progress(origin)
        run.ended = time.monotonic()
        run.seconds = run.ended - origin
        if (overrun := run.ended - start - seconds) > _OVERRUN_SECONDS:
            run.overrun_seconds += overrun
        if not self.finished:
            # The kernel records the peak memory of single processes, so a tree's sum is sampled.
            with suppress(psutil.Error):
                root = psutil.Process(child.pid)
                tree = [root, *root.children(recursive=True)]
                run.peak_bytes = max(run.peak_bytes, sum(p.memory_info().rss for p in tree))
        elif child.wait() or self.contestant.endless:
            raise failure(child, self.contestant.name)

    def _end(self, child: Child) -> None:
        child.kill()
        self.measurement.cpu_seconds = child.cpu_seconds
        self.measurement.peak_bytes = max(self.measurement.peak_bytes, child.peak_bytes)

    def _read_progress(self, origin: float) -> None:
        path, loaded, run = self.contestant.progress, self.contestant.loaded, self.measurement
        if run.loaded_seconds is None and loaded and loaded.exists():
            run.loaded_seconds = time.monotonic() - origin
        if self._progress is None and path and path.exists():
            # The file stays open, because kjbert finally replaces it by one in another order.
            self._progress = self.enter_context(path.open("rb", buffering=0))
        if self._progress:
            *lines, self._partial_line = (self._partial_line + self._progress.read()).split(b"\n")
            now = time.monotonic()
            run.events += [ProgressLine(now - origin, now, json.loads(x)) for x in lines if x]


def failure(child: Child, name: str) -> InputError | RunError:
    """Return the error for the ended process `name`, with the last lines of its output."""
    status, tail = child.wait(), "\n".join(child.output().splitlines()[-15:])
    kind = InputError if status == 2 else RunError
    return kind(f"{name} ended with status {status}. Its last output:\n{tail}")


class Pace(NamedTuple):
    """How many tokens a contestant has trained on, and its recent tokens a second."""

    tokens: float
    rate: float


def pace_of(measurement: Measurement) -> Pace | None:
    """Return a contestant's pace, or None until it has shown its speed."""
    steps = measurement.lines_with("tokens")
    recent = steps[-30:]
    tokens = sum(step.line["tokens"] for step in recent[1:])
    if not tokens or recent[-1].clock <= recent[0].clock:
        return None
    rate = tokens / (recent[-1].clock - recent[0].clock)
    # A step can take many turns, so the unfinished one counts too.
    begun = min((measurement.seconds - steps[-1].clock) * rate, steps[-1].line["tokens"])
    return Pace(sum(step.line["tokens"] for step in steps) + begun, rate)


def turn_lengths(paces: Sequence[Pace | None], turn: float) -> list[float]:
    """Size one round's turns so that all contestants reach the same token at about one time."""
    known = [pace for pace in paces if pace is not None]
    if not known or len(known) < len(paces):
        # Those that already train hold back for those that are still starting.
        return [turn if pace is None else turn * SHORTEST for pace in paces]
    target = statistics.fmean(pace.tokens for pace in known)
    target += turn * statistics.geometric_mean(pace.rate for pace in known)
    wanted = [(target - pace.tokens) / pace.rate for pace in known]
    return [min(max(seconds, turn * SHORTEST), turn * LONGEST) for seconds in wanted]


def take_turns(contestants: Sequence[Contestant], turn: float = 1.0) -> dict[str, Measurement]:
    """Run the contestants to their ends, in turns of about `turn` seconds. None outlives this."""
    with ExitStack() as stack:
        processes = [stack.enter_context(ContestantProcess(each)) for each in contestants]
        endless = [each for each in processes if each.contestant.endless]
        for each in endless:
            while not each.measurement.events:
                each.take_turn(turn)
        reported = time.monotonic()
        while running := [each for each in processes if not (each.finished or each in endless)]:
            paced = [each for each in running if each.contestant.progress]
            lengths = turn_lengths([pace_of(each.measurement) for each in paced], turn)
            length_of = dict(zip(paced, lengths, strict=True))
            for each in running + endless:
                each.take_turn(length_of.get(each, turn * each.contestant.share))
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                logger.info("%s.", "; ".join(map(_status, running)))
    measurements = {each.contestant.name: each.measurement for each in processes}
    for name, run in measurements.items():
        if run.overrun_seconds:
            logger.warning(
                f"The benchmark was suspended for {run.overrun_seconds:.0f} s in a turn of "
                f"{name}, whose times may be too long by as much. Run it again."
            )
    return measurements


def run_alone(contestant: Contestant) -> Measurement:
    """Run one contestant to its end without pauses."""
    with ContestantProcess(contestant) as process:
        process.take_turn(float("inf"))
    return process.measurement


def rehearse_imports(peer: Contestant) -> None:
    """Run only a peer's imports, which finds a missing package early and caches its modules."""
    run_alone(replace(peer, command=peer.command[:2], endless=False))


def _status(process: ContestantProcess) -> str:
    steps = len(process.measurement.lines_with("tokens"))
    status = f"{process.contestant.name}: {process.measurement.seconds:.0f} s"
    return f"{status}, step {steps}" if steps else status
