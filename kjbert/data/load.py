"""The one way from the data flags to a job's examples, whatever the reader."""

import dataclasses
import logging

from kjbert.config.settings import DataSettings, Stages
from kjbert.data.class_weights import apply_class_weights
from kjbert.data.examples import Examples, JobData
from kjbert.data.glue import lookup_task
from kjbert.data.holdout import hold_out
from kjbert.data.model_checks import check_tokenized, follow_trained_task
from kjbert.data.readers import open_reader
from kjbert.data.readers.reader import Reader, Request, Source, Split
from kjbert.errors import InputError
from kjbert.spec import Architecture, Vocabulary
from kjbert.tasks import Task

log = logging.getLogger(__name__)


def load_job_data(
    settings: DataSettings,
    stages: Stages,
    *,
    architecture: Architecture,
    vocabulary: Vocabulary | None,
    trained_task: Task | None,
    seed: int,
) -> JobData:
    """Read, tokenize and check the splits that `stages` need.

    `trained_task` is the task recorded with the starting model. A job that does not train takes
    its labels, length and truncation from it.
    """
    inherited = None if stages.train else trained_task
    paths, task_name = _needed_paths(settings, stages), settings.task_name
    if inherited and lookup_task(inherited.name) and not (paths or settings.tfds_name):
        task_name = task_name or inherited.name
    reader = open_reader(Request(settings, paths, task_name, architecture, vocabulary, inherited))

    splits = {
        key: read(key == "train" or (key != "test" and stages.evaluate))
        for key, read in _find_sources(reader, stages).items()
    }
    task = reader.task()
    task.check_problem(settings.problem_type, "the data, which is")
    _log_labels(task, splits)
    # Whatever the stages, so that a job that only evaluates never scores rows that were trained on.
    if reader.held_out_share and "train" in splits:
        splits |= hold_out(splits["train"], task, reader.held_out_share, seed)

    data = _tokenized(reader, task, splits, stages)
    if trained_task and reader.follows_head:
        data = follow_trained_task(data, trained_task, stages.train)
    if settings.class_weights and data.train:
        weighted = apply_class_weights(data.train, data.task, settings.class_weights)
        data = dataclasses.replace(data, train=weighted)
    check_tokenized(data, architecture)
    return data


def _needed_paths(settings: DataSettings, stages: Stages) -> dict[str, str]:
    predicts_eval = stages.predict and not settings.test_dataset_path
    needed = {
        "train_dataset_path": stages.train,
        "eval_dataset_path": stages.evaluate or predicts_eval,
        "test_dataset_path": stages.predict,
    }
    given = {flag: getattr(settings, flag) for flag, used in needed.items() if used}
    if not any(given.values()) and not settings.task_name:
        # A table's validation rows can be held out of its training file.
        given = {"train_dataset_path": settings.train_dataset_path}
    return {flag: path for flag, path in given.items() if path}


def _find_sources(reader: Reader, stages: Stages) -> dict[str, Source]:
    """Every file is found before any is read, so that a wrong path is reported at once."""
    train = reader.find("train") if stages.train or reader.needs_training_rows else None
    evals = {key: reader.find(key) for key in reader.eval_keys if stages.evaluate}
    test = reader.find("test") if stages.predict else None
    if stages.predict and not (test or evals):
        evals = {"eval": reader.find("eval")}
    if stages.train or None in evals.values():
        train = train or reader.find("train")
        if not train:
            flag = "train_dataset_path" if stages.train else "eval_dataset_path"
            raise InputError(f"There are no labelled rows for this job. Give --{flag}.")
    return {key: found for key, found in {"train": train, **evals, "test": test}.items() if found}


def _log_labels(task: Task, splits: dict[str, Split]) -> None:
    first = next(iter(splits.values()))
    if first.labels is not None:
        log.info("%s", task.describe_labels(first.labels))


def _tokenized(reader: Reader, task: Task, splits: dict[str, Split], stages: Stages) -> JobData:
    """Without a test set, the predictions are for the validation rows."""
    predicts_eval = stages.predict and "test" not in splits
    needs_eval = stages.evaluate or predicts_eval
    if needs_eval and "eval" not in splits and (predicts_eval or not stages.train):
        raise InputError(
            "There are no rows to score. Give --eval_dataset_path (to predict, "
            "--test_dataset_path), or a --validation_fraction above 0."
        )
    wanted = {"train": stages.train, "eval": needs_eval}
    found = {key: _examples(reader, s) for key, s in splits.items() if wanted.get(key, True)}
    if predicts_eval:
        found["test"] = dataclasses.replace(found["eval"], labels=None, weights=None)
    if not stages.evaluate:
        found.pop("eval", None)
    return JobData.of(task, found, splits["eval"].rows.texts or None if "eval" in found else None)


def _examples(reader: Reader, split: Split) -> Examples:
    tokens = split.tokens
    if tokens is None:
        encoded = reader.tokenizer.encode(split.rows.texts)
        reader.tokenizer.report_truncation(split.name, encoded.truncated, len(split.rows.texts))
        tokens = encoded.examples
    return dataclasses.replace(tokens, labels=split.labels)
