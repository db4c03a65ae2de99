"""The end of a training job: its model, exports, scores, verdict and report."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kjbert.data.examples import JobData
from kjbert.errors import RunError
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import REPORT, SUSPECTS, Metrics
from kjbert.jobs.files.exports import write_exports, write_model
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.jobs.files.replay import write_replay
from kjbert.jobs.quality.baseline import baseline_outcomes
from kjbert.jobs.quality.quantization_check import report_onnx
from kjbert.jobs.quality.verdict import check_old_classes, training_findings
from kjbert.jobs.train import fitting
from kjbert.jobs.train.folds import Folds
from kjbert.jobs.train.inputs import Job
from kjbert.jobs.train.teacher import student_speed
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.spec import TrainedModel
from kjbert.runtime.background import background
from kjbert.training.hooks.hook import Process
from kjbert.wording import duration

if TYPE_CHECKING:
    from kjbert.training.trainer import Trainer

log = logging.getLogger(__name__)


def finalize(
    job: Job,
    record: JobRecord,
    trainer: "Trainer",
    folds: Folds | None,
    teacher: Metrics,
    process: Process,
) -> Metrics:
    """Write all results of a run whose last step is done, and return metrics.json."""
    clock = process.clock
    clock.enter("export")
    directory, history = job.directory, trainer.history
    baseline = background(lambda: baseline_outcomes(job.data, job.architecture, history.tokens))
    fitted = fitting.finish(job, trainer)
    data, task = replace(job.data, task=fitted.task), fitted.task
    model = TrainedModel(job.architecture, fitted.weights, task, job.source.vocabulary)
    accepts_loss = job.settings.data.old_classes == "keep"
    old_classes, forgetting = check_old_classes(
        job.data, job.source, model, job.predictor, accepts_loss
    )
    write_model(directory, model, job.exports)
    write_replay(directory, data)
    score = partial(report_onnx, model, job.cores, data.evals.get("eval"))
    refused = write_exports(directory, model, job.exports, score)
    predicted = predict_test_set(job, model)

    clock.enter("verdict")
    if "train" in data.rows:
        logits_of = partial(trainer.learner.scorer.logits, model.weights)
        suspects = results.suspects_csv(data, trainer.state.example_losses, logits_of)
        directory.write_bytes(SUSPECTS, suspects)
    metrics, outcomes = _training_metrics(job, record, trainer), fitted.outcomes.get("eval")
    metrics["cores"] |= {"processes": process.group.size} if process.group.size > 1 else {}
    if (thresholds := task.decision_thresholds) is not None:
        metrics["recipe"]["thresholds"] = dict(zip(task.labels, thresholds, strict=True))
    if outcomes is not None:
        metrics |= results.validation_metrics(data, fitted.scores, outcomes)
        metric = None if fitting.selects_on_tuning_rows(job) else trainer.validation.metric
        metrics |= results.selection_metrics(data, outcomes, metric, history)
        metrics |= results.baseline_metrics(data, baseline.result())
    elif folds:  # their rows together stand for a validation set
        data, outcomes = _with_training_rows_scored(data), folds.outcomes
        metrics |= results.validation_metrics(data, data.scores({"eval": outcomes}), outcomes)
        metrics |= results.baseline_metrics(data, folds.baseline) | {"out_of_fold": True}
    if "rows_per_second" in teacher:
        teacher["student_rows_per_second"] = student_speed(job.predictor(model), data)
    optional = {"folds": folds and folds.summary, "teacher": teacher, "old_classes": old_classes}
    metrics |= {name: value for name, value in optional.items() if value}
    undertrained = training_findings(task, job.settings.training, job.settings.data.recipe, history)
    findings = [*forgetting, *undertrained, *data.findings]
    metrics = results.with_findings(metrics, data, outcomes, findings)
    metrics["time"] = clock.report(job.cores.cores)

    directory.write_metrics(metrics)
    last_metric = history.loop_means(len(history)).metric
    results.write_training_summary(directory, task, metrics, last_metric)
    results.write_report(directory, metrics, data, outcomes)
    directory.write_record(replace(record, finished=True, predicted=predicted))
    results.log_summary(task, metrics)
    log.info("Done in %s. See %s", duration(metrics["time"]["total"]), directory.url(REPORT))
    if refused:
        raise RunError(" ".join(refused))
    return metrics


def _training_metrics(job: Job, record: JobRecord, trainer: "Trainer") -> Metrics:
    _, _, _, tokens, seconds, _ = trainer.history.steps().sum(0).tolist()
    steps, chosen, training = trainer.state.step, trainer.validation.chosen, job.settings.training
    metrics = results.base_metrics(job.data.task, job.source.description, job.cores)
    metrics["recipe"] = fitting.recipe_metrics(job, record.chosen, trainer.learner.scale)
    metrics["train"] = {
        "examples": trainer.schedule.examples,
        "steps": steps,
        "loss": trainer.history.loop_means(steps).loss,
        "seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        **record.arithmetic,
        "kept_shares": trainer.state.kept_shares(),
        "kernels": "native" if choose_instruction_set(training.kernels, training.pack) else "xla",
        "stopped_early": steps < trainer.schedule.total,
    }
    metrics["exported_step"] = chosen.step if chosen else steps
    return metrics


def _with_training_rows_scored(data: JobData) -> JobData:
    """Return `data` with its own training rows as the validation set, for cross-validation."""
    assert data.train is not None
    new_rows = np.arange(len(data.train) - data.replayed)
    rows = {"eval": data.rows["train"].take(new_rows)} if "train" in data.rows else {}
    examples = replace(data.train.take(new_rows), weights=None)
    return replace(data, evals={"eval": examples}, rows=rows)


def predict_test_set(job: Job, model: TrainedModel) -> str | None:
    """Write the predictions for the test set and return its fingerprint, if there is one."""
    if (test := job.data.test) is None:
        return None
    predictor = job.predictor(model, job.settings.validation.predict_batch_size)
    results.write_predictions(job.directory, predictor, test)
    return fingerprint([test])
