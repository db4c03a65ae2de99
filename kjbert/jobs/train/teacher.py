"""Distillation: a trained model's probabilities become the targets of the job's own model."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.data.examples import JobData
from kjbert.errors import InputError, renaming
from kjbert.inference.predictor import Predictor, stored_model
from kjbert.jobs.files.directory import TEACHER, JobDirectory
from kjbert.jobs.files.record import model_fingerprint
from kjbert.runtime.planning.plan import CorePlan
from kjbert.storage import array_file
from kjbert.tasks import Task
from kjbert.weights.head import head_columns
from kjbert.weights.source import Source, open_source
from kjbert.wording import count

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096


def with_teacher(settings: JobSettings, data: JobData) -> JobData:
    """Check any teacher, and give `data` its checksum and its thresholds. It is not run yet."""
    if not settings.data.teacher:
        return data
    source, task, columns = _open_teacher(settings.data, data.task)
    checksum = model_fingerprint(stored_model(source, task))
    return replace(data, task=data.task.with_thresholds_of(task, columns), teacher=checksum)


def load_or_teach(
    folder: JobDirectory,
    content: dict[str, str],
    settings: DataSettings,
    data: JobData,
    cores: CorePlan,
    batch_size: int,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Run the teacher, and return `JobData.soft_targets` and `teacher` of metrics.json.

    Both are stored under the job's `content`, for a resume to reuse.
    """
    with suppress(array_file.DamagedError):
        stored = array_file.read(folder, TEACHER)
        if stored.manifest.get("content") == content:
            return stored.arrays["targets"], stored.manifest["metrics"]
    assert data.train is not None
    source, teacher_task, columns = _open_teacher(settings, data.task)
    task, predictor = data.task, Predictor(stored_model(source, teacher_task), cores, batch_size)

    def logits(texts: Any) -> np.ndarray:
        return predictor.logits(predictor.encode(texts).examples)[:, columns]

    keys = [key for key in ("train", "unlabelled") if key in data.rows]
    texts = [row for key in keys for row in data.rows[key].texts]
    log.info("The teacher, %s, scores %s.", source.description, count(len(texts), "row"))
    starts = range(0, len(texts), _ROWS_AT_A_TIME)
    chunks = (logits(texts[start : start + _ROWS_AT_A_TIME]) for start in starts)
    targets = task.soft_targets(data.train.truth, chunks)
    metrics = {"model": source.description, "unlabelled_rows": len(texts) - len(data.train)}
    if scored := data.evals.get("eval"):
        eval_logits, speed = _timed(logits, data)
        outcomes = task.outcomes(scored.truth, eval_logits)
        metrics |= task.score(outcomes, scored.truth, scored.weights) | {"rows_per_second": speed}
    manifest = {"content": content, "metrics": metrics}
    array_file.write(folder, TEACHER, {"targets": targets}, manifest)
    return targets, metrics


def _open_teacher(settings: DataSettings, student: Task) -> tuple[Source, Task, list[int]]:
    """Return the model that --teacher names, its task, and its output for each of the student's."""
    name = settings.teacher
    with renaming({"initial_checkpoint": "--teacher"}):
        source = open_source(ModelSettings(name, legacy=settings.legacy))
    task = source.head_task
    if task is None or not source.head_trained or source.vocabulary is None:
        raise InputError(
            f"--teacher={name} lacks a trained head or a vocabulary. Fine-tune it on this task "
            "with `kjbert train`, and give that job's directory."
        )
    if settings.legacy and source.task is None:
        task = replace(task, max_seq_length=min(128, task.max_seq_length))
    columns = head_columns(source.head_outputs, task, student)
    if columns is None or task.num_texts not in (None, student.num_texts):
        texts = count(task.num_texts or 1, "text"), count(student.num_texts or 1, "text")
        raise InputError(
            f"--teacher={name} predicts {task.description} from {texts[0]}, but the data has "
            f"{student.description} for {texts[1]}. Train the teacher on this task."
        )
    return source, task, columns


def student_speed(predictor: Predictor, data: JobData) -> float:
    """Return the validation rows that the student predicts a second, timed as the teacher is."""
    predictor.logits(data.evals["eval"].take(np.arange(1)))  # compiles
    return _timed(lambda texts: predictor.logits(predictor.encode(texts).examples), data)[1]


def _timed(logits: Callable[[Any], np.ndarray], data: JobData) -> tuple[np.ndarray, float]:
    """Return the logits of the validation texts, and how many rows were predicted a second."""
    started = time.perf_counter()
    result = logits(data.rows["eval"].texts)
    return result, round(len(result) / (time.perf_counter() - started), 1)
