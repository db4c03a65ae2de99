"""`--mode=eval` and `--mode=predict`: score a trained model without training."""

import logging
from dataclasses import replace
from functools import partial

from kjbert.config.render import flag_values, render_flags
from kjbert.config.settings import DataSettings, JobSettings, Stages
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.data.rows import RowHistory
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import FLAGS, METRICS, MODEL, SCORES, JobDirectory, Metrics
from kjbert.jobs.files.record import VALIDATION, JobRecord, fingerprint, validation_fingerprint
from kjbert.jobs.files.replay import as_trained
from kjbert.jobs.quality.verdict import SCORE_FINDINGS
from kjbert.model.spec import TrainedModel
from kjbert.reports.summary import model_name
from kjbert.runtime.planning.plan import CorePlan
from kjbert.runtime.start import start_runtime
from kjbert.storage import paths
from kjbert.tasks import Task
from kjbert.tasks.task import TEST_RESULTS
from kjbert.training.hooks.clock import Clock
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)

_OTHER_MODELS = ("majority", "baseline", "before", "teacher")  # with scores on the job's own rows


def scoring_job(settings: JobSettings, clock: Clock) -> Metrics:
    """Score or predict with a trained model, write the results, and return metrics.json."""
    directory = JobDirectory(settings.output.job_dir)
    record = directory.record()
    source, latest, is_own = _trained_source(settings, directory, record)
    flags = render_flags(settings, {"initial_checkpoint": latest} if latest else {})
    seed, history = settings.training.seed, None
    if is_own and record:
        data_settings, seed = as_trained(settings.data, record)
        settings, history = replace(settings, data=data_settings), directory.split_history()
        if _is_cross_validated(settings, directory, record):
            log.info("The job held no rows out. These are the scores of its cross-validation.")
            assert source.task is not None
            results.log_summary(source.task, metrics := directory.metrics())
            return metrics
    log.info("Scoring %s: %s", "the job's own model" if is_own else "the model", source.description)
    model, data, cores = ready_to_score(settings, source, seed, history)
    task, validation = data.task, settings.validation
    batch_size = validation.eval_batch_size
    if data.test is not None:
        batch_size = validation.predict_batch_size or batch_size
    predictor = Predictor(model, cores, batch_size, settings.training)

    with directory.locked():
        if directory.record() != record:
            raise InputError(f"Another job has just changed {directory.path}. Run this one again.")
        overwrite = settings.output.overwrite
        if not (is_own or directory.holds(model.weights)) and (record or directory.has_model()):
            raise InputError(
                f"{directory.path} holds another model than --initial_checkpoint, and their "
                "results would be mixed. Choose another --job-dir."
            )
        if record is None:
            _clear_other_results(directory, flags, settings.stages, overwrite)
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
                metrics = evaluate(directory, predictor, data, settings.data, metrics, clock)
            results.log_summary(task, {k: v for k, v in metrics.items() if k != "train"})
        return metrics


def _is_cross_validated(settings: JobSettings, directory: JobDirectory, record: JobRecord) -> bool:
    """Return whether a job is asked for its own scores, and has only those of its folds."""
    if settings.stages.predict or settings.data.eval_dataset_path or record.validated:
        return False
    is_own_data = flag_values(settings)["train_dataset_path"] == record.flags["train_dataset_path"]
    return is_own_data and directory.exists(METRICS) and "out_of_fold" in directory.metrics()


def has_scores_of(
    directory: JobDirectory, record: JobRecord, metrics: Metrics, data: JobData, task: Task | None
) -> bool:
    """Return whether the job's `metrics` are already the scores of `data` under `task`.

    Scores of other rows raise an InputError, since new ones would replace them.
    """
    if not data.evals or "eval" not in metrics:
        return False
    own_rows = record.content[VALIDATION]
    stored = metrics.get("scored_checksum") if "scored_on" in metrics else own_rows
    same_flags = all(getattr(data.task, n) == getattr(task, n, None) for n in data.task.flag_names)
    if stored == validation_fingerprint(data.evals) and same_flags:
        return True
    raise InputError(
        f"{directory.url(METRICS)} holds scores of other rows or flags. These would replace them, "
        "with the baseline, the report and the mistakes. To keep them, run `kjbert evaluate "
        f"--model={directory.path} --input=FILE`. To replace them, pass --mode=eval --overwrite."
    )


def check_predictions_stay(directory: JobDirectory, record: JobRecord, data: JobData) -> None:
    """Refuse to replace the job's predictions for other rows than those of `data.test`."""
    name = data.task.predictions_file
    if data.test is None or record.predicted in (None, fingerprint([data.test])):
        return
    if directory.exists(name):
        raise InputError(
            f"{directory.url(name)} holds predictions for other rows. To keep them, run `kjbert "
            f"predict --model={directory.path} --input=FILE`. To replace them, pass "
            "--mode=predict --overwrite."
        )


def check_can_score(source: Source, problem_type: str | None) -> None:
    """Refuse a model that lacks the trained head which this problem needs."""
    if not source.can_score(problem_type):
        raise InputError(
            f"{model_name(source.description)} has no trained head, so its scores would be random. "
            "Fine-tune it with `kjbert train`, and give that job's directory. To score its vectors "
            "on pairs of texts, set --problem_type=embedding."
        )


def ready_to_score(
    settings: JobSettings, source: Source, seed: int = 0, history: RowHistory | None = None
) -> tuple[TrainedModel, JobData, CorePlan]:
    """Start the runtime, read the data, and load the weights once the data is known to fit."""
    cores = start_runtime(settings.cores, source.architecture, None)
    log.info("Using %s.", cores)
    # Where no labels are read, the size of a head without a stored task must stand for them.
    trained_task = source.task if settings.stages.evaluate else source.head_task
    data = load_job_data(
        settings.data,
        settings.stages,
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=trained_task,
        seed=seed,
        history=history,
        encoder=partial(source.embedding_task, settings.training.pooling),
    )
    task = data.task
    check_can_score(source, task.problem_type if task.searches else settings.data.problem_type)
    if task.has_head and not source.head_fits(task):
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
    data_settings: DataSettings,
    metrics: Metrics,
    clock: Clock,
) -> Metrics:
    """Score `data.evals`, and write the scores in place of those in `metrics`."""
    outcomes = {name: predictor.outcomes(split) for name, split in data.evals.items()}
    fresh = results.validation_metrics(data, data.scores(outcomes), outcomes["eval"])
    record, checksum = directory.record(), validation_fingerprint(data.evals)
    findings = list(data.findings)
    if record and not record.validated:
        record = replace(record, content=record.content | {VALIDATION: checksum})
    elif record and record.content[VALIDATION] != checksum:
        place = data_settings.eval_dataset_path or data_settings.data_dir or "other data"
        fresh |= {"scored_on": str(place), "scored_checksum": checksum}
    elif record and "eval" in metrics and "scored_on" not in metrics:
        # Its baselines knew the training set.
        fresh |= {k: v for k, v in metrics.items() if k.startswith(_OTHER_MODELS)}
        stored = (Finding(**each) for each in metrics.get("findings", ()))
        findings = [each for each in stored if each.kind not in SCORE_FINDINGS]
    stale = ("eval", *_OTHER_MODELS, "scored_", "out_of_fold", "halves")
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
    """Return the model to score, its path if it is TensorFlow's, and whether it is the job's own.

    It is --initial_checkpoint, unless the job was trained from that, or that has no head. Users of
    google-research/bert score with the same flags that they trained with.
    """
    given = settings.model.initial_checkpoint
    started_from = record and record.started_from(flag_values(settings)["initial_checkpoint"])
    own_paths = paths.absolute(directory.path), paths.absolute(directory.url(MODEL))
    names_own = given and paths.absolute(given) in own_paths
    if given and not names_own and not started_from:
        source = open_source(settings.model)
        if source.can_score(settings.data.problem_type):
            return source, None, False
    if record and not record.finished:
        raise InputError(
            f"The job in {directory.path} has not finished. Finish its training first."
        )
    opened = directory.open_model(settings.model)
    if opened is None:
        headless = f"{given} has no trained head, and " if given and not names_own else ""
        raise InputError(
            f"{headless}{directory.path} holds no model. "
            "Train first, or give a fine-tuned model as --initial_checkpoint."
        )
    source, latest = opened
    if not source.head_trained:
        raise InputError(f"The model in {directory.path} has no trained head. Train it first.")
    return source, latest, latest is None


def _clear_other_results(
    directory: JobDirectory, flags: str, stages: Stages, overwrite: bool
) -> None:
    """Remove another command's results from a directory without a job, or refuse to."""
    if directory.flags() == flags:
        return
    other = not directory.has_model() and directory.names_another_model(flags)
    in_the_way = [*SCORES] if stages.evaluate or other else []
    in_the_way += [TEST_RESULTS] if stages.predict or other else []
    for name in filter(directory.exists, [*in_the_way, *directory.task_files()]):
        if not overwrite:
            raise InputError(
                f"{directory.url(name)} holds another run's results. Choose another --job-dir, or "
                "pass --overwrite to replace them."
            )
        directory.remove(name)
