"""What the first release wrote still opens, predicts the same, and resumes to the same end.

write.py made v1/. Only the order of sums may differ from that release, not the dropout masks.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kjbert
from tests.commands import (
    losses,
    metrics,
    run,
    said_here,
    train_here,
    validations,
    weights,
)

V1 = Path(__file__).with_name("v1")
# A step moves a weight by up to 1e-3, so one wrong step is far outside this.
ROUNDING = 2e-5


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of v1/, as the working directory."""
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return Path.cwd()


def expected(name):
    return json.loads((V1 / "expected" / f"{name}.json").read_text())


def assert_same_outcome(job, then):
    assert losses(job) == pytest.approx(then["losses"], abs=ROUNDING)
    assert [str(step) for step in validations(job)] == list(then["validations"])
    for step, scores in validations(job).items():
        assert_same_scores(scores, then["validations"][str(step)])
    assert_same_scores(metrics(job)["eval"], then["eval"])
    assert metrics(job)["exported_step"] == then["exported_step"]
    assert metrics(job)["train"]["precision"] == "float32"


def assert_same_scores(now, then):
    assert {name: now[name] for name in then} == pytest.approx(then, abs=ROUNDING)


def assert_same_model(job, name):
    then, now = expected(name), weights(job)
    with np.load(V1 / "expected" / f"{name}.npz") as stored:
        assert set(now) == set(stored)
        for key, array in stored.items():
            np.testing.assert_allclose(now[key], array, rtol=0, atol=ROUNDING, err_msg=key)
    predictions = kjbert.load(job).predict(then["texts"])
    for new, old in zip(predictions, then["predictions"], strict=True):
        assert new["label"] == old["label"]
        assert new["probabilities"] == pytest.approx(old["probabilities"], abs=ROUNDING)


def test_a_finished_job_predicts_the_same_and_stays_finished(release):
    job, then = release / "finished", expected("finished")
    assert_same_model(job, "finished")
    assert "has finished already" in said_here(job, *then["flags"])
    assert_same_outcome(job, then)


def test_a_finished_job_scores_the_same_on_data_that_it_knows_as_its_own(release):
    job = release / "finished"
    train_here(job, "--mode=eval", "--task_name=sst2", "--data_dir=task", "--overwrite")
    assert_same_scores(metrics(job)["eval"], expected("finished")["eval"])
    assert "scored_on" not in metrics(job)


@pytest.mark.parametrize(
    ("name", "more"),
    [("halfway", []), ("frozen", []), ("nadam", ["--overwrite"]), ("nopack", [])],
)
def test_a_stopped_job_resumes_to_the_same_end(release, name, more):
    job, then = release / name, expected(name)
    assert "Resuming" in said_here(job, *then["flags"], *more)
    assert_same_outcome(job, then)
    assert_same_model(job, name)


def test_a_sweep_keeps_its_finished_trials_and_resumes_the_stopped_one(release):
    sweep, then = release / "sweep", expected("sweep")
    finished = {path: path.read_bytes() for path in sweep.glob("state/*.finished.json")}
    (stopped,) = (path.parent for path in sweep.glob("trials/*/checkpoints"))

    assert "2 finished, 2 to run" in run("sweep", *then["flags"], "--job-dir=sweep").stderr
    assert {path: path.read_bytes() for path in finished} == finished
    assert "Resuming" in (stopped / "log.txt").read_text()
    assert {path.name for path in sweep.glob("trials/*")} == set(then["trials"])
    for name, outcome in then["trials"].items():
        assert_same_outcome(sweep / "trials" / name, outcome)
    with open(sweep / "results.csv") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 4
