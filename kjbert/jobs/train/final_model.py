"""Turns the trained weights into the model that a job exports.

That is the better of the fine-tuned and the frozen model, with true probabilities and its
`Familiarity`. All of this rests on rows that the model was not trained on, and never on rows whose
reported score it could flatter.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kjbert.data.holdout import FEWEST_CALIBRATION_ROWS
from kjbert.jobs.train import fitting
from kjbert.jobs.train.familiar_rows import familiarity_of, wants_familiarity, with_unseen_rows
from kjbert.jobs.train.folds import Folds
from kjbert.jobs.train.inputs import Job
from kjbert.model.spec import TrainedModel

if TYPE_CHECKING:
    from kjbert.training.linear.calibration import Calibration
    from kjbert.training.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_LOGITS = 1 << 22  # from which a temperature is fitted


class FinalModel(NamedTuple):
    """The model to export, with its validation results."""

    model: TrainedModel
    outcomes: dict[str, np.ndarray]  # by validation set; at least the first one's, if there is one
    scores: dict[str, dict[str, float]]
    recipe: dict[str, Any]  # what was decided, for `recipe` in metrics.json


def final_model(job: Job, trainer: "Trainer", folds: Folds | None) -> FinalModel:
    """End the training, and return the model to export."""
    fitted, recipe = fitting.finish(job, trainer), dict[str, Any]()
    decision = folds.decision if folds else None
    scale: float | None
    if decision:
        recipe["kept"] = {"model": decision.model, **decision.scores}
        if decision.model == "frozen":
            weights = fitting.frozen_model(job, trainer)
            fitted = fitted._replace(weights=weights, logits={})
        fitted, scale = _calibrated(job, fitted, decision.calibration), decision.calibration.scale
    else:
        fitted, scale = _with_temperature(job, fitted)
    if scale and fitted.task.labels and not fitted.task.several_labels:
        recipe["temperature"] = round(1 / scale, 4)

    model = replace(job.model(fitted.weights), task=fitted.task)
    if wants_familiarity(job):
        predictor = job.fast_predictor(model)
        familiarity = familiarity_of(job, predictor, trainer.state.step)
        if not (folds and decision):
            familiarity = with_unseen_rows(familiarity, job, predictor)
        elif decision.model != "frozen" and folds.similarities is not None:
            count = job.settings.validation.num_folds or 0
            familiarity = familiarity.with_levels(folds.similarities, count)
        model = replace(model, familiarity=familiarity)
    return FinalModel(model, fitted.outcomes, fitted.scores, recipe)


def _with_temperature(
    job: Job, fitted: fitting.FittedModel
) -> tuple[fitting.FittedModel, float | None]:
    """Calibrate a single-label model without folds. Return it, and any scale of its logits.

    A validation file of the user's chooses nothing, unless flags have it choose the model anyway.
    """
    from kjbert.training.linear.calibration import calibrate  # SciPy is slow to import

    data, task = job.data, job.data.task.linear_task
    may_use_validation = data.holds_out or not job.settings.leaves_selection_open
    # The rows that a job adds to an earlier job's may all be of one class.
    names = ["tuning", "old_eval", *["eval"] * may_use_validation]
    sizes = {name: len(data.splits.get(name, ())) for name in names}
    name = next((name for name in names if sizes[name] >= FEWEST_CALIBRATION_ROWS), None)
    if not (job.calibrates and task and task.labels) or task.several_labels:
        return fitted, None
    if name is None:
        log.info("Too few rows are held out to calibrate the probabilities. --num_folds would.")
        return fitted, None
    truth, logits_of = data.splits[name].truth, fitting.logits_of(job, fitted, name)
    rows = np.random.default_rng(0).permutation(len(truth))[: _MOST_LOGITS // task.num_outputs]
    labels, logits = truth[rows], logits_of(rows)
    calibration = calibrate(task, labels, logits)
    fitted = _calibrated(job, fitted, calibration)
    if name == "eval":  # Each half is scored at the temperature that the other half has chosen.
        for half in (np.arange(len(rows)) % 2 == side for side in (0, 1)):
            other = calibrate(task, labels[~half], logits[~half])
            fitted.outcomes[name][rows[half]] = other.outcomes(labels[half], logits[half])
        fitted = fitted._replace(scores=data.scores(fitted.outcomes))
    return fitted, calibration.scale


def _calibrated(
    job: Job, fitted: fitting.FittedModel, calibration: "Calibration"
) -> fitting.FittedModel:
    """Return the model after `calibration`, with its outcomes on the validation sets."""
    task, scale, shift = calibration

    def outcomes_of(name: str) -> np.ndarray:
        truth, logits_of = job.data.evals[name].truth, fitting.logits_of(job, fitted, name)
        rows = np.arange(len(truth))
        return task.outcomes_in_parts(truth, lambda part: logits_of(rows[part]) * scale + shift)

    outcomes = {name: outcomes_of(name) for name in job.data.evals}
    weights = calibration.applied_to(fitted.weights)
    return fitting.FittedModel(weights, outcomes, job.data.scores(outcomes), task, {})
