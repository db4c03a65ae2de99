"""`--num_folds`: scores every training row by a model that did not train on it.

Under --recipe=auto those scores also calibrate the job's model, and decide whether fine-tuning
beats the head that was fitted on the frozen encoder. A fold's reported outcomes follow what the
*other* folds would have decided, so that no row's score rests on a choice that it took part in.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kjbert.config.settings import ValidationSettings
from kjbert.jobs.files.directory import FOLDS
from kjbert.jobs.quality.baseline import Baseline, baseline_outcomes
from kjbert.jobs.train import fitting
from kjbert.jobs.train.familiar_rows import familiarity_of, vectors_of, wants_familiarity
from kjbert.jobs.train.inputs import Job, fold_of_rows
from kjbert.model.spec import Weights
from kjbert.reports.summary import describe_scores
from kjbert.runtime.background import background
from kjbert.storage import array_file
from kjbert.tasks.task import gain
from kjbert.training.hooks.hook import Process

if TYPE_CHECKING:  # it imports SciPy, which is slow
    from kjbert.training.linear.calibration import Calibration

log = logging.getLogger(__name__)

_CANDIDATES = ("fine_tuned", "frozen")  # A tie goes to the first.
_CLEAR_LEAD = 0.01  # Within this of the leading metric, the loss decides: it is less noisy.


class Decision(NamedTuple):
    """What some rows' out-of-fold logits say of the job's model."""

    model: str  # the better of `_CANDIDATES`
    calibration: "Calibration"  # of that model
    scores: dict[str, float]  # each candidate's leading metric


class Folds(NamedTuple):
    """The results of cross-validation, with outcomes in the order of the training rows."""

    summary: dict[str, dict[str, float]]  # by metric, the mean and std over the folds
    outcomes: np.ndarray  # of all rows
    baseline: Baseline | None
    decision: Decision | None  # by all rows
    similarities: np.ndarray | None  # of each row to the training rows of its fold's model


def cross_validate(job: Job, process: Process, weights: Weights) -> Callable[[], Folds]:
    """Train this rank's folds. Return a function for rank 0, which waits for all and scores them.

    Rank 0 stores each fold as it arrives, so a resume skips finished ones. Its turn comes last,
    since it goes on to train the job's own model.
    """
    group, count = process.group, job.settings.validation.num_folds or 0
    fold, parts = fold_of_rows(job.data, count, job.settings.training.seed), {}
    names = [f"{FOLDS}/fold-{number + 1}.safetensors" for number in range(fold.max() + 1)]
    assert job.data.train is not None
    task, labels = job.data.task, job.data.train.truth[: len(fold)]

    def take_in(number: int, arrays: dict[str, np.ndarray]) -> None:
        parts[number] = arrays
        scores = describe_scores(task, task.score(arrays["model"], labels[fold == number]))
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
        return _combine(job, fold, labels, [parts[number] for number in range(len(names))])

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


def _combine(
    job: Job, fold: np.ndarray, labels: np.ndarray, parts: list[dict[str, np.ndarray]]
) -> Folds:
    task, order = job.data.task, np.argsort(np.argsort(fold, kind="stable"))
    whole = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    baseline_rows = whole.pop("rows", None)
    whole = {key: array[order] for key, array in whole.items()}
    outcomes, decision, masks = whole["model"], None, [fold == n for n in range(len(parts))]
    if _CANDIDATES[0] in whole:
        decision = _decide(job, labels, whole, fold >= 0)
        for mask in masks:
            others = _decide(job, labels, whole, ~mask)
            outcomes[mask] = others.calibration.outcomes(labels[mask], whole[others.model][mask])
    scores = [task.score(outcomes[mask], labels[mask]) for mask in masks]
    columns = {name: np.array([each[name] for each in scores]) for name in task.metric_names}
    summary = {
        n: {"mean": float(c.mean()), "std": float(c.std(ddof=1))} for n, c in columns.items()
    }
    baseline = None
    if baseline_rows is not None:
        baseline = Baseline(whole["baseline"], int(baseline_rows.min()))
    return Folds(summary, outcomes, baseline, decision, whole.get("similarities"))


def _decide(
    job: Job, labels: np.ndarray, logits: dict[str, np.ndarray], rows: np.ndarray
) -> Decision:
    """Calibrate each candidate on the mask `rows`, and take the one that scores better there."""
    from kjbert.training.linear.calibration import calibrate

    task = job.data.task.linear_task
    assert task is not None
    name, usable = task.headline[0], rows
    if task.labels and not task.several_labels:
        # A class's only row meets a model that never saw the class, unlike any later text.
        usable = rows & (task.label_counts(labels)[labels] > 1)
    fits = {key: calibrate(task, labels[usable], logits[key][usable]) for key in _CANDIDATES}
    outcomes = {key: fit.outcomes(labels[rows], logits[key][rows]) for key, fit in fits.items()}
    scores = {key: task.score(each, labels[rows]) for key, each in outcomes.items()}
    leading = {key: each[name] for key, each in scores.items()}
    deciding = name if np.ptp([*leading.values()]) > _CLEAR_LEAD else "loss"
    best = max(scores, key=lambda key: gain(deciding, 0, scores[key][deciding]))
    return Decision(best, fits[best], leading)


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
    fitted, data = fitting.finish(job, trainer), job.data
    arrays, scored = {"model": fitted.outcomes["eval"]}, data.evals["eval"]
    with process.clock.phase("verdict"):
        # Replayed rows are in no fold, so the folds could not speak for the old classes.
        if job.calibrates and data.tuning is None and not data.replayed:
            arrays["fine_tuned"] = fitting.logits_of(job, fitted, "eval")(np.arange(len(scored)))
            frozen = job.predictor(job.model(weights | trainer.initial_head))
            arrays["frozen"] = frozen.logits(scored)
            if wants_familiarity(job):
                predictor = job.fast_predictor(job.model(fitted.weights))
                familiarity = familiarity_of(job, predictor, trainer.state.step)
                arrays["similarities"] = familiarity.similarities(vectors_of(predictor, scored))
        baseline = baseline_outcomes(data, job.architecture, trainer.history.tokens)
    if baseline:
        arrays |= {"baseline": baseline.outcomes, "rows": np.array([baseline.trained_on])}
    return arrays
