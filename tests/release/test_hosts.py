"""Only rank 0 reads the job directory, and the others get its recorded flags."""

import shutil

from tests.hosts.processes import run
from tests.release.test_v1 import V1, assert_same_outcome, expected


def test_two_ranks_resume_with_the_recorded_flags(tmp_path):
    job = shutil.copytree(V1 / "frozen", tmp_path / "job")
    flags = [f"--initial_checkpoint={V1 / 'pretrained'}", f"--data_dir={V1 / 'task'}"]
    flags += ["--task_name=sst2", "--num_devices=1"]
    both = ([*flags, f"--job-dir={tmp_path / name}"] for name in ("job", "unused"))
    assert "Resuming" in run("kjbert.train", *both)
    assert_same_outcome(job, expected("frozen"))
