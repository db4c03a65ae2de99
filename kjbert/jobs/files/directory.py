"""The job directory: the names of the files that a job stores, and how to read and write them."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import xxhash

from kjbert import formats
from kjbert.config.settings import ModelSettings
from kjbert.data.replay.sample import Replay
from kjbert.data.rows import RowHistory
from kjbert.errors import FlagName, InputError
from kjbert.jobs.files.record import JobRecord
from kjbert.model.spec import Weights
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.storage.lock import JobLock
from kjbert.tasks import TASKS
from kjbert.tasks.task import TEST_RESULTS
from kjbert.weights.source import Source, open_source
from kjbert.weights.tensorflow import checkpoint as tf_checkpoint

log = logging.getLogger(__name__)

RECORD, FLAGS, HISTORY, SUMMARIES = "job.json", "run.flags", "history.jsonl", "summaries"
CHECKPOINTS, MODEL, EXPORTS, PREDICTIONS = "checkpoints", "model", "export", TEST_RESULTS
SCORES = "metrics.json", "eval_results.txt", "report.html", "mistakes.csv"
METRICS, EVAL_RESULTS, REPORT, MISTAKES = SCORES
FOLDS, SUSPECTS, TEACHER = "fold_scores", "suspects.csv", "teacher_scores.safetensors"
REPLAY, BEFORE, TO_LABEL = "replay.json", "starting_model.safetensors", "to_label.csv"
# Any other file is the user's, and is left alone. The record is first, so that it is removed
# first: whatever a killed process leaves behind is then not mistaken for a whole run.
OUTPUTS = (
    *(RECORD, CHECKPOINTS, FOLDS, MODEL, EXPORTS, SUMMARIES, HISTORY, FLAGS, PREDICTIONS),
    *(SUSPECTS, TEACHER, BEFORE, REPLAY, TO_LABEL, *SCORES),
)

Metrics = dict[str, Any]


def plain_scores(scores: dict[str, Any]) -> dict[str, float]:
    """Return a validation set's metrics without its counts, classes and calibration."""
    others = ("examples", "entities", "per_class", "calibration_error")
    return {name: value for name, value in scores.items() if name not in others}


class JobDirectory(Folder):
    """The folder that --job-dir names, on a disk or in a bucket."""

    @contextmanager
    def locked(self) -> Iterator[JobLock]:
        """Hold the lock that every write needs, and first repair what a killed process left."""
        with JobLock(self) as lock:
            self.recover()
            yield lock

    def holds_outputs(self) -> bool:
        """Return whether any file has a name that a job would write."""
        return not set(self.list()).isdisjoint(OUTPUTS)

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        """Remove all that a job has written, except the names in `keep`."""
        for name in (*OUTPUTS, *self.task_files()):
            if name not in keep:
                self.remove(name)

    def refuse_to_lose_labels(self) -> None:
        """Raise an InputError if there is a to_label.csv that is not as the job wrote it."""
        if self.exists(TO_LABEL):
            record = self.record()
            if not record or record.to_label != xxhash.xxh3_128_hexdigest(
                self.read_bytes(TO_LABEL)
            ):
                raise InputError(
                    f"{self.url(TO_LABEL)} has been edited, and would be lost with its labels. "
                    "Move it out of that folder, or choose another ",
                    FlagName("job-dir"),
                    ".",
                )

    def task_files(self) -> list[str]:
        """Return the names of a task's `answer_files`, if at least its first two exist."""
        present = (
            t.answer_files for t in TASKS.values() if all(map(self.exists, t.answer_files[:2]))
        )
        return [name for names in present for name in names]

    def record(self) -> JobRecord | None:
        """Read job.json, or return None if there is none."""
        if not self.exists(RECORD):
            return None
        problem = ", or is not kjbert's. Choose another "
        remedy = FlagName("job-dir"), ", or delete that file and pass --overwrite."
        with self._reading(RECORD, formats.JOB, problem, *remedy) as stored:
            del stored["format_version"]
            return JobRecord.from_json(stored)

    def write_record(self, record: JobRecord) -> None:
        """Write job.json."""
        content = {"format_version": formats.JOB.version, **vars(record)}
        self.write_text(RECORD, json.dumps(content, indent=2) + "\n")

    def metrics(self) -> Metrics:
        """Read metrics.json, which must exist."""
        remedy = ". Delete it, and run the command again."
        with self._reading(METRICS, formats.METRICS, remedy) as metrics:
            # Earlier releases stored `warnings`. Version 1 has them in place of `findings`.
            if warnings := metrics.pop("warnings", None):
                findings = [{"kind": "not_learnt", "message": text} for text in warnings]
                metrics.setdefault("findings", findings)
            return metrics

    def write_metrics(self, metrics: Metrics) -> None:
        """Write metrics.json, and eval_results.txt in the format of google-research/bert."""
        self.write_text(METRICS, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
        if scores := metrics.get("eval"):
            results = {f"eval_{name}": value for name, value in plain_scores(scores).items()}
            results |= {"global_step": metrics.get("exported_step", 0), "loss": scores["loss"]}
            lines = [f"{name} = {value}\n" for name, value in sorted(results.items())]
            self.write_text(EVAL_RESULTS, "".join(lines))

    def replay(self) -> Replay | None:
        """Return the rows that the job has stored for a later one, if any."""
        if not self.exists(REPLAY):
            return None
        remedy = ". Copy the job again, or delete that file."
        with self._reading(REPLAY, formats.REPLAY, remedy) as content:
            return Replay.from_json(content)

    def split_history(self) -> RowHistory | None:
        """Return what it takes, beside the job's flags, to hold out the very rows that it did."""
        replay = self.replay()
        return replay.history if replay and replay.split_by_history else None

    def flags(self) -> str | None:
        """Read run.flags, or return None if there is none."""
        return self.read_text(FLAGS) if self.exists(FLAGS) else None

    def names_another_model(self, flags: str) -> bool:
        """Return whether run.flags has another --initial_checkpoint than the text `flags`."""

        def model_lines(text: str) -> list[str]:
            return [line for line in text.splitlines() if line.startswith("--initial_checkpoint=")]

        stored = self.flags()
        return stored is not None and model_lines(stored) != model_lines(flags)

    def has_model(self) -> bool:
        """Return whether `model/` holds a model."""
        return self.exists(f"{MODEL}/config.json")

    def own_model(self) -> Source:
        """Open `model/`, or raise an InputError if it is missing or damaged."""
        return open_source(ModelSettings(self.url(MODEL)))

    def is_intact(self) -> bool:
        """Return whether a finished job's model opens, so that it need not be finalized again.

        Lost scores are made again from the last checkpoint. Without one, the model is only scored.
        """
        if not self.exists(MODEL) or (self.exists(CHECKPOINTS) and not self.exists(METRICS)):
            return False
        with suppress(InputError):
            return bool(self.own_model())
        log.warning("%s is damaged, so it is made again.", self.url(MODEL))
        return False

    def files_of_another_model(self, flags: str) -> list[str]:
        """Return the files that a model replaces when it is exported here with these `flags`."""
        if self.exists(RECORD):
            return list(filter(self.exists, OUTPUTS))
        # Without a record, `summaries/` is that of Google's tools, and stays.
        results = [FLAGS, *SCORES, PREDICTIONS] if self.names_another_model(flags) else []
        return list(filter(self.exists, [MODEL, EXPORTS, *results]))

    def holds(self, weights: Weights) -> bool:
        """Return whether `model/` has exactly these weights."""
        try:
            stored = self.own_model().load(None, 0) if self.has_model() else {}
        except InputError:
            return False
        return stored.keys() == weights.keys() and all(
            np.array_equal(array, weights[name]) for name, array in stored.items()
        )

    def open_model(self, settings: ModelSettings) -> tuple[Source, str | None] | None:
        """Open `model/`, or else the latest TensorFlow checkpoint, whose path is returned too."""
        if not self.has_model() and paths.is_dir(self.path):
            with self.locked():  # a killed export may have moved it aside
                pass
        if self.has_model():  # it has its own config, whatever the job was trained from
            changes: Any = {"initial_checkpoint": self.url(MODEL), "bert_config_file": None}
            return open_source(dataclasses.replace(settings, **changes)), None
        if paths.is_dir(self.path) and (latest := tf_checkpoint.find_in_folder(self.path)):
            return open_source(dataclasses.replace(settings, initial_checkpoint=latest)), latest
        return None

    @contextmanager
    def _reading(self, name: str, stored_as: formats.Format, *remedy: object) -> Iterator[Any]:
        """Yield a JSON file's content. If it proves malformed, the error ends with `remedy`."""
        try:
            content = json.loads(self.read_bytes(name))
            stored_as.check(content["format_version"], self.url(name))
            yield content
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.url(name)} is damaged", *remedy) from error


def job_of(model: str) -> JobDirectory | None:
    """Return the job directory that `model` is, or whose `model/` it is, or else None."""
    if model.startswith(("hf://", "kaggle://")) or not paths.is_dir(model):
        return None
    is_inner = paths.absolute(model).endswith(f"/{MODEL}")
    places = map(JobDirectory, [model, paths.parent(model)] if is_inner else [model])
    return next((job for job in places if job.exists(FLAGS) or job.exists(RECORD)), None)
