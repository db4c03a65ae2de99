"""Carries the processes' decisions, signals and ends, through process 0."""

import os
import queue
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn

from kjbert.distributed.rendezvous import Line
from kjbert.errors import InputError, RunError
from kjbert.runtime.signals import Stop

_GRACE_SECONDS = 5.0  # for the main thread to notice the end, before the process leaves without it
_SAVING_SECONDS = 25.0
_ENDED = object()


class ControlChannel:
    """`exchange` returns on all processes or on none, so all stop between the same two."""

    def __init__(self, process: int, lines: dict[int, Line], stop: Stop) -> None:
        self._process, self._lines, self._stop = process, dict(sorted(lines.items())), stop
        self._inboxes = {other: queue.SimpleQueue[Any]() for other in self._lines}
        self._outcome: tuple[int, str] | None = None  # exit status and message: the first heard
        self._ended, self._closed = threading.Event(), threading.Event()
        self._deciding = threading.Lock()
        stop.on_signal = lambda number: self._tell("signal", number)
        for other in self._lines:
            threading.Thread(None, self._listen, "kjbert-channel", [other], daemon=True).start()

    def exchange(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ids. Only for the main thread."""
        if self._process:
            self._tell("value", value)
            return self._take(0)
        values = [value, *map(self._take, self._lines)]
        self._tell("value", values)
        return values

    def explain(self, error: Exception) -> NoReturn:
        """Raise the reason why a sum failed, which is nearly always another's end."""
        if self._ended.wait(_SAVING_SECONDS):
            self._raise_outcome()
        reason = str(error).partition("\n")[0]
        raise RunError(
            "The processes cannot exchange arrays. Each host must reach the others on any port: "
            f"check the firewall. ({reason})"
        ) from None

    def close(self, error: BaseException | None) -> None:
        """Tell the others how this process ends. Unless it failed, it ends as process 0 does."""
        status, text = self._describe(error)
        try:
            self._tell("end", status, text)
            if self._process and status not in (1, 2):
                self._ended.wait()
                if self._outcome and self._outcome[0]:
                    self._raise_outcome()
        finally:
            self._closed.set()
            self._stop.on_signal = None
            for line in self._lines.values():
                line.close()

    def _describe(self, error: BaseException | None) -> tuple[int, str]:
        if error is None:
            return 0, ""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return 128 + (signal.SIGTERM if isinstance(error, SystemExit) else signal.SIGINT), ""
        known = isinstance(error, InputError | RunError)
        text = f"Process {self._process} failed: {error if known else repr(error)}"
        return 2 if isinstance(error, InputError) else 1, text

    def _tell(self, *message: Any) -> None:
        for line in self._lines.values():
            line.send(*message)

    def _take(self, other: int) -> Any:
        value = self._inboxes[other].get()
        if value is _ENDED:
            self._raise_outcome()
        return value

    def _raise_outcome(self) -> NoReturn:
        assert self._outcome is not None
        status, text = self._outcome
        if status > 128:
            raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
        raise (InputError if status == 2 else RunError)(text)

    def _listen(self, other: int) -> None:
        while (message := self._lines[other].receive()) and not self._closed.is_set():
            kind, *content = message
            if kind == "value":
                self._inboxes[other].put(content[0])
            elif kind == "signal":
                if not self._process:
                    self._tell(*message)
                self._stop.adopt(content[0])
            else:
                status, text = content
                if status or self._process:
                    # After a signal, process 0 takes as long as its checkpoint does.
                    self._end(status, text, _GRACE_SECONDS if status in (1, 2) else None)
                return
        if self._stop.signal:
            self._end(128 + self._stop.signal, "", _SAVING_SECONDS)
        else:
            text = (
                f"Process {other} has died, or its host cannot be reached. Run the same command "
                "again to go on from the last checkpoint."
            )
            self._end(1, text, _GRACE_SECONDS)

    def _end(self, status: int, text: str, grace: float | None) -> None:
        with self._deciding:
            if self._closed.is_set():
                return
            if self._outcome is None:
                self._outcome = status, text
                if not self._process and text:
                    self._tell("end", status, text)
                for inbox in self._inboxes.values():
                    inbox.put(_ENDED)
                self._ended.set()
        if grace is not None and not self._closed.wait(grace):
            # The main thread is in a long computation, or in a sum that will never return.
            status, text = self._outcome
            with suppress(OSError):
                os.write(2, f"error: {text}\n".encode() if text else b"Stopped.\n")
            os._exit(status)
