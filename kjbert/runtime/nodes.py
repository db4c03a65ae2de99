"""Shares a machine's NUMA nodes out among the devices, and places memory on them."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Collection
from ctypes import c_size_t, c_void_p

from kjbert.runtime.machine import Cpu, Machine
from kjbert.runtime.plan import CorePlan

_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"mbind": 235, "set_mempolicy": 237, "get_mempolicy": 236},
}
_DEFAULT, _INTERLEAVE, _MOVE = 0, 3, 2  # from mempolicy.h


def homes(machine: Machine, plan: CorePlan) -> list[tuple[Cpu, ...]]:
    """Each device's CPUs: a node that it may share, or several. None unless they divide evenly."""
    nodes, devices = machine.nodes, plan.devices
    if 1 in (len(nodes), devices) or max(len(nodes), devices) % min(len(nodes), devices):
        return []
    each, sharing = -(-len(nodes) // devices), -(-devices // len(nodes))
    found = [sum(nodes[device // sharing * each :][:each], ()) for device in range(devices)]
    return found if min(map(len, found)) >= sharing * plan.threads_a_device else []


def interleave(nodes: Collection[int]) -> bool:
    """Have this thread and those that it starts take new pages from the `nodes` in turn.

    Otherwise the one thread that loads the weights would put them all on its node. A policy that
    the user set, as with numactl, stays.
    """
    return _policy() == _DEFAULT and _call("set_mempolicy", _INTERLEAVE, *_mask(nodes))


def move(address: int, size: int, nodes: Collection[int]) -> bool:
    """Move an array's whole pages to the `nodes`, where memory is otherwise interleaved."""
    start, stop = address + -address % mmap.PAGESIZE, address + size
    pages = c_void_p(start), c_size_t(max(0, stop - stop % mmap.PAGESIZE - start))
    return _policy() == _INTERLEAVE and _call("mbind", *pages, _INTERLEAVE, *_mask(nodes), _MOVE)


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
