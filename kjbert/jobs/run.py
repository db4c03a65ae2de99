"""Runs the job that settings describe."""

import logging

from kjbert.config.settings import JobSettings
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.jobs.export_only import export_job
from kjbert.jobs.files.directory import Metrics
from kjbert.jobs.scoring import scoring_job
from kjbert.jobs.train.job import training_job
from kjbert.runtime.planning.memory import keep_heap
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.hook import Process

log = logging.getLogger(__name__)


def run_job(
    settings: JobSettings, command: bool = False, group: ProcessGroup | None = None
) -> Metrics:
    """Run a job, and return the content of metrics.json, which is empty if it scores nothing.

    `command` says that the process exists only for this job. Its start-up time then counts, and a
    signal may end it at once.
    """
    training, group = settings.training, group or ProcessGroup()
    if group.size > 1 and not settings.stages.train:
        raise InputError(
            "Several ranks are for a job that trains. Run this one as one process, or spread a "
            "file's rows with `kjbert predict`."
        )
    group.divide_cpus(settings.cores.num_cores)
    if settings.validation.predict_batch_size and training.pack and training.kernels != "xla":
        log.warning(
            "--predict_batch_size has no effect on the native kernels, which size their own."
        )
    clock = Clock(from_process_start=command)
    if command:
        keep_heap()
    with group.stop("exit" if command else "raise", command) as stop:
        if settings.stages.train:
            return training_job(settings, Process(clock, stop, group))
        if settings.stages.export_only:
            export_job(settings, stop)
            return {}
        return scoring_job(settings, clock)
