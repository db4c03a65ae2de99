"""A job that trains: from the start, from its last checkpoint, or not at all if it has finished."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kjbert.config.settings import JobSettings
from kjbert.errors import DivergedError
from kjbert.jobs.files.directory import Metrics
from kjbert.jobs.files.record import JobRecord
from kjbert.jobs.train import fitting, hosts
from kjbert.jobs.train.finalize import finalize
from kjbert.jobs.train.folds import cross_validate
from kjbert.jobs.train.inputs import Job, read_inputs
from kjbert.jobs.train.resume import complete_finished_job, start_or_resume
from kjbert.jobs.train.search import with_starting_model
from kjbert.jobs.train.teacher import load_or_teach
from kjbert.jobs.train.training_log import TrainingLog
from kjbert.kernels.choice import choose_arithmetic, choose_instruction_set, describe
from kjbert.storage.checkpoints import CheckpointStore
from kjbert.training.hooks.hook import Process

log = logging.getLogger(__name__)


def training_job(settings: JobSettings, process: Process) -> Metrics:
    """Run this process's part of a training job. Process 0 returns metrics.json."""
    if not process.group.leads:
        return _follow(settings, process)
    job, weights = read_inputs(settings, process.group)
    output, clock = job.settings.output, process.clock
    with job.directory.locked() as lock:
        store = CheckpointStore(job.directory, output.keep_checkpoints)
        record, checkpoint = start_or_resume(job, store)
        process.group.from_leader([record.finished, record.arithmetic])
        if record.finished:
            process.stop.respond("raise")
            return complete_finished_job(job, record, clock)

        from kjbert.training.hooks.checkpointing import Checkpointing

        job = _with_arithmetic(job, record.arithmetic)
        job, teacher = _with_teacher(with_starting_model(job, weights, process), process)
        with _noting_divergence(job, record):
            await_folds, training = None, process
            if job.settings.validation.num_folds:
                await_folds, training = cross_validate(job, process, weights), process.alone()
            checkpoint = hosts.share_checkpoint(training.group, checkpoint)
            trainer = fitting.start(job, training, weights, checkpoint)
            del weights, checkpoint  # their memory serves the steps
            training_log = TrainingLog(trainer.history, job.data.task, job.directory, lock)
            checkpointing = Checkpointing(
                trainer, store, output.save_checkpoints_steps, lock, clock
            )
            trainer.run(fitting.loop_of(job), [training_log, trainer.validation, checkpointing])
        training_log.sort_history()
        folds = await_folds() if await_folds else None
        return finalize(job, record, trainer, folds, teacher, process)


def _follow(settings: JobSettings, process: Process) -> Metrics:
    """Train beside process 0, without touching the job directory."""
    job, weights = read_inputs(settings, process.group)
    finished, arithmetic = process.group.from_leader(None)
    if finished:
        return {}
    job = with_starting_model(_with_arithmetic(job, arithmetic), weights, process)
    job, _ = _with_teacher(job, process)
    if job.settings.validation.num_folds:
        cross_validate(job, process, weights)
    else:
        checkpoint = hosts.share_checkpoint(process.group, None)
        trainer = fitting.start(job, process, weights, checkpoint)
        del weights, checkpoint
        trainer.run(fitting.loop_of(job), [trainer.validation])
    return {}


def _with_teacher(job: Job, process: Process) -> tuple[Job, dict[str, Any]]:
    """Return the job with its teacher's soft targets, if any, and `teacher` of metrics.json."""
    arrays, metrics = {}, dict[str, Any]()
    if not job.data.teacher:
        return job, metrics
    if process.group.leads:
        batch_size = job.settings.validation.eval_batch_size
        arrays["targets"], metrics = load_or_teach(
            job.directory, job.record.content, job.settings.data, job.data, job.cores, batch_size
        )
    targets = process.group.arrays_from_leader(arrays)["targets"]
    data = dataclasses.replace(job.data, soft_targets=targets)
    return dataclasses.replace(job, data=data), metrics


def _with_arithmetic(job: Job, arithmetic: dict[str, Any]) -> Job:
    """Return the job with the precision and the gradients that its record names."""
    training = dataclasses.replace(job.settings.training, **arithmetic)
    training = choose_arithmetic(training, job.architecture)
    kernels = describe(choose_instruction_set(training.kernels, training.pack), training.pack)
    precision, gradients = training.precision, training.gradients
    log.info("Kernels: %s. Precision: %s. Gradients: %s.", kernels, precision, gradients)
    return dataclasses.replace(job, settings=dataclasses.replace(job.settings, training=training))


@contextmanager
def _noting_divergence(job: Job, record: JobRecord) -> Iterator[None]:
    try:
        yield
    except DivergedError:
        job.directory.write_record(dataclasses.replace(record, diverged=True))
        raise
