"""Ends a process that has been signalled and is stuck.

Python runs a signal's handler only between two bytecodes, and native code may never get there:
short of memory, OpenBLAS retries for ever, and keeps every other thread out too. The signal's
number is written to a pipe at once, though, and so another process can count the seconds.
"""

import os
import signal
from contextlib import suppress

from kjbert.runtime.children import start_detached

SHORT_SECONDS = 15.0
LONG_SECONDS = 600.0  # the last checkpoint is no older, so waiting longer would save nothing

# Reads signals' numbers, and S or L for the patience that holds from then on.
_WATCH = """
import select, time
pid, waits = int(sys.argv[1]), {b"S": float(sys.argv[2]), b"L": float(sys.argv[3])}
patience, since, interrupts = waits[b"S"], None, 0
while select.select([0], [], [], since and max(0, since + patience - time.monotonic()))[0]:
    if not (byte := os.read(0, 1)):
        sys.exit()
    patience = waits.get(byte, patience)
    if byte[0] in (signal.SIGINT, signal.SIGTERM):
        since = since or time.monotonic()
    if byte[0] == signal.SIGINT and (interrupts := interrupts + 1) == 2:  # do not wait to save
        patience, since = waits[b"S"], time.monotonic()
try:
    os.write(2, b"error: The process is stuck and does not act on its signal, so it is killed.\\n")
finally:
    os.kill(pid, signal.SIGKILL)
"""


class Watchdog:
    """Watches from now until `close`. Only the main thread may make one."""

    def __init__(self) -> None:
        self._pipe = start_detached(_WATCH, os.getpid(), SHORT_SECONDS, LONG_SECONDS, speaks=True)
        os.set_blocking(self._pipe, False)
        self._before = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)

    def be_patient(self, patient: bool) -> None:
        with suppress(OSError):
            os.write(self._pipe, b"L" if patient else b"S")

    def close(self) -> None:
        signal.set_wakeup_fd(self._before)
        os.close(self._pipe)
