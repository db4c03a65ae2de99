"""Sweeps, folds, predictions and vectors of two ranks are those of one process."""

import csv
import json

import pytest

from tests import commands
from tests.hosts.processes import run
from tests.release.test_v2 import V2


@pytest.mark.parametrize(
    ("command", "model", "ending"),
    [("predict", "classic", "csv"), ("predict", "tagger", "jsonl"), ("embed", "classic", "npy")],
)
def test_the_rows_of_a_file(command, model, ending, tmp_path):
    rows = [json.dumps({"text": text}) for text, _ in commands.toy_rows(2100)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    flags, one, two = [f"--model={V2 / model}"], *(tmp_path / f"{n}.{ending}" for n in (1, 2))
    given = f"--input={tmp_path / 'rows.jsonl'}", "--text_columns=text"
    commands.run_here(command, *flags, *given, f"--output={one}")
    # Only rank 0 needs the file.
    output = run(
        f"kjbert.{command}", *([*flags, *f, f"--output={two}"] for f in (given, ["--input=absent"]))
    )
    assert two.read_bytes() == one.read_bytes() and output.count("Wrote 2,100 rows") == 1


def test_ranks_with_different_models_are_refused(tmp_path):
    flags = [f"--input={V2 / 'colours.csv'}", f"--output={tmp_path / 'out.csv'}"]
    models = ([f"--model={V2 / name}", *flags] for name in ("classic", "auto"))
    assert "the model is not the same" in run("kjbert.predict", *models, status=2)
    assert not list(tmp_path.iterdir())


def test_folds(toy, tmp_path):
    table = f"--train_dataset_path={V2 / 'colours.csv'}"
    flags = [toy[0], table, "--recipe=classic", "--num_folds=2", "--max_steps=3"]
    one = commands.train_here(tmp_path / "one", *flags)
    run("kjbert.train", *([*flags, f"--job-dir={tmp_path / name}"] for name in ("two", "unused")))
    assert commands.metrics(tmp_path / "two")["folds"] == commands.metrics(one)["folds"]
    assert commands.losses(tmp_path / "two") == commands.losses(one)
    assert not (tmp_path / "unused").exists()


def test_a_sweep(toy, tmp_path):
    flags = [*toy, "--max_steps=3", "--num_devices=1"]
    sweep = [*flags, "--num_seeds=2", f"--job-dir={tmp_path / 'sweep'}"]
    output = run("kjbert.sweep", sweep, sweep)
    assert output.count("report.html") == 1
    with open(tmp_path / "sweep/results.csv") as file:
        trials = list(csv.DictReader(file))
    assert [trial["status"] for trial in trials] == ["finished"] * 2
    one = commands.train_here(tmp_path / "one", *flags, "--seed=1")
    assert commands.losses(tmp_path / "sweep" / trials[1]["job_dir"]) == commands.losses(one)
