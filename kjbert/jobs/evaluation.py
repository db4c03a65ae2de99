"""`kjbert evaluate`: scores a model on other data, and writes nothing to the model's job."""

import logging
from typing import Any

from kjbert.config.render import render_flags
from kjbert.config.resolve import MODES
from kjbert.config.settings import DataSettings, JobSettings
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor, open_model, warn_of_unused_devices
from kjbert.jobs.files import results
from kjbert.jobs.files.directory import FLAGS, PREDICTIONS, REPORT, SCORES, JobDirectory
from kjbert.jobs.scoring import ready_to_score
from kjbert.tasks import statistics

log = logging.getLogger(__name__)


def evaluation(settings: JobSettings, precision: str) -> dict[str, Any]:
    """Return the fields of `eval` in metrics.json. A `job_dir` gets the report and the mistakes."""
    output = settings.output
    directory = JobDirectory(output.job_dir) if output.job_dir else None
    if directory:
        _results_to_replace(directory, output.overwrite)
    source = open_model(settings.model)
    if not source.can_score(settings.data.problem_type):
        raise InputError(
            f"{settings.model.initial_checkpoint} has no trained head, so its scores would be "
            "random. Fine-tune it with `kjbert train`, and give that job's directory."
        )
    log.info("Scoring the model: %s", source.description)
    model, data, cores = ready_to_score(settings, source)
    warn_of_unused_devices(settings.cores)
    predictor = Predictor(model, cores, precision=precision)
    if directory:
        directory.check_writable()
    outcomes = {name: predictor.outcomes(split) for name, split in data.evals.items()}
    metrics = results.base_metrics(data.task, source.description, cores)
    metrics |= results.validation_metrics(data, data.scores(outcomes), outcomes["eval"])
    metrics["precision"] = precision
    metrics = results.with_findings(metrics, data, outcomes["eval"], data.findings)
    results.log_summary(data.task, metrics)
    if directory:
        with directory.locked():
            for name in _results_to_replace(directory, output.overwrite):
                directory.remove(name)
            directory.write_text(FLAGS, render_flags(settings))
            directory.write_metrics(metrics)
            results.write_report(directory, metrics, data, outcomes["eval"], trained=False)
        log.info("See %s", directory.url(REPORT))
    return metrics["eval"]


def scores_of(predictor: Predictor, settings: DataSettings) -> dict[str, Any]:
    """Return the same fields as `evaluation`, for a model that is already loaded."""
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
    if data.task.flag_names:  # they may differ from the predictor's, and change the answers
        outcomes = data.task.outcomes(examples.truth, predictor.logits(examples))
    else:
        outcomes = predictor.outcomes(examples)
    scores = data.scores({"eval": outcomes})["eval"]
    return scores | statistics.details(data.task, outcomes, examples.truth)


def _results_to_replace(directory: JobDirectory, overwrite: bool) -> list[str]:
    """Return the earlier results in a folder. Refuse a job's, and others without `overwrite`."""
    if directory.record() or directory.has_model():
        raise InputError(
            f"--output_dir={directory.path} holds a job, whose scores would be lost. Choose "
            "another folder, such as a new one inside it."
        )
    names = list(filter(directory.exists, [*SCORES, FLAGS, PREDICTIONS, *directory.task_files()]))
    if names and not overwrite:
        raise InputError(
            f"{directory.url(names[0])} exists. Choose another --output_dir, or pass --overwrite."
        )
    return names
