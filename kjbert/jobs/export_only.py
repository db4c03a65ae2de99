"""`--mode=export_only`: write a model out, with no data and no training."""

import dataclasses
import logging
from pathlib import Path

from kjbert import tasks
from kjbert.config.render import render_flags
from kjbert.config.settings import DataSettings, JobSettings
from kjbert.data.checks.model import check_length
from kjbert.data.glue.tasks import find_task
from kjbert.data.tfrecord.metadata import read_metadata
from kjbert.errors import FlagName, InputError, RunError
from kjbert.jobs.files.directory import (
    EXPORTS,
    FLAGS,
    MODEL,
    OUTPUTS,
    PREDICTIONS,
    RECORD,
    SCORES,
    JobDirectory,
    job_of,
)
from kjbert.jobs.files.exports import (
    check_export_path,
    is_written,
    wanted_exports,
    write_exports,
    write_model,
)
from kjbert.jobs.quality.quantization_check import report_onnx
from kjbert.model.spec import TrainedModel
from kjbert.runtime.signals import Stop
from kjbert.runtime.start import start_runtime
from kjbert.tasks import Task, numbered
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)


def export_job(settings: JobSettings, stop: Stop) -> None:
    """Write `model/` and the exports. Replacing another model needs --overwrite."""
    directory, output = JobDirectory(settings.output.job_dir), settings.output
    source, flags = _open(settings, directory)
    exports = wanted_exports(output, source.kind, source.architecture)
    task, seed = _task(settings.data, source), settings.training.seed
    if not (source.head_trained and source.head_fits(task)):
        log.warning("The exported head is not trained, so its predictions are random.")
        task = dataclasses.replace(task, trained=False)
    weights = source.load(task, seed)
    model = TrainedModel(source.architecture, weights, task, source.vocabulary)

    def score(graph: Path) -> None:
        given = settings.model.initial_checkpoint
        job = job_of(given) if given and not (is_same and record) else directory
        report_onnx(model, start_runtime(settings.cores, model.architecture, None), job, graph)

    with directory.locked():
        record, is_same = directory.record(), directory.holds(weights)
        replaced = [] if is_same else _files_of_another_model(directory, flags, record is not None)
        if replaced and not output.overwrite:
            raise InputError(
                f"{directory.path} holds another model or run ({', '.join(replaced)}). Choose "
                "another ",
                FlagName("job-dir"),
                ", or pass --overwrite to replace it. To export its own model, leave out ",
                FlagName("initial_checkpoint"),
                " and the flags that name a task.",
            )
        check_export_path(exports, [], output.overwrite, model)
        stop.respond("raise")
        kept = ["saved_model"] if is_same and is_written(directory, "saved_model", ()) else []
        if RECORD in replaced:
            directory.remove(RECORD)  # first, so that the new model is never taken for that run's
        write_model(directory, model, [*exports, *kept])
        for name in replaced:  # only now: the model may have been read from among them
            if name != MODEL:
                directory.remove(name)
        if not directory.exists(FLAGS):
            directory.write_text(FLAGS, flags)
        refused = write_exports(directory, model, exports, score)
        if record and is_same:
            written = list(dict.fromkeys([*record.written, *exports]))
            directory.write_record(dataclasses.replace(record, written=written))
    if refused:
        raise RunError(" ".join(refused))


def _open(settings: JobSettings, directory: JobDirectory) -> tuple[Source, str]:
    """Open the model to export, and return it with the text of its run.flags."""
    which, latest = "the given model", None
    if settings.model.initial_checkpoint:
        source = open_source(settings.model)
    elif opened := directory.open_model(settings.model):
        source, latest = opened
        which = "the job's latest checkpoint" if latest else "the job's own model"
    else:
        raise InputError(
            f"There is nothing to export: {directory.path} holds no model. Give ",
            FlagName("initial_checkpoint"),
            ", or the ",
            FlagName("job-dir"),
            " of a finished job.",
        )
    log.info("Exporting %s: %s", which, source.description)
    return source, render_flags(settings, {"initial_checkpoint": latest} if latest else {})


def _files_of_another_model(directory: JobDirectory, flags: str, has_record: bool) -> list[str]:
    """Return what a new model replaces. The summaries of Google's tools are not among it."""
    names = list(OUTPUTS) if has_record else [MODEL, EXPORTS]
    if not has_record and directory.names_another_model(flags):
        names += [FLAGS, *SCORES, PREDICTIONS]
    return list(filter(directory.exists, names))


def _task(data: DataSettings, source: Source) -> Task:
    """Return the task that the model was trained for, or else the one that the flags describe."""
    architecture = source.architecture
    task = source.head_task
    length = min(128, architecture.max_position_embeddings)
    if source.task and source.task.trained:
        if data.task_name not in (None, source.task.name):
            log.warning("The model keeps its own labels: --task_name has no effect here.")
    elif data.task_name:
        task = find_task(data.task_name).task(length, "head")
    elif data.input_meta_data_path:
        meta = read_metadata(data.input_meta_data_path)
        task = numbered(meta.num_labels, max_seq_length=architecture.max_position_embeddings)
        task = dataclasses.replace(
            task,
            labels=meta.labels or task.labels,
            max_seq_length=min(meta.max_seq_length, architecture.max_position_embeddings),
            truncation=meta.truncation,
            num_texts=meta.num_texts,
        )
    task = task or tasks.numbered(2, max_seq_length=length)
    check_length(data.max_seq_length or 0, architecture)
    return dataclasses.replace(
        task,
        max_seq_length=data.max_seq_length or task.max_seq_length,
        truncation=data.truncation or task.truncation,
    )
