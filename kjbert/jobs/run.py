"""Runs the job that settings describe."""

import logging

from kjbert.config.settings import JobSettings
from kjbert.distributed.group import joined
from kjbert.jobs.export_only import export_job
from kjbert.jobs.files.directory import Metrics
from kjbert.jobs.scoring import scoring_job
from kjbert.jobs.train.job import training_job
from kjbert.runtime.planning.memory import keep_heap
from kjbert.runtime.signals import Stop
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.hook import Process

log = logging.getLogger(__name__)


def run_job(settings: JobSettings, command: bool = False) -> Metrics:
    """Run a job, and return the content of metrics.json, which is empty if it scores nothing.

    `command` says that the process exists only for this job. Its start-up time then counts, and a
    signal may end it at once.
    """
    training = settings.training
    if settings.validation.predict_batch_size and training.pack and training.kernels != "xla":
        log.warning(
            "--predict_batch_size has no effect on the native kernels, which size their own."
        )
    clock = Clock(from_process_start=command)
    if command:
        keep_heap()
    with Stop("exit" if command else "raise", command) as stop:
        if settings.stages.train:
            with joined(settings.hosts, stop) as group:
                return training_job(settings, Process(clock, stop, group))
        if settings.stages.export_only:
            export_job(settings, stop)
            return {}
        return scoring_job(settings, clock)
