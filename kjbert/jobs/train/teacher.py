"""Distillation: a trained model's probabilities become the targets of the job's own model."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.data.examples import JobData
from kjbert.errors import InputError, renaming
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files.directory import TEACHER, JobDirectory
from kjbert.jobs.files.record import model_fingerprint
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.storage import array_file
from kjbert.tasks import Task
from kjbert.weights.head import head_columns
from kjbert.weights.source import open_source
from kjbert.wording import count

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096


class SoftTargets(NamedTuple):
    """What a teacher has made of the training rows and the unlabelled ones."""

    targets: np.ndarray  # for `JobData.soft_targets`
    metrics: dict[str, Any]  # `teacher` of metrics.json


class Teacher:
    """The model that --teacher names. One that does not fit `data` raises an InputError."""

    def __init__(self, settings: DataSettings, data: JobData) -> None:
        name = settings.teacher
        with renaming({"initial_checkpoint": "--teacher"}):
            self._source = source = open_source(ModelSettings(name, legacy=settings.legacy))
        task = source.head_task
        if task is None or not source.head_trained or source.vocabulary is None:
            raise InputError(
                f"--teacher={name} lacks a trained head or a vocabulary. Fine-tune it on this "
                "task with `kjbert train`, and give that job's directory."
            )
        if settings.legacy and source.task is None:
            task = replace(task, max_seq_length=min(128, task.max_seq_length))
        columns = head_columns(source.head_outputs, task, data.task)
        if columns is None or task.num_texts not in (None, data.task.num_texts):
            texts = count(task.num_texts or 1, "text"), count(data.task.num_texts or 1, "text")
            raise InputError(
                f"--teacher={name} predicts {task.description} from {texts[0]}, but the data has "
                f"{data.task.description} for {texts[1]}. Train the teacher on this task."
            )
        self._task, self._columns, self._data = task, columns, data

    def student_task(self) -> Task:
        """Return the data's task with the teacher's thresholds, which suit its probabilities."""
        return self._data.task.with_thresholds_of(self._task, self._columns)

    def fingerprint(self) -> str:
        """Return a checksum of the teacher, by which a resume recognizes it."""
        return model_fingerprint(self._model())

    def teach(self, cores: CorePlan, batch_size: int) -> SoftTargets:
        """Run the teacher on all training texts, and score it on the validation set."""
        data, task, name = self._data, self._data.task, self._source.description
        assert data.train is not None
        predictor = Predictor(self._model(), cores, batch_size)

        def logits(texts: Any) -> np.ndarray:
            return predictor.logits(predictor.encode(texts).examples)[:, self._columns]

        keys = [key for key in ("train", "unlabelled") if key in data.rows]
        texts = [row for key in keys for row in data.rows[key].texts]
        log.info("The teacher, %s, scores %s.", name, count(len(texts), "row"))
        starts = range(0, len(texts), _ROWS_AT_A_TIME)
        chunks = (logits(texts[start : start + _ROWS_AT_A_TIME]) for start in starts)
        targets = task.soft_targets(data.train.truth, chunks)
        metrics = {"model": name, "unlabelled_rows": len(texts) - len(data.train)}
        if scored := data.evals.get("eval"):
            eval_logits, speed = _timed(logits, data)
            metrics |= task.score(
                task.outcomes(scored.truth, eval_logits), scored.truth, scored.weights
            )
            metrics["rows_per_second"] = speed
        return SoftTargets(targets, metrics)

    def _model(self) -> TrainedModel:
        source = self._source
        return TrainedModel(
            source.architecture, source.load(None, 0), self._task, source.vocabulary
        )


def with_teacher(settings: JobSettings, data: JobData) -> JobData:
    """Check the teacher, if there is one, and note it in `data`. It is not run yet."""
    if not settings.data.teacher:
        return data
    teacher = Teacher(settings.data, data)
    return replace(data, task=teacher.student_task(), teacher=teacher.fingerprint())


def load_or_teach(
    folder: JobDirectory,
    content: dict[str, str],
    settings: DataSettings,
    data: JobData,
    cores: CorePlan,
    batch_size: int,
) -> SoftTargets:
    """Return the soft targets. They are stored under the job's `content`, for a resume to reuse."""
    with suppress(array_file.DamagedError):
        stored = array_file.read(folder, TEACHER)
        if stored.manifest.get("content") == content:
            return SoftTargets(stored.arrays["targets"], stored.manifest["metrics"])
    result = Teacher(settings, data).teach(cores, batch_size)
    manifest = {"content": content, "metrics": result.metrics}
    array_file.write(folder, TEACHER, {"targets": result.targets}, manifest)
    return result


def student_speed(predictor: Predictor, data: JobData) -> float:
    """Return the validation rows that the student predicts a second, timed as the teacher is."""
    predictor.logits(data.evals["eval"].take(np.arange(1)))  # compiles
    return _timed(lambda texts: predictor.logits(predictor.encode(texts).examples), data)[1]


def _timed(logits: Callable[[Any], np.ndarray], data: JobData) -> tuple[np.ndarray, float]:
    """Return the logits of the validation texts, and how many rows were predicted a second."""
    started = time.perf_counter()
    result = logits(data.rows["eval"].texts)
    return result, round(len(result) / (time.perf_counter() - started), 1)
