"""Decides whether a training job starts, resumes or has finished, and completes a finished one."""

import logging
from dataclasses import replace
from functools import partial

from kjbert.config.render import render_flags
from kjbert.errors import InputError, RunError
from kjbert.inference.predictor import stored_model
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import (
    BEFORE,
    FLAGS,
    FOLDS,
    METRICS,
    RECORD,
    TEACHER,
    TO_LABEL,
    Metrics,
)
from kjbert.jobs.files.exports import check_export_path, is_written, write_exports, write_model
from kjbert.jobs.files.record import ARITHMETIC, JobRecord, fingerprint
from kjbert.jobs.quality.quantization_check import report_onnx
from kjbert.jobs.scoring import check_predictions_stay, evaluate, has_scores_of
from kjbert.jobs.train.finalize import predict_test_set
from kjbert.jobs.train.inputs import Job
from kjbert.kernels.choice import choose_arithmetic
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore
from kjbert.training.hooks.clock import Clock

log = logging.getLogger(__name__)


def start_or_resume(job: Job, store: CheckpointStore) -> tuple[JobRecord, Checkpoint | None]:
    """Record this run in its directory. Return the record, and any checkpoint to resume from."""
    directory, overwrite = job.directory, job.settings.output.overwrite
    training = job.settings.training
    same = _same_run(job)
    check_export_path(job.exports, same.written if same else [], overwrite)

    record, checkpoint = job.record, None
    if same and same.finished and not overwrite:
        if directory.is_intact():
            return same, None
        record = same = replace(same, finished=False)
    # A finished job may be given other validation data, which its checkpoints do not fit.
    if same and not same.finished and not job.record.differences(same):
        # It goes on even under --overwrite: a scheduler repeats the command as it was.
        try:
            checkpoint = store.latest()
        except InputError:
            if not overwrite:
                raise
        # The command that began the run must still name it, however this one spells its flags.
        record = replace(record, defaults=same.defaults, chosen=same.chosen)
        if checkpoint:  # it keeps the first choice of `auto`, whatever the processor
            training = replace(training, precision=same.precision, gradients=same.gradients)
            record = replace(record, flags=record.flags | {n: same.flags[n] for n in ARITHMETIC})
    training = choose_arithmetic(training, job.architecture, job.data.epoch_size, job.data.task)
    record = replace(record, precision=training.precision, gradients=training.gradients)
    if checkpoint is None:
        if not same:
            directory.refuse_to_lose_labels()
        directory.clear(keep=(RECORD, FOLDS, TEACHER, BEFORE, TO_LABEL) if same else ())
    record = replace(record, to_label=same.to_label if same else None)
    # Exports are recorded before they are written, so that a run killed meanwhile knows its own.
    record = replace(record, written=job.exports, pinned=job.source.pinned)
    directory.write_record(record)
    directory.write_text(FLAGS, render_flags(job.settings, _resolved_flags(job, record)))
    return record, checkpoint


def _same_run(job: Job) -> JobRecord | None:
    """Return the directory's record if it is of this run. Another run there needs --overwrite."""
    earlier = job.directory.record()
    differences = earlier and job.record.differences(earlier, job.settings.stages.evaluate)
    if earlier and not differences:
        return earlier
    if earlier and earlier.diverged:
        log.info("The run in %s had diverged, so this one replaces it.", job.directory.path)
    elif not job.settings.output.overwrite and job.directory.holds_outputs():
        listed = "".join(f"\n  {difference}" for difference in differences or ())
        details = f":{listed}\n" if listed else ". "
        raise InputError(
            f"{job.directory.path} holds another run{details}"
            "Choose another --job-dir, or pass --overwrite to replace it."
        )
    return None


def _resolved_flags(job: Job, record: JobRecord) -> dict[str, object]:
    """Return the values of the flags that were left to the data, the model and the processor."""
    values = {"max_seq_length": job.data.task.max_seq_length, **record.arithmetic}
    values |= {"initial_checkpoint": job.source.pinned} if job.source.pinned else {}
    vocabulary = job.source.vocabulary
    return values | ({"do_lower_case": vocabulary.lower_case} if vocabulary else {})


def complete_finished_job(job: Job, record: JobRecord, clock: Clock) -> Metrics:
    """Write the exports, predictions and scores that are asked for and that the job lacks."""
    directory, test, settings = job.directory, job.data.test, job.settings
    log.info("The job in %s has finished already.", directory.path)
    metrics = directory.metrics() if directory.exists(METRICS) else {}
    missing = [name for name in job.exports if not is_written(directory, name, record.written)]
    is_stored = directory.exists(job.data.task.predictions_file)
    predicts = test is not None and not (is_stored and record.predicted == fingerprint([test]))
    scores = bool(job.data.evals) and "eval" not in metrics
    check_predictions_stay(directory, record, job.data)
    if job.data.evals and metrics.get("out_of_fold"):
        has_scores_of(directory, record, metrics, job.data, job.data.task)  # This raises an error.
    refused = []
    if missing or predicts or scores:
        source = directory.own_model()
        task = job.data.task.with_thresholds_of(source.task or job.data.task)
        data, model = replace(job.data, task=task), stored_model(source, task)
        if "saved_model" in missing:
            write_model(directory, model, missing)
        score = partial(report_onnx, model, job.cores, job.data.evals.get("eval", directory))
        refused = write_exports(directory, model, missing, score)
        predicted = predict_test_set(job, model) if predicts else record.predicted
        record = replace(record, predicted=predicted, written=[*record.written, *missing])
        directory.write_record(record)
        if scores:
            metrics = evaluate(directory, job.predictor(model), data, settings.data, metrics, clock)
    results.log_summary(job.data.task, metrics)
    if refused:
        raise RunError(" ".join(refused))
    return metrics
