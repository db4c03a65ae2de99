"""A job that trains: from the start, from its last checkpoint, or not at all if it has finished."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from kjbert.config.settings import JobSettings
from kjbert.jobs import hosts, results
from kjbert.jobs.directory import REPORT, Metrics
from kjbert.jobs.exports import write_exports, write_model
from kjbert.jobs.finished import predict_test_set, revisit
from kjbert.jobs.inputs import Job, read_inputs
from kjbert.jobs.journal import Journal
from kjbert.jobs.record import JobRecord
from kjbert.jobs.takeover import take_over
from kjbert.kernels.choice import choose_form, choose_precision, describe
from kjbert.spec import TrainedModel
from kjbert.storage.checkpoints import CheckpointStore
from kjbert.training.clock import Clock
from kjbert.training.hooks import Process
from kjbert.training.schedule import Schedule
from kjbert.wording import duration

if TYPE_CHECKING:  # it imports JAX, which must wait until the devices are chosen
    from kjbert.training.trainer import Trainer

log = logging.getLogger(__name__)


def training_job(settings: JobSettings, process: Process) -> Metrics:
    if not process.group.leads:
        return _follow(settings, process)
    job, weights = read_inputs(settings, process.group)
    output, clock = job.settings.output, process.clock
    with job.directory.locked() as lock:
        store = CheckpointStore(job.directory, output.keep_checkpoints)
        record, checkpoint = take_over(job, store)
        process.group.from_leader([record.finished, record.precision])
        if record.finished:
            process.stop.respond("raise")
            return revisit(job, record, clock)

        from kjbert.training.checkpointing import Checkpointing

        trainer = _trainer(job, record.precision, process)
        trainer.load(weights, hosts.share_checkpoint(process.group, checkpoint))
        del weights, checkpoint  # their memory serves the steps
        journal = Journal(trainer.history, job.data.task, job.directory, lock)
        saves = Checkpointing(trainer, store, output.save_checkpoints_steps, lock, clock)
        trainer.run(_loop(job), [journal, trainer.validation, saves])
        journal.tidy()
        return _export(job, record, trainer, clock)


def _follow(settings: JobSettings, process: Process) -> Metrics:
    """Train beside process 0, without touching the job directory."""
    job, weights = read_inputs(settings, process.group)
    finished, precision = process.group.from_leader(None)
    if not finished:
        trainer = _trainer(job, precision, process)
        trainer.load(weights, hosts.share_checkpoint(process.group, None))
        del weights
        trainer.run(_loop(job), [trainer.validation])
    return {}


def _trainer(job: Job, precision: str, process: Process) -> "Trainer":
    from kjbert.training.learner import Learner
    from kjbert.training.trainer import Trainer

    assert job.data.train is not None
    training, checks = job.settings.training, job.settings.validation
    form = choose_form(training.kernels, training.pack)
    training = dataclasses.replace(training, precision=choose_precision(precision, form))
    log.info("Kernels: %s. Precision: %s.", describe(form, training.pack), precision)
    schedule = Schedule(training, len(job.data.train), checks.num_eval_per_epoch)
    with process.clock.phase("compilation"):
        learner = Learner(
            schedule, job.architecture, job.data, job.cores, checks.eval_batch_size, process.group
        )
    if job.settings.cores.log_device_placement:
        learner.log_placement()
    return Trainer(learner, checks, process)


def _loop(job: Job) -> Callable[["Trainer"], None]:
    if job.settings.training.use_keras_compile_fit:
        from kjbert.training.fit_loop import fit_loop

        return fit_loop
    from kjbert.training.trainer import custom_loop

    return custom_loop


def _export(job: Job, record: JobRecord, trainer: "Trainer", clock: Clock) -> Metrics:
    clock.enter("export")
    task, directory, chosen = job.data.task, job.directory, trainer.validation.chosen
    weights = chosen.weights if chosen and chosen.weights else trainer.state.snapshot()
    trainer.state.release()  # its memory serves the exports
    model = TrainedModel(job.architecture, weights, task, job.source.vocabulary)
    write_model(directory, model, job.exports)
    write_exports(directory, model, job.exports)
    predicted = predict_test_set(job, model)

    metrics = _metrics(job, record.precision, trainer) | {"time": clock.report(job.cores.cores)}
    last = trainer.history.loop_means(trainer.state.step)
    directory.write_metrics(metrics)
    results.write_training_summary(directory, task, metrics, last.metric)
    results.write_report(directory, metrics, job.data, chosen.logits if chosen else None)
    directory.write_record(dataclasses.replace(record, finished=True, predicted=predicted))
    results.log_summary(task, metrics)
    log.info("Done in %s. See %s", duration(metrics["time"]["total"]), directory.url(REPORT))
    return metrics


def _metrics(job: Job, precision: str, trainer: "Trainer") -> Metrics:
    _, _, _, tokens, seconds, _ = trainer.history.steps().sum(0).tolist()
    steps, chosen, training = trainer.state.step, trainer.validation.chosen, job.settings.training
    metrics = results.base_metrics(job.data.task, job.source.description, job.cores)
    if (processes := job.settings.hosts.num_processes) > 1:
        metrics["cores"]["processes"] = processes
    metrics["train"] = {
        "examples": trainer.schedule.examples,
        "steps": steps,
        "loss": trainer.history.loop_means(steps).loss,
        "seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        "precision": precision,
        "kernels": "native" if choose_form(training.kernels, training.pack) else "xla",
        "stopped_early": steps < trainer.schedule.total,
    }
    metrics["exported_step"] = chosen.step if chosen else steps
    if chosen:
        metrics |= results.validation_metrics(job.data, chosen.scores, chosen.logits)
    return metrics
