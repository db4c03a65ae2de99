"""Reads and writes a job's replay.json: see `kjbert.data.replay.sample`."""

import logging
import os
from dataclasses import replace
from typing import Any

from kjbert.config.settings import DataSettings, JobSettings, Stages
from kjbert.data.examples import JobData
from kjbert.data.load import load_job_data
from kjbert.data.replay.sample import Replay
from kjbert.data.rows import RowHistory
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError
from kjbert.jobs.files.directory import REPLAY, JobDirectory, job_of
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.jobs.scoring import as_trained
from kjbert.storage import paths
from kjbert.tasks.named_labels import classes_of
from kjbert.weights.source import Source


def write_replay(directory: JobDirectory, data: JobData) -> None:
    """Store the rows of a job that has trained on a user's own labelled texts."""
    if "train" in data.rows and not data.task.name and data.task.needs_labels:
        directory.write_text(REPLAY, Replay.of(data).to_json())


def earlier_rows(settings: JobSettings, source: Source) -> dict[str, Any]:
    """Return the keywords `replay` and `history` of `load_job_data`, for a job that trains.

    The replay is that of the job whose model is `source`. The history also has the teacher's rows.
    """
    job, teacher = (
        job_of(name) if name else None
        for name in (settings.model.initial_checkpoint, settings.data.teacher)
    )
    replay, record = (job.replay(), job.record()) if job else (None, None)
    if record and replay is None and settings.data.old_classes != "drop":
        replay = _read_again(record, source)
    history = RowHistory()
    for each in filter(None, (replay, teacher.replay() if teacher else None)):
        history = history.joined(each.history)
    found = {"replay": replay, "history": history}
    return {name: value for name, value in found.items() if value}


def _read_again(record: JobRecord, source: Source) -> Replay:
    """For a job without the file: from its own data, if that is still there and unchanged."""
    settings, seed = as_trained(DataSettings(), record)
    path = settings.train_dataset_path
    has_classes = source.task and classes_of(source.task)
    if not (has_classes and path) or path == "-" or paths.names_memory(path):
        return Replay()
    flags = record.flags
    is_patient = flags["early_stopping_patience"] != "0"
    quiet = logging.getLogger("kjbert.data")
    level = quiet.level
    try:
        files = expand_paths(path, "train_dataset_path")
        if any(os.path.exists(f) and not (os.path.isfile(f) or os.path.isdir(f)) for f in files):
            return Replay()  # a pipe would be waited for
        quiet.setLevel(logging.ERROR)  # that job has said it all
        data = load_job_data(
            replace(settings, test_dataset_path=None),
            Stages(evaluate=record.validated),
            architecture=source.architecture,
            vocabulary=source.vocabulary,
            trained_task=None,
            seed=seed,
            selects=not (record.legacy or flags["best_metric"] or is_patient),
        )
    except InputError:
        return Replay()
    finally:
        quiet.setLevel(level)
    found = fingerprint([data.train, data.tuning, data.unlabelled])
    is_same = found == record.content["the training data"] and "train" in data.rows
    return Replay.of(data) if is_same else Replay()
