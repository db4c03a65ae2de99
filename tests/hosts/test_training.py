"""Two processes against one. A device each makes the tiles of the toy job's two devices."""

import re
import signal

import numpy as np
import pytest

from tests import commands
from tests.hosts.processes import ends, started, wait_until

LONGER = ["--num_train_epochs=30", "--learning_rate=1e-3", "--best_metric=loss"]
LONGER += ["--precision=float32"]  # over so many steps, int16 would drift further


@pytest.fixture(scope="module")
def alone(toy, tmp_path_factory):
    job = tmp_path_factory.mktemp("alone")
    return commands.train_here(job, *toy, *LONGER)


def pair(toy, folder, *more):
    """Process 1 has a job directory of its own, as on a host with no shared disk."""
    flags = [*toy, *LONGER, "--num_devices=1", *more]
    return started(*([*flags, f"--job-dir={folder / name}"] for name in ("job", "unused")))


def newest_checkpoint(job):
    return max((int(file.stem[5:]) for file in job.glob("checkpoints/step-*s")), default=0)


def assert_same_run(job, alone):
    np.testing.assert_allclose(commands.losses(job), commands.losses(alone), rtol=1e-3, atol=1e-5)
    ours, theirs = commands.validations(job), commands.validations(alone)
    assert list(ours) == list(theirs)
    for step, scores in theirs.items():
        assert ours[step] == pytest.approx(scores, rel=1e-3, abs=1e-5)
    assert commands.metrics(job)["exported_step"] == commands.metrics(alone)["exported_step"]


def test_two_processes_equal_one_through_kills_and_a_stop(toy, alone, tmp_path):
    job = tmp_path / "job"
    for victim, number in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)):
        before = newest_checkpoint(job)
        with pair(toy, tmp_path) as processes:
            wait_until(lambda before=before: newest_checkpoint(job) > before + 7, processes)
            processes[victim].send_signal(number)
            statuses, outputs = ends(processes)
        assert (f"Resuming after step {before} " in outputs[0]) == (before > 0)
        if number == signal.SIGKILL:
            assert statuses[1 - victim] == 1
            assert outputs[1 - victim].splitlines()[-1].startswith(f"error: Process {victim} has d")
            assert not re.search("Traceback|[Gg]loo|absl|Fatal", outputs[1 - victim])
        else:
            assert statuses == [143, 143], outputs
            steps = [re.findall(r"Stopped after step (\d+)", output) for output in outputs]
            assert steps == [[str(newest_checkpoint(job))]] * 2

    # The rest through fit(), and on three devices that fall unevenly on the processes.
    flags = [*toy, *LONGER, "--use_keras_compile_fit", f"--job-dir={job}"]
    with started([*flags, "--num_devices=1"], flags) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [0, 0], outputs
    assert_same_run(job, alone)
    assert commands.metrics(job)["cores"]["processes"] == 2
    assert "--process_id" not in (job / "run.flags").read_text()
    assert not (tmp_path / "unused").exists()

    with pair(toy, tmp_path) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [0, 0] and "has finished already" in outputs[0]


def test_a_run_of_two_goes_on_as_one(toy, alone, tmp_path):
    job = tmp_path / "job"
    with pair(toy, tmp_path) as processes:
        wait_until(lambda: newest_checkpoint(job), processes)
        processes[0].send_signal(signal.SIGINT)
        assert ends(processes)[0] == [130, 130]
    assert "Resuming" in commands.said_here(job, *toy, *LONGER)
    assert_same_run(job, alone)


def test_three_processes_equal_one_at_the_default_precision(toy, tmp_path):
    flags = [*toy, "--max_steps=10"]
    with started(*[[*flags, "--num_devices=1", f"--job-dir={tmp_path / 'three'}"]] * 3) as three:
        statuses, outputs = ends(three)
    assert statuses == [0, 0, 0], outputs
    one = commands.train_here(tmp_path / "one", *flags)
    rounding = {"float32": 1e-5, "int8": 2e-2}[commands.metrics(one)["train"]["precision"]]
    assert commands.losses(tmp_path / "three") == pytest.approx(commands.losses(one), abs=rounding)


@pytest.mark.parametrize("other", ["flags", "data"])
def test_processes_with_different_jobs_refuse_to_start(toy, tmp_path, other):
    data = commands.write_toy_task(tmp_path / "task", train=100 + (other == "data"))
    flags = [*toy, f"--job-dir={tmp_path / 'job'}"]
    with started(flags, [*flags, f"--data_dir={data}", f"--seed={int(other == 'flags')}"]) as both:
        statuses, outputs = ends(both)
    reason = "--seed is 1, not 0" if other == "flags" else "the training data is not the same"
    assert statuses == [2, 2]
    assert all(f"than process 0: {reason}. " in output for output in outputs), outputs
    assert not (tmp_path / "job").exists()
