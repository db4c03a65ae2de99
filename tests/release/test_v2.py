"""What the second release wrote still opens, predicts the same, and resumes to the same end.

write_v2.py made v2/.
"""

import json
import shutil
from pathlib import Path

import pytest

import kjbert
from tests.commands import losses, metrics, run, said_here
from tests.release.test_v1 import ROUNDING, V1

V2 = Path(__file__).with_name("v2")
EXPECTED = json.loads((V2 / "expected.json").read_text())
FINISHED = ["classic", "auto", "multi_label", "tagger"]
# In int16, a weight's gradient is rounded over the tokens that a kernel takes at a time.
TOLERANCE = {"float32": ROUNDING, "int16": 2e-4}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of v2/ with the model and the task of v1/, as the working directory."""
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    for name in ("pretrained", "task"):
        shutil.copytree(V1 / name, name)
    return Path.cwd()


def assert_same_outcome(job, then):
    found, tolerance = metrics(job), TOLERANCE[then["precision"]]
    assert found["train"]["precision"] == then["precision"]
    assert found["exported_step"] == then["exported_step"]
    assert losses(job) == pytest.approx(then["losses"], abs=tolerance)
    scores = then["eval"]
    assert {name: found["eval"][name] for name in scores} == pytest.approx(scores, abs=tolerance)


def assert_same_predictions(job, then):
    tolerance = TOLERANCE[then["precision"]] + 5e-5 * bool(then["thresholds"])  # have 4 decimals
    for new, old in zip(kjbert.load(job).predict(then["texts"]), then["predictions"], strict=True):
        if "entities" in old:
            assert new["entities"] == [pytest.approx(e, abs=tolerance) for e in old["entities"]]
        else:
            assert (new.get("label"), new.get("labels")) == (old.get("label"), old.get("labels"))
            assert new["probabilities"] == pytest.approx(old["probabilities"], abs=tolerance)


def without_thresholds_in_the_bias(then):
    """The same decisions, with the probabilities that the model had before its bias was moved."""

    def unshifted(p, threshold):
        return p * threshold / (p * threshold + (1 - p) * (1 - threshold))

    levels, lines = then["thresholds"], []
    for line in then["predictions"]:
        shares = {name: unshifted(p, levels[name]) for name, p in line["probabilities"].items()}
        lines.append(line | {"probabilities": shares})
    scores = {name: then["eval"][name] for name in ("micro_f1", "macro_f1", "accuracy")}
    return then | {"predictions": lines, "eval": scores}


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_job_predicts_the_same_and_stays_finished(release, name):
    job, then = release / name, EXPECTED[name]
    assert_same_predictions(job, then)
    assert "has finished already" in said_here(job, *then["flags"])
    assert_same_outcome(job, then)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, []) for name in ("classic", "int16", "multi_label", "tagger", "further")),
        ("auto", ["--overwrite"]),
    ],
)
def test_a_stopped_job_resumes_to_the_same_end(release, name, more):
    job, then = release / f"stopped_{name}", EXPECTED[f"stopped_{name}"]
    assert "Resuming after step 9" in said_here(job, *then["flags"], *more)
    if then["thresholds"]:
        then = without_thresholds_in_the_bias(then)
        assert metrics(job)["recipe"]["thresholds"] == then["thresholds"]
    assert_same_outcome(job, then)
    assert_same_predictions(job, then)


def test_a_job_is_read_by_the_old_rules_until_a_new_run_replaces_it(release):
    job, flags = release / "stopped_classic", EXPECTED["classic"]["flags"]
    for legacy in (True, False):
        said_here(job, *flags, "--overwrite")
        record = json.loads((job / "job.json").read_text())
        assert (record["format_version"], record["legacy"]) == (3, legacy)


def test_a_sweep_keeps_its_finished_trial_and_resumes_the_stopped_one(release):
    sweep, then = release / "sweep", EXPECTED["sweep"]
    (stopped,) = (path.parent for path in sweep.glob("trials/*/checkpoints"))

    assert "1 finished, 2 to run" in run("sweep", *then["flags"], "--job-dir=sweep").stderr
    assert "Resuming" in (stopped / "log.txt").read_text()
    assert {path.name for path in sweep.glob("trials/*")} == set(then["trials"])
    for name, outcome in then["trials"].items():
        assert_same_outcome(sweep / "trials" / name, outcome)
