import json
import os
import re
import subprocess
import sys

import pytest

from kjbert.config.settings import CoreSettings
from kjbert.errors import InputError
from kjbert.runtime.planning.cores import cpu_quota, memory_limit
from kjbert.runtime.planning.plan import CorePlan, plan_cores
from tests.commands import environment
from tests.jobs.outputs import python

GB, BASE = 1 << 30, 110_000_000


@pytest.mark.parametrize(
    ("settings", "cores", "memory", "batch", "expected"),
    [
        ({}, 1, 8, 32, CorePlan(1, 1, 1)),
        ({}, 2, 4, 1, CorePlan(2, 2, 2)),
        ({}, 64, 256, 32, CorePlan(64, 8, 64)),
        ({}, 64, 256, 512, CorePlan(64, 16, 64)),
        ({}, 8, 8, 32, CorePlan(8, 2, 8)),
        ({}, 8, 8, None, CorePlan(8, 8, 8)),
        ({"num_cores": 4, "num_devices": 3}, 8, 64, 32, CorePlan(4, 3, 4)),
        ({"num_devices": 4, "intra_op_parallelism_threads": 2}, 8, 64, 32, CorePlan(8, 4, 4)),
    ],
)
def test_plans(settings, cores, memory, batch, expected):
    assert plan_cores(CoreSettings(**settings), cores, memory * GB, BASE, batch) == expected


def test_more_cores_than_there_are_is_refused():
    with pytest.raises(InputError, match=r"--num_cores=3.*only 2"):
        plan_cores(CoreSettings(num_cores=3), 2, GB, BASE, 32)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/jobs/one\n",
            "sys/fs/cgroup/jobs/one/cpu.max": "max 100000",
            "sys/fs/cgroup/jobs/cpu.max": "250000 100000",
            "sys/fs/cgroup/jobs/one/memory.max": "1000",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
        },
        {
            "proc/self/cgroup": "4:cpuacct,cpu:/job\n3:memory:/job\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
        },
    ],
)
def test_cgroup_limits_are_read(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cpu_quota(tmp_path), memory_limit(tmp_path)) == (2.5, 1000)


PROBE = """
import glob, json, os, sys
from kjbert.config.settings import CoreSettings
from kjbert.runtime.start import start_runtime
from tests.toys import toy_architecture
start_runtime(CoreSettings(*json.loads(sys.argv[1])), toy_architecture(), 32)
import jax
devices = jax.device_count()
tasks = [int(task) for task in os.listdir("/proc/self/task")] if sys.platform == "linux" else []
names = [open(f"/proc/self/task/{task}/comm").read() for task in tasks]
cpus = set().union(*map(os.sched_getaffinity, tasks)) if tasks else ()
pool = sum("XLAEigen" in name for name in names)
print(json.dumps([devices, len(cpus), pool, os.environ["XLA_FLAGS"]]))
"""


def test_the_flags_act_on_xla_and_the_users_flags_stay():
    own = "--xla_cpu_enable_fast_math=false"
    env = environment(XLA_FLAGS=f"{own} --xla_force_host_platform_device_count=7")
    printed = subprocess.check_output([sys.executable, "-c", PROBE, "[1, 3, 5]"], env=env)
    devices, cpus, pool, flags = json.loads(printed)
    assert (devices, flags.split()[-1]) == (3, own)
    assert re.findall(r"device_count=(\d+)", flags) == ["3"]
    if hasattr(os, "sched_getaffinity"):
        assert (cpus, pool) == (1, 5)


@pytest.mark.parametrize(
    ("devices", "batch", "warning"),
    [
        (4, 2, ""),
        (64, None, "64 devices are far too many for 1 core"),
        (3, 1, "3 devices are far too many for a batch of 1 example"),
    ],
)
def test_far_too_many_devices_get_a_warning(devices, batch, warning):
    start = PROBE.partition("import jax")[0].replace(", 32)", f", {batch})")
    assert python(start, f"[1, {devices}]").stderr.partition(":")[0] == warning
