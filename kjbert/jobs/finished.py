"""What is still written for a job whose training is over."""

import logging

from kjbert.config.settings import ModelSettings
from kjbert.inference.predictor import Predictor
from kjbert.jobs import record as records
from kjbert.jobs import results
from kjbert.jobs.exports import write_exports, write_model
from kjbert.jobs.inputs import Job
from kjbert.jobs.scoring import evaluate
from kjbert.spec import TrainedModel
from kjbert.training.clock import Clock
from kjbert.weights.source import open_source

log = logging.getLogger(__name__)


def revisit(job: Job, clock: Clock) -> results.Metrics:
    """For a finished job: write only what is asked for now and is not there."""
    folder, record = job.folder, job.record
    log.info("The job in %s has finished already.", folder.path)
    metrics = results.read_metrics(folder)
    places = {"saved_model": "model/saved_model.pb"}
    places |= {name: f"export/{name}" for name in ("huggingface", "onnx")}
    missing = [
        name
        for name in job.exports
        if not (folder.exists(places[name]) if name in places else name in record.written)
    ]
    test = job.data.test
    predicts = test is not None and not (
        record.predicted == records.fingerprint([test]) and folder.exists("test_results.tsv")
    )
    scores = bool(job.data.evals) and ("eval" not in metrics or "scored_on" in metrics)
    if missing or predicts or scores:
        own = open_source(ModelSettings(folder.url("model")))
        model = TrainedModel(own.architecture, own.load(None, 0), job.data.task, own.vocabulary)
        if "saved_model" in missing:
            write_model(folder, model, missing)
        write_exports(folder, model, missing)
        if predicts:
            predict_test_set(job, model)
        if scores:
            batch_size = job.settings.validation.eval_batch_size
            predictor = Predictor(model, job.cores, batch_size, job.settings.training)
            metrics = evaluate(job.settings, predictor, job.data, metrics, record, clock)
        record.written = [*record.written, *missing]
        record.write(folder)
    results.log_summary(job.data.task, metrics)
    return metrics


def predict_test_set(job: Job, model: TrainedModel) -> None:
    test, checks = job.data.test, job.settings.validation
    if test is not None:
        batch_size = checks.predict_batch_size or checks.eval_batch_size
        predictor = Predictor(model, job.cores, batch_size, job.settings.training)
        results.write_predictions(job.folder, model.task, predictor.logits(test))
        job.record.predicted = records.fingerprint([test])
