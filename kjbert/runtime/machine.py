"""A description of the machine, and the processes, devices and threads that follow from it."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kjbert.config.settings import CoreSettings
from kjbert.runtime import cores
from kjbert.runtime.plan import EXAMPLES_PER_DEVICE, CorePlan, memory_needed, plan_cores


class Cpu(NamedTuple):
    """One hardware thread. Tuples sort neighbours together."""

    socket: int
    node: int  # NUMA
    core: int  # the lowest number among the hyperthreads that share it
    number: int


@dataclass(frozen=True)
class Machine:
    cpus: tuple[Cpu, ...]  # that the affinity mask allows
    memory: int  # bytes, within the cgroup's and Slurm's limits
    quota: float | None = None  # the cgroup's, in cores
    allocated: int | None = None  # cores that Slurm gives this task

    @property
    def whole_cores(self) -> int:
        return len({cpu.core for cpu in self.cpus})

    @property
    def nodes(self) -> list[tuple[Cpu, ...]]:
        groups = itertools.groupby(sorted(self.cpus), key=lambda cpu: cpu[:2])
        return [tuple(cpus) for _, cpus in groups]


class Company(NamedTuple):
    """Numbers of a job's processes, this one included."""

    in_job: int = 1
    on_host: int = 1  # they share its memory and its quota
    on_cpus: int = 1  # they may run on all of this one's CPUs


ALONE = Company()


@dataclass(frozen=True)
class ProcessPlan:
    cpus: tuple[int, ...]
    cores: CorePlan


def plan_process(
    machine: Machine,
    settings: CoreSettings,
    parameters: int,
    batch_size: int | None,
    company: Company = ALONE,
) -> CorePlan:
    """The plan of one process, which takes its part of what it shares with others of the job."""
    _, on_host, on_cpus = ALONE if settings.num_cores else company
    available = min(len(machine.cpus) // on_cpus, machine.allocated or len(machine.cpus))
    if machine.quota is not None:
        available = min(available, math.ceil(machine.quota / on_host))
    return plan_cores(
        settings,
        max(1, available),
        machine.memory // company.on_host,
        parameters,
        batch_size and -(-batch_size // company.in_job),
        max(1, machine.whole_cores // on_cpus),
    )


def plan_machine(
    machine: Machine, settings: CoreSettings, parameters: int, batch_size: int
) -> list[ProcessPlan]:
    """A process for each NUMA node, or for each group of neighbouring nodes.

    Each process holds the whole model and optimizer, so there are fewer where the memory, the batch
    or the cores that may be used are too small for one a node.
    """
    nodes = machine.nodes
    usable = min(machine.quota or math.inf, machine.allocated or math.inf, len(machine.cpus))
    most = min(
        int(0.8 * machine.memory // memory_needed(parameters, settings.num_devices or 2)),
        batch_size // EXAMPLES_PER_DEVICE,
        math.ceil(usable * len(nodes) / len(machine.cpus)),  # the nodes that it would fill
    )
    # Equal groups, since every device gets an equal share of the batch.
    count = max(n for n in range(1, len(nodes) + 1) if len(nodes) % n == 0 and n <= max(1, most))
    size, company = len(nodes) // count, Company(count, count)
    plans = []
    for start in range(0, len(nodes), size):
        cpus = tuple(itertools.chain(*nodes[start : start + size]))
        part = replace(
            machine, cpus=cpus, allocated=machine.allocated and machine.allocated // count
        )
        plan = plan_process(part, settings, parameters, batch_size, company)
        plans.append(ProcessPlan(tuple(sorted(cpu.number for cpu in cpus)), plan))
    return plans


def read_machine(
    root: Path = Path("/"),
    allowed: Iterable[int] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Machine:
    """Where the system does not tell, as on macOS: one socket, one node and no hyperthreads."""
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
    # Some Arm firmware calls every cluster of cores a package: a node lies on its first CPU's.
    socket_of = {cpu.node: cpu.socket for cpu in reversed(cpus)}
    return Machine(
        tuple(cpu._replace(socket=socket_of[cpu.node]) for cpu in cpus),
        cores.memory_limit(root, environment),
        cores.cpu_quota(root),
        cores.slurm_cores(environment),
    )
