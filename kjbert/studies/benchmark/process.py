"""One contestant: a process group with a clock that runs only in its turns."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from kjbert.errors import InputError, RunError

POLL_SECONDS = 0.005
OVERRUN_SECONDS = 2.0

# Reads "+GROUP" and "-GROUP" lines. Its input ends when the benchmark does, by SIGKILL too.
_GUARD = """
import os, signal, sys
groups = set()
for line in sys.stdin:
    (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""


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


class Guard:
    """A process that kills the contestants if the benchmark dies: stopped, they would stay."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def tell(self, sign: str, group: int) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{sign}{group}\n".encode())

    def close(self) -> None:
        self._process.communicate()


class Contestant:
    """Starts in its first turn, and is stopped between turns."""

    def __init__(self, program: Program, guard: Guard) -> None:
        self.program = program
        self.record = Record()
        self.finished = False
        self._guard = guard
        self._process: subprocess.Popen[bytes] | None = None
        self._progress: BinaryIO | None = None
        self._unfinished = b""

    def take_turn(self, seconds: float) -> None:
        start = time.monotonic()
        origin = start - self.record.seconds
        if self._process is None:
            self._start()
        else:
            self._signal(signal.SIGCONT)
        while not self.finished and time.monotonic() - start < seconds:
            time.sleep(POLL_SECONDS)
            self._reap(os.WNOHANG)
            self._read_progress(origin)
        if not self.finished:
            self._signal(signal.SIGSTOP)
        self._read_progress(origin)
        self.record.ended = time.monotonic()
        self.record.seconds = self.record.ended - origin
        if (overrun := self.record.ended - start - seconds) > OVERRUN_SECONDS:
            self.record.overrun_seconds += overrun
        if self.finished:
            self._check_status()
        else:
            self._sample_memory()

    def kill(self) -> None:
        """End the whole group, stopped or not."""
        if self._process is not None and not self.finished:
            self._signal(signal.SIGKILL)
            self._reap(0)
        if self._progress is not None:
            self._progress.close()

    def _start(self) -> None:
        program = self.program
        with program.log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    program.command,
                    env=program.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(f"{program.name} could not be started: {error}") from None
        self._guard.tell("+", self._process.pid)

    def _signal(self, number: int) -> None:
        assert self._process is not None
        # macOS refuses to signal a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _reap(self, options: int) -> None:
        assert self._process is not None
        pid, status, usage = os.wait4(self._process.pid, options)
        if not pid:
            return
        self.finished = True
        self._process.returncode = os.waitstatus_to_exitcode(status)
        self._signal(signal.SIGKILL)  # workers that it left behind
        self._guard.tell("-", pid)
        self.record.cpu_seconds = usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.record.peak_bytes = max(self.record.peak_bytes, peak)

    def _sample_memory(self) -> None:
        """The kernel keeps the peak of a single process; the sum over a tree has to be sampled."""
        import psutil

        assert self._process is not None
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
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
                self._progress = path.open("rb", buffering=0)
            except FileNotFoundError:
                return
        whole, _, self._unfinished = (self._unfinished + self._progress.read()).rpartition(b"\n")
        now = time.monotonic()
        self.record.events += [
            Event(now - origin, now, json.loads(line)) for line in whole.splitlines() if line
        ]

    def _check_status(self) -> None:
        assert self._process is not None
        status = self._process.returncode
        if status == 0 and not self.program.endless:
            return
        tail = "\n".join(self.program.log.read_text(errors="replace").splitlines()[-15:])
        kind = InputError if status == 2 else RunError
        raise kind(f"{self.program.name} ended with status {status}. Its last output:\n{tail}")
