"""Finds out which CPUs and how much memory this process may use, and pins it to CPUs."""

import math
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path


def allowed_cpus() -> list[int]:
    """Return the numbers of the CPUs in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Count the cores that the affinity mask, the cgroup's quota and Slurm all allow."""
    quota, allowed = cpu_quota(), len(allowed_cpus())
    cores = min(allowed, slurm_cores() or allowed)
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def slurm_cores(environment: Mapping[str, str] = os.environ) -> int | None:
    """Return how many cores Slurm has allocated to this task, which it may not enforce itself."""
    on_node = _env_number(environment, "SLURM_CPUS_ON_NODE")
    return on_node and (_env_number(environment, "SLURM_CPUS_PER_TASK") or on_node)


def _env_number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return (text.isdecimal() and int(text)) or None


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return the tightest CPU quota, in cores, of this process's cgroup and its ancestors."""
    quotas = []
    for folder in _cgroups(root, "cpu"):
        with suppress(OSError, ValueError):  # "max" means no limit
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):  # In cgroup version 1, -1 means no limit.
            quota = (folder / "cpu.cfs_quota_us").read_text()
            quotas.append(int(quota) / int((folder / "cpu.cfs_period_us").read_text()))
    return min((cores for cores in quotas if cores > 0), default=None)


def memory_limit(root: Path = Path("/"), environment: Mapping[str, str] = os.environ) -> int:
    """Return the machine's memory in bytes, or the cgroup's or Slurm's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if cpus := _env_number(environment, "SLURM_CPUS_ON_NODE"):
        by_cpu = cpus * (_env_number(environment, "SLURM_MEM_PER_CPU") or 0)
        if megabytes := _env_number(environment, "SLURM_MEM_PER_NODE") or by_cpu:
            limits.append(megabytes << 20)
    return min([*limits, cgroup_memory(root) or limits[0]])


def cgroup_memory(root: Path = Path("/")) -> int | None:
    """Return the tightest memory limit, in bytes, of this process's cgroup and its ancestors."""
    limits = []
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    top = root / "sys/fs/cgroup"
    # Version 1 names a mount after its controllers, in any order: RHEL 7's differs from the line's.
    mounts = [path for path in top.glob("*") if controller in path.name.split(",")]
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for part in (relative, *relative.parents):
                yield from (mount / part for mount in (mounts if controllers else [top]))


def processor_features() -> str:
    """Return the lines of /proc/cpuinfo with the processor's name and instruction sets."""
    wanted = ("model name", "cpu family", "flags", "Features")
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return "\n".join(sorted({line for line in lines if line.startswith(wanted)}))
    return "asimddp" if platform.machine() == "arm64" else ""  # All Apple silicon has it.


def restrict_to(count: int) -> bool:
    """Pin the process to `count` cores. Return False where the system cannot."""
    cpus = allowed_cpus()
    return count >= len(cpus) or pin(best_cpus(cpus, count))


def pin(cpus: Sequence[int]) -> bool:
    """Pin every thread of the process to `cpus`. Return False where the system cannot."""
    if not hasattr(os, "sched_setaffinity"):
        return False
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    return True


def best_cpus(cpus: list[int], count: int) -> list[int]:
    """Choose `count` of the `cpus`, preferring idle ones and then separate physical cores."""
    idle = idle_shares(cpus, 0.05)
    return sorted(cpus, key=lambda cpu: (idle[cpu] < 0.5, core_of(cpu) != cpu, cpu))[:count]


def idle_shares(cpus: Sequence[int], seconds: float) -> dict[int, float]:
    """Measure for `seconds`, and return the fraction of that time that each CPU was idle."""
    import psutil

    busy = dict(enumerate(psutil.cpu_percent(seconds, percpu=True)))
    return {cpu: 1 - busy.get(cpu, 0) / 100 for cpu in cpus}


def core_of(cpu: int, root: Path = Path("/")) -> int:
    """Return the lowest number among the hyperthreads that share the CPU's physical core."""
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return min(read_cpu_list(siblings), default=cpu)


def parse_cpu_list(text: str) -> list[int]:
    """Return the numbers in a Linux CPU list such as "0-3,8"."""
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def read_cpu_list(path: Path) -> list[int]:
    """Return the numbers in a file that holds a CPU list, or none if it cannot be read."""
    with suppress(OSError, ValueError):  # a node may have no CPUs, and a package the id -1
        return parse_cpu_list(path.read_text())
    return []
