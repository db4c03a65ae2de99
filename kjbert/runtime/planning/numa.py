"""Shares a machine's NUMA nodes out among the devices, and places memory on them."""

import ctypes
import logging
import platform
import sys
from collections.abc import Callable, Collection
from ctypes import c_size_t

from kjbert.runtime.planning.machine import Cpu, Machine
from kjbert.runtime.planning.plan import CorePlan

log = logging.getLogger(__name__)

MOST_CPUS = 1024  # in a mask of kernels/c/threads.c
_CALLS = {
    "x86_64": {"set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"set_mempolicy": 237, "get_mempolicy": 236},
}
_DEFAULT, _INTERLEAVE = 0, 3  # from mempolicy.h


def device_cpus(machine: Machine, plan: CorePlan) -> list[tuple[Cpu, ...]]:
    """Each device's CPUs: a node that it may share, or several. None unless they divide evenly."""
    nodes, devices = machine.nodes, plan.devices
    if 1 in (len(nodes), devices) or max(len(nodes), devices) % min(len(nodes), devices):
        return []
    each, sharing = -(-len(nodes) // devices), -(-devices // len(nodes))
    found = [sum(nodes[device // sharing * each :][:each], ()) for device in range(devices)]
    return found if min(map(len, found)) >= sharing * plan.threads_per_device else []


def bind_to_nodes(bind: Callable[[int, list[int]], None], machine: Machine, plan: CorePlan) -> None:
    """Call `bind` with each device's number and CPUs, if the devices can have nodes of their
    own."""
    if max(cpu.number for cpu in machine.cpus) < MOST_CPUS and (
        found := device_cpus(machine, plan)
    ):
        for device, cpus in enumerate(found):
            bind(device, [cpu.number for cpu in cpus])
        log.info("The %d devices are bound to %d NUMA nodes.", len(found), len(machine.nodes))


def interleave(nodes: Collection[int]) -> bool:
    """Have this thread and those that it starts take new pages from the `nodes` in turn.

    Otherwise the one thread that loads the weights would put them all on its node. A policy that
    the user set, as with numactl, stays.
    """
    return _policy() == _DEFAULT and _call("set_mempolicy", _INTERLEAVE, *_mask(nodes))


def _policy() -> int | None:
    mode = ctypes.c_int()
    known = _call("get_mempolicy", ctypes.byref(mode), None, c_size_t(0), None, c_size_t(0))
    return mode.value if known else None


def _mask(nodes: Collection[int]) -> tuple[bytes, c_size_t]:
    bits = 64 * (max(nodes) // 64 + 1)
    return sum(1 << node for node in set(nodes)).to_bytes(bits // 8, "little"), c_size_t(bits + 1)


def _call(name: str, *arguments: object) -> bool:
    calls = _CALLS.get(platform.machine()) if sys.platform == "linux" else None
    return calls is not None and not ctypes.CDLL(None).syscall(calls[name], *arguments)
