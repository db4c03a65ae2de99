"""The rows of an earlier job: its replay.json, or its data files read again."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kjbert.config.parse import settings_from_values
from kjbert.config.settings import DataSettings, DataSource, JobSettings, Stages, is_path
from kjbert.config.table import SECTION_OF
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.data.replay.sample import Replay
from kjbert.data.rows import RowHistory
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError
from kjbert.jobs.files.directory import REPLAY, JobDirectory, job_of
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.model.spec import TrainedModel
from kjbert.tasks.named_labels import classes_of
from kjbert.weights.source import Source

_SOURCES = ("task_name", "tfds_name", *(f"{s}_dataset_path" for s in ("train", "eval", "test")))


def write_replay(directory: JobDirectory, data: JobData) -> None:
    """Store the rows of a job that has trained on a user's own labelled texts."""
    if "train" in data.rows and not data.task.name and data.task.needs_labels:
        directory.write_text(REPLAY, Replay.of(data).to_json())


def earlier_rows(settings: JobSettings, source: Source) -> dict[str, Any]:
    """Return the keywords `replay` and `history` of `load_job_data`, for a job that trains.

    The replay is that of the job whose model is `source`. The history also has the teacher's rows.
    """
    names = settings.model.initial_checkpoint, settings.data.teacher
    job, teacher = (job_of(name) if name else None for name in names)
    replay, record = (job.replay(), job.record()) if job else (None, None)
    if record and replay is None and settings.data.old_classes != "drop":
        replay = _rebuild_replay(record, source)
    history = RowHistory()
    for each in filter(None, (replay, teacher.replay() if teacher else None)):
        history = history.joined(each.history)
    keywords = {"replay": replay, "history": history}
    return {name: value for name, value in keywords.items() if value}


def _rebuild_replay(record: JobRecord, source: Source) -> Replay:
    """Make the replay of a job that stored none, if its data is still there and unchanged."""
    settings, seed = as_trained(DataSettings(), record)
    path = settings.train_dataset_path
    has_classes = source.task and classes_of(source.task)
    if not has_classes or not is_path(path) or path == "-":
        return Replay()
    flags = record.flags
    is_patient = flags["early_stopping_patience"] != "0"
    selects = not (record.legacy or flags["best_metric"] or is_patient)
    settings, stages = replace(settings, test_dataset_path=None), Stages(evaluate=record.validated)
    with suppress(InputError):
        keywords = {
            "selects": selects,
            "folds": "given" if selects and flags["num_folds"] else None,
        }
        data = read_again(path, settings, stages, source, trained_task=None, seed=seed, **keywords)
        checksum = fingerprint([data.train, data.tuning, data.unlabelled])
        if checksum == record.content["the training data"] and "train" in data.rows:
            return Replay.of(data)
    return Replay()


def as_trained(data: DataSettings, record: JobRecord) -> tuple[DataSettings, int]:
    """Fill in the data flags that `data` leaves unset from a job's record, and add its seed."""
    defaults = DataSettings()
    names = ["validation_fraction", "recipe"] if not data.eval_dataset_path else []
    if not any(getattr(data, name) for name in _SOURCES):
        names = [name for name, section in SECTION_OF.items() if section == "data"]
    elif not data.train_dataset_path and not data.tfds_name:
        names = []
    stored = {name: record.flags.get(name) or None for name in (*names, "seed")}
    recorded = settings_from_values({**stored, "mode": "eval"}, complete=False)
    unset = [name for name, default in vars(defaults).items() if getattr(data, name) == default]
    values = {name: getattr(recorded.data, name) for name in unset if name in names}
    values["task_flags"] = {**recorded.data.task_flags, **data.task_flags}
    return replace(data, **values, legacy=record.legacy), recorded.training.seed


def read_again(
    path: str, settings: DataSettings, stages: Stages, model: Source | TrainedModel, **keywords: Any
) -> JobData:
    """Call `load_job_data` without its log, unless `path` is a pipe, which would be waited for."""
    keywords |= {"architecture": model.architecture, "vocabulary": model.vocabulary}
    with reading_again(path):
        return load_job_data(settings, stages, **keywords)


@contextmanager
def reading_again(source: DataSource | None, remedy: str = "") -> Iterator[None]:
    """Silence the log of data that is read twice, and refuse a `source` that can be read once."""
    names = expand_paths(source, "train_dataset_path") if is_path(source) and source != "-" else []
    local = filter(os.path.exists, names)
    if source == "-" or not all(os.path.isfile(file) or os.path.isdir(file) for file in local):
        raise InputError(f"{source} is neither a file nor a folder. {remedy}".strip())
    logger = logging.getLogger("kjbert.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
