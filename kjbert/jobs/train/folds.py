"""`--num_folds`: scores every training row by a model that did not train on it."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.jobs.files.directory import FOLDS
from kjbert.jobs.quality.baseline import Baseline, baseline_outcomes
from kjbert.jobs.train import fitting
from kjbert.jobs.train.inputs import Job, fold_of_rows
from kjbert.model.spec import Weights
from kjbert.reports.summary import describe_scores
from kjbert.storage import array_file
from kjbert.training.hooks.hook import Process

log = logging.getLogger(__name__)


class Folds(NamedTuple):
    """The results of cross-validation, with outcomes in the order of the training rows."""

    summary: dict[str, dict[str, float]]  # by metric, the mean and std over the folds
    outcomes: np.ndarray  # of all rows
    baseline: Baseline | None


def cross_validate(job: Job, process: Process, weights: Weights) -> Folds:
    """Train and score a model for each fold. Each is stored, so a resume skips finished ones."""
    assert job.data.train is not None
    count, seed = job.settings.validation.num_folds or 0, job.settings.training.seed
    task, labels, fold = job.data.task, job.data.train.truth, fold_of_rows(job.data, count, seed)
    labels, parts, scores = labels[: len(fold)], [], []
    for number in range(fold.max() + 1):
        name = f"{FOLDS}/fold-{number + 1}.safetensors"
        try:
            arrays = array_file.read(job.directory, name).arrays
        except array_file.DamagedError:
            arrays = _run(_fold_job(job, fold == number), process, weights)
            array_file.write(job.directory, name, arrays, {})
        parts.append(arrays)
        scores.append(task.score(arrays["model"], labels[fold == number]))
        log.info("Fold %d of %d: %s", number + 1, fold.max() + 1, describe_scores(task, scores[-1]))
    columns = {name: np.array([each[name] for each in scores]) for name in task.metric_names}
    summary = {
        n: {"mean": float(c.mean()), "std": float(c.std(ddof=1))} for n, c in columns.items()
    }
    order = np.argsort(np.argsort(fold, kind="stable"))
    whole = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    baseline = None
    if "rows" in whole:
        baseline = Baseline(whole["baseline"][order], int(whole["rows"].min()))
    return Folds(summary, whole["model"][order], baseline)


def _fold_job(job: Job, is_held_out: np.ndarray) -> Job:
    """Return one fold's job. It validates only at its end, so that no choice flatters its score."""
    assert job.data.train is not None
    is_held_out = np.pad(is_held_out, (0, job.data.replayed))
    rows = {"train": np.flatnonzero(~is_held_out), "eval": np.flatnonzero(is_held_out)}
    train, scored = map(job.data.train.take, rows.values())
    data = replace(job.data, train=train, evals={"eval": replace(scored, weights=None)})
    if "train" in data.rows:
        data = replace(data, rows=data.rows | {k: data.rows["train"].take(rows[k]) for k in rows})
    validation = ValidationSettings(job.settings.validation.eval_batch_size, num_eval_per_epoch=0)
    return replace(job, data=data, settings=replace(job.settings, validation=validation))


def _run(job: Job, process: Process, weights: Weights) -> dict[str, np.ndarray]:
    trainer = fitting.start(job, process, weights, None)
    trainer.run(fitting.loop_of(job), [trainer.validation])
    arrays = {"model": fitting.finish(job, trainer).outcomes["eval"]}
    with process.clock.phase("verdict"):
        baseline = baseline_outcomes(job.data, job.architecture, trainer.history.tokens)
    if baseline:
        arrays |= {"baseline": baseline.outcomes, "rows": np.array([baseline.trained_on])}
    return arrays
