"""A description of the machine, and the processes, devices and threads that follow from it."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kjbert.config.settings import CoreSettings
from kjbert.runtime.planning import cores
from kjbert.runtime.planning.plan import CorePlan, plan_cores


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


class ProcessCounts(NamedTuple):
    """Numbers of a job's processes, this one included."""

    in_job: int = 1
    on_host: int = 1  # they share its memory and its quota
    on_cpus: int = 1  # they may run on all of this one's CPUs


ALONE = ProcessCounts()


def plan_process(
    machine: Machine,
    settings: CoreSettings,
    replicated: int,
    batch_size: int | None,
    process_counts: ProcessCounts = ALONE,
) -> CorePlan:
    """The plan of one process, which takes its part of what it shares with others of the job."""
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
