"""A job that trains: from the start, from its last checkpoint, or not at all if it has finished."""

import importlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kjbert.config.settings import JobSettings
from kjbert.jobs import hosts, results
from kjbert.jobs.exports import write_exports, write_model
from kjbert.jobs.finished import predict_test_set, revisit
from kjbert.jobs.inputs import Job, read_inputs, resolved_flags
from kjbert.jobs.takeover import settle_precision, take_over
from kjbert.kernels.choice import choose_form
from kjbert.runtime.signals import Stop
from kjbert.runtime.team import Team
from kjbert.spec import TrainedModel
from kjbert.storage.checkpoints import CheckpointStore
from kjbert.storage.lock import JobLock
from kjbert.training.clock import Clock
from kjbert.wording import duration

if TYPE_CHECKING:
    from kjbert.training.trainer import Trainer

log = logging.getLogger(__name__)


def training_job(
    settings: JobSettings, clock: Clock, stop: Stop, team: Team | None = None
) -> results.Metrics:
    job = read_inputs(settings, team)
    if team and not team.leads:
        _follow(job, team, clock, stop)
        return {}
    with JobLock(job.folder) as lock:
        job.folder.recover()
        store = CheckpointStore(job.folder, settings.output.keep_checkpoints)
        checkpoint = take_over(job, store)
        if team:
            team.from_leader([job.record.finished, job.record.precision])
        if job.record.finished:
            stop.respond("raise")
            return revisit(job, clock)

        trainer = _trainer(job, store, clock, stop, lock.check, team)
        trainer.prepare(
            job.weights, hosts.share_checkpoint(team, checkpoint) if team else checkpoint
        )
        job.weights, checkpoint = {}, None
        return _train(job, trainer, clock)


def _follow(job: Job, team: Team, clock: Clock, stop: Stop) -> None:
    """Train beside process 0, without touching the job directory."""
    finished, precision = team.from_leader(None)
    if not finished:
        settle_precision(job, precision)
        trainer = _trainer(job, CheckpointStore(job.folder, 1), clock, stop, lambda: None, team)
        trainer.prepare(job.weights, hosts.share_checkpoint(team, None))
        job.weights = {}
        trainer.run(_loop(job))


def _trainer(job: Job, *arguments: Any) -> "Trainer":
    from kjbert.training.trainer import Trainer

    return Trainer(job.settings, job.architecture, job.data, job.cores, job.folder, *arguments)


def _loop(job: Job) -> Callable[["Trainer"], None]:
    if job.settings.training.use_keras_compile_fit:
        return importlib.import_module("kjbert.training.fit").fit_loop
    return importlib.import_module("kjbert.training.trainer").custom_loop


def _train(job: Job, trainer: "Trainer", clock: Clock) -> results.Metrics:
    task, folder = job.data.task, job.folder
    trainer.run(_loop(job))

    clock.enter("export")
    chosen = trainer.validation.chosen
    weights = chosen.weights if chosen and chosen.weights else trainer.state.snapshot()
    trainer.state.release()  # its memory serves the exports
    model = TrainedModel(job.architecture, weights, task, job.source.vocabulary)
    write_model(folder, model, job.exports)
    write_exports(folder, model, job.exports)
    predict_test_set(job, model)

    metrics = _metrics(job, trainer)
    metrics["time"] = clock.report(job.cores.cores)
    results.write_metrics(folder, metrics)
    results.write_training_summary(folder, task, metrics, trainer.history.last_loop().metric)
    logits = chosen.logits if chosen else None
    flags = resolved_flags(job)
    results.write_report(folder, metrics, trainer.history.lines(), job.data, logits, flags)
    job.record.finished = True
    job.record.write(folder)
    results.log_summary(task, metrics)
    log.info("Done in %s. See %s", duration(metrics["time"]["total"]), folder.url("report.html"))
    return metrics


def _metrics(job: Job, trainer: "Trainer") -> results.Metrics:
    _, _, _, tokens, seconds, _ = trainer.history.steps().sum(0).tolist()
    steps, chosen, training = trainer.state.step, trainer.validation.chosen, job.settings.training
    metrics = results.base_metrics(job.data.task, job.source.description, job.cores)
    if (processes := job.settings.hosts.num_processes) > 1:
        metrics["cores"]["processes"] = processes
    metrics["train"] = {
        "examples": trainer.schedule.examples,
        "steps": steps,
        "loss": trainer.history.last_loop().loss,
        "seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        "precision": job.record.precision,
        "kernels": "native" if choose_form(training.kernels, training.pack) else "xla",
        "stopped_early": steps < trainer.schedule.total,
    }
    metrics["exported_step"] = chosen.step if chosen else steps
    if chosen:
        metrics |= results.validation_metrics(job.data, chosen.scores, chosen.logits)
    return metrics
