"""The processes of one job. Each calls the same methods in the same order, on its main thread."""

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kjbert.config.settings import HostSettings
from kjbert.distributed.control import ControlChannel
from kjbert.distributed.rendezvous import meet
from kjbert.distributed.ring import Ring
from kjbert.runtime.planning.cores import allowed_cpus
from kjbert.runtime.planning.machine import ALONE, ProcessCounts
from kjbert.runtime.signals import Stop

log = logging.getLogger(__name__)


class ProcessGroup:
    """This process alone. `Connected` has others."""

    size, process, process_counts = 1, 0, ALONE
    log = log  # for what every process says; otherwise process 0 reports for all

    @property
    def leads(self) -> bool:
        return self.process == 0

    def exchange(self, value: Any) -> list[Any]:
        """Every process's value, which must be one that JSON holds, in the order of their ids."""
        return [value]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sum a contiguous array over the processes, in place, and return it.

        An `exchange` must come first, with no way to stop in between: that is where processes wait
        for each other, and where they learn that one has left.
        """
        return array

    def devices(self, own: int) -> tuple[int, slice]:
        """The number of all processes' devices, and which of them are this one's `own`."""
        counts = self.exchange(own)
        first = sum(counts[: self.process])
        return sum(counts), slice(first, first + own)

    def from_leader(self, value: Any) -> Any:
        return self.exchange(value if self.leads else None)[0]

    def arrays_from_leader(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Process 0's arrays, to the bit: the others add zeros to them, as integers."""
        outline = self.from_leader([[name, a.dtype.str, a.shape] for name, a in arrays.items()])
        shared = {}
        for name, dtype, shape in outline:
            own = np.array(arrays[name], order="C") if self.leads else np.zeros(shape, dtype)
            self.sum(own.reshape(-1).view(np.uint8))
            shared[name] = arrays[name] if self.leads else own
        return shared


class Connected(ProcessGroup):
    def __init__(self, hosts: HostSettings, channel: ControlChannel, address: str) -> None:
        self.size, self.process, self._channel = hosts.num_processes, hosts.process_id, channel
        places = self.exchange([socket.gethostname(), allowed_cpus()])
        host, cpus = places[self.process]
        beside = [set(theirs) for name, theirs in places if name == host]
        self.process_counts = ProcessCounts(
            self.size, len(beside), sum(set(cpus) <= b for b in beside)
        )
        try:
            self.ring = Ring(self.process, address, self.exchange)
        except OSError as error:
            channel.explain(error)

    def exchange(self, value: Any) -> list[Any]:
        return self._channel.exchange(value)

    def sum(self, array: np.ndarray) -> np.ndarray:
        try:
            self.ring.sum(array.reshape(-1))
        except OSError as error:
            self._channel.explain(error)
        return array


@contextmanager
def joined(hosts: HostSettings, stop: Stop) -> Iterator[ProcessGroup]:
    """Meet the other processes, if there are any, and tell them in the end how this one fared."""
    if hosts.num_processes == 1:
        yield ProcessGroup()
        return
    lines, address = meet(hosts)
    channel = ControlChannel(hosts.process_id, lines, stop)
    if hosts.process_id:
        log.setLevel(log.getEffectiveLevel())
        logging.getLogger("kjbert").setLevel(logging.WARNING)
    try:
        group = Connected(hosts, channel, address)
        yield group
    except BaseException as error:
        channel.close(error)
        raise
    channel.close(None)
    group.ring.close()
