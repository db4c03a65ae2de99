"""`--mode=eval` and `--mode=predict`: score a trained model without training."""

import logging
from dataclasses import replace

from kjbert.config.parse import settings_from_values
from kjbert.config.render import flag_values, render_flags
from kjbert.config.settings import DataSettings, JobSettings
from kjbert.config.table import SECTION_OF
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.data.rows import RowHistory
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import (
    FLAGS,
    METRICS,
    MODEL,
    PREDICTIONS,
    SCORES,
    JobDirectory,
    Metrics,
)
from kjbert.jobs.files.record import VALIDATION, JobRecord, fingerprint, validation_fingerprint
from kjbert.jobs.quality.verdict import SCORE_FINDINGS
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.runtime.start import start_runtime
from kjbert.storage import paths
from kjbert.tasks import Task
from kjbert.training.hooks.clock import Clock
from kjbert.weights.head import stored_task
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)

_BESIDE = ("majority", "baseline", "teacher")  # other models' scores on the job's own rows
_SOURCES = ("task_name", "tfds_name", *(f"{s}_dataset_path" for s in ("train", "eval", "test")))


def scoring_job(settings: JobSettings, clock: Clock) -> Metrics:
    directory = JobDirectory(settings.output.job_dir)
    record = directory.record()
    source, latest, own = _trained_source(settings, directory, record)
    flags = render_flags(settings, {"initial_checkpoint": latest} if latest else {})
    wanted, seed, history = settings.data, settings.training.seed, None
    if own and record:
        wanted, seed = as_trained(settings.data, record)
        history = directory.split_history()
    log.info("Scoring %s: %s", "the job's own model" if own else "the model", source.description)
    model, data, cores = ready_to_score(settings, source, wanted, seed, history)
    task, checks = data.task, settings.validation
    batch_size = (data.test is not None and checks.predict_batch_size) or checks.eval_batch_size
    predictor = Predictor(model, cores, batch_size, settings.training)

    with directory.locked():
        if directory.record() != record:
            raise InputError(f"Another job has just changed {directory.path}. Run this one again.")
        overwrite = settings.output.overwrite
        if not (own or directory.holds(model.weights)) and (record or directory.has_model()):
            raise InputError(
                f"{directory.path} holds another model than --initial_checkpoint, and their "
                "results would be mixed. Choose another --job-dir."
            )
        if record is None:
            _make_room(settings, directory, flags)
        metrics = directory.metrics() if directory.exists(METRICS) else {}
        scored = False
        if record and not overwrite:
            check_predictions_stay(directory, record, data)
            scored = has_scores_of(directory, record, metrics, data, source.task)
        if record is None or not directory.exists(FLAGS):
            directory.write_text(FLAGS, flags)
        clock.enter("validation")
        if data.test is not None:
            results.write_predictions(directory, predictor, data.test)
            if record:
                directory.write_record(replace(record, predicted=fingerprint([data.test])))
        if data.evals:
            if record is None:
                metrics = results.base_metrics(task, source.description, cores)
            if scored:
                log.info("The job has scored these rows already. --overwrite scores them again.")
            else:
                metrics = evaluate(directory, predictor, data, wanted, metrics, clock)
            results.log_summary(task, {k: v for k, v in metrics.items() if k != "train"})
        return metrics


def has_scores_of(
    directory: JobDirectory, record: JobRecord, metrics: Metrics, data: JobData, task: Task | None
) -> bool:
    """Whether the job's `metrics` are the scores of `data`, for its model with that `task`.

    Scores of other rows are refused, since new ones would replace them.
    """
    if not data.evals or "eval" not in metrics:
        return False
    stored = (
        metrics.get("scored_checksum") if "scored_on" in metrics else record.content[VALIDATION]
    )
    same_flags = all(getattr(data.task, n) == getattr(task, n, None) for n in data.task.own_flags)
    if stored == validation_fingerprint(data.evals) and same_flags:
        return True
    raise InputError(
        f"{directory.url(METRICS)} holds scores of other rows or flags. These would replace them, "
        "with the baseline, the report and the mistakes. To keep them, run `kjbert evaluate "
        f"--model={directory.path} --input=FILE`. To replace them, pass --mode=eval --overwrite."
    )


def check_predictions_stay(directory: JobDirectory, record: JobRecord, data: JobData) -> None:
    """Refuse to replace the job's predictions for other rows than those of `data.test`."""
    name = (*data.task.own_files, PREDICTIONS)[0]
    if data.test is None or record.predicted in (None, fingerprint([data.test])):
        return
    if directory.exists(name):
        raise InputError(
            f"{directory.url(name)} holds predictions for other rows. To keep them, run `kjbert "
            f"predict --model={directory.path} --input=FILE`. To replace them, pass "
            "--mode=predict --overwrite."
        )


def ready_to_score(
    settings: JobSettings,
    source: Source,
    wanted: DataSettings,
    seed: int,
    history: RowHistory | None = None,
) -> tuple[TrainedModel, JobData, CorePlan]:
    """The weights are read last, once the data is known to fit them."""
    cores = start_runtime(settings.cores, source.architecture, None)
    log.info("Using %s.", cores)
    trained_task = source.task
    if not settings.stages.evaluate:  # no labels are read, so a bare head's size must tell them
        trained_task = stored_task(source.task, source.head_outputs, source.architecture)
    data = load_job_data(
        wanted,
        settings.stages,
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=trained_task,
        seed=seed,
        history=history,
    )
    task = data.task
    if not source.head_fits(task):
        raise InputError(
            f"The model's head, with {source.head_outputs} outputs, was trained for another task "
            f"than this data's, with {task.num_outputs}. Give that task's data, or train first."
        )
    model = TrainedModel(source.architecture, source.load(task, 0), task, source.vocabulary)
    return model, data, cores


def evaluate(
    directory: JobDirectory,
    predictor: Predictor,
    data: JobData,
    given: DataSettings,
    metrics: Metrics,
    clock: Clock,
) -> Metrics:
    """Score `data.evals`, and write the scores in place of those in `metrics`."""
    outcomes = {name: predictor.outcomes(split) for name, split in data.evals.items()}
    fresh = results.validation_metrics(data, data.scores(outcomes), outcomes["eval"])
    record, scored = directory.record(), validation_fingerprint(data.evals)
    findings = list(data.findings)
    if record and not record.validated:
        record = replace(record, content=record.content | {VALIDATION: scored})
    elif record and record.content[VALIDATION] != scored:
        fresh["scored_on"] = given.eval_dataset_path or given.data_dir or "other data"
        fresh["scored_checksum"] = scored
    elif record and "eval" in metrics and "scored_on" not in metrics:
        # Its baselines knew the training set.
        fresh |= {k: v for k, v in metrics.items() if k.startswith(_BESIDE)}
        stored = (Finding(**each) for each in metrics.get("findings", ()))
        findings = [each for each in stored if each.kind not in SCORE_FINDINGS]
    stale = ("eval", *_BESIDE, "scored_", "out_of_fold", "halves")
    kept = {key: value for key, value in metrics.items() if not key.startswith(stale)}
    base = results.base_metrics(data.task, directory.url(MODEL), predictor.cores)
    metrics = {**base, "time": clock.report(predictor.cores.cores), **kept, **fresh}
    metrics = results.with_findings(metrics, data, outcomes["eval"], findings)
    directory.write_metrics(metrics)
    results.write_report(directory, metrics, data, outcomes["eval"], trained=record is not None)
    if record:
        directory.write_record(record)
    return metrics


def _trained_source(
    settings: JobSettings, directory: JobDirectory, record: JobRecord | None
) -> tuple[Source, str | None, bool]:
    """The model to score, its path if Google's tools left it, and whether it is the job's own.

    It is `initial_checkpoint`, unless the job was trained from that, or that has no head:
    google-research/bert's users score with the flags that they trained with.
    """
    given = settings.model.initial_checkpoint
    started_from = record and record.started_from(flag_values(settings)["initial_checkpoint"])
    names_own = given and paths.absolute(given) in map(
        paths.absolute, (directory.path, directory.url(MODEL))
    )
    if given and not names_own and not started_from:
        source = open_source(settings.model)
        if source.can_score(settings.data.problem_type):
            return source, None, False
    if record and not record.finished:
        raise InputError(
            f"The job in {directory.path} has not finished. Finish its training first."
        )
    found = directory.open_model(settings.model)
    if found is None:
        headless = f"{given} has no trained head, and " if given and not names_own else ""
        raise InputError(
            f"{headless}{directory.path} holds no model. "
            "Train first, or give a fine-tuned model as --initial_checkpoint."
        )
    source, latest = found
    if not source.head_trained:
        raise InputError(f"The model in {directory.path} has no trained head. Train it first.")
    return source, latest, latest is None


def as_trained(data: DataSettings, record: JobRecord) -> tuple[DataSettings, int]:
    """The job's own data if none is named, and its seed, to hold out the very same rows."""
    defaults = DataSettings()
    names = ["validation_fraction", "recipe"] if not data.eval_dataset_path else []
    if not any(getattr(data, name) for name in _SOURCES):
        names = [name for name in vars(defaults) if name in SECTION_OF]
    elif not data.train_dataset_path and not data.tfds_name:
        names = []
    stored = {name: record.flags.get(name) or None for name in (*names, "seed")}
    then = settings_from_values({**stored, "job_dir": ".", "mode": "eval"})
    unset = [name for name in names if getattr(data, name) == getattr(defaults, name)]
    values = {name: getattr(then.data, name) for name in unset}
    return replace(data, **values, legacy=record.legacy), then.training.seed


def _make_room(settings: JobSettings, directory: JobDirectory, flags: str) -> None:
    """In a directory that holds no job, refuse to replace another command's results unasked."""
    if directory.flags() == flags:
        return
    other = not directory.has_model() and directory.names_another_model(flags)
    stages = settings.stages
    in_the_way = [*SCORES] * (stages.evaluate or other)
    in_the_way += [PREDICTIONS] * (stages.predict or other)
    for name in filter(directory.exists, [*in_the_way, *directory.task_files()]):
        if not settings.output.overwrite:
            raise InputError(
                f"{directory.url(name)} holds another run's results. Choose another --job-dir, or "
                "pass --overwrite to replace them."
            )
        directory.remove(name)
