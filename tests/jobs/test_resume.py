"""A run that is stopped, however and whenever, ends as the unbroken one does."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.commands import (
    environment,
    history,
    losses,
    metrics,
    said_here,
    train,
    train_here,
    validations,
    weights,
)
from tests.steps import assert_close

# Where a signal comes: the function, and which of its calls in that process.
READING = "kjbert.jobs.train.inputs:load_training_data", 1
COMPILING = "jax.stages:Lowered.compile", 1
STEPPING = "kjbert.training.steps.native:NativeStep.__call__", 5
UPDATED = "kjbert.tasks:SingleLabel.position_metrics", 4  # and the step is not yet counted
VALIDATING = "kjbert.training.snapshots:SnapshotScorer.outcomes", 2
SAVING = "kjbert.storage.checkpoints:CheckpointStore._prune", 2
WRITING = "kjbert.storage.array_file:write", 3
EXPORTING = "kjbert.weights.preset:write_description", 1
REPORTING = "kjbert.jobs.files.results:render_report", 1


@pytest.fixture(scope="module")
def flags(toy):
    """42 steps with dropout on 2 devices, and every kind of state that a checkpoint holds."""
    validation = ["--num_eval_per_epoch=2", "--best_metric=loss"]
    return [*toy, "--num_train_epochs=6", "--save_checkpoints_steps=3", *validation]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    job = tmp_path_factory.mktemp("unbroken")
    return train_here(job, *flags)


def start_interrupted(job, flags, name, point):
    command = [sys.executable, "-m", "tests.jobs.interrupted", name, *map(str, point)]
    return subprocess.Popen(
        [*command, *flags, f"--job-dir={job}"],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    )


def interrupt(job, flags, name, point):
    process = start_interrupted(job, flags, name, point)
    _, said = process.communicate(timeout=1800)
    number = signal.Signals[name]
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number), said
    assert "Traceback" not in said
    return said


def checkpoints(job):
    return sorted((job / "checkpoints").glob("step-*"))


def assert_same_run(job, unbroken):
    def lines(job):
        return [{k: v for k, v in line.items() if k != "seconds"} for line in history(job)]

    assert lines(job) == lines(unbroken)
    assert_close(weights(job), weights(unbroken), atol=0)
    for key in ("eval", "exported_step"):
        assert metrics(job)[key] == metrics(unbroken)[key]


@pytest.fixture(scope="module")
def halfway(flags, tmp_path_factory):
    """A job that SIGINT stopped in its 10th step, which it finished."""
    job = tmp_path_factory.mktemp("halfway")
    said = interrupt(job, flags, "SIGINT", (STEPPING[0], 10))
    assert "Stopped after step 10." in said
    assert [path.name for path in checkpoints(job)] == [
        "step-00000009.safetensors",
        "step-00000010.safetensors",
    ]
    return job


@pytest.fixture
def stopped(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "job")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_signals_in_every_phase_change_nothing(flags, unbroken, tmp_path, name):
    job = tmp_path / "job"
    interrupt(job, flags, name, READING)
    interrupt(job, flags, name, COMPILING)
    assert not checkpoints(job)
    for point in (STEPPING, UPDATED, VALIDATING, SAVING, WRITING):
        fit = ["--use_keras_compile_fit"] if point in (UPDATED, SAVING) else []
        interrupt(job, [*flags, *fit], name, point)
        if name == "SIGTERM":  # no finished step is lost
            assert checkpoints(job)[-1].name == f"step-{len(losses(job)):08}.safetensors"
    assert len(losses(job)) < 42
    interrupt(job, flags, name, EXPORTING)
    assert not (job / "model").exists()
    interrupt(job, flags, name, REPORTING)
    assert "Resuming after step 42 of 42" in said_here(job, *flags)
    assert_same_run(job, unbroken)
    assert len(checkpoints(job)) == 2
    assert not list(job.rglob(".*"))


def test_another_number_of_devices_and_threads_resumes_bit_for_bit(flags, unbroken, stopped):
    train(stopped, *flags, "--num_devices=3", "--intra_op_parallelism_threads=6")
    assert metrics(stopped)["train"]["gradients"] == "sampled"
    assert metrics(stopped)["train"]["kept_shares"] == metrics(unbroken)["train"]["kept_shares"]
    assert_same_run(stopped, unbroken)


@pytest.mark.parametrize("devices", [1, 8])
def test_any_number_of_devices_gives_the_same_bits(flags, unbroken, tmp_path, devices):
    train(tmp_path, *flags, f"--num_devices={devices}")
    assert metrics(tmp_path)["cores"]["devices"] == devices
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, unbroken, stopped, damage):
    newest = checkpoints(stopped)[-1]
    content = bytearray(newest.read_bytes())
    if damage == "cut":
        del content[len(content) // 2 :]
    else:
        content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    said = said_here(stopped, *flags)
    assert "warning: The checkpoint of step 10 is damaged" in said
    assert "Resuming after step 9" in said
    assert_same_run(stopped, unbroken)


def test_a_full_disk_is_one_message_and_loses_nothing(flags, unbroken, stopped):
    before = {path: path.read_bytes() for path in checkpoints(stopped)}
    no_room = ["sh", "-c", 'ulimit -f 40; exec "$@"', "sh"]  # small files still fit
    last = train(stopped, *flags, status=1, under=no_room).stderr.splitlines()[-1]
    assert last.startswith("error:") and "checkpoints" in last
    assert {path: path.read_bytes() for path in checkpoints(stopped)} == before
    train_here(stopped, *flags)
    assert_same_run(stopped, unbroken)


def test_changed_flags_and_data_are_refused_with_the_differences(flags, stopped, tmp_path):
    (data,) = (flag.split("=")[1] for flag in flags if flag.startswith("--data_dir"))
    moved = shutil.copytree(data, tmp_path / "moved")
    flags = [*flags, f"--data_dir={moved}"]
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    said = said_here(stopped, *flags, "--learning_rate=1e-3", "--seed=4", status=2)
    assert "--learning_rate was 0.005, and is 0.001" in said
    assert "--seed was 0, and is 4" in said
    assert "data changed" not in said  # it has only moved

    text = (moved / "train.tsv").read_text()
    (moved / "train.tsv").write_text(text.replace("\t1\n", "\t0\n", 1))
    assert "the training data changed" in said_here(stopped, *flags, status=2)
    assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before


def test_a_second_process_is_refused_while_the_first_lives(flags, unbroken, stopped):
    first = start_interrupted(stopped, flags, "SIGSTOP", STEPPING)
    try:
        next(line for line in first.stderr if line.startswith("Resuming"))
        assert str(first.pid) in said_here(stopped, *flags, "--overwrite", status=2)
    finally:
        first.kill()
        first.communicate()
    # An unfinished run goes on even under --overwrite.
    assert "Resuming" in said_here(stopped, *flags, "--overwrite")
    assert_same_run(stopped, unbroken)


def test_a_finished_job_says_so_and_writes_what_is_newly_asked_for(flags, unbroken, tmp_path):
    job = shutil.copytree(unbroken, tmp_path / "job")
    (data,) = (flag.split("=")[1] for flag in flags if flag.startswith("--data_dir"))
    more = ["--export_formats=huggingface", f"--test_dataset_path={data}/dev.tsv"]
    said = said_here(job, *flags, *more)
    assert "has finished already" in said and "Step " not in said
    assert (job / "export/huggingface/model.safetensors").is_file()
    assert np.loadtxt(job / "test_results.tsv").shape == (37, 2)
    assert metrics(job) == metrics(unbroken)

    record = json.loads((job / "job.json").read_text())
    (job / "job.json").write_text(json.dumps({**record, "format_version": 99}))
    assert "newer kjbert" in said_here(job, *flags, "--overwrite", status=2)


def test_an_early_stop_is_the_same_serial_overlapped_and_resumed(flags, tmp_path):
    # Accuracy reaches 1 and so stops gaining.
    flags = [*flags, "--best_metric=accuracy", "--early_stopping_patience=3", "--max_steps=140"]
    serial, overlapped = tmp_path / "serial", tmp_path / "overlapped"
    train_here(serial, *flags, "--nooverlap_eval")
    steps, result = list(validations(serial)), metrics(serial)
    assert result["train"]["stopped_early"] and result["train"]["steps"] == steps[-1]
    assert result["exported_step"] == steps[-4]
    assert result["eval"].items() >= validations(serial)[steps[-4]].items()

    interrupt(overlapped, flags, "SIGKILL", (VALIDATING[0], len(steps) - 1))
    interrupt(overlapped, flags, "SIGKILL", EXPORTING)
    assert "Step " not in said_here(overlapped, *flags)
    assert_same_run(overlapped, serial)
