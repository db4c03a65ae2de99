"""`--mode=eval` and `--mode=predict`: score a trained model without training."""

import dataclasses
import json
import logging

from kjbert.config.parse import settings_from_values
from kjbert.config.render import flag_values, render_flags
from kjbert.config.settings import DataSettings, JobSettings
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.jobs import own_model, results
from kjbert.jobs import record as records
from kjbert.jobs.record import JobRecord
from kjbert.runtime.start import start_runtime
from kjbert.spec import TrainedModel
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.storage.lock import JobLock
from kjbert.training.clock import Clock
from kjbert.weights.head import stored_task
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)

_SOURCES = ("task_name", "tfds_name", *(f"{s}_dataset_path" for s in ("train", "eval", "test")))


def scoring_job(settings: JobSettings, clock: Clock) -> results.Metrics:
    folder = Folder(settings.output.job_dir)
    record = JobRecord.read(folder)
    settings, source, own = _trained_source(settings, folder, record)
    if own and record:
        settings = _as_trained(settings, record)
    cores = start_runtime(settings.cores, source.architecture, None)
    log.info("Using %s.", cores)
    log.info("Scoring %s: %s", "the job's own model" if own else "the model", source.description)
    trained_task = source.task
    if not settings.stages.evaluate:  # no labels are read, so a bare head's size must tell them
        trained_task = stored_task(source.task, source.head_outputs, source.architecture)
    data = load_job_data(
        settings.data,
        settings.stages,
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=trained_task,
        seed=settings.training.seed,
    )
    task = data.task
    if not source.head_fits(task):
        raise InputError(
            f"The model's head, with {source.head_outputs} outputs, was trained for another task "
            f"than this data's, with {task.num_outputs}. Give that task's data, or train first."
        )
    model = TrainedModel(source.architecture, source.load(task, 0), task, source.vocabulary)
    checks = settings.validation
    batch_size = (data.test is not None and checks.predict_batch_size) or checks.eval_batch_size
    predictor = Predictor(model, cores, batch_size, settings.training)

    with JobLock(folder):
        folder.recover()
        if JobRecord.read(folder) != record:
            raise InputError(f"Another job has just changed {folder.path}. Run this one again.")
        if not (own or own_model.holds(folder, model.weights)):
            _make_room(settings, folder)
        if record is None:
            folder.write_text("run.flags", render_flags(settings))
        clock.enter("validation")
        metrics = results.read_metrics(folder) if folder.exists("metrics.json") else {}
        if data.test is not None:
            results.write_predictions(folder, task, predictor.logits(data.test))
            if record:
                record.predicted = records.fingerprint([data.test])
                record.write(folder)
        if data.evals:
            if record is None:
                metrics = results.base_metrics(task, source.description, cores)
            metrics = evaluate(settings, predictor, data, metrics, record, clock)
            results.log_summary(task, {k: v for k, v in metrics.items() if k != "train"})
        return metrics


def evaluate(
    settings: JobSettings,
    predictor: Predictor,
    data: JobData,
    metrics: results.Metrics,
    record: JobRecord | None,
    clock: Clock,
) -> results.Metrics:
    """Score `data.evals`, and write the scores in place of those in `metrics`."""
    folder = Folder(settings.output.job_dir)
    logits = {name: predictor.logits(split) for name, split in data.evals.items()}
    scores = {n: data.task.score(logits[n], e.labels, e.weights) for n, e in data.evals.items()}
    fresh = results.validation_metrics(data, scores, logits["eval"])
    scored = records.validation_fingerprint(data.evals)
    if record and not record.validated:
        record.content[records.VALIDATION] = scored
    elif record and record.content[records.VALIDATION] != scored:
        given = settings.data
        fresh["scored_on"] = given.eval_dataset_path or given.data_dir or "other data"
    elif record and "eval" in metrics and "scored_on" not in metrics:
        fresh = {**metrics, **scores}  # its baseline knew the training set
    stale = ("eval", "majority", "scored_on")
    kept = {key: value for key, value in metrics.items() if not key.startswith(stale)}
    base = results.base_metrics(data.task, folder.url("model"), predictor.cores)
    metrics = {**base, "time": clock.report(predictor.cores.cores), **kept, **fresh}
    results.write_metrics(folder, metrics)
    has_history = record and folder.exists("history.jsonl")
    lines = folder.read_text("history.jsonl").splitlines() if has_history else []
    flags = folder.read_text("run.flags") if folder.exists("run.flags") else render_flags(settings)
    results.write_report(folder, metrics, map(json.loads, lines), data, logits["eval"], flags)
    if record:
        record.write(folder)
    return metrics


def _trained_source(
    settings: JobSettings, folder: Folder, record: JobRecord | None
) -> tuple[JobSettings, Source, bool]:
    """The settings that name the model to score, that model, and whether it is the job's own.

    It is `initial_checkpoint`, unless the job was trained from that, or that has no head:
    google-research/bert's users score with the flags that they trained with.
    """
    given = settings.model.initial_checkpoint
    started_from = record.flags.get("initial_checkpoint") if record else None
    names_own = given and paths.absolute(given) in map(
        paths.absolute, (folder.path, folder.url("model"))
    )
    if given and not names_own and flag_values(settings)["initial_checkpoint"] != started_from:
        source = open_source(settings.model)
        if source.head_trained:
            return settings, source, False
    if record and not record.finished:
        raise InputError(f"The job in {folder.path} has not finished. Finish its training first.")
    if own := own_model.has_model(folder):
        source = own_model.open_own(settings.model, folder)
    elif latest := own_model.left_by_google(folder):
        model = dataclasses.replace(settings.model, initial_checkpoint=latest)
        settings, source = dataclasses.replace(settings, model=model), open_source(model)
    else:
        headless = f"{given} has no trained head, and " if given and not names_own else ""
        raise InputError(
            f"{headless}{folder.path} holds no model. "
            "Train first, or give a fine-tuned model as --initial_checkpoint."
        )
    if not source.head_trained:
        raise InputError(f"The model in {folder.path} has no trained head. Train it first.")
    return settings, source, own


def _as_trained(settings: JobSettings, record: JobRecord) -> JobSettings:
    """Use the job's own data if none is named, and hold out the very rows that it held out."""
    data, defaults = settings.data, DataSettings()
    names = ["validation_fraction"] if not data.eval_dataset_path else []
    if not any(getattr(data, name) for name in _SOURCES):
        names = [field.name for field in dataclasses.fields(DataSettings)]
    elif not data.train_dataset_path and not data.tfds_name:
        names = []
    stored = {name: record.flags.get(name) or None for name in (*names, "seed")}
    then = settings_from_values({**stored, "job_dir": settings.output.job_dir, "mode": "eval"})
    unset = [name for name in names if getattr(data, name) == getattr(defaults, name)]
    data = dataclasses.replace(data, **{name: getattr(then.data, name) for name in unset})
    training = dataclasses.replace(settings.training, seed=then.training.seed)
    return dataclasses.replace(settings, data=data, training=training)


def _make_room(settings: JobSettings, folder: Folder) -> None:
    """For a model from elsewhere: its results join no other model's, and replace none unasked."""
    if JobRecord.read(folder) or folder.exists("model/config.json"):
        raise InputError(
            f"{folder.path} holds another model than --initial_checkpoint, and their results "
            "would be mixed. Choose another --job-dir."
        )
    if folder.exists("run.flags") and folder.read_text("run.flags") == render_flags(settings):
        return
    other, stages = own_model.names_another_model(folder, settings), settings.stages
    in_the_way = [*results.SCORE_FILES] * (stages.evaluate or other)
    in_the_way += [results.PREDICTIONS_FILE] * (stages.predict or other)
    for name in filter(folder.exists, in_the_way):
        if not settings.output.overwrite:
            raise InputError(
                f"{folder.url(name)} holds another run's results. Choose another --job-dir, or "
                "pass --overwrite to replace them."
            )
        folder.remove(name)
