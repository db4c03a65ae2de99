"""Writes a job's scores and predictions."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kjbert import formats
from kjbert.data.examples import JobData
from kjbert.errors import InputError
from kjbert.reports.run_report import render_report
from kjbert.reports.summary import summary_lines
from kjbert.runtime.plan import CorePlan
from kjbert.storage.folder import Folder
from kjbert.tasks import Task

log = logging.getLogger(__name__)

SCORE_FILES = ("metrics.json", "eval_results.txt", "report.html")
PREDICTIONS_FILE = "test_results.tsv"
Metrics = dict[str, Any]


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


def read_metrics(folder: Folder) -> Metrics:
    place = folder.url("metrics.json")
    try:
        metrics = json.loads(folder.read_bytes("metrics.json"))
        formats.METRICS.check(metrics["format_version"], place)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{place} is damaged. Delete it, and run the command again.") from error
    return metrics


def write_metrics(folder: Folder, metrics: Metrics) -> None:
    """metrics.json, and eval_results.txt as google-research/bert writes it."""
    folder.write_text("metrics.json", json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    if scores := metrics.get("eval"):
        results = {f"eval_{name}": value for name, value in scores.items() if name != "examples"}
        results |= {"global_step": metrics.get("exported_step", 0), "loss": scores["loss"]}
        lines = [f"{name} = {value}\n" for name, value in sorted(results.items())]
        folder.write_text("eval_results.txt", "".join(lines))


def write_training_summary(folder: Folder, task: Task, metrics: Metrics, last: float) -> None:
    """As Model Garden writes it. `last` is the metric over the last loop's batches."""
    summary = {
        "total_training_steps": metrics["train"]["steps"],
        "train_loss": metrics["train"]["loss"],
        "last_train_metrics": last,
    }
    if scores := metrics.get("eval"):
        summary["eval_metrics"] = scores[task.batch_metric]
    folder.write_text("summaries/training_summary.txt", json.dumps(summary, indent=4))


def write_report(
    folder: Folder,
    metrics: Metrics,
    history: Iterable[dict[str, Any]],
    data: JobData,
    logits: np.ndarray | None,
    flags: str,
) -> None:
    page = render_report(
        metrics=metrics,
        history=list(history),
        task=data.task,
        examples=data.evals.get("eval"),
        logits=logits,
        texts=data.eval_texts,
        flags=flags,
    )
    folder.write_text("report.html", page)


def write_predictions(folder: Folder, task: Task, logits: np.ndarray) -> None:
    """A row for each example: its probabilities, or in regression its score."""
    values = task.probabilities(logits)
    rows = ("\t".join(map(str, row)) + "\n" for row in values.astype(np.float32))
    folder.write_text(PREDICTIONS_FILE, "".join(rows))
    log.info("Wrote %s predictions to %s", f"{len(logits):,}", folder.url(PREDICTIONS_FILE))


def log_summary(task: Task, metrics: Metrics) -> None:
    for line in summary_lines(task, metrics):
        log.info("%s", line)
    if "scored_on" in metrics:
        log.info(
            "These scores are of %s, not of the job's own validation data.", metrics["scored_on"]
        )
    for warning in metrics.get("warnings", ()):
        log.warning("%s", warning)
