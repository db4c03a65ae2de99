"""A later kjbert, with other defaults, fields and orders, still knows the stored jobs."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import kjbert
from kjbert.config.defaults import DECIDING, FIRST_DEFAULTS, current_defaults
from kjbert.config.parse import parse_train
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.examples import JobData
from kjbert.jobs.files.directory import JobDirectory
from kjbert.jobs.files.record import JobRecord
from kjbert.jobs.train.inputs import _kept_values
from kjbert.model.spec import Architecture
from kjbert.tasks import Regression
from tests.commands import metrics, run, run_here, train
from tests.release.test_v1 import V1, assert_same_outcome, expected
from tests.toys import random_weights, toy_architecture

# Never change a value. A new flag gets the value that does what kjbert did before it existed.
# fmt: off
RELEASED_DEFAULTS = {
    "do_lower_case": "", "task_name": "", "tfds_name": "", "max_seq_length": "",
    "text_columns": "", "label_column": "", "id_column": "", "problem_type": "",
    "label_separator": "", "validation_fraction": "0.1", "class_weights": "", "truncation": "",
    "skip_bad_rows": "false", "encoding": "", "sheet": "", "recipe": "classic", "pooling": "",
    "num_folds": "", "old_classes": "drop", "offset_unit": "",
    "num_train_epochs": "3.0", "max_steps": "", "train_batch_size": "32", "learning_rate": "5e-05",
    "end_lr": "0.0", "warmup_proportion": "0.1", "optimizer": "adamw", "weight_decay": "0.01",
    "max_grad_norm": "1.0", "dropout_rate": "", "freeze_layers": "0.0", "frozen_cache_gb": "2.0",
    "seed": "0", "pack": "true", "precision": "float32", "gradients": "exact",
    "scale_loss": "false", "kernels": "auto",
    "use_keras_compile_fit": "false", "steps_per_loop": "200", "log_device_placement": "false",
    "eval_batch_size": "32", "predict_batch_size": "", "overlap_eval": "",
    "num_eval_per_epoch": "1", "best_metric": "", "early_stopping_patience": "0",
    "save_checkpoints_steps": "1000", "keep_checkpoints": "2", "export_formats": "auto",
}
# fmt: on

# As sitecustomize.py, it reaches a sweep's trials too.
UPGRADE = """
from kjbert.config.settings import TrainingSettings as T
names = list(T.__dataclass_fields__)
values = dict(zip(names, T.__init__.__defaults__), warmup_proportion=0.5)
T.__init__.__defaults__ = tuple(values.values())
"""


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """The environment of a kjbert with another default, in a copy of v1/."""
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    (tmp_path / "sitecustomize.py").write_text(UPGRADE)
    return {"PYTHONPATH": f"{tmp_path}:{V1.parents[2]}"}


def recorded(job):
    return json.loads(Path(job, "job.json").read_text())


def without(flags, name):
    return [flag for flag in flags if not flag.startswith(f"--{name}=")]


def test_the_first_defaults_never_change():
    assert FIRST_DEFAULTS == RELEASED_DEFAULTS, "declare the old value as the flag's first_default"
    assert current_defaults()["seed"] == "0"  # a sweep chooses its seeds before it is opened


def test_which_flags_decide_the_result():
    free = {"frozen_cache_gb", "use_keras_compile_fit", "steps_per_loop", "log_steps", "kernels"}
    free |= {"old_classes"}  # it counts by the data that it leads to
    training = {name for name, flag in TRAIN_FLAGS.items() if flag.topic == "training"}
    validation = {"num_eval_per_epoch", "best_metric", "early_stopping_patience", "num_folds"}
    assert set(DECIDING) == training - free | validation


def test_fingerprints_ignore_new_fields_and_the_order_of_weights():
    arch, data = toy_architecture(), JobData(Regression())
    weights, settings = random_weights(arch, 1), parse_train(command("finished"))
    later = dataclasses.make_dataclass(
        "Later", [("new", int, 1)], bases=(Architecture,), frozen=True
    )
    backwards = dict(reversed(weights.items()))
    record = JobRecord.of(settings, later(**dataclasses.asdict(arch)), backwards, data)
    assert record == JobRecord.of(settings, arch, weights, data)


def command(name):
    return [*expected(name)["flags"], f"--job-dir={name}"]


@pytest.mark.parametrize(
    ("name", "more", "rate"),
    [
        ("frozen", [], "0.001"),
        ("finished", [], "0.001"),
        ("frozen", ["--learning_rate=5e-5"], None),
        ("frozen", ["--overwrite"], None),
        ("finished", ["--overwrite"], None),
    ],
)
def test_a_value_that_was_given_is_kept_unless_the_run_is_replaced(name, more, rate):
    asked = parse_train([*without(command(name), "learning_rate"), *more])
    assert _kept_values(asked, JobDirectory(V1 / name).record()).get("learning_rate") == rate


def test_the_api_resumes_with_the_recorded_flags(upgraded, caplog):
    caplog.set_level("INFO", "kjbert")
    kjbert.fine_tune(
        job_dir="nadam", initial_checkpoint="pretrained", data_dir="task", task_name="sst2"
    )
    assert "--optimizer=nadam" in caplog.text
    assert_same_outcome(Path("nadam"), expected("nadam"))


def test_overwrite_resumes_the_old_command_and_replaces_with_new_defaults(upgraded):
    then = expected("nadam")
    said = train("nadam", *then["flags"], "--overwrite", env=upgraded).stderr
    assert "Resuming" in said and "--warmup_proportion=0.1" in said
    assert_same_outcome(Path("nadam"), then)
    assert recorded("nadam")["defaults"]["warmup_proportion"] == "0.1"

    rows = Path("task/train.tsv")
    rows.write_text(rows.read_text().replace("\t1\n", "\t0\n", 1))
    said = train("frozen", *expected("frozen")["flags"], "--overwrite", env=upgraded).stderr
    assert "Resuming" not in said and metrics(Path("frozen"))["train"]["steps"] == 14
    record = recorded("frozen")
    assert record["flags"]["warmup_proportion"] == record["defaults"]["warmup_proportion"] == "0.5"


def test_a_sweep_keeps_the_defaults_that_it_began_with(upgraded):
    flags = expected("sweep")["flags"]
    said = run("sweep", *flags, "--job-dir=sweep", "--dry_run", env=upgraded).stderr
    assert "2 finished, 2 to run" in said and "--warmup_proportion=0.1" in said

    flags = [*without(flags, "sweep"), "--num_seeds=1", "--job-dir=new"]
    run("sweep", *flags, env=upgraded)
    (trial,) = Path("new/trials").iterdir()
    assert recorded(trial)["flags"]["warmup_proportion"] == "0.5"
    said = run_here("sweep", *flags, "--dry_run").stderr
    assert "1 finished, 0 to run" in said and "--warmup_proportion=0.5" in said
