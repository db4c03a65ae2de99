"""`kjbert evaluate`: scores a model on other data, and writes nothing to the model's job."""

import logging
from dataclasses import replace
from typing import Any

from kjbert.config.render import render_flags
from kjbert.config.resolve import MODES
from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.data.checks.model import check_length
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.errors import InputError, renaming
from kjbert.inference.predictor import Predictor, open_model, warn_of_unused_devices
from kjbert.inference.runners.gathering import gather
from kjbert.jobs.comparison import check_comparable, compare
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import FLAGS, PREDICTIONS, REPORT, SCORES, JobDirectory
from kjbert.jobs.scoring import check_can_score, ready_to_score
from kjbert.model.spec import TrainedModel
from kjbert.tasks import statistics
from kjbert.weights.source import Source

log = logging.getLogger(__name__)

CHANGES = "changes.csv"


def evaluation(settings: JobSettings, precision: str, against: str | None = None) -> dict[str, Any]:
    """Return the fields of `eval` in metrics.json. A `job_dir` gets the report and the mistakes.

    With the path of an older model to compare `against`, the result also has their `difference`.
    """
    output = settings.output
    directory = JobDirectory(output.job_dir) if output.job_dir else None
    if directory:
        _results_to_replace(directory, output.overwrite)
    source, old_source = open_model(settings.model), None
    if not settings.data.eval_dataset_path:  # A file may hold search data, which needs no head.
        check_can_score(source, settings.data.problem_type)
    if against:
        with renaming({"initial_checkpoint": "--against"}):
            old_source = open_model(ModelSettings(initial_checkpoint=against))
    log.info("Scoring the model: %s", source.description)
    model, data, cores = ready_to_score(settings, source)
    warn_of_unused_devices(settings.cores)
    predictor = Predictor(model, cores, precision=precision)
    old = old_source and _old_predictor(old_source, predictor, data, settings.data)
    if directory:
        directory.check_writable()
    outcomes = {name: predictor.outcomes(split) for name, split in data.evals.items()}
    metrics = results.base_metrics(data.task, source.description, cores)
    metrics |= results.validation_metrics(data, data.scores(outcomes), outcomes["eval"])
    metrics["precision"] = precision
    comparison = None
    if old and against:
        comparison = compare(data, outcomes["eval"], old, against, settings.data.task_flags)
        metrics["difference"] = comparison.difference
    metrics = results.with_findings(metrics, data, outcomes["eval"], data.findings)
    results.log_summary(data.task, metrics)
    if directory:
        with directory.locked():
            for name in _results_to_replace(directory, output.overwrite):
                directory.remove(name)
            directory.write_text(FLAGS, render_flags(settings))
            directory.write_metrics(metrics)
            if comparison:
                directory.write_bytes(CHANGES, comparison.csv())
            results.write_report(directory, metrics, data, outcomes["eval"], trained=False)
        log.info("See %s", directory.url(REPORT))
    elif comparison and comparison.rows:
        log.info("With --output_dir, %s lists the rows that changed.", CHANGES)
    return metrics["eval"] | ({"difference": comparison.difference} if comparison else {})


def scores_of(
    predictor: Predictor, settings: DataSettings, against: tuple[str, Predictor] | None = None
) -> dict[str, Any]:
    """Return the same fields as `evaluation`, for a model that is already loaded.

    `against` is an older model with its name. The `difference` then also has the changed `rows`.
    """
    task = predictor.task
    data = load_job_data(
        settings,
        MODES["eval"],
        architecture=predictor.architecture,
        vocabulary=predictor.vocabulary,
        trained_task=task,
        seed=0,
    )
    examples = data.evals["eval"]
    if against:
        check_comparable(data, predictor.vocabulary, against[1].task, against[1].vocabulary)
    # The data's task may have other flags than the predictor's, which change the answers.
    outcomes = gather(data.task, predictor.runner(None), examples, as_outcomes=True)
    scores = data.scores({"eval": outcomes})["eval"]
    scores |= statistics.details(data.task, outcomes, examples.truth)
    if not against:
        return scores
    found = compare(data, outcomes, against[1], against[0], settings.task_flags)
    rows = [dict(zip(found.columns, row, strict=True)) for row in found.rows]
    return scores | {"difference": found.difference | {"rows": rows}}


def _old_predictor(
    source: Source, new: Predictor, data: JobData, settings: DataSettings
) -> Predictor:
    """Load the model of --against. It cuts texts in its own way, unless flags set that for both."""
    check_can_score(source, data.task.problem_type)
    task = source.head_task if source.head_trained else data.task
    task = task if data.task.has_head else source.embedding_task()
    assert task is not None
    check_comparable(data, new.model.vocabulary, task, source.vocabulary)
    length = settings.max_seq_length or task.max_seq_length
    task = replace(task, max_seq_length=length, truncation=settings.truncation or task.truncation)
    check_length(length, source.architecture)
    log.info("Comparing it with: %s", source.description)
    model = TrainedModel(source.architecture, source.load(task, 0), task, source.vocabulary)
    return Predictor(model, new.cores, precision=new.precision)


def _results_to_replace(directory: JobDirectory, overwrite: bool) -> list[str]:
    """Return the earlier results in a folder. Refuse a job's, and others without `overwrite`."""
    if directory.record() or directory.has_model():
        raise InputError(
            f"--output_dir={directory.path} holds a job, whose scores would be lost. Choose "
            "another folder, such as a new one inside it."
        )
    written = [*SCORES, FLAGS, PREDICTIONS, CHANGES, *directory.task_files()]
    names = list(filter(directory.exists, written))
    if names and not overwrite:
        raise InputError(
            f"{directory.url(names[0])} exists. Choose another --output_dir, or pass --overwrite."
        )
    return names
