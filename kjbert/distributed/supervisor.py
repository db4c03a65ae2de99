"""Makes the ranks end together: after a signal, after an error, or when one of them has died.

MPI does none of this. A rank would wait for a failed one for ever, and a launcher may kill all
ranks as soon as one exits with an error, before rank 0 has saved the job or said why.
"""

import atexit
import json
import os
import select
import signal
import socket
import threading
import time
import traceback
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from mpi4py import MPI

from kjbert.errors import InputError, RunError
from kjbert.runtime.planning.memory import explain_shortage
from kjbert.runtime.signals import Stop
from kjbert.storage.lock import identity, is_alive

T = TypeVar("T")

SILENT_SECONDS = 60  # after which a rank on another host counts as dead
_GRACE_SECONDS = 30  # for all ranks to end after one has failed
_TICKS = 20  # a second. The supervisor counts ticks, so time spent suspended does not count.
_SPIN_SECONDS, _LONGEST_SLEEP = 0.05, 0.002


class End(NamedTuple):
    """How a rank has left its work."""

    status: int  # the exit status that it asks for
    message: str  # empty unless it has failed
    exchanges: int  # the number of exchanges that it has taken part in
    is_forced: bool = False  # by a second Ctrl-C, perhaps in the middle of a step


class Supervisor:
    """Watches the other ranks from a thread. Leaving its `with` block waits for all of them."""

    def __init__(self, notices: MPI.Intracomm) -> None:
        self.stop = Stop("raise", command=True)
        self.ends: dict[int, End] = {}  # by rank
        self.exchanges = 0
        self.windows: list[MPI.Win] = []  # of shared memory, which lasts until MPI shuts down
        # Other threads hold it for each call of MPI, which must not come after MPI has shut down.
        self.lock = threading.RLock()
        self._notices, self._rank, self._size = notices, notices.rank, notices.size
        self._others = [rank for rank in range(self._size) if rank != self._rank]
        self._watched = [0] if self._rank else self._others
        self._identities: dict[int, dict[str, Any]] = {}
        self._silence = Counter[int]()
        self._sending: list[MPI.Request] = []
        self._abandoned: list[object] = []
        self._closing = threading.Event()
        self._launcher: socket.socket | None = None  # its end of the PMI protocol, if it has one
        with suppress(KeyError, ValueError, OSError):
            self._launcher = socket.socket(fileno=os.dup(int(os.environ["PMI_FD"])))
        self._thread = threading.Thread(target=self._watch, name="kjbert-ranks", daemon=True)

    def __enter__(self) -> Self:
        self._notify(self._watched, "identity", identity())
        self._thread.start()
        self.stop.__enter__()  # It stays until the process ends.
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with suppress(KeyboardInterrupt, SystemExit):
            self.stop.respond("defer")
        if isinstance(error, MPI.Exception):  # Nearly always, a rank has died. Wait to learn which.
            time.sleep(2)
        self.ends[self._rank] = End(*_describe(error), self.exchanges, self.stop.forced)
        while len(self.ends) < self._size:
            time.sleep(1 / _TICKS)
        rank, end = self._outcome()
        atexit.register(self._shut_down, end.status)
        if self._rank or not end.message:
            if end.status:
                raise SystemExit(end.status)
        elif rank or isinstance(error, MPI.Exception):
            raise (InputError if end.status == 2 else RunError)(end.message) from None

    def wait(self, attempt: Callable[[], T | None], keep: object = None) -> T:
        """Repeat `attempt` until it returns a true value, or a rank has failed. Return the value.

        MPI's own waits spin, and cannot be interrupted. `keep` is memory that MPI is still using.
        """
        started = time.monotonic()
        try:
            while True:
                with self.lock:
                    if result := attempt():
                        return result
                if any(end.message or end.is_forced for end in [*self.ends.values()]):
                    raise _OtherRankFailed
                if (waited := time.monotonic() - started) < _SPIN_SECONDS and keep:
                    os.sched_yield()  # A transfer soon goes on, and an idle core is slow to wake.
                else:
                    time.sleep(min(waited / 200, _LONGEST_SLEEP))
        except BaseException:
            self._abandoned += [keep] if keep else []
            raise

    def check_present(self, rank: int) -> None:
        """Stop as `rank` has stopped, if it has left without taking part in this exchange."""
        if (end := self.ends.get(rank)) and end.exchanges < self.exchanges:
            self.stop.check()
            raise _OtherRankFailed

    def _outcome(self) -> tuple[int, End]:
        """Return the end that explains the others: the lowest rank's failure, or else its stop."""
        ends = sorted(self.ends.copy().items())
        return min(ends, key=lambda item: (not item[1].message, item[1].status <= 1))

    def _watch(self) -> None:
        ticks = ticks_since_failure = 0
        sent_signal = sent_end = False
        while True:
            is_last = self._closing.wait(1 / _TICKS)
            ticks += 1
            if self.stop.signal and not sent_signal:
                sent_signal = True
                self._notify(self._others, "signal", self.stop.signal)
            if self._rank in self.ends and not sent_end:
                sent_end = True
                self._notify(self._others, "end", *self.ends[self._rank])
            if is_last:
                return
            with suppress(MPI.Exception):  # If a connection has broken, its rank falls silent.
                self._read_notices()
            if len(self.ends) == self._size:
                continue
            if ticks % _TICKS == 0:
                self._notify(self._watched, "alive")
                self._check_alive()
            ends = self.ends.copy().values()
            ticks_since_failure += any(end.message or end.is_forced for end in ends)
            if ticks_since_failure > _GRACE_SECONDS * _TICKS:  # Some rank is stuck.
                rank, end = self._outcome()
                self._leave(end.status, end.message if rank == self._rank else "")

    def _read_notices(self) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        status = MPI.Status()
        # One call of MPI may only make progress, and leave the message for the next.
        while message := self._notices.Improbe(status=status) or self._notices.Improbe(
            status=status
        ):
            message.Recv(data := bytearray(status.Get_count()))
            (kind, *content), rank = json.loads(data), status.source
            self._silence[rank] = 0
            if kind == "identity":
                self._identities[rank] = content[0]
            elif kind == "signal":
                self.stop.adopt(content[0])
            elif kind == "leave":
                time.sleep(0.5)  # for the sender's message to come out before the launcher's
                os._exit(content[0])
            elif kind == "end":
                end = End(*content)
                if end.status > 128 or end.message:
                    self.stop.adopt(end.status - 128 if end.status > 128 else signal.SIGTERM)
                self.ends[rank] = end

    def _check_alive(self) -> None:
        for rank in self._watched:
            self._silence[rank] += 1
            process = self._identities.get(rank, {})
            alive = is_alive(process)
            if alive is False or (alive is None and self._silence[rank] > SILENT_SECONDS):
                message = (
                    f"Rank {rank} on {process.get('host', 'another host')} has died, or cannot be "
                    "reached. Run the same command again to go on."
                )
                self._leave(1, message if self._rank <= 1 else "", dead=rank)

    def _leave(self, status: int, message: str, dead: int | None = None) -> NoReturn:
        """End all ranks at once, whatever their main threads are doing."""
        if message:
            with suppress(OSError):
                os.write(2, f"error: {message}\n".encode())
        threading.Timer(2, os._exit, [status]).start()
        if message or not self._rank:
            self._notify([rank for rank in self._others if rank != dead], "leave", status)
        while True:
            with suppress(MPI.Exception):
                self._sending = [request for request in self._sending if not request.Test()]
            time.sleep(1 / _TICKS)

    def _notify(self, ranks: Iterable[int], *notice: object) -> None:
        data = json.dumps(notice).encode()
        for rank in ranks:
            with suppress(MPI.Exception):
                self._sending.append(self._notices.Isend(data, rank))

    def _shut_down(self, status: int) -> None:
        """Leave MPI, but not before rank 0 has written its last message and come here too."""
        threading.Timer(_GRACE_SECONDS, os._exit, [status]).start()
        self._closing.set()
        self._thread.join()
        self.lock.acquire()
        self._notices.Allreduce(MPI.IN_PLACE, unfinished := array("i", [len(self._abandoned)]))
        if unfinished[0]:  # MPI could not shut down in the middle of a transfer.
            return
        with suppress(MPI.Exception):  # All work is done, and all has been said.
            time.sleep(1 / _TICKS)  # for messages that are under way
            probed = MPI.Status()
            for communicator in [MPI.COMM_WORLD, self._notices] * 2:  # MPICH wants them received.
                while message := communicator.Improbe(status=probed):
                    message.Recv(bytearray(probed.Get_count()))
            for window in self.windows:
                window.Free()
            MPI.Finalize()
            self._tell_launcher()

    def _tell_launcher(self) -> None:
        """Say that this rank has finished, or mpiexec would kill the others when it exits.

        MPICH says so only in a C exit handler. A command skips those, since they crash it while
        another thread is in XLA. A library that has said it already has ended the connection.
        """
        if self._launcher:
            with suppress(OSError):
                self._launcher.sendall(b"cmd=finalize\n")
                if select.select([self._launcher], [], [], 5)[0]:
                    self._launcher.recv(1024)  # its answer


class _OtherRankFailed(RunError):
    """Ends the work of a rank that cannot go on. The failed rank has the message."""


def _describe(error: BaseException | None) -> tuple[int, str]:
    """Return the exit status and the message for the error that has ended this rank's work."""
    if error is None:
        return 0, ""
    if isinstance(error, _OtherRankFailed):
        return 1, ""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT, ""
    if isinstance(error, SystemExit) and not isinstance(error.code, str):
        return error.code or 0, ""
    if isinstance(error, InputError | RunError):
        text = str(error)
    elif isinstance(error, MPI.Exception):
        reason = str(error).strip().rpartition("\n")[2]
        text = f"The ranks cannot reach each other ({reason}). Check the hosts and the firewall."
    else:
        text = explain_shortage(error) or "".join(traceback.format_exception(error)).rstrip()
    rank = MPI.COMM_WORLD.rank
    place = f" (This is from rank {rank}, on {socket.gethostname()}.)" if rank else ""
    return 2 if isinstance(error, InputError) else 1, text + place
