"""Distillation: a trained model's answers become what the job's own model learns."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.data.examples import JobData
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.jobs.files.directory import TEACHER, JobDirectory
from kjbert.jobs.files.record import JobRecord, model_fingerprint
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.storage import array_file
from kjbert.tasks import Task
from kjbert.weights.head import head_columns, stored_task
from kjbert.weights.source import open_source
from kjbert.wording import count

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096


class Teaching(NamedTuple):
    targets: np.ndarray  # for `JobData.soft_targets`
    metrics: dict[str, Any]  # `teacher` of metrics.json


class Teacher:
    """Making one refuses a model that cannot teach `data`."""

    def __init__(self, settings: DataSettings, data: JobData) -> None:
        name = settings.teacher
        try:
            self._source = source = open_source(ModelSettings(name, legacy=settings.legacy))
        except InputError as error:
            raise InputError(str(error).replace("--initial_checkpoint", "--teacher")) from None
        task = stored_task(source.task, source.head_outputs, source.architecture)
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

    def students_task(self) -> Task:
        """The data's task with the teacher's thresholds, which suit the probabilities it learns."""
        return self._data.task.with_thresholds_of(self._task, self._columns)

    def fingerprint(self) -> str:
        return model_fingerprint(self._model())

    def teach(self, settings: JobSettings, cores: CorePlan) -> Teaching:
        data, task, name = self._data, self._data.task, self._source.description
        assert data.train is not None
        predictor = Predictor(self._model(), cores, settings.validation.eval_batch_size)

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
            found, speed = _timed(logits, data)
            metrics |= task.score(task.outcomes(scored.truth, found), scored.truth, scored.weights)
            metrics["rows_per_second"] = speed
        return Teaching(targets, metrics)

    def _model(self) -> TrainedModel:
        source = self._source
        return TrainedModel(
            source.architecture, source.load(None, 0), self._task, source.vocabulary
        )


def with_teacher(settings: JobSettings, data: JobData) -> JobData:
    """Checks it, and notes which it is. It has scored nothing yet."""
    if not settings.data.teacher:
        return data
    teacher = Teacher(settings.data, data)
    return replace(data, task=teacher.students_task(), teacher=teacher.fingerprint())


def teaching_of(
    settings: JobSettings, data: JobData, cores: CorePlan, record: JobRecord, folder: JobDirectory
) -> Teaching:
    """It is stored, so that a resume neither waits for it nor differs by its rounding."""
    try:
        stored = array_file.read(folder, TEACHER)
        if stored.manifest.get("content") == record.content:
            return Teaching(stored.arrays["targets"], stored.manifest["metrics"])
    except array_file.DamagedError:
        pass
    found = Teacher(settings.data, data).teach(settings, cores)
    manifest = {"content": record.content, "metrics": found.metrics}
    array_file.write(folder, TEACHER, {"targets": found.targets}, manifest)
    return found


def student_speed(
    settings: JobSettings, data: JobData, cores: CorePlan, model: TrainedModel
) -> float:
    """Measured as the teacher's is."""
    predictor = Predictor(model, cores, settings.validation.eval_batch_size)
    predictor.logits(data.evals["eval"].take(np.arange(1)))  # compiles
    return _timed(lambda texts: predictor.logits(predictor.encode(texts).examples), data)[1]


def _timed(logits: Callable[[Any], np.ndarray], data: JobData) -> tuple[np.ndarray, float]:
    """The logits of the validation texts, and their rows a second."""
    started = time.perf_counter()
    found = logits(data.rows["eval"].texts)
    return found, round(len(found) / (time.perf_counter() - started), 1)
