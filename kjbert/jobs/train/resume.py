"""Decides whether a training job starts, resumes, or has finished already."""

import logging
from dataclasses import replace

from kjbert.config.render import render_flags
from kjbert.errors import InputError
from kjbert.jobs.files.directory import FLAGS, FOLDS, RECORD, TEACHER
from kjbert.jobs.files.exports import check_export_path
from kjbert.jobs.files.record import ARITHMETIC, JobRecord
from kjbert.jobs.train.finished import is_intact
from kjbert.jobs.train.inputs import Job
from kjbert.kernels.choice import choose_arithmetic
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore

log = logging.getLogger(__name__)


def take_over(job: Job, store: CheckpointStore) -> tuple[JobRecord, Checkpoint | None]:
    """Go on with the run that the directory holds if it is this one, or else start a new one."""
    directory, overwrite, training = (
        job.directory,
        job.settings.output.overwrite,
        job.settings.training,
    )
    same = _same_run(job)
    check_export_path(job.exports, same.written if same else [], overwrite)

    record, checkpoint = job.record, None
    if same and same.finished and not overwrite:
        if is_intact(directory):
            return same, None
        record = same = replace(same, finished=False)
    # A finished job may be given other validation data, which its checkpoints do not fit.
    if same and not same.finished and not job.record.differences(same):
        # It goes on even under --overwrite: a scheduler repeats the command as it was.
        try:
            checkpoint = store.latest()
        except InputError:
            if not overwrite:
                raise
        # The command that began the run must still name it, however this one spells its flags.
        record = replace(record, defaults=same.defaults, chosen=same.chosen)
        if checkpoint:  # it keeps the first choice of `auto`, whatever the processor
            training = replace(training, precision=same.precision, gradients=same.gradients)
            record = replace(record, flags=record.flags | {n: same.flags[n] for n in ARITHMETIC})
    training = choose_arithmetic(training)
    record = replace(record, precision=training.precision, gradients=training.gradients)
    if checkpoint is None:
        directory.clear(keep=(RECORD, FOLDS, TEACHER) if same else ())
    # Exports are recorded before they are written, so that a run killed meanwhile knows its own.
    record = replace(record, written=job.exports, pinned=job.source.pinned)
    directory.write_record(record)
    directory.write_text(FLAGS, render_flags(job.settings, _learnt(job, record)))
    return record, checkpoint


def _same_run(job: Job) -> JobRecord | None:
    """The directory's record if it is this run's. Another run there needs --overwrite."""
    earlier = job.directory.record()
    differences = earlier and job.record.differences(earlier, job.settings.stages.evaluate)
    if earlier and not differences:
        return earlier
    if earlier and earlier.diverged:
        log.info("The run in %s had diverged, so this one replaces it.", job.directory.path)
    elif not job.settings.output.overwrite and job.directory.holds_outputs():
        listed = "".join(f"\n  {difference}" for difference in differences or ())
        raise InputError(
            f"{job.directory.path} holds another run{':' + listed + chr(10) if listed else '. '}"
            "Choose another --job-dir, or pass --overwrite to replace it."
        )
    return None


def _learnt(job: Job, record: JobRecord) -> dict[str, object]:
    """The values that flags left to the data, the model and the processor."""
    values = {"max_seq_length": job.data.task.max_seq_length, **record.arithmetic}
    values |= {"initial_checkpoint": job.source.pinned} if job.source.pinned else {}
    vocabulary = job.source.vocabulary
    return values | ({"do_lower_case": vocabulary.lower_case} if vocabulary else {})
