"""Runs `kjbert tune`: reads the job, times the candidate settings, and writes the results."""

import logging
import os
import time

import psutil

from kjbert.errors import InputError
from kjbert.jobs.files.directory import OUTPUTS, REPORT
from kjbert.jobs.train.planning import Planner
from kjbert.kernels.choice import choose_instruction_set, describe
from kjbert.runtime.planning.cores import allowed_cpus, idle_shares, restrict_to, usable_cores
from kjbert.runtime.planning.machine import read_machine
from kjbert.runtime.planning.plan import STUDY_MEMORY_SHARE, cores_to_use
from kjbert.runtime.signals import Stop
from kjbert.storage.folder import LOCK_PREFIX, Folder
from kjbert.studies.step_timer import read_job
from kjbert.studies.tuning.candidates import choose_candidates
from kjbert.studies.tuning.figures import SettingSpeed, recommend, summarize
from kjbert.studies.tuning.report import render_report, scaling_csv, tuned_flags
from kjbert.studies.tuning.request import TuningRequest
from kjbert.studies.tuning.turns import TimingRun, Timings
from kjbert.wording import count, duration

log = logging.getLogger(__name__)


def run_tuning(request: TuningRequest) -> None:
    """Time the job's step under each candidate setting, and write and log the results."""
    settings = request.settings
    with Stop("raise", command=True):
        job, batch = read_job(settings), settings.training.train_batch_size
        cores = cores_to_use(settings.cores.num_cores, usable_cores())
        if settings.cores.num_cores:
            restrict_to(cores)  # the candidates inherit it
        if not hasattr(os, "sched_setaffinity"):
            log.warning("This system cannot pin a process: fewer cores only mean smaller pools.")
        if settings.training.use_keras_compile_fit:
            log.warning("The step is timed without Keras's fit() around it.")
        machine = read_machine()
        planner = Planner(settings.training, job.architecture, job.data, machine, processes=1)
        candidates = choose_candidates(machine, job.replicated, batch, settings.cores, planner)
        total = len(candidates)
        results_folder(settings.output.job_dir, request.job_dir_typed).check_writable()
        if busy := _other_work(cores):
            log.warning("%s", busy)

        log.info("Model: %s", job.model)
        log.info("Starting train's default, of %d settings: %s.", total, candidates[0].plan)
        free = min(machine.memory, psutil.virtual_memory().available)
        timings = TimingRun(job, candidates, request).run(int(STUDY_MEMORY_SHARE * free))

        results = summarize(timings)
        chosen, verdict = recommend(results)
        flags = tuned_flags(chosen.candidate, verdict, settings)
        training, lengths = job.settings.training, job.data.training_examples.lengths
        instruction_set = choose_instruction_set(training.kernels, training.pack)
        spent = duration(time.monotonic() - request.started)
        facts = {
            "Model": f"{job.model}, in {training.precision}",
            "Kernels": describe(instruction_set, training.pack),
            "Data": f"{len(lengths):,} examples of {lengths.mean():.1f} "
            f"tokens on average, in batches of {batch}",
            "Machine": f"{cores} usable cores, {machine.memory / 1e9:.0f} GB",
            "Study": f"{len(results)} of {total} settings in {spent}, "
            f"of {duration(request.time_budget)} allowed",
        }
        facts |= {"Warning": busy} if busy else {}
        # Chosen again: a training job may have started there meanwhile.
        folder = results_folder(settings.output.job_dir, request.job_dir_typed)
        folder.write_text("scaling.csv", scaling_csv(results, chosen, timings))
        folder.write_text("tuned.flags", flags)
        folder.write_text("scaling.html", render_report(results, timings, facts, flags))
        if settings.cores.log_device_placement:
            for result in results:
                cpus = ", ".join(map(str, result.warm_up.cpus))
                log.info("Placement: %s, on the CPUs %s.", result.candidate.plan, cpus)
        _log_results(results, timings)
        log.info("%s", verdict)
        log.info("Give train --flagfile=%s after the job's flags.", folder.url("tuned.flags"))
        log.info("See %s", folder.url("scaling.html"))


def results_folder(job_dir: str, typed: bool) -> Folder:
    """Return `job_dir` if it was `typed` as a flag and no job uses it, or else tune/ inside it."""
    outer = Folder(job_dir)
    inner = Folder(outer.url("tune"))
    for folder in (outer, inner) if typed else (inner,):
        names = set(folder.list()) - {REPORT}  # kjbert 0.1's tune also wrote a report.html.
        if not any(name.startswith(LOCK_PREFIX) or name in OUTPUTS for name in names):
            return folder
    raise InputError(f"{inner.path} holds another job's files. Choose another --job-dir.")


def _other_work(cores: int) -> str | None:
    """Return a warning if other programs use the machine, which taking turns cannot cancel out."""
    idle = sum(idle_shares(allowed_cpus(), 0.5).values())
    if idle >= 0.8 * cores:
        return None
    return (
        f"The machine is busy: other programs leave only {idle:.1f} of {count(cores, 'core')} "
        "idle. That favours settings with fewer cores, so run tune again when it is idle."
    )


def _log_results(results: list[SettingSpeed], timings: Timings) -> None:
    for result in sorted(results, key=lambda result: -result.relative):
        speed_up = "" if result.speed_up is None else f", {result.speed_up:.2f} of one core's"
        predicted = f" (predicted: {result.predicted:.2f})" if result.predicted else ""
        speed = f"{result.relative:.2f} of the default's speed{predicted}{speed_up}"
        log.info("%s: %.3g s a step, %s.", result.candidate.plan, result.step_seconds, speed)
    for reason in dict.fromkeys(timings.left_out.values()):
        plans = [str(each.plan) for each, why in timings.left_out.items() if why == reason]
        log.info("Left out, %s: %s.", reason.rstrip("."), "; ".join(plans))
