import json

import pytest

from kjbert.runtime.planning.cores import usable_cores
from tests import commands


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_the_command(toy, tmp_path):
    flags = ["--suite=scaling", *toy, "--num_devices=0", "--precision=float32"]
    done = commands.run("bench", *flags, "--turn_seconds=0.01", f"--output={tmp_path}/out.json")
    result = json.loads((tmp_path / "out.json").read_text())
    shapes = [(each["processes"], each["devices"], each["threads"]) for each in result["checks"]]
    assert shapes == [(1, 1, 1), (1, 2, 2), (1, 1, 2), (2, 1, 1)]
    assert all(rate > 0 for rate in result["rates"].values())
    eight = result["plans"][0]
    assert (eight["devices"], eight["threads"], eight["loss_gap"]) == (8, 8, 0)
    assert [row["batch"] for row in result["estimates"]] == [16] * 7 + [128] * 7
    assert "| 4 hosts of 16 | 128 |" in done.stdout
