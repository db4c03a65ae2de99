"""Writes a job's scores and predictions."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kjbert import formats
from kjbert.data.examples import Examples, JobData
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files.directory import (
    HISTORY,
    MISTAKES,
    REPORT,
    SUMMARIES,
    JobDirectory,
    Metrics,
)
from kjbert.jobs.files.row_lists import mistakes_csv
from kjbert.jobs.quality.baseline import Baseline
from kjbert.jobs.quality.verdict import score_findings
from kjbert.reports.run_report import render_report
from kjbert.reports.summary import NO_FINDINGS, summary_lines, verdict
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import Task, statistics
from kjbert.training.hooks.history import History

log = logging.getLogger(__name__)


def base_metrics(task: Task, model: str, cores: CorePlan) -> Metrics:
    return {
        "format_version": formats.METRICS.version,
        "task": task.name,
        "labels": list(task.labels),
        "model": model,
        "cores": {"cores": cores.cores, "devices": cores.devices, "threads": cores.threads},
    }


def validation_metrics(data: JobData, scores: Mapping[str, Any], outcomes: np.ndarray) -> Metrics:
    """The scores with all that stands beside them. `outcomes` are on the first validation set."""
    task, first, found = data.task, data.evals["eval"], dict(scores)
    found["eval"] = scores["eval"] | statistics.details(task, outcomes, first.truth)
    for name, split in data.evals.items():
        known = split if data.train is None else data.train
        majority = task.baseline_scores(known.truth, split.truth, split.weights)
        found[name.replace("eval", "majority")] = majority
    return found | {
        "intervals": statistics.intervals(task, outcomes, first.truth, first.weights),
        "calibration": statistics.coverage(task, outcomes, first.truth),
    }


def selection_metrics(
    data: JobData, outcomes: np.ndarray, metric: str | None, history: History
) -> Metrics:
    """Return what tells whether the validation rows chose the model, and so flatter its score.

    If `metric` chose among several validations, that is `selected`. Otherwise it is `halves`, the
    scores on two halves of the rows: a sweep chooses on one half, and reports the other.
    """
    if metric and len(history.validations) > 1:
        return {"selected": {"metric": metric, "among": len(history.validations)}}
    first, half = data.evals["eval"], np.arange(len(outcomes)) % 2
    if rows := data.rows.get("eval"):  # by its text, a row is in the same half under every seed
        half = rows.keys % 2
    if half.min() == half.max():
        return {}
    parts = (np.flatnonzero(half == side) for side in (0, 1))
    weights = np.ones(len(half)) if first.weights is None else first.weights
    return {"halves": [data.task.score(outcomes[p], first.truth[p], weights[p]) for p in parts]}


def baseline_metrics(data: JobData, baseline: Baseline | None) -> Metrics:
    if baseline is None:
        return {}
    task, labels, outcomes = data.task, data.evals["eval"].truth, baseline.outcomes
    scores = task.score(outcomes, labels) | statistics.details(task, outcomes, labels)
    return {"baseline": scores, "baseline_trained_on": baseline.trained_on}


def with_findings(
    metrics: Metrics, data: JobData, outcomes: np.ndarray | None, others: Iterable[Finding]
) -> Metrics:
    """Add `findings`: what the validation scores and `outcomes` show, followed by the `others`."""
    findings = list(others)
    if outcomes is not None:
        findings[:0] = score_findings(data.task, metrics, outcomes, data.evals["eval"].truth)
    return metrics | {"findings": [finding._asdict() for finding in findings]}


def write_training_summary(
    directory: JobDirectory, task: Task, metrics: Metrics, last: float
) -> None:
    """As Model Garden writes it. `last` is the metric over the last loop's batches."""
    summary = {
        "total_training_steps": metrics["train"]["steps"],
        "train_loss": metrics["train"]["loss"],
        "last_train_metrics": last,
    }
    if scores := metrics.get("eval"):
        summary["eval_metrics"] = scores[task.batch_metric]
    directory.write_text(f"{SUMMARIES}/training_summary.txt", json.dumps(summary, indent=4))


def write_report(
    directory: JobDirectory,
    metrics: Metrics,
    data: JobData,
    outcomes: np.ndarray | None,
    trained: bool = True,
) -> None:
    """Also mistakes.csv. Unless the model was `trained` there, a history is not its own."""
    lines = (
        directory.read_text(HISTORY).splitlines() if trained and directory.exists(HISTORY) else []
    )
    page = render_report(
        metrics=metrics,
        history=list(map(json.loads, lines)),
        task=data.task,
        examples=data.evals.get("eval"),
        outcomes=outcomes,
        rows=data.rows.get("eval"),
        flags=directory.flags() or "",
    )
    directory.write_text(REPORT, page)
    if outcomes is not None:
        directory.write_bytes(MISTAKES, mistakes_csv(data, outcomes).encode(errors="replace"))
        if data.test is None:
            files = data.task.validation_files(outcomes, data.evals["eval"].truth)
            _write_predictions(directory, files, len(outcomes))


def write_predictions(directory: JobDirectory, predictor: Predictor, test: Examples) -> None:
    files = predictor.task.test_files(predictor.logits(test), test.labels)
    _write_predictions(directory, files, len(test))


def _write_predictions(directory: JobDirectory, files: dict[str, str], rows: int) -> None:
    for name, text in files.items():
        directory.write_bytes(name, text.encode(errors="replace"))
    if files:
        log.info("Wrote %s predictions to %s", f"{rows:,}", ", ".join(map(directory.url, files)))


def log_summary(task: Task, metrics: Metrics) -> None:
    for line in summary_lines(task, metrics):
        log.info("%s", line)
    if "scored_on" in metrics:
        log.info(
            "These scores are of %s, not of the job's own validation data.", metrics["scored_on"]
        )
    for sentence in verdict(metrics):
        log.warning("%s", sentence)
    if metrics.get("findings") == [] and "eval" in metrics:
        log.info("%s", NO_FINDINGS)
