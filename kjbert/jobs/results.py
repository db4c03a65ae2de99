"""Writes a job's scores and predictions."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from kjbert import formats
from kjbert.data.examples import JobData
from kjbert.jobs.directory import HISTORY, PREDICTIONS, REPORT, SUMMARIES, JobDirectory, Metrics
from kjbert.reports.run_report import render_report
from kjbert.reports.summary import summary_lines
from kjbert.runtime.plan import CorePlan
from kjbert.tasks import Task

log = logging.getLogger(__name__)


def base_metrics(task: Task, model: str, cores: CorePlan) -> Metrics:
    return {
        "format_version": formats.METRICS.version,
        "task": task.name,
        "labels": list(task.labels),
        "model": model,
        "cores": {"cores": cores.cores, "devices": cores.devices, "threads": cores.threads},
    }


def validation_metrics(data: JobData, scores: Mapping[str, Any], logits: np.ndarray) -> Metrics:
    """The scores, the majority class's beside them, and the warnings that they call for."""
    majority = {}
    for name, split in data.evals.items():
        assert split.labels is not None
        known = (
            split.labels if data.train is None or data.train.labels is None else data.train.labels
        )
        baseline = data.task.baseline_scores(known, split.labels, split.weights)
        majority[name.replace("eval", "majority")] = baseline
        if name == "eval":
            warnings = data.task.warnings(logits, split.labels, baseline)
    return {**scores, **majority, "warnings": warnings}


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
    logits: np.ndarray | None,
    trained: bool = True,
) -> None:
    """Unless the model was `trained` there, a history in the directory is not its own."""
    lines = (
        directory.read_text(HISTORY).splitlines() if trained and directory.exists(HISTORY) else []
    )
    page = render_report(
        metrics=metrics,
        history=list(map(json.loads, lines)),
        task=data.task,
        examples=data.evals.get("eval"),
        logits=logits,
        texts=data.eval_texts,
        flags=directory.flags() or "",
    )
    directory.write_text(REPORT, page)


def write_predictions(directory: JobDirectory, task: Task, logits: np.ndarray) -> None:
    """A row for each example: its probabilities, or in regression its score."""
    values = task.probabilities(logits)
    rows = ("\t".join(map(str, row)) + "\n" for row in values.astype(np.float32))
    directory.write_text(PREDICTIONS, "".join(rows))
    log.info("Wrote %s predictions to %s", f"{len(logits):,}", directory.url(PREDICTIONS))


def log_summary(task: Task, metrics: Metrics) -> None:
    for line in summary_lines(task, metrics):
        log.info("%s", line)
    if "scored_on" in metrics:
        log.info(
            "These scores are of %s, not of the job's own validation data.", metrics["scored_on"]
        )
    for warning in metrics.get("warnings", ()):
        log.warning("%s", warning)
