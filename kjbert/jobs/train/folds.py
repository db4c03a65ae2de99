"""`--num_folds`: scores every training row by a model that did not train on it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.jobs.files.directory import FOLDS
from kjbert.jobs.quality.baseline import Baseline, baseline_outcomes
from kjbert.jobs.train import fitting
from kjbert.jobs.train.inputs import Job, fold_of_rows
from kjbert.model.spec import Weights
from kjbert.reports.summary import describe_scores
from kjbert.runtime.background import background
from kjbert.storage import array_file
from kjbert.training.hooks.hook import Process

log = logging.getLogger(__name__)


class Folds(NamedTuple):
    """The results of cross-validation, with outcomes in the order of the training rows."""

    summary: dict[str, dict[str, float]]  # by metric, the mean and std over the folds
    outcomes: np.ndarray  # of all rows
    baseline: Baseline | None


def cross_validate(job: Job, process: Process, weights: Weights) -> Callable[[], Folds]:
    """Train this rank's folds. Return a function for rank 0, which waits for all and scores them.

    Rank 0 stores each fold as it arrives, so a resume skips finished ones. Its turn comes last,
    since it goes on to train the job's own model.
    """
    group, count = process.group, job.settings.validation.num_folds or 0
    fold, parts = fold_of_rows(job.data, count, job.settings.training.seed), {}
    names = [f"{FOLDS}/fold-{number + 1}.safetensors" for number in range(fold.max() + 1)]

    def take_in(number: int, arrays: dict[str, np.ndarray]) -> None:
        parts[number] = arrays
        scores = describe_scores(job.data.task, _scores(job, fold, number, arrays))
        log.info("Fold %d of %d: %s", number + 1, len(names), scores)

    def store(number: int, arrays: dict[str, np.ndarray]) -> None:
        array_file.write(job.directory, names[number], arrays, {})
        take_in(number, arrays)

    def receive(rank: int) -> None:
        for number in missing[rank - 1 :: group.size]:
            store(number, group.receive(rank))

    def await_all() -> Folds:
        for each in receiving:
            each.result()
        return _combine(job, fold, [parts[number] for number in range(len(names))])

    for number, name in enumerate(names if group.leads else ()):
        with suppress(array_file.DamagedError):
            take_in(number, array_file.read(job.directory, name).arrays)
    missing = group.from_leader([number for number in range(len(names)) if number not in parts])
    receiving = [background(partial(receive, r)) for r in range(1, group.size) if group.leads]
    for number in missing[(group.rank - 1) % group.size :: group.size]:
        arrays = _run(_fold_job(job, fold == number), process.alone(), weights)
        if group.leads:
            store(number, arrays)
        else:
            group.send(0, arrays)
    return await_all


def _scores(job: Job, fold: np.ndarray, number: int, arrays: dict[str, np.ndarray]) -> Any:
    assert job.data.train is not None
    return job.data.task.score(arrays["model"], job.data.train.truth[: len(fold)][fold == number])


def _combine(job: Job, fold: np.ndarray, parts: list[dict[str, np.ndarray]]) -> Folds:
    task, scores = job.data.task, [_scores(job, fold, *each) for each in enumerate(parts)]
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
