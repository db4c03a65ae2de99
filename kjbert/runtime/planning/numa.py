"""Assigns a machine's NUMA nodes to the devices, and spreads memory over the nodes."""

import ctypes
import logging
import platform
import sys
from collections.abc import Callable, Collection
from ctypes import c_size_t

from kjbert.runtime.planning.machine import Cpu, Machine
from kjbert.runtime.planning.plan import CorePlan

log = logging.getLogger(__name__)

_MAX_CPUS = 1024  # the size of the affinity masks in kernels/c/threads.c
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get_mempolicy and set_mempolicy
_DEFAULT, _INTERLEAVE = 0, 3  # from mempolicy.h


def device_cpus(machine: Machine, plan: CorePlan) -> list[tuple[Cpu, ...]]:
    """Return the CPUs of each device, or an empty list unless devices and nodes divide evenly."""
    nodes, devices = machine.nodes, plan.devices
    if 1 in (len(nodes), devices) or max(len(nodes), devices) % min(len(nodes), devices):
        return []
    span = -(-len(nodes) // devices)  # nodes for each device
    sharing = -(-devices // len(nodes))  # devices on each node
    groups = [sum(nodes[device // sharing * span :][:span], ()) for device in range(devices)]
    return groups if min(map(len, groups)) >= sharing * plan.threads_per_device else []


def bind_to_nodes(bind: Callable[[int, list[int]], None], machine: Machine, plan: CorePlan) -> None:
    """Call `bind` with each device's index and CPU numbers, if the nodes divide evenly."""
    groups = device_cpus(machine, plan)
    if groups and max(cpu.number for cpu in machine.cpus) < _MAX_CPUS:
        for device, cpus in enumerate(groups):
            bind(device, [cpu.number for cpu in cpus])
        log.info("The %d devices are bound to %d NUMA nodes.", len(groups), len(machine.nodes))


def interleave(nodes: Collection[int]) -> bool:
    """Interleave this thread's and its children's new pages over `nodes`, and return whether it
    did.

    Otherwise the one thread that loads the weights would put them all on its node. A policy that
    the user has set, as with numactl, is left alone.
    """
    if sys.platform != "linux" or platform.machine() not in _SYSCALLS:
        return False
    get_mempolicy, set_mempolicy = _SYSCALLS[platform.machine()]
    syscall, policy = ctypes.CDLL(None).syscall, ctypes.c_int()
    failed = syscall(get_mempolicy, ctypes.byref(policy), None, c_size_t(0), None, c_size_t(0))
    if failed or policy.value != _DEFAULT:
        return False
    bits = 64 * (max(nodes) // 64 + 1)
    mask = sum(1 << node for node in set(nodes)).to_bytes(bits // 8, "little")
    return not syscall(set_mempolicy, _INTERLEAVE, mask, c_size_t(bits + 1))
