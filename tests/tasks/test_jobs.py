"""What holds for each task, and what its finished job gives."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import kjbert
from kjbert.errors import InputError
from tests.commands import environment, losses, metrics, train_here, validations, weights
from tests.steps import assert_close
from tests.tasks.toys import jsonl, questions, saved, sentences

TOKENS = ["tagging", "question_answering", "masked_lm"]
ALL = [*TOKENS, "distillation"]


@pytest.mark.parametrize("name", ALL)
def test_another_number_of_devices_gives_the_same_bits(jobs, tmp_path, name):
    job = train_here(tmp_path, *jobs.flags(name), "--num_devices=3")
    assert_close(weights(job), weights(jobs.trained(name)), atol=0)


@pytest.mark.parametrize("name", TOKENS)
def test_the_stock_backbone_gives_the_same_losses(jobs, tmp_path, name):
    # It draws other masks for dropout. After more steps, Adam has amplified the rounding.
    flags = [*jobs.flags(name), "--dropout_rate=0", "--max_steps=8", "--gradients=exact"]
    native = train_here(tmp_path / "native", *flags)
    stock = train_here(tmp_path / "stock", *flags, "--nopack")
    np.testing.assert_allclose(losses(stock), losses(native), atol=5e-5)


@pytest.mark.parametrize("name", ALL)
def test_a_killed_job_resumes_bit_for_bit(jobs, tmp_path, name):
    point = ["SIGKILL", "kjbert.training.steps.native:NativeStep.__call__", "25"]
    command = [sys.executable, "-m", "tests.jobs.interrupted", *point, *jobs.flags(name)]
    killed = subprocess.run([*command, f"--job-dir={tmp_path}"], env=environment(), timeout=900)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.glob("checkpoints/step-*"))
    train_here(tmp_path, *jobs.flags(name))
    unbroken = jobs.trained(name)
    assert (losses(tmp_path), validations(tmp_path)) == (losses(unbroken), validations(unbroken))
    assert_close(weights(tmp_path), weights(unbroken), atol=0)


def test_a_tagger_gives_offsets_in_raw_text_of_any_length(jobs):
    job = jobs.trained("tagging")
    true = sum(tag[0] == "B" for _, tags in sentences(30, 1) for tag in tags)
    assert metrics(job)["eval"]["entities"] == true and metrics(job)["eval"]["f1"] > 0.8
    assert metrics(job)["eval"]["per_class"].keys() == {"COLOUR", "VIEW"}
    assert "Scores by type" in (job / "report.html").read_text()
    text = "the  film\nis " * 20 + "Good the zoo"
    long, empty = kjbert.load(job).predict([text, ""])
    (entity,) = long["entities"]
    assert (entity["label"], entity["text"], entity["start"]) == ("VIEW", "Good", text.index("G"))
    assert empty["entities"] == []


def test_a_reader_writes_googles_files_and_predicts_the_same(jobs, tmp_path):
    job, rows = jobs.trained("question_answering"), questions(30, 1, bare=True)
    assert metrics(job)["eval"]["examples"] == 30 and metrics(job)["eval"]["exact_match"] > 0.8
    names = ("predictions", "nbest_predictions", "null_odds")
    answers, best, odds = (json.loads((job / f"{name}.json").read_text()) for name in names)
    model = kjbert.load(job)
    for row, line in zip(rows, model.predict(rows), strict=True):
        own = best[row["id"]]
        assert line["answer"] == row["context"][line["start"] : line["end"]] == answers[row["id"]]
        assert own[0]["text"] == line["answer"] and (odds[row["id"]] > 0) == (not line["answer"])
        assert own[0]["probability"] == pytest.approx(line["confidence"], abs=1e-4)
        assert sum(each["probability"] for each in own) == pytest.approx(1)
    assert all(line["answer"] for line in model.predict(rows, null_score_diff_threshold=1e3))
    assert model.evaluate(rows)["f1"] == metrics(job)["eval"]["f1"]

    asked = saved(tmp_path / "asked.jsonl", jsonl({**row, "answers": None} for row in rows))
    flags = [f"--init_checkpoint={job}", f"--predict_file={asked}", "--do_predict"]
    other = train_here(tmp_path / "job", *flags, "--noverbose_logging")
    assert json.loads((other / "predictions.json").read_text()) == answers


def test_a_language_model_keeps_its_head_and_starts_other_tasks(jobs, tmp_path):
    job, flags = jobs.trained("masked_lm"), jobs.flags("masked_lm")
    scores = metrics(job)["eval"]
    assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"])) and scores["loss"] < 3
    start = f"--initial_checkpoint={job}/model"
    again = train_here(tmp_path / "again", *flags, start, "--max_steps=1")
    assert losses(again)[0] < 3 < losses(job)[0]
    still = ["--max_steps=1", "--learning_rate=1e-9"]
    tagger = weights(train_here(tmp_path / "tagger", *jobs.flags("tagging"), start, *still))
    np.testing.assert_allclose(
        tagger["embeddings/word"], weights(job)["embeddings/word"], atol=1e-6
    )
    with pytest.raises(InputError, match="predicts no answers"):
        kjbert.load(job).predict(["the film"])


def test_a_student_learns_the_teachers_answers_on_unlabelled_rows(jobs):
    job = jobs.trained("distillation")
    found = metrics(job)
    assert found["train"]["examples"] == 25 + 90 and found["teacher"]["unlabelled_rows"] == 90
    assert found["teacher"]["accuracy"] == found["eval"]["accuracy"] == 1
    assert found["teacher"]["student_rows_per_second"] > 0
    assert "Teacher" in (job / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "teacher", "message"),
    [
        ("tagging", "teacher", "for classification and regression"),
        ("distillation", "tagging", "Train the teacher on this task"),
    ],
)
def test_a_teacher_must_fit(jobs, tmp_path, name, teacher, message):
    with pytest.raises(InputError, match=message):
        train_here(tmp_path, *jobs.flags(name), f"--teacher={jobs.trained(teacher)}")
