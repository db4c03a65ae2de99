"""Decides whether a training job starts, resumes, or has finished already."""

import dataclasses
import logging

from kjbert.errors import InputError
from kjbert.jobs import record as records
from kjbert.jobs.exports import check_export_path
from kjbert.jobs.inputs import Job, resolved_flags
from kjbert.jobs.record import JobRecord
from kjbert.kernels.choice import choose_form, choose_precision, describe
from kjbert.storage.checkpoints import Checkpoint, CheckpointStore

log = logging.getLogger(__name__)


def take_over(job: Job, store: CheckpointStore) -> Checkpoint | None:
    """Go on with the run that the directory holds if it is this one, or else start a new one."""
    folder, overwrite = job.folder, job.settings.output.overwrite
    earlier = JobRecord.read(folder)
    differences = earlier and job.record.differences(earlier, job.settings.stages.evaluate)
    same = earlier is not None and not differences
    if not (same or overwrite) and records.holds_outputs(folder):
        listed = "".join(f"\n  {difference}" for difference in differences or ())
        raise InputError(
            f"{folder.path} holds another run{':' + listed + chr(10) if listed else '. '}"
            "Choose another --job-dir, or pass --overwrite to replace it."
        )
    own = earlier.written if earlier and same else []
    check_export_path(job.exports, own, overwrite)

    checkpoint = None
    if earlier and same and earlier.finished and not overwrite:
        job.record = earlier
        if folder.exists("model") and folder.exists("metrics.json"):
            return None
        job.record.finished = False
    # An unfinished run goes on even under --overwrite: a scheduler repeats the command as it was.
    if earlier and same and not earlier.finished:
        try:
            checkpoint = store.latest()
        except InputError:
            if not overwrite:
                raise
    if earlier and same and not (earlier.finished and overwrite):
        # The command that began the run must still name it, however this one spells its flags.
        job.record.defaults = earlier.defaults
        if checkpoint:
            job.record.flags["precision"] = earlier.flags["precision"]
    settle_precision(job, earlier.precision if earlier and checkpoint else "")
    if checkpoint is None:
        records.clear(folder, keep=records.FILE if same else "")
    # Recorded before they are written, so that a run killed while exporting knows them as its own.
    job.record.written = job.exports
    job.record.write(folder)
    folder.write_text("run.flags", resolved_flags(job))
    return checkpoint


def settle_precision(job: Job, earlier: str) -> None:
    """A resume keeps the `earlier` choice of `auto`, whatever the processor."""
    training = job.settings.training
    form = choose_form(training.kernels, training.pack)
    chosen = job.record.precision = choose_precision(earlier or training.precision, form)
    training = dataclasses.replace(training, precision=chosen)
    job.settings = dataclasses.replace(job.settings, training=training)
    log.info("Kernels: %s. Precision: %s.", describe(form, training.pack), chosen)
