"""Handles SIGTERM and SIGINT for a job, and kills a command that is too stuck to act on them.

Python runs a signal handler only between two bytecodes, and native code may never get there: short
of memory, OpenBLAS retries for ever. But Python writes the signal's number to its wakeup pipe at
once, so a watchdog process that reads the pipe can count the seconds.
"""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from typing import Literal

from kjbert.runtime.children import start_detached

# "exit" ends the process in the handler, "raise" raises there, and "defer" raises in `check`.
Response = Literal["exit", "raise", "defer"]

SHORT_SECONDS = 15.0
LONG_SECONDS = 600.0  # The last checkpoint is no older, so waiting longer would save nothing.

# The watchdog reads signal numbers, and the letters S and L, which choose its timeout.
_WATCH = """
import select, time
pid, timeouts = int(sys.argv[1]), {b"S": float(sys.argv[2]), b"L": float(sys.argv[3])}
timeout, since, interrupts = timeouts[b"S"], None, 0
while select.select([0], [], [], since and max(0, since + timeout - time.monotonic()))[0]:
    if not (byte := os.read(0, 1)):
        sys.exit()
    timeout = timeouts.get(byte, timeout)
    if byte[0] in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        since = since or time.monotonic()
    if byte[0] == signal.SIGINT and (interrupts := interrupts + 1) == 2:  # do not wait to save
        timeout, since = timeouts[b"S"], time.monotonic()
try:
    os.write(2, b"error: The process is stuck and does not act on its signal, so it is killed.\\n")
finally:
    os.kill(pid, signal.SIGKILL)
"""


class Stop:
    """Handles SIGTERM and SIGINT for the length of a `with` block.

    Stopping raises KeyboardInterrupt for SIGINT, and otherwise SystemExit(128 + the signal).
    `command` says that the process is a kjbert command and not a user's program. It then gets a
    watchdog, and also stops on SIGHUP.
    """

    def __init__(self, response: Response, command: bool = False) -> None:
        self._response, self._command = response, command
        self.signal: int | None = None  # the first that came
        self.forced = False  # by a second Ctrl-C, which does not wait for a checkpoint
        self._interrupted = False
        self._watchdog_pipe: int | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "Stop":
        if threading.current_thread() is threading.main_thread():
            if self._command:
                timeouts = SHORT_SECONDS, LONG_SECONDS
                pipe = start_detached(_WATCH, os.getpid(), *timeouts, keep_stderr=True)
                self._cleanup.callback(os.close, pipe)
                os.set_blocking(pipe, False)
                previous_pipe = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
                self._cleanup.callback(signal.set_wakeup_fd, previous_pipe)
                self._watchdog_pipe = pipe
            # A command also saves when its terminal closes, unless it runs under nohup.
            hangs_up = self._command and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
            for number in (signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if hangs_up else [])):
                previous = signal.signal(number, self._handle)
                self._cleanup.callback(signal.signal, number, previous or signal.SIG_DFL)
            self._set_watchdog_timeout()
        return self

    def __exit__(self, *_: object) -> None:
        self._watchdog_pipe = None
        self._cleanup.close()

    def respond(self, response: Response) -> None:
        """Change how signals are handled from now on, and raise if one has already come."""
        self._response = response
        self._set_watchdog_timeout()
        self.check()

    def check(self) -> None:
        """Raise if a signal has come. Any thread may call it."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(128 + self.signal)

    def adopt(self, number: int) -> None:
        """Act on a signal that another process got. Any thread may call it."""
        if self.signal is None:
            self.signal = number
            # SIGTERM only runs the handler. A SIGINT would count as the user's first Ctrl-C.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _frame: object) -> None:
        # Schedulers repeat SIGTERM, which must not cut a save short. A second Ctrl-C may.
        self.forced = number == signal.SIGINT and self._interrupted
        self.signal = self.signal or number
        self._interrupted |= number == self.signal == signal.SIGINT
        if self._response == "exit":
            with suppress(OSError):
                os.write(2, f"Stopped by {signal.Signals(self.signal).name}.\n".encode())
            os._exit(128 + self.signal)
        self._set_watchdog_timeout()
        if self._response == "raise" or self.forced:
            self.check()

    def _set_watchdog_timeout(self) -> None:
        """Choose the long timeout during training steps and while saving: both may take minutes."""
        if self._watchdog_pipe is not None:
            may_be_slow = self._response == "defer" or self.signal is not None
            with suppress(OSError):
                os.write(self._watchdog_pipe, b"L" if may_be_slow else b"S")
