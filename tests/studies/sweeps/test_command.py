"""Toy sweeps through the real command."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from kjbert.storage.folder import Folder
from kjbert.storage.lock import identity
from kjbert.studies.sweeps import store as stores
from tests import commands
from tests.bucket import emulated_bucket
from tests.studies.sweeps import test_search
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


def begun(sweep, seed, ready=lambda: True):
    """Wait for that seed's trial, and return its process, held still."""

    def find():
        assert sweep.poll() is None, sweep.stderr.read()
        with suppress(psutil.NoSuchProcess):
            return ready() and [c for c in sweep.children() if f"--seed={seed}" in c.cmdline()]

    (trial,) = wait_for(find)
    trial.suspend()
    return trial


def history(out, seed):
    return "".join(path.read_text() for path in out.glob(f"trials/seed{seed}-*/history.jsonl"))


def statuses(out):
    return [row["status"] for row in table(out / "results.csv")]


def is_gone(trial):
    with suppress(psutil.NoSuchProcess):
        return trial.status() == psutil.STATUS_ZOMBIE
    return True


def starts(out):
    logs = sorted(out.glob("trials/*/log.txt"))
    return [log.read_text().count(", on CPUs ") for log in logs]


def test_a_dry_run_shows_the_cost_and_writes_nothing(toy, tmp_path):
    flags = ("--sweep=learning_rate=1e-3,2e-3", "--num_seeds=3", "--dry_run")
    said = commands.run_here("sweep", *toy, *flags, f"--job-dir={tmp_path / 'out'}").stderr
    for part in ("learning_rate=0.002", "6 trials", "Estimate: ", "GB of memory", "GB of disk"):
        assert part in said
    assert not (tmp_path / "out").exists()


def test_kills_lose_nothing_and_a_trial_equals_train(toy, tmp_path):
    out, job = tmp_path / "out", [*toy, "--num_train_epochs=20", "--num_cores=1"]
    flags = [*job, "--num_seeds=2", "--keep_models=all", f"--job-dir={out}"]
    with started(*flags) as sweep:
        trial = begun(sweep, 1)
        wait_for(lambda: statuses(out) == ["finished", "pending"] and (out / "best.flags").exists())
        trial.kill()
        assert sweep.wait(1800) == 1
    assert statuses(out) == ["finished", "failed"]
    assert "signal 9" in table(out / "results.csv")[1]["error"]

    with started(*flags) as sweep:
        trial = begun(sweep, 1, lambda: history(out, 1).count("\n") > 20)  # it has a checkpoint
        sweep.kill()
        wait_for(lambda: is_gone(trial))
    assert statuses(out) == ["finished", "pending"]

    commands.run("sweep", *flags)
    assert statuses(out) == ["finished"] * 2
    assert starts(out) == [1, 3] and not list(out.glob("trials/*/checkpoints"))
    row = table(out / "results.csv")[1]
    resumed = out / row["job_dir"]
    assert "Resuming after step" in (resumed / "log.txt").read_text()

    commands.train(tmp_path / "alone", *job, "--seed=1")
    assert commands.losses(resumed) == commands.losses(tmp_path / "alone")
    assert float(row["loss"]) == commands.metrics(tmp_path / "alone")["eval"]["loss"]
    np.testing.assert_equal(commands.weights(resumed), commands.weights(tmp_path / "alone"))


def test_sigterm_saves_and_leaves_no_process_and_a_search_prunes(toy, tmp_path):
    flags = [*toy, "--sweep=learning_rate=1e-9..1e-3", "--learning_rate=1e-9", "--max_trials=3"]
    flags += ["--num_train_epochs=80", "--num_cores=1"]
    command = [*flags, "--design=adaptive", f"--job-dir={tmp_path}"]
    with started(*command) as sweep:
        trial = begun(sweep, 0, lambda: '"eval"' in history(tmp_path, 0))
        if sys.platform == "linux":
            assert len(trial.cpu_affinity()) == 1
        sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(1800) == 143 and is_gone(trial)
    (row,) = table(tmp_path / "results.csv")
    job = tmp_path / row["job_dir"]
    assert row["status"] == "pending" and "Stopped after step" in (job / "log.txt").read_text()

    other, _ = test_search.opened(tmp_path, *flags)  # a process whose trials do better
    while other.extend():
        test_search.play(other, other.trials[-1])
    assert (job / "checkpoints").exists()
    said = commands.run("sweep", *command).stderr
    assert statuses(tmp_path) == ["pruned", "finished", "finished"]
    assert "learning_rate=1e-09, seed=0: stopped early at " in said and "upper edge" in said
    assert not (job / "checkpoints").exists()


def test_two_processes_share_a_directory_and_a_failure_stops_nothing(toy, tmp_path):
    flags = [*toy, "--sweep=learning_rate=1e30,5e-3,1e-5", "--learning_rate=1e30", "--num_cores=1"]
    flags += ["--design=adaptive", f"--job-dir={tmp_path}"]
    with started(*flags) as one, started(*flags) as other:
        said = [sweep.communicate(timeout=1800)[1] for sweep in (one, other)]
        assert [one.returncode, other.returncode] == [1, 1], said
    assert all("1 of 3 trials failed" in text for text in said)
    rows = table(tmp_path / "results.csv")
    assert statuses(tmp_path) == ["failed", "finished", "finished"]
    assert starts(tmp_path) == [1, 1, 1]
    (model,) = tmp_path.glob("trials/*/model")
    assert commands.metrics(model.parent)["eval"]["accuracy"] == max(
        float(r["score"]) for r in rows[1:]
    )


def test_a_sweep_runs_in_a_bucket(toy):
    with emulated_bucket() as bucket:
        out = Folder(f"{bucket.url}/sweep")
        flags = ("--design=adaptive", "--max_trials=1", "--num_train_epochs=1", "--num_cores=1")
        commands.run("sweep", *toy, *flags, f"--job-dir={out.path}")
        (name,) = out.list("trials")
        assert f"{name},finished," in out.read_text("results.csv")
        assert "Validation" in out.read_text(f"trials/{name}/log.txt")
        assert out.exists(f"trials/{name}/model") and not out.exists(f"trials/{name}/checkpoints")


def test_a_claim_from_another_host_holds_until_it_falls_silent(toy, tmp_path, monkeypatch):
    _, (trial,) = checked(*toy, "--num_seeds=1")
    store = stores.Store(str(tmp_path))
    claim = {"format_version": 1, **identity(), "host": "elsewhere", "held": True}
    store.folder.write_text(f"state/{trial.name}/.lock-0", json.dumps(claim))
    assert store.claim(trial.name) is None
    lock = stores.JobLock
    monkeypatch.setattr(stores, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(stores, "JobLock", lambda folder: lock(folder, silence=0.1))
    store.claim(trial.name).__exit__()
    assert store.folder.list(f"state/{trial.name}") == []
