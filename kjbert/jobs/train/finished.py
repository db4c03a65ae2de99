"""What is still written for a job whose training is over."""

import logging
from dataclasses import replace
from functools import partial

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError, RunError
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import (
    CHECKPOINTS,
    METRICS,
    MODEL,
    PREDICTIONS,
    JobDirectory,
    Metrics,
)
from kjbert.jobs.files.exports import is_written, write_exports, write_model
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.jobs.quality.quantization_check import report_onnx
from kjbert.jobs.scoring import check_predictions_stay, evaluate, has_scores_of
from kjbert.jobs.train.inputs import Job
from kjbert.model.spec import TrainedModel
from kjbert.training.hooks.clock import Clock
from kjbert.weights.source import open_source

log = logging.getLogger(__name__)


def is_intact(directory: JobDirectory) -> bool:
    """Whether a finished job has a model that opens, and need not be concluded again.

    Lost scores are made again from the last checkpoint. Without one, the model is only scored.
    """
    lacks_scores = not directory.exists(METRICS) and directory.exists(CHECKPOINTS)
    if lacks_scores or not directory.exists(MODEL):
        return False
    try:
        open_source(ModelSettings(directory.url(MODEL)))
    except InputError:
        log.warning("%s is damaged, so it is made again.", directory.url(MODEL))
        return False
    return True


def revisit(job: Job, record: JobRecord, clock: Clock) -> Metrics:
    """For a finished job: write only what is asked for now and is not there."""
    directory, test, settings = job.directory, job.data.test, job.settings
    log.info("The job in %s has finished already.", directory.path)
    metrics = directory.metrics() if directory.exists(METRICS) else {}
    missing = [name for name in job.exports if not is_written(directory, name, record.written)]
    predicts = test is not None and not (
        record.predicted == fingerprint([test])
        and directory.exists((*job.data.task.own_files, PREDICTIONS)[0])
    )
    scores = bool(job.data.evals) and "eval" not in metrics
    check_predictions_stay(directory, record, job.data)
    if job.data.evals and metrics.get("out_of_fold"):
        has_scores_of(directory, record, metrics, job.data, job.data.task)  # which refuses
    refused = []
    if missing or predicts or scores:
        own = open_source(ModelSettings(directory.url(MODEL)))
        data = replace(job.data, task=job.data.task.with_thresholds_of(own.task or job.data.task))
        model = TrainedModel(own.architecture, own.load(None, 0), data.task, own.vocabulary)
        if "saved_model" in missing:
            write_model(directory, model, missing)
        score = partial(report_onnx, model, job.cores, job.data.evals.get("eval", directory))
        refused = write_exports(directory, model, missing, score)
        predicted = predict_test_set(job, model) if predicts else record.predicted
        record = replace(record, predicted=predicted, written=[*record.written, *missing])
        directory.write_record(record)
        if scores:
            batch_size = settings.validation.eval_batch_size
            predictor = Predictor(model, job.cores, batch_size, settings.training)
            metrics = evaluate(directory, predictor, data, settings.data, metrics, clock)
    results.log_summary(job.data.task, metrics)
    if refused:
        raise RunError(" ".join(refused))
    return metrics


def predict_test_set(job: Job, model: TrainedModel) -> str | None:
    """Return the test set's fingerprint, if there is one."""
    test, checks = job.data.test, job.settings.validation
    if test is None:
        return None
    batch_size = checks.predict_batch_size or checks.eval_batch_size
    predictor = Predictor(model, job.cores, batch_size, job.settings.training)
    results.write_predictions(job.directory, predictor, test)
    return fingerprint([test])
