"""Devices on NUMA nodes. A real machine of one node stands in for two, with a CPU each."""

import json
import sys

import pytest

from kjbert.runtime.planning.cores import allowed_cpus
from kjbert.runtime.planning.machine import device_cpus
from kjbert.runtime.planning.plan import CorePlan
from tests import commands
from tests.jobs.outputs import python
from tests.runtime.test_machine import PHYTIUM, XEON, plain

TWO_NODES = """
import json, os, sys
from kjbert import train
from kjbert.runtime.planning import machine
from kjbert.training.learner import Learner

real = machine.read_machine()
split = machine.Machine(tuple(c._replace(socket=c.number) for c in real.cpus[:2]), real.memory)
found, end_training = {}, Learner.end_training

def look_and_end(learner):
    threads = map(int, os.listdir("/proc/self/task"))
    found.setdefault("cpus", [sorted(os.sched_getaffinity(thread)) for thread in threads])
    end_training(learner)

Learner.end_training = look_and_end
machine.device_cpus = lambda *given: split.nodes
train.main(sys.argv[1:])
print(json.dumps(found))
"""


@pytest.mark.parametrize(
    ("machine", "plan", "nodes"),
    [
        (PHYTIUM, CorePlan(64, 8, 64), [[n] for n in range(8)]),
        (PHYTIUM, CorePlan(64, 2, 64), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (XEON, CorePlan(64, 4, 32), [[0], [0], [1], [1]]),
        (XEON, CorePlan(64, 3, 32), []),
        (XEON, CorePlan(64, 2, 128), []),
        (PHYTIUM, CorePlan(64, 1, 64), []),
        (plain(8, 16), CorePlan(8, 2, 8), []),
    ],
)
def test_nodes_are_shared_out_evenly_or_not_at_all(machine, plan, nodes):
    assert [sorted({cpu.node for cpu in cpus}) for cpus in device_cpus(machine, plan)] == nodes


@pytest.mark.skipif(sys.platform != "linux" or len(allowed_cpus()) < 2, reason="needs two CPUs")
def test_bound_devices_keep_their_helpers_and_give_the_same_losses(toy, tmp_path):
    flags = [*toy, "--max_steps=4", "--num_devices=2"]
    given = [*flags, "--intra_op_parallelism_threads=4", f"--job-dir={tmp_path / 'bound'}"]
    found = json.loads(python(TWO_NODES, *given).stdout.splitlines()[-1])
    assert sorted(cpus for cpus in found["cpus"] if cpus != allowed_cpus()) == [
        [cpu] for cpu in allowed_cpus()[:2]
    ]
    free = commands.train_here(tmp_path / "free", *flags)
    assert commands.losses(tmp_path / "bound") == commands.losses(free)
