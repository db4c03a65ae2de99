"""Toy sweeps through the real command."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from kjbert.storage import liveness
from kjbert.storage.folder import Folder
from kjbert.studies.sweeps import store as stores
from tests import commands
from tests.bucket import emulated_bucket
from tests.studies.sweeps.test_design import checked
from tests.studies.sweeps.test_outputs import table


@contextmanager
def started(*flags):
    command = [sys.executable, "-m", "kjbert.sweep", *flags]
    sweep = psutil.Popen(command, env=commands.environment(), stderr=subprocess.PIPE, text=True)
    try:
        yield sweep
    finally:
        with suppress(psutil.NoSuchProcess):
            sweep.kill()
        sweep.communicate()


def wait_for(find):
    deadline = time.monotonic() + 1800
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def training(sweep, out, seed):
    """Wait until that seed's trial has a checkpoint, and return its process, held still."""

    def saved():
        assert sweep.poll() is None, sweep.stderr.read()
        jobs = out.glob(f"trials/seed{seed}-*/history.jsonl")
        return any(len(path.read_text().splitlines()) > 20 for path in jobs)

    wait_for(saved)
    (trial,) = (child for child in sweep.children() if f"--seed={seed}" in child.cmdline())
    trial.suspend()
    return trial


def is_gone(trial):
    with suppress(psutil.NoSuchProcess):
        return trial.status() == psutil.STATUS_ZOMBIE
    return True


def starts(out):
    logs = sorted(out.glob("trials/*/log.txt"))
    return [log.read_text().count(", on CPUs ") for log in logs]


def test_a_dry_run_shows_the_cost_and_writes_nothing(toy, tmp_path):
    flags = ("--sweep=learning_rate=1e-3,2e-3", "--num_seeds=3", "--dry_run")
    said = commands.run("sweep", *toy, *flags, f"--job-dir={tmp_path / 'out'}").stderr
    for part in ("learning_rate=0.002", "6 trials", "Estimate: ", "GB of memory", "GB of disk"):
        assert part in said
    assert not (tmp_path / "out").exists()


def test_kills_lose_nothing_and_a_trial_equals_train(toy, tmp_path):
    out, job = tmp_path / "out", [*toy, "--num_train_epochs=20", "--num_cores=1"]
    flags = [*job, "--num_seeds=3", "--keep_models=all", f"--job-dir={out}"]
    with started(*flags) as sweep:
        training(sweep, out, 0).kill()
        trial = training(sweep, out, 2)
        wait_for(lambda: table(out / "results.csv")[1]["status"] == "finished")
        sweep.kill()
        wait_for(lambda: is_gone(trial))
    rows = table(out / "results.csv")
    assert [row["status"] for row in rows] == ["failed", "finished", "pending"]
    assert "signal 9" in rows[0]["error"] and (out / "best.flags").exists()

    commands.run("sweep", *flags)
    rows = table(out / "results.csv")
    assert [row["status"] for row in rows] == ["finished"] * 3
    assert starts(out) == [2, 1, 2] and not list(out.glob("trials/*/checkpoints"))
    resumed = out / rows[2]["job_dir"]
    assert "Resuming after step" in (resumed / "log.txt").read_text()

    commands.train(tmp_path / "alone", *job, "--seed=2")
    assert commands.losses(resumed) == commands.losses(tmp_path / "alone")
    assert float(rows[2]["loss"]) == commands.metrics(tmp_path / "alone")["eval"]["loss"]
    np.testing.assert_equal(commands.weights(resumed), commands.weights(tmp_path / "alone"))


def test_sigterm_saves_and_leaves_no_process(toy, tmp_path):
    flags = ("--num_seeds=1", "--num_train_epochs=200", "--num_cores=1", f"--job-dir={tmp_path}")
    with started(*toy, *flags) as sweep:
        trial = training(sweep, tmp_path, 0)
        if sys.platform == "linux":
            assert len(trial.cpu_affinity()) == 1
        sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(1800) == 143 and is_gone(trial)
    (row,) = table(tmp_path / "results.csv")
    assert row["status"] == "pending"
    assert "Stopped after step" in (tmp_path / row["job_dir"] / "log.txt").read_text()


def test_two_processes_share_a_directory_and_a_failure_stops_nothing(toy, tmp_path):
    flags = [*toy, "--sweep=learning_rate=1e30,5e-3,1e-5", "--num_cores=1", f"--job-dir={tmp_path}"]
    with started(*flags) as one, started(*flags) as other:
        said = [sweep.communicate(timeout=1800)[1] for sweep in (one, other)]
        assert [one.returncode, other.returncode] == [1, 1], said
    assert all("1 of 3 trials failed" in text for text in said)
    rows = table(tmp_path / "results.csv")
    assert [row["status"] for row in rows] == ["failed", "finished", "finished"]
    assert starts(tmp_path) == [1, 1, 1]
    (model,) = tmp_path.glob("trials/*/model")
    assert commands.metrics(model.parent)["eval"]["accuracy"] == max(
        float(r["score"]) for r in rows[1:]
    )


def test_a_sweep_runs_in_a_bucket(toy):
    with emulated_bucket() as bucket:
        out = Folder(f"{bucket.url}/sweep")
        commands.run("sweep", *toy, "--num_seeds=1", "--num_cores=1", f"--job-dir={out.path}")
        (name,) = out.list("trials")
        assert f"{name},finished," in out.read_text("results.csv")
        assert "Validation" in out.read_text(f"trials/{name}/log.txt")
        assert out.exists(f"trials/{name}/model") and not out.exists(f"trials/{name}/checkpoints")


def test_a_claim_from_another_host_holds_until_it_falls_silent(toy, tmp_path, monkeypatch):
    _, (trial,) = checked(*toy, "--num_seeds=1")
    store = stores.Store(str(tmp_path))
    claim = {"format_version": 1, **liveness.identity(), "host": "elsewhere", "held": True}
    store.folder.write_text(f"state/{trial.name}/.lock-0", json.dumps(claim))
    assert store.claim(trial) is None
    lock = stores.JobLock
    monkeypatch.setattr(stores, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(stores, "JobLock", lambda folder: lock(folder, silence=0.1))
    store.claim(trial).__exit__()
    assert store.folder.list(f"state/{trial.name}") == []
