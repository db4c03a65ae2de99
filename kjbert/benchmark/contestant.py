"""One contestant: a process group with a clock that runs only in its turns."""

import json
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from kjbert.errors import InputError, RunError
from kjbert.runtime.children import Child

POLL_SECONDS = 0.005
OVERRUN_SECONDS = 2.0


@dataclass(frozen=True)
class Program:
    """A command, and the file to which it appends lines like those of `history.jsonl`."""

    name: str
    command: Sequence[str]
    log: Path
    progress: Path | None = None
    environment: Mapping[str, str] | None = None
    endless: bool = False  # a yardstick, which is ended when all the others have finished
    share: float = 1.0  # of a turn; for endless programs
    loaded: Path | None = None  # a file that appears once the model is loaded


@dataclass(frozen=True)
class Event:
    """A progress line, and when it was seen on the program's own clock and on the wall's."""

    clock: float
    wall: float
    line: dict[str, Any]


@dataclass
class Record:
    """What was seen of one program."""

    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    loaded_seconds: float | None = None
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    ended: float = 0.0  # on the wall's clock
    overrun_seconds: float = 0.0  # of turns that the benchmark, itself suspended, ended too late

    @property
    def steps(self) -> list[Event]:
        return [event for event in self.events if "tokens" in event.line]

    @property
    def validations(self) -> list[Event]:
        return [event for event in self.events if "eval" in event.line]


def failure(child: Child, name: str) -> InputError | RunError:
    status, tail = child.wait(), "\n".join(child.output().splitlines()[-15:])
    kind = InputError if status == 2 else RunError
    return kind(f"{name} ended with status {status}. Its last output:\n{tail}")


class Contestant(ExitStack):
    """Starts in its first turn, is stopped between turns, and is killed when it is closed."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.record = Record()
        self.finished = False
        self._child: Child | None = None
        self._progress: BinaryIO | None = None
        self._unfinished = b""

    def take_turn(self, seconds: float) -> None:
        start, record = time.monotonic(), self.record
        origin = start - record.seconds
        child = self._child = self._child or self._start()
        child.send(signal.SIGCONT)
        while not self.finished and time.monotonic() - start < seconds:
            time.sleep(POLL_SECONDS)
            self.finished = child.poll() is not None
            self._read_progress(origin)
        child.send(signal.SIGSTOP)
        self._read_progress(origin)
        record.ended = time.monotonic()
        record.seconds = record.ended - origin
        if (overrun := record.ended - start - seconds) > OVERRUN_SECONDS:
            record.overrun_seconds += overrun
        if not self.finished:
            self._sample_memory(child)
        elif child.wait() or self.program.endless:
            raise failure(child, self.program.name)

    def _start(self) -> Child:
        program = self.program
        log = self.enter_context(program.log.open("w+b"))
        try:
            child = Child(program.command, log, environment=program.environment)
        except OSError as error:
            raise RunError(f"{program.name} could not be started: {error}") from None
        self.callback(self._end, child)
        return child

    def _end(self, child: Child) -> None:
        child.kill()
        self.record.cpu_seconds = child.cpu_seconds
        self.record.peak_bytes = max(self.record.peak_bytes, child.peak_bytes)

    def _sample_memory(self, child: Child) -> None:
        """The kernel keeps the peak of a single process; the sum over a tree has to be sampled."""
        with suppress(psutil.Error):
            root = psutil.Process(child.pid)
            total = sum(each.memory_info().rss for each in [root, *root.children(recursive=True)])
            self.record.peak_bytes = max(self.record.peak_bytes, total)

    def _read_progress(self, origin: float) -> None:
        path, loaded = self.program.progress, self.program.loaded
        # The job's own clock, in metrics.json, runs on while it is stopped.
        if self.record.loaded_seconds is None and loaded and loaded.exists():
            self.record.loaded_seconds = time.monotonic() - origin
        if path is None:
            return
        if self._progress is None:
            try:
                # It stays open: at its end kjbert replaces the file by one in another order.
                self._progress = self.enter_context(path.open("rb", buffering=0))
            except FileNotFoundError:
                return
        whole, _, self._unfinished = (self._unfinished + self._progress.read()).rpartition(b"\n")
        now = time.monotonic()
        self.record.events += [
            Event(now - origin, now, json.loads(line)) for line in whole.splitlines() if line
        ]
