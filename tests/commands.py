"""Toy jobs, run through the real commands.

A process costs several seconds, so a test that needs none of its own uses `run_here`, `said_here`
or `train_here`. In this process, a job that names no number of devices has eight.
"""

import importlib
import io
import json
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.config.settings import ModelSettings
from kjbert.jobs.run import run_job
from kjbert.model.spec import TrainedModel
from kjbert.model.weights import weight_shapes
from kjbert.tasks import SingleLabel
from kjbert.weights.head import draw
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.toys import toy_architecture, toy_vocabulary

ROOT = Path(__file__).resolve().parent.parent
FILLERS = ["the", "is", "was", "film", "red", "green", "blue"]


def write_toy_model(folder):
    """A pretrained model's stand-in, with a head that no task keeps."""
    arch, task = toy_architecture(), SingleLabel(tuple("abcdefg"))
    weights = {name: draw(name, shape, 0.1, 0) for name, shape in weight_shapes(arch, 7).items()}
    write_preset(TrainedModel(arch, weights, task, toy_vocabulary()), folder)
    return folder


def toy_rows(count, seed=0):
    """(text, label) with 3 to 12 words; the label is 1 where the text has "good" and not "bad"."""
    rng = np.random.default_rng(seed)
    rows = []
    for i in range(count):
        words, label = list(rng.choice(FILLERS, 2 + i % 10)), int(rng.integers(2))
        words.insert(rng.integers(len(words)), "good" if label else "bad")
        rows.append((" ".join(words), label))
    return rows


def write_toy_task(folder, train=100, dev=37):
    """In the layout of SST-2."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", toy_rows(train)), ("dev", toy_rows(dev, 1))):
        lines = ["sentence\tlabel", *(f"{text}\t{label}" for text, label in rows)]
        (folder / f"{name}.tsv").write_text("\n".join(lines) + "\n")
    return folder


def toy_flags(folder):
    """Write the toy model and task into `folder`. An epoch has 7 steps, the last one short."""
    return [
        f"--initial_checkpoint={write_toy_model(folder / 'pretrained')}",
        f"--data_dir={write_toy_task(folder / 'task')}",
        "--task_name=sst2",
        "--train_batch_size=16",
        "--learning_rate=5e-3",
        "--num_devices=2",
    ]


def environment(**changes):
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    path = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return {**env, "PYTHONPATH": path, **changes}


def run(command, *flags, status=0, env=None, under=(), **options):
    """Run `python -m kjbert.COMMAND`, check its exit status, and return the finished process."""
    done = subprocess.run(
        [*under, sys.executable, "-m", f"kjbert.{command}", *map(str, flags)],
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=1800,
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def train(job, *flags, **options):
    return run("train", *flags, f"--job-dir={job}", **options)


def run_here(command, *flags, status=0):
    """As `run`, with the command's own messages and exit status, but in this process."""
    main, log = importlib.import_module(f"kjbert.{command}").main, logging.getLogger("kjbert")
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    level, own = log.level, {"handlers": [cli._StderrHandler()], "propagate": False}
    log.setLevel(logging.INFO)
    try:
        with redirect_stdout(out), redirect_stderr(err), mock.patch.multiple(log, **own):
            found = cli._exit_status(main, list(map(str, flags)))
    finally:
        log.setLevel(level)
    done = subprocess.CompletedProcess(
        flags, found, *(s.buffer.getvalue().decode() for s in (out, err))
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def said_here(job, *flags, status=0):
    """What `kjbert train` writes to standard error."""
    return run_here("train", *flags, f"--job-dir={job}", status=status).stderr


def train_here(job, *flags):
    """The same job in this process."""
    run_job(parse_train([*map(str, flags), f"--job-dir={job}"]))
    return job


def metrics(job):
    return json.loads((job / "metrics.json").read_text())


def scores(job):
    """The plain numbers of its validation, as in history.jsonl."""
    found = metrics(job)["eval"]
    return {k: v for k, v in found.items() if k not in ("per_class", "calibration_error")}


def history(job):
    return [json.loads(line) for line in (job / "history.jsonl").read_text().splitlines()]


def losses(job):
    return [line["loss"] for line in history(job) if "loss" in line]


def validations(job):
    return {line["step"]: line["eval"] for line in history(job) if "eval" in line}


def weights(job):
    return open_source(ModelSettings(str(job))).load(None, 0)
