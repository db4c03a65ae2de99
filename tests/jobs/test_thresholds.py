"""A multi-label model's probabilities are true, and its thresholds decide beside them."""

import json
import shutil

import numpy as np
import pytest

import kjbert
from kjbert.errors import InputError
from tests.commands import metrics, train_here
from tests.jobs.tables import without_data, write_table

# How often the label "rare" comes with each word. Only a threshold below 0.5 ever chooses it.
SHARES = {"red": 0.35, "blue": 0.0}
TEXTS = [f"{word} {word} {word} {word}" for word in SHARES]
STILL = ["--max_steps=1", "--warmup_proportion=1"]  # its one step has a rate of 0


def rows(count, seed):
    rng, found = np.random.default_rng(seed), []
    for i in range(count):
        word = list(SHARES)[i % 2]
        labels = ["rare"] * (rng.random() < SHARES[word]) + ["common"] * (word == "blue")
        found.append({"text": f"{word} " * 4 + f"{seed} {i}", "label": labels})
    return found


@pytest.fixture(scope="module")
def flags(toy, tmp_path_factory):
    table = write_table(tmp_path_factory.mktemp("thresholds") / "rows.jsonl", rows(1500, 0))
    data = [f"--train_dataset_path={table}", "--problem_type=multi_label"]
    data += ["--max_seq_length=6"]  # which cuts off the numbers that tell the rows apart
    return [*without_data(toy, "--learning_rate"), *data, *STILL, "--dropout_rate=0"]


@pytest.fixture(scope="module")
def job(flags, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("job"), *flags, "--export_formats=huggingface")


def stored(folder):
    description = json.loads((folder / "kjbert.json").read_text())
    return dict(zip(description["labels"], description["thresholds"], strict=True))


def test_a_label_is_chosen_below_one_half_and_its_probability_is_its_frequency(job):
    red, blue = kjbert.load(job).predict(TEXTS)
    assert (red["labels"], blue["labels"]) == (["rare"], ["common"])
    rare, common = (red["probabilities"][name] for name in ("rare", "common"))
    assert rare == pytest.approx(SHARES["red"], abs=0.06)
    assert red["confidence"] == pytest.approx(rare * (1 - common))
    assert metrics(job)["eval"]["per_class"]["rare"]["recall"] > 0.9


def test_every_export_has_the_thresholds_and_decides_by_them(job, flags, tmp_path):
    later = shutil.copytree(job, tmp_path / "job")
    train_here(later, *flags, "--export_formats=onnx")  # from the finished job
    thresholds = metrics(job)["recipe"]["thresholds"]
    for folder in ("model", "export/huggingface", "export/onnx"):
        assert stored(later / folder) == thresholds
    exported = kjbert.load(later / "export/huggingface")
    assert exported.predict(TEXTS)[0]["labels"] == ["rare"]
    assert exported.evaluate(rows(100, 1))["per_class"]["rare"]["recall"] > 0.9


@pytest.mark.parametrize("flag", ["--initial_checkpoint", "--teacher"])
def test_a_job_with_too_few_rows_to_tune_takes_them_over(job, flags, tmp_path, flag):
    few = write_table(tmp_path / "few.jsonl", rows(60, 2))
    more = [f"--train_dataset_path={few}", f"{flag}={job}/export/huggingface"]
    assert stored(train_here(tmp_path / "job", *flags, *more) / "model") == stored(job / "model")


@pytest.mark.parametrize("thresholds", [[0.3], [0.3, 1], [0.3, "high"], 0.3])
def test_thresholds_that_make_no_sense_are_refused(job, tmp_path, thresholds):
    file = shutil.copytree(job / "model", tmp_path / "model") / "kjbert.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"thresholds": thresholds}))
    with pytest.raises(InputError, match=r"kjbert\.json is damaged"):
        kjbert.load(file.parent)
