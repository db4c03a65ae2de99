"""Checks every job's model and data, and names each trial after all that decides its result."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from kjbert.config.defaults import as_given
from kjbert.config.render import flag_values
from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.cached import load_shared_data, seed_matters
from kjbert.errors import InputError
from kjbert.jobs.files.exports import wanted_exports
from kjbert.jobs.files.record import JobRecord, fingerprint
from kjbert.jobs.files.replay import earlier_rows
from kjbert.jobs.train.model_choice import with_chosen_model
from kjbert.jobs.train.recipe import DataSummary, apply_recipe
from kjbert.jobs.train.teacher import with_teacher
from kjbert.kernels.choice import choose_arithmetic
from kjbert.model.spec import Architecture
from kjbert.model.weights import parameter_count
from kjbert.studies.sweeps.design import Group, describe, expand, value_text
from kjbert.studies.sweeps.request import Request
from kjbert.tasks import Task
from kjbert.weights.source import Source, open_source

# What a trial's job.json must hold too, or else a file changed after the checks.
_CONTENT = ("the training data", "the validation data")
# What a trial's name hashes. Stored sweeps depend on it, so anything new may be hashed only where
# it differs from what earlier trials had.
_HASHED = (*_CONTENT, "the labels", "the model's config", "the initial weights", "the initial head")
_TASK = (
    *("problem_type", "labels", "name", "metrics", "max_seq_length", "truncation", "num_texts"),
    *("text_columns", "label_column", "id_column", "label_separator", "trained"),
)


@dataclass(frozen=True)
class TrialInputs:
    """The sizes and fingerprints of a trial's model and data."""

    task: Task
    architecture: Architecture
    examples: int
    train_tokens: int
    eval_tokens: int
    eval_examples: int
    content: dict[str, str]
    identity: str
    facts: DataSummary

    @property
    def parameters(self) -> int:
        """The number of the model's weights."""
        return parameter_count(self.architecture)


@dataclass(frozen=True)
class Trial:
    """One training job of a sweep. Its name is a hash of all that decides its result."""

    name: str
    job: JobSettings
    inputs: TrialInputs
    values: dict[str, str]  # of the swept flags, crossed ones first

    def __str__(self) -> str:
        return describe({**self.values, "seed": str(self.job.training.seed)})


SettingTrials = tuple[dict[str, str], list[Trial]]  # a setting's values, and a trial for each seed


@dataclass(frozen=True)
class Comparison:
    """The settings of one task and model with their trials, and the metric that ranks them."""

    group: Group
    title: str
    task: Task
    metric: str
    rows: list[SettingTrials]
    ranges: frozenset[str] = frozenset()  # the flags that a search draws from a range

    @property
    def trials(self) -> list[Trial]:
        """The trials of all settings, each once."""
        return list({trial.name: trial for _, trials in self.rows for trial in trials}.values())


def check_groups(request: Request, builder: "TrialBuilder") -> list[Comparison]:
    """Check the model and data of the request's every job. Return a comparison for each group."""
    known: dict[str, Trial] = {}
    comparisons = []
    for group in expand(request):
        rows: list[SettingTrials] = []
        for setting in group.settings:
            values = {**group.values, **setting.values}
            try:
                made = [builder.trial(job, values) for job in setting.jobs]
            except InputError as error:
                raise InputError(f"With {describe(values)}: {error}" if values else error) from None
            # A flag that was left to the recipe is shown with the value that it got.
            shown = {name: made[0].values[name] for name in setting.values}
            if not rows or shown != rows[0][0]:  # That value may repeat the unchanged job's.
                rows.append((shown, [known.setdefault(trial.name, trial) for trial in made]))
        job, task = group.settings[0].jobs[0], rows[0][1][0].inputs.task
        best_metric = None if "best_metric" in request.axes else job.validation.best_metric
        metric = request.rank_by or best_metric or task.headline[0]
        for _, trials in rows:
            _check_metric("rank_by", metric, trials[0].inputs.task)
        data, model = job.data, rows[0][1][0].job.model
        title = (
            f"{data.task_name or data.tfds_name or data.train_dataset_path} with "
            f"{model.initial_checkpoint or model.bert_config_file}"
        )
        more = {n: text for n, text in group.values.items() if text not in title}
        title += f" ({describe(more)})" if more else ""
        comparisons.append(Comparison(group, title, task, metric, rows))
    return comparisons


def in_order(comparisons: list[Comparison]) -> list[Trial]:
    """Return each trial once, with every setting's first seed before any setting's second."""
    seeds = itertools.zip_longest(*(trials for each in comparisons for _, trials in each.rows))
    return list({trial.name: trial for trials in seeds for trial in trials if trial}.values())


class TrialBuilder:
    """Turns jobs into trials. It opens each model and reads each data set only once.

    `auto_keeps_best` is for a stored sweep that began when --recipe=auto exported the best model.
    --precision=auto then meant int16 where it now means int8.
    """

    def __init__(self, defaults: Mapping[str, str], auto_keeps_best: bool = False) -> None:
        self._auto_keeps_best = auto_keeps_best
        self._defaults = {**flag_values(JobSettings()), **defaults}
        self._sources: dict[ModelSettings, Source] = {}
        self._chosen: dict[DataSettings, JobSettings] = {}
        self._inputs: dict[object, TrialInputs] = {}
        self._weights: dict[ModelSettings, dict[str, np.ndarray]] = {}

    def trial(self, job: JobSettings, values: dict[str, str]) -> Trial:
        """Check `job`, apply the recipe to it, and name it. `values` are its swept flags."""
        if job.leaves_model_open:
            if job.data not in self._chosen:
                self._chosen[job.data] = with_chosen_model(job)
            named = self._chosen[job.data]
            job = replace(job, data=named.data, model=named.model)
        if job.model not in self._sources:
            self._sources[job.model] = open_source(job.model)
        source = self._sources[job.model]
        wanted_exports(job.output, source.kind, job.training.applied_to(source.architecture))
        key = (job.model, job.data, job.stages, seed_matters(job.data) and job.training.seed)
        selects = job.leaves_selection_open and not self._auto_keeps_best
        has_folds = selects and bool(job.validation.num_folds)
        if (key, selects, has_folds) not in self._inputs:
            self._inputs[key, selects, has_folds] = self._read(job, source, selects, has_folds)
        inputs = self._inputs[key, selects, has_folds]
        job, chosen = apply_recipe(job, source.architecture, inputs.facts)
        if self._auto_keeps_best and inputs.facts.recipe == "auto":
            job = as_given(job, {"best_metric": inputs.task.selection_metric})
        values = values | {n: value_text(n, chosen[n]) for n in chosen.keys() & values.keys()}
        if job.validation.best_metric:
            _check_metric("best_metric", job.validation.best_metric, inputs.task)
        # Files count by their content, so they may move, or lie elsewhere on another host. A flag
        # at the sweep's default is left out, so that a later kjbert finds the same trials.
        flags = {
            name: text
            for name, text in flag_values(job).items()
            if TRAIN_FLAGS[name].kind not in ("path", "paths", "source")
            and text != self._defaults.get(name)
            and name != "max_seq_length"  # the task holds it, resolved
            and not (name == "num_train_epochs" and job.training.max_steps)
        }
        hashed = json.dumps([flags, inputs.identity], sort_keys=True).encode()
        training, digest = job.training, xxhash.xxh3_64_hexdigest(hashed)
        avoids_int8 = self._auto_keeps_best and "int8" not in training.precision
        if avoids_int8 and "int8" in choose_arithmetic(training, source.architecture).precision:
            job = replace(job, training=replace(training, precision="int16"))
        return Trial(f"seed{job.training.seed}-{digest[:12]}", job, inputs, values)

    def _read(
        self, job: JobSettings, source: Source, selects: bool, has_folds: bool
    ) -> TrialInputs:
        for name in (f"{key}_dataset_path" for key in ("train", "eval", "test", "unlabelled")):
            path = getattr(job.data, name) or ""
            is_stream = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
            if path == "-" or is_stream:
                raise InputError(f"--{name}={path} can be read only once. Save it as a file.")
        data = load_shared_data(
            job.data,
            job.stages,
            architecture=source.architecture,
            vocabulary=source.vocabulary,
            trained_task=source.task,
            seed=job.training.seed,
            selects=selects,
            encoder=partial(source.embedding_task, job.training.pooling),
            folds="given" if has_folds else None,
            **earlier_rows(job, source),
        )
        if not data.evals:
            raise InputError(
                "A sweep compares validation scores, and there is no validation data. Give "
                "--eval_dataset_path, or a --validation_fraction above 0."
            )
        data = with_teacher(job, data)
        if job.model not in self._weights:
            self._weights = {job.model: source.load(None, 0)}  # only the latest, to save memory
        content = JobRecord.of(job, source.architecture, self._weights[job.model], data).content
        task = {name: getattr(data.task, name) for name in _TASK}
        parts = [{name: content[name] for name in _HASHED}, fingerprint([data.test]), task]
        return TrialInputs(
            data.task,
            source.architecture,
            examples=data.epoch_size,
            train_tokens=len(data.training_examples.token_ids),
            eval_tokens=sum(
                len((split.documents or split).token_ids) for split in data.evals.values()
            ),
            eval_examples=sum(map(len, data.evals.values())),
            content={name: content[name] for name in _CONTENT},
            identity=json.dumps(parts, sort_keys=True),
            facts=DataSummary.of(data, None if self._auto_keeps_best else source),
        )


def _check_metric(flag: str, metric: str, task: Task) -> None:
    if metric not in task.metric_names:
        raise InputError(
            f"--{flag}={metric} is not a metric of {task.name or 'this task'}. "
            f"Choose from {', '.join(task.metric_names)}."
        )
