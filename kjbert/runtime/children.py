"""Starts, pins, signals and ends child processes, none of which outlives this process."""

import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Self

from kjbert.errors import InputError, RunError

# A detached script forks, so that nobody has to wait for it, and survives a SIGTERM to the job.
_DETACH = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    os._exit(0)
"""
# The guard reads lines of "PID SIGNAL", where signal 0 cancels the entry. When the parent dies, the
# input ends and the guard sends the signals. PR_SET_PDEATHSIG is Linux-only and reaches no group.
_GUARD = """
import contextlib
signals = dict(map(int, line.split()) for line in sys.stdin)
for target, number in signals.items():
    with contextlib.suppress(OSError):
        if number:
            os.kill(target, number)
"""


class Child:
    """Starts a command as a child process, and kills it at the end of a `with` block.

    Its output is appended to `log`, which must also be readable, or else goes to the terminal.
    With `own_group`, Ctrl-C and Ctrl-Z do not reach it, and `send` also reaches its descendants.
    `when_orphaned` is the signal that it gets if this process dies.
    """

    def __init__(
        self,
        command: Sequence[str],
        log: IO[bytes] | None = None,
        *,
        environment: Mapping[str, str] | None = None,
        cpus: Sequence[int] = (),
        own_group: bool = True,
        when_orphaned: int = signal.SIGKILL,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.started = time.monotonic()
        self.cpu_seconds, self.peak_bytes = 0.0, 0  # known once it has ended
        self._log, self._log_start = log, log.tell() if log else 0
        self._guard = _guard()
        with ExitStack() as stack:
            # A child inherits the CPUs of the thread that starts it. A process with threads could
            # not safely pin it between fork and exec.
            if cpus and hasattr(os, "sched_setaffinity"):
                stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, cpus)
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL if log else None,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=own_group,
            )
            self.pid = self._process.pid
            self._target = -self.pid if own_group else self.pid
            self._tell_guard(when_orphaned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def poll(self) -> int | None:
        """Return the exit status, which is negative after a signal, or None while it runs."""
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        """Wait for the child to end, and return its exit status."""
        self._reap(0)
        return self._process.returncode

    def send(self, number: int) -> None:
        """Send a signal to the child, unless it has ended."""
        if self._process.returncode is None:
            self._send(number)

    def kill(self) -> None:
        """Kill the child and wait for it to end."""
        self.send(signal.SIGKILL)
        self.wait()

    def output(self) -> str:
        """Return what the child has written to its log."""
        assert self._log is not None
        self._log.seek(self._log_start)
        return self._log.read().decode(errors="replace").strip()

    def failure(self) -> InputError | RunError:
        """Wait for the child to end, and return an error that says why it did."""
        status, output = self.wait(), self.output()
        error_type = InputError if status == 2 else RunError
        if status < 0:
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            return error_type(f"It was killed by signal {-status}{hint}.")
        _, marker, message = f"\n{output}".rpartition("\nerror: ")
        last_line = output.rpartition("\n")[2]
        return error_type(
            message if marker else f"It ended with status {status}. {last_line}".strip()
        )

    def _reap(self, options: int) -> int | None:
        if self._process.returncode is None:
            try:
                ended, status, usage = os.wait4(self.pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, or an interrupted call took the status
                status = 0
            else:
                if not ended:
                    return None
                self.cpu_seconds = usage.ru_utime + usage.ru_stime
                self.peak_bytes = peak_bytes(usage.ru_maxrss)
            self._process.returncode = os.waitstatus_to_exitcode(status)
            if self._target < 0:
                self._send(signal.SIGKILL)  # workers that it left behind
            self._tell_guard(0)
        return self._process.returncode

    def _send(self, number: int) -> None:
        # macOS refuses to signal a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self._target, number)

    def _tell_guard(self, number: int) -> None:
        with suppress(BrokenPipeError):
            os.write(self._guard, f"{self._target} {number:d}\n".encode())


def stop_all(children: Sequence[Child], grace_seconds: float) -> None:
    """Send SIGTERM to the children, waking suspended ones, and wait up to `grace_seconds`."""
    for child in children:
        child.send(signal.SIGTERM)
        child.send(signal.SIGCONT)
    deadline = time.monotonic() + grace_seconds
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(0.05)


def peak_bytes(ru_maxrss: int) -> int:
    """Convert `ru_maxrss`, whose unit depends on the system, to bytes."""
    return ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start_detached(script: str, *arguments: object, keep_stderr: bool = False) -> int:
    """Start a Python script, and return the pipe to its input, which closes when we exit."""
    read_end, write_end = os.pipe()
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", _DETACH + script, *map(str, arguments)],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=None if keep_stderr else subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(read_end)
    return write_end


@functools.cache
def _guard() -> int:
    """Start the one guard of this process, and return the pipe to it."""
    return start_detached(_GUARD)
