"""Moves values and arrays between several ranks, and shares memory among those of one host."""

import json
import shutil
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from kjbert.distributed.group import ProcessGroup
from kjbert.distributed.supervisor import Supervisor
from kjbert.kernels.program import LINE_FLOATS, aligned_floats
from kjbert.runtime.planning.cores import allowed_cpus, pin
from kjbert.runtime.planning.machine import ProcessCounts, read_machine
from kjbert.runtime.signals import Response, Stop

_VALUES, _ARRAYS, _TRANSFERS = range(3)  # MPI's tags, which keep the kinds of messages apart
_POLL_SECONDS = 0.001  # while the cores have other work
_WINDOW_FLOATS = 16 << 20


class Transfers:
    """Sums and messages that go on in the background. Ranks must start theirs in the same order."""

    def __init__(
        self, communicator: MPI.Intracomm, supervisor: Supervisor, group: ProcessGroup
    ) -> None:
        self._communicator, self._supervisor, self._group = communicator, supervisor, group
        self._requests = deque[MPI.Request]()

    def sum(self, array: np.ndarray) -> None:
        """Start summing a contiguous array over all ranks, in place."""
        self._group.sent_bytes += array.nbytes
        self._start(self._communicator.Iallreduce, MPI.IN_PLACE, array)

    def broadcast(self, array: np.ndarray) -> None:
        """Start overwriting a contiguous array with rank 0's."""
        self._start(self._communicator.Ibcast, [array, MPI.BYTE])

    def send(self, array: np.ndarray | bytes, rank: int, tag: int = _TRANSFERS) -> None:
        """Start sending a contiguous array."""
        self._group.sent_bytes += memoryview(array).nbytes  # type: ignore[arg-type]
        self._start(self._communicator.Isend, [array, MPI.BYTE], rank, tag)

    def receive(self, array: np.ndarray, rank: int, tag: int = _TRANSFERS) -> None:
        """Start receiving into a contiguous array. A shorter message fills its beginning."""
        self._start(self._communicator.Irecv, [array, MPI.BYTE], rank, tag)

    def advance(self, until: Callable[[], bool]) -> None:
        """Let MPI work, with little CPU time, until all is done or `until` returns true."""
        while not (self._is_done() or until()):
            time.sleep(_POLL_SECONDS)

    def finish(self, check: Callable[[], object] = lambda: None) -> None:
        """Wait until all is done. `check` is called meanwhile, and may raise an error."""
        self._supervisor.wait(lambda: self._is_done() or check(), keep=self)

    def _is_done(self) -> bool:
        # One at a time, since MPICH answers a broken connection in `Testall` by aborting.
        while self._requests and self._requests[0].Test():
            self._requests.popleft()
        return not self._requests

    def _start(self, call: Callable[..., MPI.Request], *arguments: object) -> None:
        with self._supervisor.lock:
            self._requests.append(call(*arguments))


class Host:
    """The ranks that share one copy of the training state. `rank` counts among these alone."""

    def __init__(self, communicator: MPI.Intracomm, supervisor: Supervisor) -> None:
        self.rank, self.size = communicator.rank, communicator.size
        self._communicator, self._supervisor = communicator, supervisor
        self._free = np.empty(0, np.float32)

    def sum(self, number: float = 0) -> float:
        """Wait for the host's other ranks, and return the sum of all their numbers."""
        transfers = Transfers(self._communicator, self._supervisor, ProcessGroup())
        transfers.sum(total := np.array([number], np.float64))
        transfers.finish()
        return total[0]

    def allocate(self, count: int) -> np.ndarray:
        """Return the same `count` floats on each of the host's ranks, until the process ends.

        They start at a cache line, and are 0.
        """
        if self.size == 1:
            return aligned_floats(count, zeros=True)
        if len(self._free) < count:
            self.sum()  # MPI's wait in the next call could not be interrupted.
            size = 4 * (max(count, _WINDOW_FLOATS) + LINE_FLOATS)
            window = MPI.Win.Allocate_shared(0 if self.rank else size, comm=self._communicator)
            self._supervisor.windows.append(window)
            memory: Any = window.Shared_query(0)[0]
            floats = np.frombuffer(memory, np.float32, size // 4)
            np.array_split(floats, self.size)[self.rank][:] = 0
            self.sum()
            self._free = floats[-floats.ctypes.data // 4 % LINE_FLOATS :]
        array, self._free = self._free[:count], self._free[count + -count % LINE_FLOATS :]
        return array


class MpiGroup(ProcessGroup):
    """The group of all ranks that a launcher has started."""

    def __init__(self, world: MPI.Intracomm, supervisor: Supervisor) -> None:
        self.rank, self.size = world.rank, world.size
        self._world, self._supervisor = world, supervisor
        self._node: Any = world.Split_type(MPI.COMM_TYPE_SHARED)

    def stop(self, response: Response, command: bool = True) -> AbstractContextManager[Stop]:
        # A rank never exits in its signal handler: the launcher would kill the others.
        return nullcontext(self._supervisor.stop)

    def divide_cpus(self, least: int = 0) -> None:
        place = [socket.gethostname(), allowed_cpus()]
        places = self.exchange(place)
        neighbours = [cpus for host, cpus in places if host == place[0]]
        sharing = sum(set(place[1]) <= set(cpus) for cpus in neighbours)
        if sharing == places.count(place) > 1 and len(place[1]) // sharing >= max(least, 1):
            # In this order, a part has whole cores and lies on few NUMA nodes.
            parts = np.array_split([cpu.number for cpu in sorted(read_machine().cpus)], sharing)
            if pin(parts[places[: self.rank].count(place)].tolist()):
                sharing = 1
        self.process_counts = ProcessCounts(self.size, len(neighbours), sharing)

    def exchange(self, value: Any) -> list[Any]:
        supervisor, sending, data = self._supervisor, self.transfers(), json.dumps(value).encode()
        others = [rank for rank in range(self.size) if rank != self.rank]
        for rank in others:
            sending.send(data, rank, _VALUES)
        supervisor.exchanges += 1
        values = [self._read(rank, _VALUES, supervisor.check_present) for rank in others]
        sending.finish()
        values.insert(self.rank, json.loads(data))
        return values

    def sum(self, array: np.ndarray) -> np.ndarray:
        transfers = self.transfers()
        transfers.sum(array.reshape(-1))
        transfers.finish()
        return array

    def send(self, rank: int, arrays: Mapping[str, np.ndarray]) -> None:
        transfers = self.transfers()
        transfers.send(json.dumps(_outline(arrays)).encode(), rank, _ARRAYS)
        for array in arrays.values():
            transfers.send(np.ascontiguousarray(array), rank, _ARRAYS)
        transfers.finish(self._supervisor.stop.check)

    def receive(self, rank: int) -> dict[str, np.ndarray]:
        transfers, check = self.transfers(), self._supervisor.stop.check
        arrays = _empty(self._read(rank, _ARRAYS, lambda _: check()))
        for array in arrays.values():
            transfers.receive(array, rank, _ARRAYS)
        transfers.finish(check)
        return arrays

    def arrays_from_leader(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outline, transfers = self.from_leader(_outline(arrays)), self.transfers()
        shared = dict(arrays) if self.leads else _empty(outline)
        for array in shared.values():
            transfers.broadcast(np.require(array.reshape(-1), requirements=["C", "W"]))
            transfers.finish()
        return shared

    def transfers(self) -> Transfers:
        """Return an empty set of background transfers among all ranks."""
        return Transfers(self._world, self._supervisor, self)

    def host(self, shared_bytes: int) -> Host:
        """Return the ranks of this host, or this rank alone if they cannot share so many bytes."""
        node, lacks_room = Host(self._node, self._supervisor), False
        with suppress(OSError):  # A container may have only 64 MB there.
            lacks_room = shutil.disk_usage("/dev/shm").free < shared_bytes + 8 * _WINDOW_FLOATS
        return Host(MPI.COMM_SELF, self._supervisor) if node.sum(lacks_room) else node

    def _read(self, rank: int, tag: int, check: Callable[[int], Any]) -> Any:
        """Wait for a JSON message from `rank`, and call `check(rank)` meanwhile."""
        status = MPI.Status()
        probe = partial(self._world.Improbe, rank, tag, status)
        message = self._supervisor.wait(lambda: probe() or check(rank))
        with self._supervisor.lock:
            request = message.Irecv(data := bytearray(status.Get_count()))
        self._supervisor.wait(request.Test, keep=request)
        return json.loads(data)


def _outline(arrays: Mapping[str, np.ndarray]) -> list[Any]:
    return [[name, array.dtype.str, array.shape] for name, array in arrays.items()]


def _empty(outline: list[Any]) -> dict[str, np.ndarray]:
    # Unlike `np.empty`, this refuses to make an array of Python objects out of received bytes.
    return {
        name: np.frombuffer(bytearray(np.dtype(kind).itemsize * int(np.prod(shape))), kind).reshape(
            shape
        )
        for name, kind, shape in outline
    }
