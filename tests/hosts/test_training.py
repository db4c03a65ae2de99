"""Two ranks against one. A device each makes the tiles of the toy job's two devices."""

import re
import signal

import numpy as np
import pytest

from tests import commands
from tests.hosts.processes import output_of, ranks_of, run, started, wait_until

LONGER = ["--num_train_epochs=30", "--learning_rate=1e-3", "--best_metric=loss"]
# Over so many steps, rounding would grow through int8, and through the rows that sampling draws.
LONGER += ["--precision=float32", "--gradients=exact"]


@pytest.fixture(scope="module")
def alone(toy, tmp_path_factory):
    job = tmp_path_factory.mktemp("alone")
    return commands.train_here(job, *toy, *LONGER)


def pair(toy, folder):
    """Rank 1 has a job directory of its own, as on a host with no shared disk."""
    flags = [*toy, *LONGER, "--num_devices=1"]
    both = ([*flags, f"--job-dir={folder / name}"] for name in ("job", "unused"))
    return started("kjbert.train", *both)


def newest_checkpoint(job):
    return max((int(file.stem[5:]) for file in job.glob("checkpoints/step-*s")), default=0)


def assert_same_run(job, alone):
    np.testing.assert_allclose(commands.losses(job), commands.losses(alone), rtol=1e-3, atol=1e-5)
    ours, theirs = commands.validations(job), commands.validations(alone)
    assert list(ours) == list(theirs)
    for step, scores in theirs.items():
        assert ours[step] == pytest.approx(scores, rel=1e-3, abs=1e-5)
    assert commands.metrics(job)["exported_step"] == commands.metrics(alone)["exported_step"]


def test_two_ranks_equal_one_process_through_a_kill_and_a_stop(toy, alone, tmp_path):
    job = tmp_path / "job"
    for number in (signal.SIGKILL, signal.SIGHUP):
        before = newest_checkpoint(job)
        with pair(toy, tmp_path) as ranks:
            wait_until(lambda before=before: newest_checkpoint(job) > before + 7, ranks)
            ranks_of(ranks)[1].send_signal(number)
            output = output_of(ranks, 129 if number == signal.SIGHUP else None)
        assert (f"Resuming after step {before} " in output) == (before > 0)
        assert "Traceback" not in output
    assert re.findall(r"Stopped after step (\d+)", output) == [str(newest_checkpoint(job))]

    # The rest through fit(), and on three devices that fall unevenly on the ranks.
    flags = [*toy, *LONGER, "--use_keras_compile_fit", f"--job-dir={job}"]
    run("kjbert.train", [*flags, "--num_devices=1"], flags)
    assert_same_run(job, alone)
    assert commands.metrics(job)["cores"]["processes"] == 2
    assert not (tmp_path / "unused").exists()

    with pair(toy, tmp_path) as ranks:
        assert "has finished already" in output_of(ranks)


def test_a_run_of_two_goes_on_as_one(toy, alone, tmp_path):
    job = tmp_path / "job"
    with pair(toy, tmp_path) as ranks:
        wait_until(lambda: newest_checkpoint(job), ranks)
        ranks.send_signal(signal.SIGINT)
        output_of(ranks, 130)
    assert "Resuming" in commands.said_here(job, *toy, *LONGER)
    assert_same_run(job, alone)


def test_two_hosts_equal_one_process_at_the_default_precision(toy, tmp_path):
    flags = [*toy, "--max_steps=10"]
    each = [*flags, "--num_devices=1", f"--job-dir={tmp_path / 'two'}"]
    run("kjbert.train", each, each, MPIR_CVAR_NOLOCAL="1")
    one = commands.train_here(tmp_path / "one", *flags)
    rounding = {"float32": 1e-5, "int8": 2e-2}[commands.metrics(one)["train"]["precision"]]
    assert commands.losses(tmp_path / "two") == pytest.approx(commands.losses(one), abs=rounding)


@pytest.mark.parametrize("other", ["flags", "data"])
def test_ranks_with_different_jobs_refuse_to_start(toy, tmp_path, other):
    data = commands.write_toy_task(tmp_path / "task", train=100 + (other == "data"))
    flags = [*toy, f"--job-dir={tmp_path / 'job'}"]
    others = [*flags, f"--data_dir={data}", f"--seed={int(other == 'flags')}"]
    output = run("kjbert.train", flags, others, status=2)
    reason = "--seed is 1, not 0" if other == "flags" else "the training data is not the same"
    assert output.count(f"than rank 0: {reason}. ") == 1, output
    assert not (tmp_path / "job").exists()
