import json

import numpy as np
import pytest

from kjbert.runtime.cores import usable_cores
from kjbert.runtime.plan import CorePlan
from kjbert.studies.benchmark.scaling_model import Rates, Work, estimates, step_seconds
from tests import commands

WORK = Work(
    flops_per_token=1e9,
    parameters=10**8,
    batch_bytes=10**8,
    updated_bytes=2 * 10**8,
)
RATES = Rates(matmul_flops=1e11, memory_bytes=1e10, all_reduce_bytes=2e9)


def test_the_parts_of_a_step():
    # Four devices with four threads each; the busiest has the example of 40 tokens.
    parts = step_seconds(WORK, RATES, [np.array([40, 10, 10, 10])], CorePlan(8, 2, 8), 2)
    assert parts == pytest.approx({"matmul": 0.1, "memory": 42e8 / 4e10, "all_reduce": 0.05})
    alone = step_seconds(WORK, RATES, [np.array([40, 10, 10, 10])], CorePlan(8, 2, 8))
    assert (alone["memory"], alone["all_reduce"]) == pytest.approx((30e8 / 4e10, 0))


def test_hosts_are_held_to_the_networks_rate():
    rows = estimates(WORK, RATES, [np.full(256, 20)])
    assert [row["processes"] for row in rows] == [1, 1, 8, 4]
    assert [row["parts"]["all_reduce"] for row in rows] == pytest.approx([0, 0, 0.0875, 0.12])
    assert [row["parts"]["matmul"] for row in rows] == pytest.approx([6.4, 3.2, 0.8, 0.8])


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_the_command(toy, tmp_path):
    output = tmp_path / "scaling.json"
    done = commands.run("bench", "--suite=scaling", *toy, "--num_devices=0", f"--output={output}")
    result = json.loads(output.read_text())
    assert [check["cores"] for check in result["checks"]] == [1, 2]
    assert [row["batch"] for row in result["estimates"]] == [16] * 4 + [128] * 4
    assert "| 4 hosts of 16 cores | 128 | 4 × 8 |" in done.stdout
    assert f"Precision: {result['precision']}." in done.stdout and result["precision"] != "auto"
