"""`--mode=export_only`: write a model out, with no data and no training."""

import logging
from dataclasses import replace
from pathlib import Path

from kjbert.config.render import render_flags
from kjbert.config.settings import DataSettings, JobSettings
from kjbert.data.checks.model import check_length
from kjbert.data.glue.tasks import find_task
from kjbert.data.tfrecord.metadata import read_metadata
from kjbert.errors import FlagName, InputError, RunError
from kjbert.jobs.files import exports
from kjbert.jobs.files.directory import FLAGS, MODEL, RECORD, TO_LABEL, JobDirectory, job_of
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
    task, seed = _task(settings.data, source), settings.training.seed
    wanted = exports.wanted_exports(output, source.kind, source.architecture.for_task(task))
    if task.has_head and not (source.head_trained and source.head_fits(task)):
        log.warning("The exported head is not trained, so its predictions are random.")
        task = replace(task, trained=False)
    weights = source.load(task, seed)
    familiarity = source.familiarity if task.trained else None
    model = TrainedModel(source.architecture, weights, task, source.vocabulary, familiarity)

    def score(graph: Path) -> None:
        given = settings.model.initial_checkpoint
        job = job_of(given) if given and not (is_same and record) else directory
        report_onnx(model, start_runtime(settings.cores, model.architecture, None), job, graph)

    with directory.locked():
        record, is_same = directory.record(), directory.holds(weights)
        replaced = [] if is_same else directory.files_of_another_model(flags)
        if replaced and not output.overwrite:
            raise InputError(
                f"{directory.path} holds another model or run ({', '.join(replaced)}). Choose "
                "another ",
                FlagName("job-dir"),
                ", or pass --overwrite to replace it. To export its own model, leave out ",
                FlagName("initial_checkpoint"),
                " and the flags that name a task.",
            )
        if TO_LABEL in replaced:
            directory.refuse_to_lose_labels()
        exports.check_export_path(wanted, [], output.overwrite, model)
        stop.respond("raise")
        has_saved_model = is_same and exports.is_written(directory, "saved_model", ())
        if RECORD in replaced:
            directory.remove(RECORD)  # first, so that the new model is never taken for that run's
        exports.write_model(directory, model, ["saved_model"] if has_saved_model else wanted)
        for name in replaced:  # only now: the model may have been read from among them
            if name != MODEL:
                directory.remove(name)
        if not directory.exists(FLAGS):
            directory.write_text(FLAGS, flags)
        refused = exports.write_exports(directory, model, wanted, score)
        if record and is_same:
            written = list(dict.fromkeys([*record.written, *wanted]))
            directory.write_record(replace(record, written=written))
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
        longest = min(meta.max_seq_length, architecture.max_position_embeddings)
        task = numbered(meta.num_labels, max_seq_length=longest, truncation=meta.truncation)
        task = replace(task, labels=meta.labels or task.labels, num_texts=meta.num_texts)
    elif source.is_sentence_encoder:
        task = source.embedding_task()
    task = task or numbered(2, max_seq_length=length)
    check_length(data.max_seq_length or 0, architecture)
    length = data.max_seq_length or task.max_seq_length
    return replace(task, max_seq_length=length, truncation=data.truncation or task.truncation)
