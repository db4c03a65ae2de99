"""The end of a training job: its model, exports, scores, verdict and report."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from kjbert.data.examples import JobData
from kjbert.errors import RunError
from kjbert.findings import Finding
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import REPORT, SUSPECTS, TO_LABEL, Metrics
from kjbert.jobs.files.exports import write_exports, write_model
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.jobs.files.replay import write_replay
from kjbert.jobs.quality import suspects
from kjbert.jobs.quality.baseline import baseline_outcomes
from kjbert.jobs.quality.quantization_check import report_onnx
from kjbert.jobs.quality.to_label import to_label_csv
from kjbert.jobs.quality.verdict import check_old_classes, training_findings
from kjbert.jobs.train import fitting
from kjbert.jobs.train.familiar_rows import stored_rows, vectors_of
from kjbert.jobs.train.final_model import FinalModel, final_model
from kjbert.jobs.train.folds import Folds
from kjbert.jobs.train.inputs import Job
from kjbert.jobs.train.teacher import student_speed
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.spec import TrainedModel
from kjbert.runtime.background import background
from kjbert.training.hooks.hook import Process
from kjbert.wording import count, duration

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
    fitted = final_model(job, trainer, folds)
    model, task = fitted.model, fitted.model.task
    data = replace(job.data, task=task)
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
    metrics, outcomes = _training_metrics(job, record, trainer), fitted.outcomes.get("eval")
    metrics["recipe"] |= fitted.recipe
    if fitted.recipe.get("kept", {}).get("model") == "frozen":
        metrics["exported_step"] = 0
    wrong_labels: list[Finding] = []
    if "train" in data.rows:
        listed_rows, wrong_labels = _write_suspects(job, trainer, fitted, folds)
        metrics |= listed_rows
    if data.num_unlabelled:
        record, listed = _write_to_label(job, record, model)
        metrics |= {"unlabelled_rows": data.num_unlabelled, "to_label": listed}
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
    if job.sentence_pooling == job.architecture.pooling and "num_train_epochs" in record.chosen:
        undertrained = []  # Its loss on the few training rows always falls, and says nothing.
    findings = [*forgetting, *undertrained, *wrong_labels, *data.findings]
    metrics = results.with_findings(metrics, data, outcomes, findings)
    metrics["time"] = clock.report(job.cores.cores)

    directory.write_metrics(metrics)
    last_metric = history.loop_means(len(history)).metric
    results.write_training_summary(directory, task, metrics, last_metric)
    results.write_report(directory, metrics, data, outcomes)
    directory.write_record(replace(record, finished=True, predicted=predicted))
    results.log_summary(task, metrics)
    _log_next_steps(job, metrics)
    log.info("Done in %s. See %s", duration(metrics["time"]["total"]), directory.url(REPORT))
    if refused:
        raise RunError(" ".join(refused))
    return metrics


def _write_suspects(
    job: Job, trainer: "Trainer", fitted: FinalModel, folds: Folds | None
) -> tuple[Metrics, list[Finding]]:
    """Write suspects.csv. Return `suspects` of metrics.json, if it applies, and any finding."""
    data, model = replace(job.data, task=fitted.model.task), fitted.model
    assert data.train is not None
    predictor = job.fast_predictor(replace(model, familiarity=None))
    means = suspects.mean_losses(data, trainer.state.example_losses)
    task = data.task.linear_task
    if task is None or task.several_labels or model.familiarity is None:
        worst = suspects.with_highest_loss(data.train, means, predictor.outcomes)
        job.directory.write_bytes(SUSPECTS, results.suspects_csv(data, [worst]))
        return {}, []
    unseen = {"train": folds.outcomes} if folds else {}
    unseen |= {"eval": fitted.outcomes["eval"]} if data.holds_out and data.evals else {}
    unseen |= {"tuning": predictor.outcomes(data.tuning)} if data.tuning else {}
    found = [suspects.among_unseen(task, *each) for each in unseen.items()]
    if not folds:
        sample = stored_rows(job, trainer.state.step), model.familiarity.vectors
        embed = partial(vectors_of, predictor)
        found.append(suspects.among_trained(task, data.train, means, embed, *sample))
    job.directory.write_bytes(SUSPECTS, results.suspects_csv(data, found))
    size = sum(len(each.indices) for each in found)
    rows = sum(len(data.splits[each.split]) for each in found)
    return {"suspects": size}, suspects.suspect_findings(size, rows)


def _write_to_label(job: Job, record: JobRecord, model: TrainedModel) -> tuple[JobRecord, int]:
    """Write to_label.csv. Return the record with its checksum, and the number of its rows."""
    if "to_label" not in job.data.rows:
        return record, 0
    content, size = to_label_csv(job.data, job.fast_predictor(replace(model, familiarity=None)))
    if not job.directory.exists(TO_LABEL):  # A job that is finalized again may find it filled in.
        record = replace(record, to_label=xxhash.xxh3_128_hexdigest(content))
        job.directory.write_record(record)
        job.directory.write_bytes(TO_LABEL, content)
    return record, size


def _log_next_steps(job: Job, metrics: Metrics) -> None:
    kinds = [finding["kind"] for finding in metrics["findings"]]
    if metrics.get("suspects") and "wrong_labels" not in kinds:
        rows = count(metrics["suspects"], "row")
        log.info("%s lists %s whose label may be wrong.", job.directory.url(SUSPECTS), rows)
    if metrics.get("to_label"):
        log.info(
            "%s lists %s to label next, the most useful first. Fill in as many as you like, add "
            "the file to --train_dataset_path after a comma, and train in a new --job-dir.",
            *(job.directory.url(TO_LABEL), count(metrics["to_label"], "row")),
        )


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
