"""Which model each mode takes, what it writes, and what it refuses."""

import json
import shutil

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.weights.source import open_source
from tests.commands import (
    losses,
    metrics,
    said_here,
    scores,
    toy_rows,
    train,
    train_here,
    weights,
)
from tests.jobs.outputs import contents, needs_tensorflow, predictions, train_after
from tests.weights import tensorflow_side
from tests.weights.reference import random_batch, reference_logits

TEST_ROWS = toy_rows(21, 2)


@pytest.fixture(scope="module")
def flags(toy, tmp_path_factory):
    """The toy's flags, with a test set beside its other files."""
    task = tmp_path_factory.mktemp("modes") / "task"
    shutil.copytree(toy[1].removeprefix("--data_dir="), task)
    lines = [f"{i}\t{text}\n" for i, (text, _) in enumerate(TEST_ROWS)]
    (task / "test.tsv").write_text("index\tsentence\n" + "".join(lines))
    return [*toy, f"--data_dir={task}", "--num_train_epochs=8"]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    job = tmp_path_factory.mktemp("finished")
    train(job, *flags, "--do_train", "--do_eval", "--do_predict")
    return job


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


def test_googles_three_stages_in_separate_calls(flags, finished, tmp_path):
    flags = [*flags, f"--output_dir={tmp_path}"]
    train_here(tmp_path, *flags, "--do_train=true")
    assert "eval" not in metrics(tmp_path)
    assert not (tmp_path / "eval_results.txt").exists()
    later = shutil.copytree(tmp_path, tmp_path.with_name("later"))
    model = contents(tmp_path / "model")

    assert "the job's own model" in said_here(tmp_path, *flags, "--do_eval=true")
    train_here(tmp_path, *flags, "--do_predict=true")
    assert "finished already" in said_here(later, *flags[:-1], "--do_train", "--do_eval")
    for job in (tmp_path, later):
        assert scores(job) == pytest.approx(scores(finished), abs=1e-6)
        assert "global_step = 56" in (job / "eval_results.txt").read_text()
        assert losses(job) == losses(finished)
        assert contents(job / "model") == model
    np.testing.assert_array_equal(predictions(tmp_path), predictions(finished))
    assert predictions(finished).argmax(1).tolist() == [label for _, label in TEST_ROWS]
    np.testing.assert_allclose(predictions(finished).sum(1), 1, atol=1e-6)


def test_a_finished_jobs_results_are_replaced_only_on_request(job, finished, tmp_path):
    other = tmp_path / "other.tsv"
    other.write_text("sentence\tlabel\n" + "".join(f"{t}\t{1 - y}\n" for t, y in TEST_ROWS))
    files, scoring = contents(job), ["--mode=eval", f"--eval_dataset_path={other}"]
    assert "--overwrite" in said_here(job, *scoring, status=2)
    assert "Validation (37 examples)" in said_here(job, "--mode=eval")  # the job's own data
    fewer = tmp_path / "fewer.tsv"
    fewer.write_text("index\tsentence\n0\tgood\n")
    predicting = ["--mode=predict", f"--test_dataset_path={fewer}"]
    assert "predictions for other rows" in said_here(job, *predicting, status=2)
    assert contents(job) == files
    assert len(predictions(train_here(job, *predicting, "--overwrite")).reshape(-1, 2)) == 1

    train_here(job, *scoring, "--overwrite")
    train_here(job, *scoring)  # the same again loses nothing
    found, before = metrics(job), metrics(finished)
    assert (found["eval"]["examples"], found["eval"]["accuracy"]) == (21, 0)
    assert (found["scored_on"], found["train"]) == (str(other), before["train"])
    assert "--overwrite" in said_here(job, "--mode=eval", status=2)
    train_here(job, "--mode=eval", "--overwrite")
    assert "scored_on" not in metrics(job)
    assert scores(job) == pytest.approx(scores(finished), abs=1e-6)
    for name in ("run.flags", "history.jsonl"):
        assert (job / name).read_bytes() == (finished / name).read_bytes()


def test_a_job_that_lost_its_scores_and_checkpoints_keeps_its_model(flags, job, finished):
    shutil.rmtree(job / "checkpoints")
    (job / "metrics.json").unlink()
    said = said_here(job, *flags)
    assert "finished already" in said and "Step " not in said
    assert scores(job) == pytest.approx(scores(finished), abs=1e-6)


def test_a_model_from_elsewhere_replaces_no_results(flags, finished, job, tmp_path):
    out = tmp_path / "out"
    train_here(out, *flags, "--mode=eval", f"--initial_checkpoint={finished}/model")
    assert scores(out) == pytest.approx(scores(finished), abs=1e-6)
    assert not (out / "model").exists()
    before = contents(out)
    other = [*flags, "--mode=predict", f"--initial_checkpoint={job}"]
    assert "--overwrite" in said_here(out, *other, status=2)
    assert contents(out) == before
    train_here(out, *other, "--overwrite")
    assert sorted(contents(out)) == ["run.flags", "test_results.tsv"]


def test_refusals_change_nothing(flags, finished, job, tmp_path):
    pretrained, before = flags[0], contents(job)
    for wrong, message in (
        (["--mode=export_only", pretrained], "holds another model"),
        (["--mode=export_only", f"--model_export_path={job}/checkpoints/x"], "overlaps"),
        (["--mode=export_only", f"--model_export_path={tmp_path}"], "holds the job directory"),
    ):
        assert message in said_here(job, *wrong, status=2)
    assert contents(job) == before

    record = json.loads((job / "job.json").read_text())
    (job / "job.json").write_text(json.dumps({**record, "finished": False}))
    assert "has not finished" in said_here(job, "--mode=eval", status=2)
    absent = tmp_path / "absent"
    assert "nothing to export" in said_here(absent, "--mode=export_only", status=2)
    assert "holds no model" in said_here(absent, "--mode=predict", status=2)
    assert not absent.exists()


def test_an_untrained_head_is_exported_with_a_warning_and_never_scored(flags, job):
    (job / "notes.txt").write_text("mine")
    said = said_here(
        job, *flags, "--mode=export_only", "--task_name=", "--data_dir=", "--overwrite"
    )
    assert "Exporting the given model" in said
    assert sorted(path.name for path in job.iterdir()) == ["model", "notes.txt", "run.flags"]

    record = json.loads((job / "model/kjbert.json").read_text())
    record["task"]["trained"] = False
    (job / "model/kjbert.json").write_text(json.dumps(record))
    fresh = job.with_name("fresh")
    said = said_here(fresh, "--mode=export_only", f"--initial_checkpoint={job}", "--task_name=rte")
    assert "not trained" in said
    assert weights(fresh)["head/bias"].shape == (2,)
    assert "no trained head" in said_here(fresh, *flags[1:], "--mode=eval", status=2)


@needs_tensorflow
def test_exports_give_the_jobs_logits(job, finished, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    serving = tmp_path / "serving" / "1"
    export = ["--mode=export_only", f"--model_export_path={serving}"]
    said = said_here(job, *export, "--export_formats=onnx,huggingface")
    assert "Exporting the job's own model" in said
    assert metrics(job) == metrics(finished)
    trained, arch = weights(finished), open_source(ModelSettings(str(job))).architecture
    np.testing.assert_equal(weights(job), trained)
    np.testing.assert_equal(weights(job / "export/huggingface"), trained)
    assert json.loads((serving / "kjbert.json").read_text())["labels"] == metrics(job)["labels"]

    batches = [random_batch(arch, *shape) for shape in ((1, 5), (3, 77))]
    models = [(str(serving), [[array.tolist() for array in batch] for batch in batches])]
    (answer,) = tensorflow_side.ask(tensorflow_side.serve, models=models)
    session = onnxruntime.InferenceSession(str(job / "export/onnx/model.onnx"))
    for batch, from_tensorflow in zip(batches, answer["logits"], strict=True):
        names = ("input_ids", "attention_mask", "token_type_ids")
        feed = {name: array.astype(np.int64) for name, array in zip(names, batch, strict=True)}
        for logits in (from_tensorflow, session.run(["logits"], feed)[0]):
            np.testing.assert_allclose(logits, reference_logits(arch, trained, *batch), atol=1e-5)

    train_here(job, *export)  # the same model may go there again
    (serving / "weights.xxh128").unlink()
    assert "holds another model" in said_here(job, *export, status=2)


@pytest.mark.parametrize(
    ("package", "flag"),
    [("onnx", "--export_formats=onnx"), ("tensorflow", "--model_export_path=serving")],
)
def test_a_missing_extra_is_reported_before_training(flags, tmp_path, package, flag):
    hide = f"import sys; sys.modules['{package}'] = None"
    done = train_after(hide, tmp_path / "job", *flags, flag, status=2, cwd=tmp_path)
    assert f'pip install ".[{package}]"' in done.stderr
    assert not list(tmp_path.iterdir())
