"""`--mode=export_only`: write a model out, with no data and no training."""

import dataclasses
import logging

from kjbert import tasks
from kjbert.config.render import render_flags
from kjbert.config.settings import JobSettings
from kjbert.data.glue import find_task
from kjbert.data.tfrecord_metadata import read_metadata
from kjbert.errors import InputError
from kjbert.jobs import own_model
from kjbert.jobs import record as records
from kjbert.jobs.exports import check_export_path, wanted_exports, write_exports, write_model
from kjbert.jobs.results import PREDICTIONS_FILE, SCORE_FILES
from kjbert.runtime.signals import Stop
from kjbert.spec import TrainedModel
from kjbert.storage.folder import Folder
from kjbert.storage.lock import JobLock
from kjbert.tasks import Task
from kjbert.weights.head import stored_task
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)


def export_job(settings: JobSettings, stop: Stop) -> None:
    folder, output = Folder(settings.output.job_dir), settings.output
    settings, source = _open(settings, folder)
    exports = wanted_exports(output, source.kind)
    task, seed = _task(settings, source), settings.training.seed
    if not (source.head_trained and source.head_fits(task)):
        log.warning("The exported head is not trained, so its predictions are random.")
        task = dataclasses.replace(task, trained=False)
    weights = source.load(task, seed)
    model = TrainedModel(source.architecture, weights, task, source.vocabulary)

    with JobLock(folder):
        folder.recover()
        record = records.JobRecord.read(folder)
        same = own_model.holds(folder, weights)
        replaced = [] if same else _of_another_model(settings, folder, record)
        if replaced and not output.overwrite:
            raise InputError(
                f"{folder.path} holds another model or run ({', '.join(replaced)}). Choose another "
                "--job-dir, or pass --overwrite to replace it. To export its own model, leave out "
                "--initial_checkpoint and the flags that name a task."
            )
        check_export_path(exports, [], output.overwrite, model)
        stop.respond("raise")
        kept = ["saved_model"] if same and folder.exists("model/saved_model.pb") else []
        if "job.json" in replaced:
            folder.remove("job.json")  # first, so that the new model is never taken for that run's
        write_model(folder, model, [*exports, *kept])
        for name in replaced:  # only now: the model may have been read from among them
            if name != "model":
                folder.remove(name)
        if not folder.exists("run.flags"):
            folder.write_text("run.flags", render_flags(settings))
        write_exports(folder, model, exports)
        if record and same:
            record.written = list(dict.fromkeys([*record.written, *exports]))
            record.write(folder)


def _open(settings: JobSettings, folder: Folder) -> tuple[JobSettings, Source]:
    """The model to export, and the settings that name it."""
    if settings.model.initial_checkpoint:
        which, source = "--initial_checkpoint", open_source(settings.model)
    elif own_model.has_model(folder):
        which, source = "the job's own model", own_model.open_own(settings.model, folder)
    elif latest := own_model.left_by_google(folder):
        model = dataclasses.replace(settings.model, initial_checkpoint=latest)
        settings = dataclasses.replace(settings, model=model)
        which, source = "the job's latest checkpoint", open_source(model)
    else:
        raise InputError(
            f"There is nothing to export: {folder.path} holds no model. Give "
            "--initial_checkpoint, or the --job-dir of a finished job."
        )
    log.info("Exporting %s: %s", which, source.description)
    return settings, source


def _of_another_model(
    settings: JobSettings, folder: Folder, record: records.JobRecord | None
) -> list[str]:
    """What must go before a new model is written. The summaries of Google's tools may stay."""
    names = ["model", "export"]
    if record:
        names = ["job.json", *records.OUTPUTS]
    elif own_model.names_another_model(folder, settings):
        names += ["run.flags", *SCORE_FILES, PREDICTIONS_FILE]
    return [name for name in names if folder.exists(name)]


def _task(settings: JobSettings, source: Source) -> Task:
    """The model's own task, or else what the flags tell of it."""
    data, architecture = settings.data, source.architecture
    task = stored_task(source.task, source.head_outputs, architecture)
    length = min(128, architecture.max_position_embeddings)
    if source.task and source.task.trained:
        if data.task_name not in (None, source.task.name):
            log.warning("The model keeps its own labels: --task_name has no effect here.")
    elif data.task_name:
        task = find_task(data.task_name).task(length, "head")
    elif data.input_meta_data_path:
        meta = read_metadata(data.input_meta_data_path)
        task = stored_task(None, meta.num_labels, architecture)
        assert task is not None
        task = dataclasses.replace(
            task,
            labels=meta.labels or task.labels,
            max_seq_length=min(meta.max_seq_length, architecture.max_position_embeddings),
            truncation=meta.truncation,
            num_texts=meta.num_texts,
        )
    task = task or tasks.numbered(2, max_seq_length=length)
    if (data.max_seq_length or 0) > architecture.max_position_embeddings:
        raise InputError(
            f"--max_seq_length={data.max_seq_length}, but the model has only "
            f"{architecture.max_position_embeddings} positions. Lower it."
        )
    return dataclasses.replace(
        task,
        max_seq_length=data.max_seq_length or task.max_seq_length,
        truncation=data.truncation or task.truncation,
    )
