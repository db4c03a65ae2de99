import json

import pytest

from kjbert.runtime.planning.cores import usable_cores
from tests import commands


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_the_command(tmp_path):
    flags = [*commands.toy_flags(tmp_path), "--num_devices=0"]
    flags += ["--suite=ranks", "--rows=40", "--turn_seconds=0.05"]
    refusal = commands.run("bench", *flags, status=2).stderr
    assert "test.tsv" in refusal and "Training the model" not in refusal

    (tmp_path / "task" / "test.tsv").write_text("index\tsentence\n0\tthe film was good\n")
    done = commands.run("bench", *flags, f"--output={tmp_path}/out.json")
    programs = json.loads((tmp_path / "out.json").read_text())["programs"]
    assert list(programs) == ["two_ranks", "rows", "gradient", "tcp_rows", "tcp_gradient"]
    assert all(each["steps"] > 0 and each["sent_mb"] > 0 for each in programs.values())
    assert "times with their start-up" in done.stdout
