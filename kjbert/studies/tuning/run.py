"""The whole study: read the job, time the candidates, write the results."""

import logging
import math
import os
import time
from dataclasses import replace

import psutil

from kjbert.config.settings import JobSettings
from kjbert.data.load import load_job_data
from kjbert.kernels.choice import choose_form, choose_precision, describe
from kjbert.runtime.cores import allowed_cpus, memory_limit, restrict_to, usable_cores
from kjbert.runtime.machine import read_machine
from kjbert.runtime.plan import plan_cores
from kjbert.runtime.signals import Stop
from kjbert.spec import weight_shapes
from kjbert.studies.tuning.candidates import Machine, choose_candidates
from kjbert.studies.tuning.figures import Result, recommend, summarize
from kjbert.studies.tuning.files import results_folder, scaling_csv, tuned_flags
from kjbert.studies.tuning.messages import Job
from kjbert.studies.tuning.report import render_report
from kjbert.studies.tuning.turns import Limits, Timings, time_candidates
from kjbert.weights.source import open_source
from kjbert.wording import duration

log = logging.getLogger(__name__)

_MEMORY_SHARE = 0.85  # the candidates' needs are estimates


def run_tuning(settings: JobSettings, limits: Limits, own_folder: bool) -> None:
    """`own_folder`: the job directory was named for this study, rather than by a flag file."""
    with Stop("raise"):
        job, model = read_job(settings)
        batch = settings.training.train_batch_size
        parameters = sum(math.prod(shape) for shape in weight_shapes(job.architecture).values())
        cores = plan_cores(settings.cores, usable_cores(), memory_limit(), parameters, batch).cores
        if settings.cores.num_cores:
            restrict_to(cores)  # the candidates inherit it
        if not hasattr(os, "sched_setaffinity"):
            log.warning("This system cannot pin a process: fewer cores only mean smaller pools.")
        if settings.training.use_keras_compile_fit:
            log.warning("The step is timed without Keras's fit() around it.")
        machine = Machine(cores, len(allowed_cpus()), memory_limit(), read_machine().whole_cores)
        candidates = choose_candidates(machine, parameters, batch, settings.cores)
        results_folder(settings.output.job_dir, own_folder).check_writable()

        log.info("Model: %s", model)
        log.info(
            "Starting train's default, of %d settings: %s.", len(candidates), candidates[0].plan
        )
        free = min(machine.memory, psutil.virtual_memory().available)
        timings = time_candidates(job, candidates, parameters, int(_MEMORY_SHARE * free), limits)

        results = summarize(timings)
        chosen, verdict = recommend(results)
        flags = tuned_flags(chosen.candidate, verdict, settings)
        assert job.data.train is not None
        training = job.settings.training
        spent = duration(time.monotonic() - limits.started)
        facts = {
            "Model": f"{model}, in {training.precision}",
            "Kernels": describe(choose_form(training.kernels, training.pack), training.pack),
            "Data": f"{len(job.data.train):,} examples of {job.data.train.lengths.mean():.1f} "
            f"tokens on average, in batches of {batch}",
            "Machine": f"{cores} usable cores, {machine.memory / 1e9:.0f} GB",
            "Study": f"{len(results)} of {len(candidates)} settings in {spent}, "
            f"of {duration(limits.time_budget)} allowed",
        }
        # Chosen again: a training job may have started there meanwhile.
        folder = results_folder(settings.output.job_dir, own_folder)
        folder.write_text("scaling.csv", scaling_csv(results, chosen, timings))
        folder.write_text("tuned.flags", flags)
        page = render_report(results, timings, facts, flags)
        folder.write_text("report.html", page)
        _log_results(results, timings)
        log.info("%s", verdict)
        log.info("Give train --flagfile=%s after the job's flags.", folder.url("tuned.flags"))
        log.info("See %s", folder.url("report.html"))


def read_job(settings: JobSettings) -> tuple[Job, str]:
    """The job with its precision decided, and its model in words."""
    training = settings.training
    precision = choose_precision(training.precision, choose_form(training.kernels, training.pack))
    settings = replace(settings, training=replace(training, precision=precision))
    source = open_source(settings.model)
    architecture = settings.training.applied_to(source.architecture)
    data = load_job_data(
        settings.data,
        settings.stages,
        architecture=architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
    )
    data = replace(data, test=None, evals={}, eval_texts=None)
    return Job(settings, architecture, data), source.description


def _log_results(results: list[Result], timings: Timings) -> None:
    for result in sorted(results, key=lambda result: -result.relative):
        speed_up = "" if result.speed_up is None else f", {result.speed_up:.2f} of one core's"
        log.info(
            "%s: %.3g s a step, %.2f of the default's speed%s.",
            result.candidate.plan,
            result.step_seconds,
            result.relative,
            speed_up,
        )
    for reason in dict.fromkeys(timings.left_out.values()):
        plans = "; ".join(str(one.plan) for one, why in timings.left_out.items() if why == reason)
        log.info("Left out, %s: %s.", reason.rstrip("."), plans)
