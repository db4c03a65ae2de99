"""Describes the machine's CPUs and memory, plans a process's share, and places it on NUMA nodes."""

import ctypes
import itertools
import logging
import math
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from ctypes import c_size_t
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kjbert.config.settings import CoreSettings
from kjbert.runtime.planning import cores
from kjbert.runtime.planning.plan import CorePlan, plan_cores

log = logging.getLogger(__name__)

_MAX_CPUS = 1024  # the size of the affinity masks in kernels/c/threads.c
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get_mempolicy and set_mempolicy
_DEFAULT, _INTERLEAVE = 0, 3  # from mempolicy.h


class Cpu(NamedTuple):
    """Locates one hardware thread. Sorting puts neighbouring threads together."""

    socket: int
    node: int  # the NUMA node
    core: int  # the lowest number among the hyperthreads that share it
    number: int


@dataclass(frozen=True)
class Machine:
    """Describes the CPUs and the memory that this process may use."""

    cpus: tuple[Cpu, ...]  # those that the affinity mask allows
    memory: int  # bytes, within the cgroup's and Slurm's limits
    quota: float | None = None  # the cgroup's CPU quota, in cores
    allocated: int | None = None  # cores that Slurm gives this task

    @property
    def whole_cores(self) -> int:
        """The number of physical cores."""
        return len({cpu.core for cpu in self.cpus})

    @property
    def nodes(self) -> list[tuple[Cpu, ...]]:
        """The CPUs, grouped by NUMA node."""
        groups = itertools.groupby(sorted(self.cpus), key=lambda cpu: cpu[:2])
        return [tuple(cpus) for _, cpus in groups]


class ProcessCounts(NamedTuple):
    """Counts the processes of a job, including this one."""

    in_job: int = 1
    on_host: int = 1  # those that share this host's memory and CPU quota
    on_cpus: int = 1  # those that may run on the same CPUs as this process


ALONE = ProcessCounts()


def plan_process(
    machine: Machine,
    settings: CoreSettings,
    replicated: int,
    batch_size: int | None,
    process_counts: ProcessCounts = ALONE,
) -> CorePlan:
    """Call `plan_cores` with this process's share of the machine and of the global batch."""
    _, on_host, on_cpus = ALONE if settings.num_cores else process_counts
    available = min(len(machine.cpus) // on_cpus, machine.allocated or len(machine.cpus))
    if machine.quota is not None:
        available = min(available, math.ceil(machine.quota / on_host))
    return plan_cores(
        settings,
        max(1, available),
        machine.memory // process_counts.on_host,
        replicated,
        batch_size and -(-batch_size // process_counts.in_job),
        max(1, machine.whole_cores // on_cpus),
    )


def read_machine(
    root: Path = Path("/"),
    allowed: Iterable[int] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Machine:
    """Describe this machine. Without /sys, as on macOS, assume one node and no hyperthreads."""
    system = root / "sys/devices/system"
    node_of = {
        number: int(folder.name[4:])
        for folder in system.glob("node/node[0-9]*")
        for number in cores.read_cpu_list(folder / "cpulist")
    }
    cpus = []
    for number in cores.allowed_cpus() if allowed is None else allowed:
        package = cores.read_cpu_list(system / f"cpu/cpu{number}/topology/physical_package_id")
        core = cores.core_of(number, root)
        cpus.append(Cpu(min(package, default=0), node_of.get(number, 0), core, number))
    # Some Arm firmware calls each cluster of cores a package, so go by a node's first CPU.
    socket_of = {cpu.node: cpu.socket for cpu in reversed(cpus)}
    return Machine(
        tuple(cpu._replace(socket=socket_of[cpu.node]) for cpu in cpus),
        cores.memory_limit(root, environment),
        cores.cpu_quota(root),
        cores.slurm_cores(environment),
    )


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
    """Spread this thread's and its children's new pages over `nodes`. Return whether that worked.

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
