"""What SIGTERM and SIGINT do to a job."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from kjbert.runtime.watchdog import Watchdog

# exit: end the process from the handler; raise: raise there; defer: raise at the next `check`.
Response = Literal["exit", "raise", "defer"]


class Stop:
    """Handles both signals for the length of a `with` block.

    Stopping raises KeyboardInterrupt for SIGINT, and SystemExit(143) for SIGTERM. A `command`'s
    process is kjbert's own, and is killed if it is too stuck to stop.
    """

    def __init__(self, response: Response, command: bool = False) -> None:
        self._command = command
        self._watchdog: Watchdog | None = None
        self.signal: int | None = None
        self.forced = False
        self.on_signal: Callable[[int], None] | None = None  # told of the first that comes
        self._interrupted = False
        self._response = response
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Stop":
        if threading.current_thread() is threading.main_thread():
            self._watchdog = Watchdog() if self._command else None
            for number in (signal.SIGTERM, signal.SIGINT):
                self._before[number] = signal.signal(number, self._handle)
            self._set_patience()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self._watchdog:
            self._watchdog.close()
            self._watchdog = None

    def respond(self, response: Response) -> None:
        self._response = response
        self._set_patience()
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
            # Only to run the handler: this SIGINT must not count as the user's first Ctrl-C.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _frame: object) -> None:
        # Schedulers repeat SIGTERM, which must not cut a save short. A second Ctrl-C may.
        self.forced = number == signal.SIGINT and self._interrupted
        first, self.signal = self.signal is None, self.signal or number
        self._interrupted |= number == self.signal == signal.SIGINT
        if first and self.on_signal:
            self.on_signal(number)
        if self._response == "exit":
            with suppress(OSError):
                os.write(2, f"Stopped by {signal.Signals(self.signal).name}.\n".encode())
            os._exit(128 + self.signal)
        self._set_patience()
        if self._response == "raise" or self.forced:
            self.check()

    def _set_patience(self) -> None:
        """A step may take minutes, and so may the save once the handler has run."""
        if self._watchdog:
            self._watchdog.be_patient(self._response == "defer" or self.signal is not None)
