from dataclasses import replace

import pytest

from kjbert.config.settings import CoreSettings
from kjbert.runtime.planning.machine import Cpu, Machine, ProcessCounts, plan_process, read_machine
from kjbert.runtime.planning.plan import CorePlan, memory_needed
from tests.jobs.outputs import python

GB, BASE = 1 << 30, 110_000_000


def plain(cores, memory):
    return Machine(tuple(Cpu(0, 0, n, n) for n in range(cores)), memory * GB)


PHYTIUM = Machine(tuple(Cpu(0, n // 8, n, n) for n in range(64)), 128 * GB)
# Two sockets of 16 cores. CPUs n and n + 32 are one core's hyperthreads.
XEON = Machine(tuple(Cpu(n // 16 % 2, n // 16 % 2, n % 32, n) for n in range(64)), 256 * GB)
CONTAINER = replace(XEON, memory=16 * GB, quota=2.5)


@pytest.mark.parametrize(
    ("machine", "batch", "most"),
    [
        (plain(2, 24), 32, CorePlan(2, 2, 2)),
        (PHYTIUM, 32, CorePlan(64, 8, 64)),
        (replace(PHYTIUM, allocated=16), 256, CorePlan(16, 16, 16)),
        (XEON, 128, CorePlan(64, 16, 32)),
        (replace(CONTAINER, memory=8 * GB), 32, CorePlan(3, 2, 3)),
        (CONTAINER, 32, CorePlan(3, 3, 3)),
        (plain(10, 16), 32, CorePlan(10, 8, 10)),  # a Mac
    ],
)
def test_the_most_that_a_process_may_use(machine, batch, most):
    assert plan_process(machine, CoreSettings(), BASE, batch) == most
    assert memory_needed(BASE, most.devices) <= machine.memory


def test_memory_is_interleaved_unless_it_has_a_policy():
    code = "from kjbert.runtime.planning.machine import interleave"
    code += "; print(interleave([0]), interleave([0]))"
    code += "; import glob; print(any('interleave' in open(p).read() for p in glob.glob(MAPS)))"
    first, second, shown = python(f"MAPS = '/proc/self/numa_maps'; {code}").stdout.split()
    assert (first, second) == (shown, "False")  # a container may forbid the call


def test_processes_share_what_they_have_in_common():
    def cores(machine, process_counts, **flags):
        return plan_process(machine, CoreSettings(**flags), BASE, 256, process_counts).cores

    assert cores(PHYTIUM, ProcessCounts(4, 1, 1)) == 64
    assert cores(PHYTIUM, ProcessCounts(4, 4, 4)) == 16
    assert cores(replace(PHYTIUM, quota=8), ProcessCounts(4, 4, 1)) == 2
    assert cores(PHYTIUM, ProcessCounts(4, 4, 4), num_cores=32) == 32


def test_the_machine_is_read(tmp_path):
    files = {"node/node0/cpulist": "0,2", "node/node1/cpulist": "1,3-3", "node/node2/cpulist": ""}
    for n in range(4):
        files[f"cpu/cpu{n}/topology/physical_package_id"] = str(n % 2)
        files[f"cpu/cpu{n}/topology/thread_siblings_list"] = f"{n % 2},{n % 2 + 2}"
    for name, text in files.items():
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    slurm = {"SLURM_CPUS_ON_NODE": "4", "SLURM_CPUS_PER_TASK": "2", "SLURM_MEM_PER_CPU": "100"}
    cpus = (Cpu(0, 0, 0, 0), Cpu(1, 1, 1, 1), Cpu(1, 1, 1, 3))
    assert read_machine(tmp_path, [0, 1, 3], slurm) == Machine(cpus, 400 << 20, None, 2)


def test_a_system_that_tells_nothing_is_one_node(tmp_path):
    machine = read_machine(tmp_path, range(10), {"SLURM_CPUS_ON_NODE": "many"})
    assert replace(machine, memory=16 * GB) == plain(10, 16)
