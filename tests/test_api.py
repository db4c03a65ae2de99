"""Each use of the API has a process of its own, because JAX's devices are fixed once."""

import importlib
import json
import re

import numpy as np
import pytest

import kjbert
from tests.commands import ROOT, losses, metrics, run, toy_rows, train, weights
from tests.jobs.outputs import python

PAGE = (ROOT / "docs" / "api.md").read_text()
TEXTS = [text for text, _ in toy_rows(60, 5)] + ["", "good " * 500, "naïve 映画 \ud800"]

TRAINS_AND_SERVES = """
import json, pathlib, sys
from concurrent.futures import ThreadPoolExecutor
import kjbert

flags, texts = json.load(sys.stdin)
job = pathlib.Path(sys.argv[1])
found = {"metrics": kjbert.fine_tune(**flags, job_dir=job, num_train_epochs=8, seed=None)}
model = kjbert.load(job)
model.warm_up()

import jax.monitoring

late = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: late.append(name))
found["sizes"] = [
    [count, len(model.predict(["good " * words] * count))]
    for words in (0, 1, 14, 30, 31, 70, 126, 300)
    for count in (0, 1, 2, 7, 25, 130)
]
found["together"] = model.predict(iter(texts))
with ThreadPoolExecutor(6) as pool:
    found["threads"] = list(pool.map(model.predict, [texts, *([text] for text in texts)] * 3))
found["late"] = late
found["labels"], found["refusals"] = model.labels, []
for wrong in ("good", None, {"a"}, [None], ["a", ("a", "b")], ["a", {"text": "a"}], [b"a"]):
    try:
        model.predict(wrong)
    except kjbert.InputError as error:
        found["refusals"].append(str(error))
print(json.dumps(found))
"""
AFTER_JAX = """
import sys, jax, kjbert
assert len(jax.devices()) == 1
for call in (
    lambda: kjbert.load(sys.argv[1], num_devices=2),
    lambda: kjbert.fine_tune(flagfile=sys.argv[1] + "/run.flags", job_dir="new", num_devices=2),
):
    try:
        call()
    except kjbert.InputError as error:
        print(error)
print(kjbert.load(sys.argv[1]).predict(["the film was good"])[0]["label"])
"""


def shares(predictions):
    return np.array([list(one["probabilities"].values()) for one in predictions])


@pytest.fixture(scope="module")
def job(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    train(folder, *toy, "--num_train_epochs=8")
    return folder


@pytest.fixture(scope="module")
def used(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    flags = dict(flag.removeprefix("--").split("=", 1) for flag in toy)
    done = python(TRAINS_AND_SERVES, folder, input=json.dumps([flags, TEXTS]))
    return {**json.loads(done.stdout), "job": folder}


def test_fine_tune_is_the_train_command(used, job):
    assert used["metrics"] == metrics(used["job"])
    assert used["metrics"]["eval"] == metrics(job)["eval"]
    assert losses(used["job"]) == losses(job)
    np.testing.assert_equal(weights(used["job"]), weights(job))


def test_predict_is_the_predict_command(used, job, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps({"sentence": text}) + "\n" for text in TEXTS[:-1]))
    output = run("predict", f"--model={job}", f"--input={file}").stdout
    lines, found = [json.loads(line) for line in output.splitlines()], used["together"][:-1]
    assert used["labels"] == metrics(job)["labels"]
    assert [one["label"] for one in found] == [line["label"] for line in lines]
    np.testing.assert_allclose(shares(found), shares(lines), atol=1e-6, rtol=0)


def test_nothing_compiles_after_the_warm_up(used):
    assert all(asked == given for asked, given in used["sizes"])
    assert used["late"] == []


def test_threads_share_a_model(used):
    found = shares([one for call in used["threads"] for one in call])
    np.testing.assert_allclose(found, np.tile(shares(used["together"]), (6, 1)), atol=1e-6, rtol=0)


def test_wrong_arguments_are_refused(used, tmp_path):
    starts = ["predict takes a list"] * 3 + ["Item 0", "Item 1", "Item 1", "Item 0"]
    for message, start in zip(used["refusals"], starts, strict=True):
        assert message.startswith(start)
    with pytest.raises(kjbert.InputError, match="absent does not exist"):
        kjbert.load(tmp_path / "absent")
    with pytest.raises(kjbert.InputError, match="num_devices=-1"):
        kjbert.load(tmp_path, num_devices=-1)
    with pytest.raises(kjbert.InputError, match="learning_rate"):
        kjbert.fine_tune(job_dir=tmp_path, learning_rat=1e-4)


def test_a_running_jax_is_used_or_explained(job, tmp_path):
    *messages, label = python(AFTER_JAX, job, cwd=tmp_path).stdout.splitlines()
    assert label == metrics(job)["labels"][1]
    assert len(messages) == 2
    for message in messages:
        assert "JAX is already running" in message
        assert "Leave num_devices out" in message
    assert not (tmp_path / "new").exists()


def test_the_documented_example_runs(toy, tmp_path):
    # A file in the working directory comes before the shipped one, so nothing is downloaded.
    (tmp_path / "quickstart.flags").write_text("\n".join([*toy, "--num_train_epochs=8"]))
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    accuracy, *predictions = python(example, cwd=tmp_path).stdout.splitlines()
    assert float(accuracy) == metrics(tmp_path / "runs/reviews")["eval"]["accuracy"] > 0.9
    assert len(predictions) == 2


def test_the_page_lists_the_whole_api():
    public = {f"kjbert.{name}" for name in kjbert.__all__}
    public |= {f"Model.{name}" for name in vars(kjbert.Model) if not name.startswith("_")}
    public |= {
        f"kjbert.sklearn.{name}" for name in importlib.import_module("kjbert.sklearn").__all__
    }
    assert set(re.findall(r"^\| `(\w+\.[\w.]+)", PAGE, re.MULTILINE)) == public


def test_the_callers_64_bit_mode_changes_nothing(toy, used, tmp_path):
    import jax

    flags = dict(flag.removeprefix("--").split("=", 1) for flag in toy)
    jax.config.update("jax_enable_x64", True)
    try:
        kjbert.fine_tune(**flags, job_dir=tmp_path, num_train_epochs=8)
        found = kjbert.load(tmp_path).predict(TEXTS)
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_allclose(shares(found), shares(used["together"]), atol=1e-4, rtol=0)
