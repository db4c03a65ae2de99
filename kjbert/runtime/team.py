"""The processes of one job. Each calls the same methods in the same order, on its main thread."""

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kjbert.config.settings import HostSettings
from kjbert.runtime.cores import allowed_cpus
from kjbert.runtime.lifeline import Lifeline
from kjbert.runtime.machine import Company
from kjbert.runtime.plan import CorePlan
from kjbert.runtime.rendezvous import meet
from kjbert.runtime.ring import Ring
from kjbert.runtime.signals import Stop

log = logging.getLogger(__name__)


class Team:
    def __init__(self, hosts: HostSettings, lifeline: Lifeline, address: str) -> None:
        self.size, self.process = hosts.num_processes, hosts.process_id
        self.leads = self.process == 0
        self.exchange = lifeline.exchange
        self._lifeline = lifeline
        places = self.exchange([socket.gethostname(), allowed_cpus()])
        host, cpus = places[self.process]
        beside = [set(theirs) for name, theirs in places if name == host]
        self.company = Company(self.size, len(beside), sum(set(cpus) <= b for b in beside))
        try:
            self.ring = Ring(self.process, address, self.exchange)
        except OSError as error:
            lifeline.explain(error)

    def share_plans(self, plan: CorePlan) -> None:
        """`whole` is then all processes' plans together."""
        plans = self.exchange([plan.cores, plan.devices, plan.threads])
        self.whole = CorePlan(*map(sum, zip(*plans, strict=True)))
        first = sum(devices for _, devices, _ in plans[: self.process])
        self.own_devices = slice(first, first + plan.devices)

    def from_leader(self, value: Any) -> Any:
        """Process 0's value, which must be one that JSON holds."""
        return self.exchange(value if self.leads else None)[0]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sum a contiguous array over the processes, in place, and return it.

        An `exchange` must come first, with no way to stop in between: that is where processes wait
        for each other, and where they learn that one has left.
        """
        try:
            self.ring.sum(array.reshape(-1))
        except OSError as error:
            self._lifeline.explain(error)
        return array

    def arrays_from_leader(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Process 0's arrays, to the bit: the others add zeros to them, as integers."""
        outline = self.from_leader([[name, a.dtype.str, a.shape] for name, a in arrays.items()])
        shared = {}
        for name, dtype, shape in outline:
            own = np.array(arrays[name], order="C") if self.leads else np.zeros(shape, dtype)
            self.sum(own.reshape(-1).view(np.uint8))
            shared[name] = arrays[name] if self.leads else own
        return shared


@contextmanager
def joined(hosts: HostSettings, stop: Stop) -> Iterator[Team | None]:
    """Meet the other processes, if there are any, and tell them in the end how this one fared."""
    if hosts.num_processes == 1:
        yield None
        return
    lines, address = meet(hosts)
    lifeline = Lifeline(hosts.process_id, lines, stop)
    if hosts.process_id:
        # Process 0 reports for all, but for what this module's logger says.
        log.setLevel(log.getEffectiveLevel())
        logging.getLogger("kjbert").setLevel(logging.WARNING)
    try:
        team = Team(hosts, lifeline, address)
        yield team
    except BaseException as error:
        lifeline.close(error)
        raise
    lifeline.close(None)
    team.ring.close()
