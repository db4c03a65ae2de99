"""`kjbert train`, as a user runs it."""

import os
import pty
import re
import shutil
import subprocess
import sys
import termios

import jax
import numpy as np
import pytest

from kjbert.errors import RunError
from kjbert.kernels import choice
from kjbert.runtime.keras_import import import_keras_nlp
from tests.commands import (
    environment,
    history,
    losses,
    metrics,
    run,
    said_here,
    toy_rows,
    train,
    train_here,
    weights,
)
from tests.steps import assert_close
from tests.toys import toy_architecture, toy_vocabulary


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    job = tmp_path_factory.mktemp("finished")
    return job, train(job, *toy, "--num_train_epochs=8", "--log_device_placement")


def test_a_job_learns_and_says_what_it_did(finished):
    job, done = finished
    result, lines = metrics(job), [line for line in history(job) if "loss" in line]
    assert result["eval"]["accuracy"] == 1.0 > 0.7 > result["majority"]["accuracy"]
    assert (result["labels"], result["eval"]["examples"]) == (["0", "1"], 37)
    assert (result["train"]["examples"], result["train"]["steps"]) == (100, 56)
    assert [line["step"] for line in lines] == list(range(1, 57))
    tokens = sum(len(text.split()) + 2 for text, _ in toy_rows(100))
    assert sum(line["tokens"] for line in lines) == 8 * tokens
    time = result["time"]
    phases = [
        value for name, value in time.items() if name not in ("total", "background", "core_use")
    ]
    assert sum(phases) == pytest.approx(time["total"], abs=0.01)
    assert "2 XLA host devices" in done.stderr.splitlines()[0]
    form = choice.choose_instruction_set("native")
    precision = choice.choose_precision("auto", form, toy_architecture())
    start = done.stderr.partition("Step ")[0]
    assert f"Kernels: native, for {form.name}. Precision: {precision}." in start
    assert (result["train"]["kernels"], result["train"]["precision"]) == ("native", precision)
    assert result["cores"]["devices"] == 2
    assert re.search(r"Device 1: [789] examples .* shares the one copy", done.stderr)
    assert "accuracy 1.0000 (majority class: 0." in done.stderr
    assert "\r" not in done.stderr and not done.stdout


def test_stock_keras_nlp_loads_the_model_and_gives_the_jobs_loss(finished, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    job, _ = finished
    classifier = import_keras_nlp().models.BertTextClassifier.from_preset(str(job / "model"))
    rows, tokens = toy_rows(37, 1), toy_vocabulary().tokens
    ids = np.zeros((37, 16), np.int32)
    for row, (text, _) in zip(ids, rows, strict=True):
        words = ["[CLS]", *text.split(), "[SEP]"]
        row[: len(words)] = [tokens.index(word) for word in words]
    inputs = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": (ids > 0).astype(np.int32)}
    logits = np.asarray(jax.jit(lambda inputs: classifier(inputs))(inputs), float)
    loss = np.logaddexp(*logits.T) - logits[np.arange(37), [label for _, label in rows]]
    assert loss.mean() == pytest.approx(metrics(job)["eval"]["loss"], abs=1e-6)


def test_run_flags_repeats_the_run_and_a_terminal_gets_a_bar(finished, tmp_path):
    job, _ = finished
    reader, writer = pty.openpty()
    command = ["-m", "kjbert.train", f"--flagfile={job}/run.flags", f"--job-dir={tmp_path}"]
    termios.tcsetwinsize(writer, (24, 100))
    with subprocess.Popen([sys.executable, *command], stderr=writer, env=environment()) as process:
        os.close(writer)
        shown = b""
        try:
            while chunk := os.read(reader, 4096):
                shown += chunk
        except OSError:  # Linux's way of ending a terminal's output
            os.close(reader)
    assert process.returncode == 0
    assert b"56/56 |" in shown and b"tokens/s" in shown and b"Step 7/" not in shown
    assert_close(weights(tmp_path), weights(job), atol=0)


def test_another_run_is_replaced_only_with_overwrite(finished, toy, tmp_path):
    job = shutil.copytree(finished[0], tmp_path / "job")
    (job / "notes.txt").write_text("mine")
    assert "--overwrite" in said_here(job, *toy, "--max_steps=2", status=2)
    said_here(job, *toy, "--overwrite", "--best_metric=pearson", status=2)
    assert metrics(job) == metrics(finished[0])
    train_here(job, *toy, "--max_steps=2", "--overwrite")
    assert len(losses(job)) == metrics(job)["train"]["steps"] == 2
    assert [path.name for path in job.glob("checkpoints/step-*")] == ["step-00000002.safetensors"]
    assert (job / "notes.txt").read_text() == "mine"


def test_a_loss_that_is_not_finite_stops_the_run(toy, tmp_path):
    said = train(tmp_path, *toy, "--learning_rate=1e30", status=1).stderr
    assert "not finite" in said and "--learning_rate" in said
    assert not (tmp_path / "model").exists()


def test_a_loss_that_is_not_finite_stops_fit_too(toy, tmp_path):
    with pytest.raises(RunError, match="not finite"):
        train_here(tmp_path, *toy, "--learning_rate=1e30", "--use_keras_compile_fit")


@pytest.fixture(scope="module")
def exact(toy, tmp_path_factory):
    flags = [*toy, "--dropout_rate=0", "--max_steps=10"]
    flags += ["--precision=float32", "--gradients=exact"]
    return train_here(tmp_path_factory.mktemp("exact"), *flags), flags


@pytest.mark.parametrize(
    ("more", "devices", "kernels", "precision", "rounding"),
    [
        ("--nopack --nooverlap_eval", 1, "XLA's, on the stock backbone", "float32", 1e-5),
        ("--kernels=xla --precision=auto", 2, "XLA's", "float32", 1e-5),
        ("--precision=int8", 2, "native", "int8", 2e-2),
        ("--precision=int16", 3, "native", "int16", 1e-3),
        ("--precision=bfloat16", 2, "native", "bfloat16", 5e-3),
    ],
)
def test_each_path_equals_the_default_one_and_says_what_runs(
    exact, tmp_path, caplog, monkeypatch, more, devices, kernels, precision, rounding
):
    (default, flags), programs, real = exact, [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: programs.append(self.as_text()) or real(self)
    )
    caplog.set_level("INFO", "kjbert")
    train_here(tmp_path, *flags, *more.split(), f"--num_devices={devices}")
    gap, result = np.abs(np.subtract(losses(tmp_path), losses(default))).max(), metrics(tmp_path)
    assert gap < rounding and (precision == "float32" or gap > 0)
    assert result["eval"]["loss"] == pytest.approx(metrics(default)["eval"]["loss"], abs=rounding)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(default))

    (step,), native = programs, kernels == "native"
    assert f"num_partitions = {devices} " in step
    assert ("kjbert." in step) == native
    assert f"{devices} XLA host device" in caplog.messages[0]
    assert re.search(rf"Kernels: {kernels}(, for \w+)?\. Precision: {precision}\.", caplog.text)
    assert result["cores"]["devices"] == devices
    assert result["train"]["kernels"] == ("native" if native else "xla")
    assert result["train"]["precision"] == precision


def test_the_quickstart_learns(tmp_path):
    as_for_users = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    run("train", "--flagfile=quickstart.flags", cwd=tmp_path, env=as_for_users)
    assert metrics(tmp_path / "runs/quickstart")["eval"]["accuracy"] > 0.8
