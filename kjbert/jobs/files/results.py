"""Builds metrics.json, and writes a job's report, its predictions and its lists of rows."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kjbert import formats
from kjbert.data.examples import Examples, JobData
from kjbert.data.rows import TextRows
from kjbert.findings import Finding
from kjbert.inference.files.writers import delimited
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files.directory import HISTORY, MISTAKES, REPORT, SUMMARIES, JobDirectory, Metrics
from kjbert.jobs.quality.baseline import Baseline
from kjbert.jobs.quality.suspects import Suspects
from kjbert.jobs.quality.verdict import score_findings
from kjbert.reports.next_steps import SUSPECTS, TO_LABEL, RunFiles
from kjbert.reports.run_report import render_report
from kjbert.reports.summary import NO_FINDINGS, model_name, summary_lines
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import Task, statistics
from kjbert.tasks.review import top_indices
from kjbert.tasks.search.task import SearchTask
from kjbert.tasks.task import CONFIDENCE
from kjbert.training.hooks.history import History

log = logging.getLogger(__name__)


def base_metrics(task: Task, model: str, cores: CorePlan) -> Metrics:
    """Return the fields of metrics.json that every job has."""
    return {
        "format_version": formats.METRICS.version,
        "task": task.name,
        "labels": list(task.labels),
        "model": model,
        "cores": {"cores": cores.cores, "devices": cores.devices, "threads": cores.threads},
    }


def validation_metrics(data: JobData, scores: Mapping[str, Any], outcomes: np.ndarray) -> Metrics:
    """Return the scores with their baselines and statistics. `outcomes` are those of "eval"."""
    task, examples, metrics = data.task, data.evals["eval"], dict(scores)
    metrics["eval"] = scores["eval"] | statistics.details(task, outcomes, examples.truth)
    for name, split in data.evals.items():
        # "majority" is a model that ignores the text, fitted to the training labels if known.
        known = split if data.train is None else data.train
        majority = task.baseline_scores(known.truth, split.truth, split.weights)
        metrics[name.replace("eval", "majority")] = majority
    if isinstance(task, SearchTask):
        metrics |= (
            {} if data.before is None else {"before": task.score(data.before, examples.truth)}
        )
        metrics["baseline"] = task.bm25_scores(examples.truth)
    return metrics | {
        "intervals": statistics.intervals(task, outcomes, examples.truth, examples.weights),
        "calibration": statistics.coverage(task, outcomes, examples.truth),
    }


def selection_metrics(
    data: JobData, outcomes: np.ndarray, metric: str | None, history: History
) -> Metrics:
    """Return the field of metrics.json that shows how far the validation score can be trusted.

    If `metric` chose the model among several validations, it is `selected`. Otherwise it is
    `halves`, the scores on two halves of the rows: a sweep chooses on one, and reports the other.
    """
    if metric and len(history.validations) > 1:
        return {"selected": {"metric": metric, "among": len(history.validations)}}
    examples, half = data.evals["eval"], np.arange(len(outcomes)) % 2
    if rows := data.rows.get("eval"):  # by its text, a row is in the same half under every seed
        half = rows.keys % 2
    if half.min() == half.max():
        return {}
    parts = (np.flatnonzero(half == side) for side in (0, 1))
    weights = np.ones(len(half)) if examples.weights is None else examples.weights
    return {"halves": [data.task.score(outcomes[p], examples.truth[p], weights[p]) for p in parts]}


def baseline_metrics(data: JobData, baseline: Baseline | None) -> Metrics:
    """Return the fields of metrics.json for the bag-of-words baseline, if there is one."""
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
        findings = score_findings(data.task, metrics, outcomes, data.evals["eval"].truth) + findings
    return metrics | {"findings": [finding._asdict() for finding in findings]}


def write_training_summary(
    directory: JobDirectory, task: Task, metrics: Metrics, last_metric: float
) -> None:
    """Write a summary as TensorFlow's Model Garden does. `last_metric` is of the last steps."""
    summary = {
        "total_training_steps": metrics["train"]["steps"],
        "train_loss": metrics["train"]["loss"],
        "last_train_metrics": last_metric,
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
    """Write report.html and mistakes.csv. Curves are drawn only if the model was `trained` here."""
    has_history = trained and directory.exists(HISTORY)
    lines = directory.read_text(HISTORY).splitlines() if has_history else []
    history, flags = list(map(json.loads, lines)), directory.flags() or ""
    lists = filter(directory.exists, (SUSPECTS, TO_LABEL) if trained else ())
    listed_rows = {name: _row_count(directory.read_bytes(name)) for name in lists}
    files = RunFiles(directory.path if trained else model_name(metrics["model"]), listed_rows)
    directory.write_text(REPORT, render_report(metrics, history, flags, data, outcomes, files))
    if outcomes is None:
        return
    labels = data.evals["eval"].truth
    worst = data.task.review(labels, outcomes).worst
    mistakes = _csv(_table(data, "eval", worst, labels[worst], outcomes[worst], {}))
    directory.write_bytes(MISTAKES, mistakes)
    if data.test is None:
        _write_predictions(directory, data.task.validation_files(outcomes, labels), len(outcomes))


def _row_count(table: bytes) -> int:
    """Count the rows below a CSV file's header. A line break between quotes ends no row."""
    return max(b"".join(table.split(b'"')[::2]).count(b"\n") - 1, 0)


def write_predictions(directory: JobDirectory, predictor: Predictor, test: Examples) -> None:
    """Predict the test set, and write the task's files of predictions."""
    files = predictor.task.test_files(predictor.logits(test), test.labels)
    _write_predictions(directory, files, len(test))


def _write_predictions(directory: JobDirectory, files: dict[str, str], rows: int) -> None:
    for name, text in files.items():
        directory.write_bytes(name, text.encode(errors="replace"))
    if files:
        log.info("Wrote %s predictions to %s", f"{rows:,}", ", ".join(map(directory.url, files)))


def log_summary(task: Task, metrics: Metrics) -> None:
    """Log the scores and the findings of metrics.json."""
    for line in summary_lines(task, metrics):
        log.info("%s", line)
    if other_rows := metrics.get("scored_on"):
        log.info("These scores are of %s, not of the job's own validation data.", other_rows)
    for finding in metrics.get("findings", ()):
        log.warning("%s", finding["message"])
    if metrics.get("findings") == [] and "eval" in metrics:
        log.info("%s", NO_FINDINGS)


def suspects_csv(data: JobData, found: list[Suspects]) -> bytes:
    """Return the content of suspects.csv, with the rows of all splits by their falling loss."""
    header, lines = [], []
    for split, indices, outcomes, losses in found:
        labels = data.splits[split].truth[indices]
        header, *rows = _table(data, split, indices, labels, outcomes, {"mean_loss": losses})
        lines += [row if split == "train" else ["", *row[1:]] for row in rows]  # no training rows
    order = top_indices(np.concatenate([each.losses for each in found]))
    return _csv([header, *(lines[i] for i in order)])


def _csv(lines: list[list[str]]) -> bytes:
    return delimited(lines, ",").encode(errors="replace")


def _table(
    data: JobData,
    split: str,
    indices: np.ndarray,
    labels: np.ndarray,
    outcomes: np.ndarray,
    numbers: dict[str, np.ndarray],
) -> list[list[str]]:
    """Format the rows `indices` of a split. The other arrays have one entry for each of them."""
    task, rows = data.task, data.rows.get(split, TextRows())
    if task.labels:
        numbers = {"confidence": outcomes[:, CONFIDENCE], **numbers}
    texts = ("text", "second_text")[: len(rows.texts[0]) if rows.texts else 0]
    more = {name: [f"{v:.4f}" for v in values] for name, values in numbers.items()}
    more |= task.mistake_columns(outcomes)
    lines = [["row", "id", "file", "line", *texts, "label", "predicted", *more]]
    answers = task.answer_texts(labels, outcomes)
    for i, pair, *values in zip(indices.tolist(), answers, *more.values(), strict=True):
        cells = [i + 1, *rows.origin(i), *(rows.texts[i] if texts else ())]
        lines.append([*map(str, cells), *pair, *values])
    return lines
