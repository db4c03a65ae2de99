"""Reads and checks all that a training job needs, before its directory is touched."""

import importlib
import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kjbert.config.defaults import DECIDING, as_given, with_defaults
from kjbert.config.render import flag_values
from kjbert.config.settings import JobSettings, TrainingSettings
from kjbert.data.cached import load_training_data
from kjbert.data.examples import JobData
from kjbert.data.holdout import deal_folds
from kjbert.data.rows import TextRows
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.extras import IMPORT_LOCK
from kjbert.inference.predictor import PRECISIONS, Predictor
from kjbert.jobs.files.directory import OUTPUTS, TO_LABEL, JobDirectory
from kjbert.jobs.files.exports import wanted_exports
from kjbert.jobs.files.record import JobRecord
from kjbert.jobs.files.replay import earlier_rows
from kjbert.jobs.train import hosts
from kjbert.jobs.train.model_choice import with_chosen_model
from kjbert.jobs.train.planning import Planner
from kjbert.jobs.train.recipe import (
    DataSummary,
    apply_recipe,
    as_texts,
    folds_wanted,
    sentence_pooling,
)
from kjbert.jobs.train.search import check_search_job
from kjbert.jobs.train.teacher import with_teacher
from kjbert.kernels.choice import choose_arithmetic, choose_instruction_set
from kjbert.model.spec import Architecture, TrainedModel, Weights
from kjbert.runtime.background import background
from kjbert.runtime.planning.machine import read_machine
from kjbert.runtime.planning.plan import CorePlan
from kjbert.runtime.start import TrainingMemory, is_automatic, start_runtime
from kjbert.storage import paths
from kjbert.task_flags import TASK_FLAGS
from kjbert.weights.source import Source, open_source

log = logging.getLogger(__name__)

# The flags that a resume need not repeat. It must name the data, which may move.
_REMEMBERED = (
    *DECIDING,
    *("max_seq_length", "text_columns", "label_column", "id_column", "problem_type"),
    *("label_separator", "validation_fraction", "class_weights", "truncation", "skip_bad_rows"),
    *("encoding", "sheet", "offset_unit", "do_lower_case", "old_classes", *TASK_FLAGS),
)


@dataclass(frozen=True)
class Job:
    """A training job's settings, with the model and the data that they name."""

    settings: JobSettings
    source: Source
    architecture: Architecture
    cores: CorePlan
    data: JobData
    exports: list[str]
    record: JobRecord  # of a run that has not begun
    directory: JobDirectory

    def predictor(self, model: TrainedModel, batch_size: int | None = None) -> Predictor:
        """Return a predictor with this job's cores and kernels."""
        batch_size = batch_size or self.settings.validation.eval_batch_size
        return Predictor(model, self.cores, batch_size, self.settings.training)

    def fast_predictor(self, model: TrainedModel) -> Predictor:
        """Return a predictor in the training precision, for results that are no reported score."""
        training, size = self.settings.training, self.settings.validation.eval_batch_size
        is_native = choose_instruction_set(training.kernels, training.pack)
        precision = training.precision.replace("int8_backward", "int16")
        precision = precision if is_native and precision in PRECISIONS else "float32"
        return Predictor(model, self.cores, size, training, precision)

    def model(self, weights: Weights) -> TrainedModel:
        """Return the job's kind of model with these weights."""
        return TrainedModel(self.architecture, weights, self.data.task, self.source.vocabulary)

    @property
    def calibrates(self) -> bool:
        """Whether rows that the model has not seen are used to improve its head."""
        return self.data.probes and "train" in self.data.rows and not self.settings.data.legacy

    @property
    def sentence_pooling(self) -> str | None:
        """The pooling with which the head is fitted as a sentence encoder's, if there is one."""
        return None if self.settings.data.legacy else sentence_pooling(self.data, self.source)


def read_inputs(given: JobSettings, group: ProcessGroup) -> tuple[Job, Weights]:
    """Return the job and its initial weights, which are separate so that they can be freed."""
    directory = JobDirectory(given.output.job_dir)
    _refuse_own_outputs(given)
    earlier = directory.record() if group.leads else None
    if is_chosen := given.leaves_model_open:
        given = _with_model(given, earlier, group)
    kept, legacy = {}, False
    if earlier and not earlier.diverged:
        kept, legacy = _kept_values(given, earlier), earlier.legacy and _continues(given, earlier)
    kept, legacy = group.from_leader([kept, legacy])
    now = flag_values(given) | {"recipe": kept.get("recipe")}
    if flags := _as_flags({name: text for name, text in kept.items() if text != now[name]}):
        log.info("Not given, and so as the job in %s has them: %s", directory.path, flags)
    settings = as_given(given, kept).as_legacy(legacy)
    training = settings.training
    if training.scale_loss:
        log.info(
            "--scale_loss changes nothing: each loss is always divided by the global batch size."
        )
    source = open_source(settings.model)
    architecture = training.applied_to(source.architecture)
    choose_arithmetic(training, architecture)  # to refuse early
    batch_size = training.train_batch_size
    counts = group.process_counts
    if settings.validation.num_folds:  # Each rank trains whole models by itself.
        counts = counts._replace(in_job=1)
    memory = TrainingMemory(
        training.frozen_blocks(architecture), training.has_replicas, training.pack
    )
    cores = start_runtime(settings.cores, architecture, batch_size, counts, memory)
    devices, _ = group.devices(cores.devices)
    if group.size > 1:
        log.info("%d ranks with %d devices in all.", group.size, devices)
    devices = devices if counts.in_job > 1 else cores.devices
    per_device = f"{training.train_batch_size / devices:.3g}"
    log.info("Using %s. Batch %d, %s a device.", cores, training.train_batch_size, per_device)
    log.info("Model: %s", source.description)
    _log_freezing(training, architecture)

    # Reading mostly releases the GIL, so JAX can load meanwhile.
    reading = background(lambda: _read(settings, source, architecture))
    # While TensorFlow Datasets loads, it replaces the import function of every thread.
    with IMPORT_LOCK:
        importlib.import_module("kjbert.training.trainer")
    settings, data, weights, record = reading.result()
    if (kept or legacy) and given.output.overwrite:
        replaces = earlier and record.differences(earlier, settings.stages.evaluate)
        if group.from_leader(replaces):
            log.info("The data or the model has changed, so a new run begins, with the defaults.")
            source = open_source(given.model) if legacy else source
            settings, architecture = given, given.training.applied_to(source.architecture)
            del data, weights
            settings, data, weights, record = _read(settings, source, architecture)
    architecture = settings.training.applied_to(source.architecture)
    if settings.validation.num_folds:
        counts = counts._replace(in_job=1)
    exports = wanted_exports(settings.output, source.kind, architecture.for_task(data.task))
    if record.chosen:
        log.info("--recipe=auto chose %s", _as_flags(as_texts(record.chosen)))
    for finding in data.findings:  # now, so that the user need not wait for the verdict
        if finding.kind in ("leak", "unknown_tokens"):
            log.warning("%s", finding.message)
    if is_chosen:
        name = {"initial_checkpoint": settings.model.initial_checkpoint}
        record = replace(record, chosen=name | record.chosen)
    hosts.check_same_job(group, settings, record)
    if is_automatic(cores):
        hosts_used = -(-counts.in_job // counts.on_host)
        planner = Planner(
            settings.training, architecture, data, read_machine(), counts.in_job, hosts_used
        )
        cores = planner.announce(cores, settings.cores)
    return Job(settings, source, architecture, cores, data, exports, record, directory), weights


def _with_model(given: JobSettings, earlier: JobRecord | None, group: ProcessGroup) -> JobSettings:
    """Return `given`, which names no model, with that of the run that it goes on, or a new one."""
    values = {}
    if earlier and not (earlier.diverged or given.output.overwrite):
        names = "initial_checkpoint", "bert_config_file", "vocab_file", "old_classes"
        values = {name: earlier.flags.get(name, "") for name in names}
        values["initial_checkpoint"] = earlier.pinned or values["initial_checkpoint"]
    elif group.leads:
        chosen = flag_values(with_chosen_model(given))
        values = {name: chosen[name] for name in ("initial_checkpoint", "old_classes")}
    empty = replace(given, unset=given.unset | {"initial_checkpoint"})  # as after an empty value
    return as_given(empty, group.from_leader(values))


def _continues(given: JobSettings, earlier: JobRecord) -> bool:
    """Return whether the command is meant for the earlier run, as far as its flags show.

    Under --overwrite, only the command that began a still unfinished run is.
    """
    if not given.output.overwrite:
        return True
    original = _with_recorded_defaults(given, earlier)
    same_flags = all(original[name] == earlier.flags.get(name) for name in DECIDING)
    return same_flags and not earlier.finished


def _with_recorded_defaults(given: JobSettings, earlier: JobRecord) -> dict[str, str]:
    """Return the command's flags, with the defaults that the earlier run began with."""
    original = flag_values(with_defaults(given, earlier.defaults))
    explicit = (name for name, text in earlier.arithmetic.items() if original[name] == text)
    return original | {name: earlier.flags[name] for name in explicit}


def _kept_values(given: JobSettings, earlier: JobRecord) -> dict[str, str]:
    """Return the earlier run's value of each flag that the command leaves unset."""
    if not _continues(given, earlier):
        return {}
    stored = {name: earlier.flags[name] for name in _REMEMBERED if name in earlier.flags}
    if given.output.overwrite:
        original = _with_recorded_defaults(given, earlier)
        stored = {name: original[name] for name in stored}
    elif not given.stages.evaluate:  # these need validation
        del stored["best_metric"], stored["early_stopping_patience"]
    return {name: text for name, text in stored.items() if name in given.unset}


def _as_flags(texts: dict[str, str]) -> str:
    return " ".join(f"--{name}={text}" for name, text in texts.items())


def _read(
    settings: JobSettings, source: Source, architecture: Architecture
) -> tuple[JobSettings, JobData, Weights, JobRecord]:
    data = load_training_data(
        settings.data,
        settings.stages,
        architecture=architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
        selects=settings.leaves_selection_open,
        encoder=partial(source.embedding_task, settings.training.pooling),
        folds=folds_wanted(settings),
        **earlier_rows(settings, source),
    )
    if data.task.searches:
        check_search_job(settings, data)
    data = with_teacher(settings, data)
    metric, known = settings.validation.best_metric, data.task.metric_names
    if metric and metric not in known:
        raise InputError(
            f"--best_metric={metric} is not a metric of this task. Choose from {', '.join(known)}."
        )
    if settings.training.pooling not in (None, "cls") and data.task.per_token:
        raise InputError(f"--pooling has no effect on {data.task.problem_type}. Leave it out.")
    summary = DataSummary.of(data, None if settings.data.legacy else source)
    settings, chosen = apply_recipe(settings, architecture, summary)
    architecture = settings.training.applied_to(source.architecture)
    if folds := settings.validation.num_folds:
        fold_of_rows(data, folds, settings.training.seed)  # This refuses too many folds early.
    keeps_outputs = data.probes or data.keeps_classes
    weights = source.load(data.task, settings.training.seed, keeps_outputs, architecture.pooling)
    record = JobRecord.of(settings, architecture, weights, data)
    # For this run, the choices of the recipe take the place of the defaults.
    defaults = record.defaults | as_texts(chosen) | {"recipe": data.recipe}
    return settings, data, weights, replace(record, defaults=defaults, chosen=chosen)


def fold_of_rows(data: JobData, folds: int, seed: int) -> np.ndarray:
    """Return each row's fold, apart from the replayed rows: the starting model has seen those."""
    assert data.train is not None
    rows, new = data.rows.get("train", TextRows()), np.arange(len(data.train) - data.replayed)
    return deal_folds(data.task, data.train.truth[new], rows.take(new), folds, seed)


def _log_freezing(training: TrainingSettings, architecture: Architecture) -> None:
    if frozen := training.frozen_blocks(architecture):
        depth = architecture.num_hidden_layers
        log.info("Frozen: the embeddings and %d of %d layers.", frozen - 1, depth)
    budgeted = training.frozen_cache_gb != TrainingSettings.frozen_cache_gb
    if budgeted and not (frozen and training.pack):
        log.warning("--frozen_cache_gb has no effect without --freeze_layers, or with --nopack.")


def _refuse_own_outputs(settings: JobSettings) -> None:
    job_dir, table = settings.output.job_dir, flag_values(settings)["train_dataset_path"]
    if paths.absolute(own := paths.join(job_dir, TO_LABEL)) in map(
        paths.absolute, table.split(",")
    ):
        raise InputError(f"A new run in {job_dir} would replace {own}. Choose another --job-dir.")
    models = {"initial_checkpoint": settings.model.initial_checkpoint}
    for flag, model in (models | {"teacher": settings.data.teacher}).items():
        if model and (
            paths.absolute(model) == paths.absolute(job_dir)
            or any(paths.contains(paths.join(job_dir, name), model) for name in OUTPUTS)
        ):
            raise InputError(
                f"--{flag}={model} is in the place where this job writes, so a stopped "
                "run could not go on. Choose another --job-dir."
            )
