"""From a user's table to predictions."""

import json

import numpy as np
import pytest

from tests.commands import (
    losses,
    metrics,
    run_here,
    scores,
    toy_rows,
    train_here,
)
from tests.jobs.tables import COLOURS, labelled_rows, without_data, write_table


@pytest.fixture(scope="module")
def model(toy):
    return without_data(toy)


def test_sst2_trains_alike_from_every_format(model, shared_data, tmp_path):
    flags = [*model, "--max_steps=6", "--max_seq_length=48", "--recipe=classic"]
    (tmp_path / "SST-2").mkdir()
    rows = {}
    for split, count in (("train", 300), ("dev", 100)):
        lines = (shared_data / f"glue/SST-2/{split}.tsv").read_text().splitlines()[: count + 1]
        (tmp_path / f"SST-2/{split}.tsv").write_text("\n".join(lines) + "\n")
        cells = (line.split("\t") for line in lines[1:])
        rows[split] = [{"sentence": text, "label": int(label)} for text, label in cells]
    train_here(tmp_path / "glue", *flags, "--task_name=sst2", f"--data_dir={tmp_path}")
    assert len(set(losses(tmp_path / "glue"))) == 6
    for ending in ("csv", "jsonl", "parquet"):
        files = [write_table(tmp_path / f"{split}.{ending}", rows[split]) for split in rows]
        data = [f"--train_dataset_path={files[0]}", f"--eval_dataset_path={files[1]}"]
        train_here(tmp_path / ending, *flags, *data)
        assert losses(tmp_path / ending) == losses(tmp_path / "glue")
        assert metrics(tmp_path / ending)["eval"] == metrics(tmp_path / "glue")["eval"]


def rescored(problem, lines, rows):
    """The loss and the headline score, from what `predict` wrote."""
    true = [row["label"] for row in rows]
    if problem == "regression":
        scores = np.array([line["score"] for line in lines])
        return {"loss": np.mean((scores - true) ** 2), "pearson": np.corrcoef(scores, true)[0, 1]}
    p = np.array([[line["probabilities"][name] for name in COLOURS] for line in lines])
    held = np.array([[name in label for name in COLOURS] for label in true])
    chosen = [line["label" if problem == "single_label" else "labels"] for line in lines]
    of_truth = p[held] if problem == "single_label" else np.where(held, p, 1 - p)
    right = [one == other for one, other in zip(chosen, true, strict=True)]
    return {"loss": -np.log(of_truth).mean(), "accuracy": np.mean(right)}


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_each_problem_is_learnt_and_predict_gives_the_jobs_scores(model, tmp_path, problem):
    rows, job = labelled_rows(problem, 37, 1), tmp_path / "job"
    training = write_table(tmp_path / "train.jsonl", labelled_rows(problem, 400, 0))
    validation = write_table(tmp_path / "dev.jsonl", rows)
    data = [f"--train_dataset_path={training}", f"--eval_dataset_path={validation}"]
    train_here(job, *model, *data, "--num_train_epochs=8", "--dropout_rate=0")
    found = metrics(job)
    assert found["labels"] == ([] if problem == "regression" else COLOURS)
    assert found["eval"]["pearson" if problem == "regression" else "accuracy"] > 0.9
    assert found["eval"]["loss"] < found["majority"]["loss"] / 2
    assert "warnings" not in found
    assert "not_learnt" not in [finding["kind"] for finding in found["findings"]]
    assert found["baseline"].keys() == found["eval"].keys()
    assert found["baseline"]["loss"] < found["majority"]["loss"] / 2
    assert ("thresholds" in found["recipe"]) == (problem == "multi_label")

    output = run_here("predict", f"--model={job}", f"--input={validation}").stdout
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["id"] for line in lines] == [row["id"] for row in rows]
    for name, value in rescored(problem, lines, rows).items():
        assert value == pytest.approx(found["eval"][name], abs=1e-5)


def test_class_weights_multiply_each_examples_loss(model, tmp_path):
    # One batch holds every row, so the first loss is that of the initial model on all of them.
    texts = [text for text, _ in toy_rows(16)]
    rows = [{"text": text, "label": "no" if i % 4 else "yes"} for i, text in enumerate(texts)]
    table = write_table(tmp_path / "rows.csv", rows)
    flags = [*model, f"--train_dataset_path={table}", f"--eval_dataset_path={table}"]
    flags += ["--max_steps=1", "--dropout_rate=0", "--warmup_proportion=1"]  # a rate of 0
    flags += ["--recipe=classic"]
    train_here(tmp_path / "named", *flags, "--class_weights=yes=5,no=0.5")
    train_here(tmp_path / "balanced", *flags, "--class_weights=balanced")

    output = run_here("predict", f"--model={tmp_path}/named", f"--input={table}").stdout
    lines = zip(map(json.loads, output.splitlines()), rows, strict=True)
    each = -np.log([line["probabilities"][row["label"]] for line, row in lines])
    is_yes = np.arange(16) % 4 == 0
    for name, yes, no in (("named", 5, 0.5), ("balanced", 16 / (2 * 4), 16 / (2 * 12))):
        expected = np.mean(each * np.where(is_yes, yes, no))
        assert losses(tmp_path / name) == [pytest.approx(expected, abs=1e-5)]
        assert metrics(tmp_path / name)["eval"]["loss"] == pytest.approx(each.mean(), abs=1e-5)


def test_a_later_eval_scores_the_rows_that_were_held_out(model, tmp_path):
    table = write_table(tmp_path / "rows.csv", labelled_rows("single_label", 125, 0))
    data, job = f"--train_dataset_path={table}", tmp_path / "job"
    train_here(job, *model, data, "--max_steps=7", "--seed=3", "--validation_fraction=0.2")
    before, scored = metrics(job), scores(job)
    assert before["train"]["examples"] + before["eval"]["examples"] == 125
    for flags in ([], [data]):  # neither repeats the seed or the fraction
        train_here(job, "--mode=eval", *flags)
        # Prediction's kernels sum in another order than training's.
        assert scores(job) == pytest.approx(scored, abs=1e-6)
        assert metrics(job)["eval"]["per_class"] == before["eval"]["per_class"]
        for key in ("majority", "baseline", "findings", "recipe"):
            assert metrics(job)[key] == before[key]
