"""Each finding appears where it should, and its remedy removes it."""

import numpy as np
import pytest

from tests.commands import metrics, toy_rows, train_here
from tests.data.jobs import load
from tests.jobs.tables import labelled_rows, read_csv, without_data, write_table


def kinds(findings):
    return [each["kind"] if isinstance(each, dict) else each.kind for each in findings]


def test_a_poor_model_is_called_so_and_the_remedies_work(toy, tmp_path, caplog):
    caplog.set_level("INFO", "kjbert")
    rows = labelled_rows("single_label", 400, 0)
    rows = [row | {"text": f"{row['text']} {i}"} for i, row in enumerate(rows)]
    rows[0]["text"] = "=cmd() <script>"
    table = write_table(tmp_path / "rows.csv", rows)
    flags = [*without_data(toy, "--learning_rate"), f"--train_dataset_path={table}"]
    poor = train_here(tmp_path / "poor", *flags, "--recipe=classic", "--max_steps=3")
    found = metrics(poor)
    assert kinds(found["findings"]) == ["not_learnt", "below_baseline"]
    report = (poor / "report.html").read_text()
    assert report.index("A bag of words does better") < report.index("<table")
    assert "--recipe=auto" in caplog.messages[-2]

    wrong = read_csv(poor / "mistakes.csv")
    assert len(wrong) == round(40 * (1 - found["eval"]["accuracy"]))
    for line in wrong:
        row = rows[int(line["line"]) - 2]
        assert (line["id"], line["label"]) == (row["id"], row["label"]) != line["predicted"]
    suspects = (poor / "suspects.csv").read_text()
    assert ",=cmd" not in suspects

    good = train_here(tmp_path / "good", *flags)
    assert metrics(good)["findings"] == [] and "found nothing wrong" in caplog.messages[-2]


def test_a_model_that_is_still_improving(toy, tmp_path):
    table = write_table(tmp_path / "rows.csv", labelled_rows("single_label", 400, 0))
    flags = [*without_data(toy), f"--train_dataset_path={table}", "--recipe=classic"]
    flags += ["--pooling=mean", "--learning_rate=1.5e-3"]
    short = metrics(train_here(tmp_path / "short", *flags, "--num_train_epochs=2"))
    (finding,) = (each for each in short["findings"] if each["kind"] == "undertrained")
    assert "--num_train_epochs=4" in finding["message"]
    long = metrics(train_here(tmp_path / "long", *flags, "--num_train_epochs=4"))
    assert "undertrained" not in kinds(long["findings"])


def test_copies_stay_on_one_side(tmp_path):
    rows = [{"text": f"film {i % 50}", "label": i % 50 % 2} for i in range(200)]
    rows[120]["text"] = " FILM  20"
    table = write_table(tmp_path / "rows.csv", rows)
    data = load(train_dataset_path=table)
    assert len(data.evals["eval"]) == 20 and len(set(data.rows["eval"].keys)) == 5
    assert not data.findings
    (leak,) = load(train_dataset_path=table, recipe="classic").findings
    assert leak.kind == "leak" and "--recipe=auto" in leak.message


def test_rows_shared_with_a_validation_file_are_named(tmp_path):
    rows = [{"text": f"film {i}", "label": i % 2} for i in range(30)]
    train = write_table(tmp_path / "train.csv", rows[:20])
    dev = write_table(tmp_path / "dev.csv", rows[18:])
    (leak,) = load(train_dataset_path=train, eval_dataset_path=dev).findings
    assert "2 of the 12" in leak.message and f"{dev}, line 2 is {train}, line 20" in leak.message
    write_table(dev, rows[20:])
    assert not load(train_dataset_path=train, eval_dataset_path=dev).findings


@pytest.mark.parametrize(
    ("words", "flags", "expected"),
    [
        ("the " * 200, {}, ["truncated"]),
        ("the " * 200, {"truncation": "windows"}, []),
        ("the " * 120, {}, []),
        ("хорошо " * 9, {}, ["unknown_tokens"]),
    ],
    ids=["cut", "windows", "hardly cut", "unknown"],
)
def test_what_the_model_cannot_see(tmp_path, words, flags, expected):
    rows = [{"text": f"{words}{text} {i}", "label": n} for i, (text, n) in enumerate(toy_rows(20))]
    data = load(train_dataset_path=write_table(tmp_path / "rows.csv", rows), **flags)
    assert kinds(data.findings) == expected


def test_thresholds_are_tuned_on_rows_that_are_neither_trained_on_nor_scored(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"text": f"film {i}", "label": ["a", "b"][: rng.integers(3)]} for i in range(500)]
    data = load(train_dataset_path=write_table(tmp_path / "rows.jsonl", rows))
    texts = [set(data.rows[key].texts) for key in ("train", "eval", "tuning")]
    assert list(map(len, texts)) == [405, 50, 45] and len(set.union(*texts)) == 500


def test_a_glue_task_takes_folds(toy, tmp_path):
    found = metrics(train_here(tmp_path, *toy, "--num_folds=2", "--max_steps=2"))
    assert found["folds"]["accuracy"].keys() >= {"mean", "std"}
    assert (found["train"]["examples"], found["eval"]["examples"]) == (100, 37)
