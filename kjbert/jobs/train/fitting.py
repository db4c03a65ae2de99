"""Trains one model, from its initial weights to those that are kept: a job's own, or a fold's."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kjbert.jobs.train.familiar_rows import vectors_of
from kjbert.jobs.train.inputs import Job
from kjbert.model.families import family_of
from kjbert.model.families.activations import Activation
from kjbert.model.spec import Weights
from kjbert.storage.checkpoints import Checkpoint
from kjbert.tasks import Task
from kjbert.training.hooks.hook import Process
from kjbert.training.schedule import Schedule

if TYPE_CHECKING:  # it imports JAX, which must wait until the devices are chosen
    from kjbert.training.trainer import Trainer

log = logging.getLogger(__name__)


class FittedModel(NamedTuple):
    """The weights that training has produced, with their validation results."""

    weights: Weights
    outcomes: dict[str, np.ndarray]  # by validation set; at least the first one's, if there is one
    scores: dict[str, dict[str, float]]
    task: Task  # with the thresholds that were tuned for these weights
    logits: Mapping[str, np.ndarray]  # by split, those that validation has kept


def start(job: Job, process: Process, weights: Weights, checkpoint: Checkpoint | None) -> "Trainer":
    """Compile the step, and return a trainer that begins at `checkpoint`, or else at `weights`."""
    from kjbert.training.learner import Learner
    from kjbert.training.trainer import Trainer

    training, validation = job.settings.training, job.settings.validation
    data = job.data
    if data.tuning is not None and selects_on_tuning_rows(job):
        data = dataclasses.replace(data, evals=data.evals | {"tuning": data.tuning})
        validation = dataclasses.replace(validation, best_metric=data.task.selection_metric)
    schedule = Schedule(training, data.epoch_size, validation.num_eval_per_epoch)
    with process.clock.phase("compilation"):
        learner = Learner(
            schedule, job.architecture, data, job.cores, validation.eval_batch_size, process.group
        )
    if job.settings.cores.log_device_placement:
        learner.log_placement()
    trainer = Trainer(learner, validation, process)
    if job.data.probes and checkpoint is None:
        with process.clock.phase("head"):
            changed = _initial_head(job, trainer, weights) if process.group.leads else {}
            trainer.initial_head = changed
            weights = weights | process.group.arrays_from_leader(changed)
    trainer.load(weights, checkpoint)
    return trainer


def selects_on_tuning_rows(job: Job) -> bool:
    """Return whether the model to export is chosen on training rows that were set aside.

    On many rows with noisy labels, the last epochs often cost a few points.
    """
    data = job.data
    is_enough = data.tuning is not None and not data.tuning_only_calibrates
    return is_enough and bool(data.evals) and job.settings.leaves_selection_open


def loop_of(job: Job) -> Callable[["Trainer"], None]:
    """Return the function that runs the steps: kjbert's own loop, or Keras's `fit`."""
    from kjbert.training.trainer import custom_loop, fit_loop

    return fit_loop if job.settings.training.use_keras_compile_fit else custom_loop


def finish(job: Job, trainer: "Trainer") -> FittedModel:
    """Return the best model, or else the last, with tuned thresholds. Free the trainer's state."""
    learner, chosen, data = trainer.learner, trainer.validation.chosen, trainer.learner.data
    weights = chosen.weights if chosen and chosen.weights else trainer.state.snapshot(copy=False)
    learner.end_training()
    trainer.state.release()
    weights = trainer.state.full_weights(weights)
    data = dataclasses.replace(data, evals={n: e for n, e in data.evals.items() if n != "tuning"})
    task = data.task.linear_task
    if data.tuning is None or task is None or task.decision_thresholds is None:
        scores = {name: chosen.scores[name] for name in data.evals} if chosen else {}
        outcomes, kept = ({"eval": chosen.outcomes}, chosen.logits) if chosen else ({}, {})
        return FittedModel(weights, outcomes, scores, data.task, kept)
    logits = learner.scorer.logits(weights, data.tuning)
    if job.settings.data.legacy:  # an older job ends with the decisions that it would have had
        task = task.with_tuned_thresholds(data.tuning.truth, logits)
    else:
        from kjbert.training.linear.calibration import calibrate  # SciPy is slow to import

        calibration = calibrate(task, data.tuning.truth, logits)
        weights, task = calibration.applied_to(weights), calibration.task
    outcomes = {
        name: task.outcomes_in_parts(split.truth, learner.scorer.logits(weights, split).__getitem__)
        for name, split in data.evals.items()
    }
    return FittedModel(weights, outcomes, data.scores(outcomes), task, {})


def logits_of(job: Job, fitted: FittedModel, split: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from the indices of a split's rows to the logits of `fitted` for them."""
    if split in fitted.logits:
        return fitted.logits[split].__getitem__
    predictor, examples = job.predictor(job.model(fitted.weights)), job.data.splits[split]
    return lambda rows: predictor.logits(examples.take(rows))


def frozen_model(job: Job, trainer: "Trainer") -> Weights:
    """Return the weights from before the first step: the frozen encoder with its fitted head."""
    seed, pooling = job.settings.training.seed, job.architecture.pooling
    weights = job.source.load(job.data.task, seed, to_probe=True, pooling=pooling)
    return weights | (trainer.initial_head or _initial_head(job, trainer, weights))


def recipe_metrics(job: Job, chosen: dict[str, Any], scale: tuple[float, float]) -> dict[str, Any]:
    """Return `recipe` of metrics.json. `scale` is the mean and the deviation of the targets."""
    if job.data.recipe != "auto":
        return {"name": job.data.recipe}
    if not job.data.probes:
        return {"name": "auto", **chosen}
    known, outputs = len(job.source.known_outputs(job.data.task)), job.data.task.num_outputs
    recipe = {"name": "auto", **chosen, "head": {"kept": known, "fitted": outputs - known}}
    return recipe | ({} if scale == (0, 1) else {"target_mean": scale[0], "target_std": scale[1]})


def _initial_head(job: Job, trainer: "Trainer", weights: Weights) -> Weights:
    """Fit the outputs that the checkpoint lacks on the frozen encoder, and return new weights."""
    from kjbert.training.linear.head import fit_head

    task, train, learner = job.data.task.linear_task, job.data.train, trainer.learner
    assert train is not None and task is not None
    if known := job.source.known_outputs(task):
        log.info("The checkpoint's head is kept for %d of %d labels.", len(known), task.num_outputs)
    if len(known) == task.num_outputs:
        return {}
    log.info("Fitting the head on the frozen encoder.")
    summaries = functools.partial(learner.scorer.features, weights)
    seed, family = job.settings.training.seed, family_of(job.architecture)
    activation = None if family.pooler_serves_every_head else family.pooler_activation
    is_single_label = task.labels and not task.several_labels
    if activation and is_single_label and job.architecture.pooling == job.sentence_pooling:
        return _sentence_head(job, weights, activation)
    return fit_head(task, weights, train, summaries, known, learner.scale, seed, activation)


def _sentence_head(job: Job, weights: Weights, activation: Activation) -> Weights:
    from kjbert.training.linear.sentence_head import fit_sentence_head, name_texts

    task, train = job.data.task.linear_task, job.data.train
    assert train is not None and task is not None
    predictor, texts = job.fast_predictor(job.model(weights)), name_texts(task.labels)
    names = vectors_of(predictor, predictor.encode([(text,) for text in texts]).examples)
    names[[not text for text in texts]] = 0
    return fit_sentence_head(task, train, vectors_of(predictor, train), names, activation)
