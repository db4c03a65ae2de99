"""`--recipe=auto`, through the jobs that it shapes."""

import json
import shutil

import numpy as np
import pytest

import kjbert
from kjbert.config.parse import parse_train
from kjbert.errors import InputError, RunError
from kjbert.jobs.train.recipe import DataSummary, apply_recipe
from kjbert.tasks import SingleLabel
from kjbert.training.trainer import Trainer
from tests.commands import history, losses, metrics, said_here, train_here, validations, weights
from tests.data.jobs import load, write_rte
from tests.jobs.tables import COLOURS, labelled_rows, read_csv, without_data, write_table
from tests.toys import toy_architecture

STILL = ["--max_steps=1", "--warmup_proportion=1"]  # its one step has a rate of 0


@pytest.fixture(scope="module")
def model(toy):
    return without_data(toy, "--learning_rate")


@pytest.fixture(scope="module")
def flags(model, tmp_path_factory):
    rows = labelled_rows("single_label", 150, 0)
    rows[8]["label"] = next(name for name in COLOURS if name != rows[8]["label"])
    table = write_table(tmp_path_factory.mktemp("rows") / "rows.csv", rows)
    return [*model, f"--train_dataset_path={table}", "--precision=float32"]


@pytest.fixture(scope="module")
def job(flags, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("auto") / "job", *flags)


def chosen(*flags, width=384, examples=3200, tokens=100_000, replayed=False):
    settings = parse_train(["--job-dir=j", "--init_checkpoint=m", "--train_data_path=t", *flags])
    facts = DataSummary("auto", SingleLabel(("a", "b")), examples, tokens, replayed)
    return apply_recipe(settings, toy_architecture(hidden_size=width), facts)


def test_the_rules():
    rates = [chosen(width=width)[1]["learning_rate"] for width in (128, 384, 768, 1024)]
    assert rates == [5e-4, 1e-4, 5e-5, 3e-5]
    sizes = [(60, 600), (770, 10_000), (3200, 100_000), (40_000, 800_000), (10**6, 10**8)]
    epochs = [chosen(examples=rows, tokens=tokens)[1]["num_train_epochs"] for rows, tokens in sizes]
    assert epochs == [30, 6, 3, 2, 1]
    gentle = chosen(width=128, replayed=True)[1]
    assert (gentle["learning_rate"], gentle["num_train_epochs"]) == (2e-4, 2)


def test_a_given_flag_wins_even_at_its_default():
    settings, own = chosen("--learning_rate=5e-5", "--max_steps=9")
    assert own == {"max_seq_length": 128}
    assert settings.training.learning_rate == 5e-5


def test_the_data_decides_the_recipe_and_the_length(tmp_path):
    assert load(task_name="rte", data_dir=write_rte(tmp_path / "RTE")).recipe == "classic"
    rows = [{"text": "the " * (200 + i), "label": i % 2} for i in range(20)]
    given = {"train_dataset_path": write_table(tmp_path / "rows.csv", rows)}
    given["architecture"] = toy_architecture(max_position_embeddings=512)
    assert (load(**given).recipe, load(**given).task.max_seq_length) == ("auto", 256)
    assert load(**given, recipe="classic").task.max_seq_length == 128
    assert load(**given, max_seq_length=64).task.max_seq_length == 64


def test_a_job_says_what_was_chosen_and_run_flags_repeat_it(job):
    found = metrics(job)
    assert found["recipe"]["name"] == "auto" and found["recipe"]["learning_rate"] == 1e-3
    assert found["train"]["steps"] >= 150 and len(validations(job)) <= 5
    assert found["eval"]["accuracy"] > 0.9
    again = parse_train([f"--flagfile={job}/run.flags"])
    assert (again.data.recipe, again.training.learning_rate) == ("auto", 1e-3)


def test_the_validation_rows_choose_nothing_unless_asked_and_then_it_is_said(model, tmp_path):
    # The validation file has the opposite labels, so that the earliest model scores best on it.
    rows = labelled_rows("regression", 100, 0)
    train = write_table(tmp_path / "train.csv", [r | {"label": f"c{r['label']}"} for r in rows])
    wrong = [r | {"text": f"{r['text']} is", "label": f"c{2 - r['label']}"} for r in rows]
    flags = [*model, f"--train_dataset_path={train}", "--num_train_epochs=4"]
    flags += [f"--eval_dataset_path={write_table(tmp_path / 'dev.csv', wrong)}"]
    flags += ["--learning_rate=1e-2", "--precision=float32"]

    last = train_here(tmp_path / "last", *flags)
    found, curve = metrics(last), [each["loss"] for each in validations(last).values()]
    assert found["exported_step"] == found["train"]["steps"] and "selected" not in found
    assert found["eval"]["loss"] == curve[-1] > min(curve)
    total = sum(half["accuracy"] * half["examples"] for half in found["halves"])
    assert total == pytest.approx(100 * found["eval"]["accuracy"])

    best = tmp_path / "best"
    said = said_here(best, *flags, "--best_metric=loss")
    found = metrics(best)
    assert found["exported_step"] == min(validations(best)) and curve[0] == min(curve)
    assert "halves" not in found
    assert found["selected"] == {"metric": "loss", "among": 4}
    assert "selected" in [finding["kind"] for finding in found["findings"]]
    for text in (said, (best / "report.html").read_text()):
        assert "Validation, which chose the model" in text and "optimistic" in text


def test_on_many_rows_the_model_is_chosen_on_some_that_are_set_aside(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kjbert.data.holdout._FEWEST_SELECTION", 10)
    # Random labels, so that the model only gets worse on rows that it is not trained on.
    rng = np.random.default_rng(0)
    rows = [{"text": str(rng.integers(10**9)), "label": "xy"[rng.integers(2)]} for _ in range(400)]
    flags = [*model, f"--train_dataset_path={write_table(tmp_path / 'rows.csv', rows)}"]
    job = train_here(tmp_path / "job", *flags, "--num_train_epochs=4", "--learning_rate=1e-2")
    found, lines = metrics(job), [line for line in history(job) if "eval" in line]
    best = max(lines, key=lambda line: (line["tuning"]["accuracy"], -line["tuning"]["loss"]))
    assert found["exported_step"] == best["step"] < found["train"]["steps"]
    assert (found["train"]["examples"], best["tuning"]["examples"]) == (342, 18)
    assert found["eval"]["loss"] == best["eval"]["loss"] and "selected" not in found


def test_a_changed_label_is_the_first_suspect(job):
    first = read_csv(job / "suspects.csv")[0]
    assert (first["id"], first["line"]) == ("r8", "10") and first["file"].endswith("rows.csv")


def test_three_devices_and_a_stop_change_nothing(job, flags, tmp_path, monkeypatch):
    real = Trainer.after_step

    def stopping(trainer, record):
        real(trainer, record)
        if record.step == 40:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "after_step", stopping)
        train_here(tmp_path / "stopped", *flags)
    resumed = train_here(tmp_path / "stopped", *flags, "--overwrite")
    assert losses(resumed) == losses(job)
    assert all(np.array_equal(array, weights(job)[n]) for n, array in weights(resumed).items())
    assert (resumed / "suspects.csv").read_text() == (job / "suspects.csv").read_text()
    for key in ("recipe", "eval", "baseline", "findings"):
        assert metrics(resumed)[key] == metrics(job)[key]
    # Only the first process fitted the head.
    assert metrics(resumed)["time"]["head"] > 0

    one, three = (
        losses(train_here(tmp_path / str(n), *flags, f"--num_devices={n}", "--max_steps=20"))
        for n in (1, 3)
    )
    np.testing.assert_allclose(one, three, atol=1e-5)


def test_a_finished_job_is_recognised(job, flags, tmp_path, caplog):
    caplog.set_level("INFO", "kjbert")
    train_here(shutil.copytree(job, tmp_path / "job"), *flags)
    assert "finished already" in caplog.text
    with pytest.raises(InputError, match="--recipe was auto, and is classic"):
        train_here(tmp_path / "job", *flags, "--recipe=classic")


def test_further_training_keeps_the_known_classes(job, model, tmp_path):
    rows = labelled_rows("single_label", 90, 2)
    rows += [{"id": "n", "text": "awful " * (2 + i), "label": "awful"} for i in range(20)]
    table = write_table(tmp_path / "more.csv", rows)
    data = [f"--train_dataset_path={table}", f"--initial_checkpoint={job}"]
    further = train_here(tmp_path / "job", *model, *data, *STILL)
    found, before, after = metrics(further), weights(job), weights(further)
    assert found["labels"] == ["awful", *COLOURS]
    assert found["recipe"]["head"] == {"kept": 3, "fitted": 1}
    np.testing.assert_array_equal(after["head/kernel"][:, 1:], before["head/kernel"])
    assert found["eval"]["accuracy"] > 0.9


def test_large_scores_are_learnt_and_come_out_in_their_own_units(model, tmp_path):
    rows = labelled_rows("regression", 200, 0)
    rows = [row | {"label": 600 * row["label"] + i / 100} for i, row in enumerate(rows)]
    table = write_table(tmp_path / "rows.csv", rows)
    job = train_here(tmp_path / "job", *model, f"--train_dataset_path={table}")
    assert max(losses(job)) < 5 and metrics(job)["eval"]["mse"] < 100**2
    scores = [line["score"] for line in kjbert.load(job).predict(["the film is bad", "good film"])]
    assert scores == [pytest.approx(300, abs=150), pytest.approx(900, abs=150)]


def test_folds_score_every_row_once_and_are_kept_over_a_stop(flags, tmp_path, monkeypatch):
    flags, job = [*flags, "--num_folds=2", "--max_steps=30"], tmp_path / "job"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("kjbert.jobs.train.training_log.TrainingLog.open", lambda _: interrupt())
        train_here(job, *flags)
    monkeypatch.setattr("kjbert.jobs.train.folds._run", lambda *_: pytest.fail("A fold ran again."))
    found = metrics(train_here(job, *flags))
    assert found["train"]["examples"] == found["eval"]["examples"] == 150
    assert found["out_of_fold"] and found["baseline"]["accuracy"] > 0.9
    assert found["folds"]["accuracy"]["mean"] == pytest.approx(found["eval"]["accuracy"], abs=0.02)
    wrong = read_csv(job / "mistakes.csv")
    assert len(wrong) == round(150 * (1 - found["eval"]["accuracy"]))
    assert "r8" in [row["id"] for row in wrong]
    with pytest.raises(InputError, match=r"--num_folds=100, but there are only \d+ different"):
        train_here(
            tmp_path / "other", *flags, "--num_folds=100", "--train_dataset_path=" + few(job)
        )


def interrupt():
    raise KeyboardInterrupt


def few(job):
    return str(write_table(job.parent / "few.csv", labelled_rows("single_label", 20, 0)))


def test_a_diverged_run_gives_way_to_the_advised_one(toy, tmp_path):
    with pytest.raises(RunError, match="Lower --learning_rate"):
        train_here(tmp_path, *toy, "--learning_rate=1e30", "--max_steps=5")
    train_here(tmp_path, *toy, "--max_steps=5")
    assert json.loads((tmp_path / "job.json").read_text())["finished"]


def test_a_flag_file_of_the_first_release_stays_classic(tmp_path):
    lines = "--job-dir=j\n--init_checkpoint=m\n--train_data_path=t\n--learning_rate=1e-4\n"
    for version, recipe in ((1, "classic"), (2, None)):
        (tmp_path / "run.flags").write_text(f"# kjbert flags, format {version}\n{lines}")
        assert parse_train([f"--flagfile={tmp_path}/run.flags"]).data.recipe == recipe
