"""A job's data from tables of text."""

import dataclasses
import functools
import logging
from collections.abc import Callable

from kjbert.config.settings import DataSettings, Stages
from kjbert.data.examples import Examples, JobData
from kjbert.data.tables.class_weights import apply_class_weights
from kjbert.data.tables.holdout import held_out
from kjbert.data.tables.rows import report_truncation
from kjbert.data.tables.sources import STANDARD_STREAM, open_table
from kjbert.data.tables.splits import Source, Split, read_split
from kjbert.data.tfrecord import expand_paths
from kjbert.data.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.tasks import SingleLabel, Task
from kjbert.wording import count

log = logging.getLogger(__name__)


def load_table_data(
    settings: DataSettings,
    stages: Stages,
    *,
    tokenizer_for: Callable[[int, str], Tokenizer],
    trained_task: Task | None,
    seed: int,
) -> JobData:
    """Read, check and tokenize the splits that `stages` need.

    Without validation data, the same rows are held out whatever the stages, so that a later job
    that only evaluates never scores rows that were trained on.
    """
    inherited = None if stages.train else trained_task
    usual = inherited or SingleLabel()
    length = settings.max_seq_length or usual.max_seq_length
    truncation = settings.truncation or usual.truncation
    tokenizer = tokenizer_for(length, truncation)
    task = _checked_task(inherited, settings)
    paths = (settings.train_dataset_path, settings.eval_dataset_path, settings.test_dataset_path)
    if paths.count(STANDARD_STREAM) > 1:
        raise InputError("Standard input (-) can be read once. Give files for the other splits.")

    test_source = _source(settings, "test") if stages.predict else None
    needs_eval = stages.evaluate or (stages.predict and test_source is None)
    eval_source = _source(settings, "eval") if needs_eval else None
    has_eval = bool(eval_source or settings.eval_dataset_path)
    if settings.tfds_name and not has_eval:
        has_eval = _source(settings, "eval") is not None
    if settings.eval_dataset_path and settings.validation_fraction not in (
        0,
        DataSettings.validation_fraction,
    ):
        raise InputError(
            "--validation_fraction has no effect when --eval_dataset_path is given. Leave one out."
        )

    train = validation = test = None
    wants_train = stages.train or (needs_eval and not has_eval)
    if wants_train or (task is None and (settings.train_dataset_path or settings.tfds_name)):
        train_source = _source(settings, "train")
        if train_source is None:
            flag = "train_dataset_path" if stages.train else "eval_dataset_path"
            raise InputError(f"There are no labelled rows for this job. Give --{flag}.")
        train, task = read_split(train_source, settings, task)
        assert train.labels is not None
        log.info("%s", task.describe_labels(train.labels))
        if not has_eval and settings.validation_fraction > 0:
            train, validation = _hold_out(train, settings.validation_fraction, seed)
    if eval_source:
        labelled = stages.evaluate or task is None
        validation, task = read_split(eval_source, settings, task, labelled=labelled)
    if task is None:
        raise InputError(
            "The model records no labels, and no labelled rows were given. Give "
            "--train_dataset_path or --eval_dataset_path."
        )
    if validation is None and needs_eval and (stages.predict or not stages.train):
        raise InputError(
            "There are no rows to score. Give --eval_dataset_path (to predict, "
            "--test_dataset_path), or a --validation_fraction above 0."
        )
    if test_source:
        test, _ = read_split(test_source, settings, task, labelled=False)
    task = dataclasses.replace(task, max_seq_length=length, truncation=truncation)

    def encode(split: Split) -> Examples:
        encoded = tokenizer.encode(split.texts)
        report_truncation(split.name, encoded.truncated, len(split.texts), length, truncation)
        return dataclasses.replace(encoded.examples, labels=split.labels)

    data = JobData(task)
    if train and stages.train:
        examples = encode(train)
        if settings.class_weights:
            examples = apply_class_weights(examples, task, settings.class_weights)
        data = dataclasses.replace(data, train=examples)
    if validation and needs_eval:
        examples = encode(validation)
        if stages.evaluate:
            data = dataclasses.replace(data, evals={"eval": examples}, eval_texts=validation.texts)
        if stages.predict and test is None:
            data = dataclasses.replace(data, test=dataclasses.replace(examples, labels=None))
    return dataclasses.replace(data, test=encode(test)) if test else data


def _checked_task(task: Task | None, settings: DataSettings) -> Task | None:
    if task is None:
        return None
    if settings.problem_type not in (None, task.problem_type):
        raise InputError(
            f"--problem_type={settings.problem_type} does not fit the model, which was trained "
            f"as {task.problem_type}. Leave the flag out."
        )
    if settings.label_separator and not task.several_labels:
        raise InputError("--label_separator needs a multi-label model. Leave the flag out.")
    separator = settings.label_separator or task.label_separator
    return dataclasses.replace(task, label_separator=separator)


def _source(settings: DataSettings, role: str) -> Source | None:
    flag = f"{role}_dataset_path"
    if pattern := getattr(settings, flag):
        files = [pattern] if pattern == STANDARD_STREAM else expand_paths(pattern, flag)
        openers = [functools.partial(open_table, file) for file in files]
        return Source("standard input" if pattern == STANDARD_STREAM else pattern, openers)
    if settings.tfds_name:
        from kjbert.data.tables.tfds_source import tfds_source

        return tfds_source(settings, role)
    return None


def _hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    assert split.labels is not None
    mask = held_out(split.labels, fraction, seed)
    if not mask.any():
        raise InputError(
            f"{split.name} has too few rows to hold any out for validation. Add rows, give "
            "--eval_dataset_path, or set --validation_fraction=0."
        )
    log.info(
        "Held out %s for validation (--validation_fraction), which leaves %s to train on.",
        count(int(mask.sum()), "row"),
        f"{int((~mask).sum()):,}",
    )
    return split.subset(split.name, ~mask), split.subset(f"{split.name} (held out)", mask)
