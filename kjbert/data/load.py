"""From the data flags to a job's examples: picks the reader, and checks what it gives."""

import dataclasses
import logging
import os
from typing import Literal

from kjbert.config.settings import DataSettings, Stages
from kjbert.data import fit
from kjbert.data.examples import JobData
from kjbert.data.glue import find_task, lookup_task
from kjbert.data.glue_job import load_glue_data
from kjbert.data.tfrecord import expand_paths, is_tfrecord
from kjbert.data.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.spec import Architecture, Vocabulary
from kjbert.tasks import SingleLabel, Task

logger = logging.getLogger(__name__)

Reader = Literal["a GLUE task", "TFRecords", "a table", "--tfds_name"]

_COLUMNS = ("text_columns", "label_column", "id_column", "label_separator", "validation_fraction")
# The flags that each reader has no use for.
_UNUSED: dict[Reader, tuple[str, ...]] = {
    "a GLUE task": (*_COLUMNS, "tfds_name", "input_meta_data_path"),
    "TFRecords": (*_COLUMNS, "tfds_name", "tfds_data_dir", "truncation", "skip_bad_rows"),
    "a table": ("tfds_data_dir", "input_meta_data_path"),
    "--tfds_name": ("train_dataset_path", "input_meta_data_path"),
}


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
    given = _needed_paths(settings, stages)
    if inherited and lookup_task(inherited.name) and not (given or settings.tfds_name):
        settings = dataclasses.replace(settings, task_name=settings.task_name or inherited.name)
    reader = _pick_reader(settings, given)
    _refuse_unused_flags(settings, reader)

    def tokenizer_for(max_seq_length: int, truncation: str) -> Tokenizer:
        if vocabulary is None:
            raise InputError(
                "Text needs a vocabulary, and the model came without one. Give --vocab_file."
            )
        fit.check_length(max_seq_length, architecture)
        return Tokenizer(vocabulary, max_seq_length, truncation)

    if reader == "TFRecords":
        from kjbert.data.tfrecord_job import load_record_data

        data = load_record_data(settings, stages, architecture, inherited)
        return _finish(data, settings, stages, trained_task)

    usual = inherited or SingleLabel()
    length = settings.max_seq_length or min(
        usual.max_seq_length, architecture.max_position_embeddings
    )
    if reader == "a GLUE task":
        tokenizer = tokenizer_for(length, settings.truncation or usual.truncation)
        data = load_glue_data(find_task(settings.task_name or ""), settings, stages, tokenizer)
        data = _finish(data, settings, stages, trained_task)
    else:
        from kjbert.data.tables.job import load_table_data

        settings = dataclasses.replace(settings, max_seq_length=length)
        data = load_table_data(
            settings, stages, tokenizer_for=tokenizer_for, trained_task=trained_task, seed=seed
        )
    fit.check_tokenized(data, architecture)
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


def _pick_reader(settings: DataSettings, given: dict[str, str]) -> Reader:
    records = [flag for flag, path in given.items() if _names_records(path, flag)]
    others = [flag for flag in given if flag not in records]
    if records and others:
        raise InputError(
            f"--{records[0]} is a TFRecord file, but --{others[0]}={given[others[0]]} is not one, "
            "or is damaged at its start. Give all the data as TFRecords, or all of it as text."
        )
    if records:
        return "TFRecords"
    if others and settings.input_meta_data_path:
        raise InputError(
            f"--input_meta_data_path describes TFRecords, but {given[others[0]]} is not a TFRecord "
            "file, or is damaged at its start. Check the file; a table of text needs no metadata."
        )
    if settings.task_name:
        return "a GLUE task"
    if settings.tfds_name:
        return "--tfds_name"
    if given:
        return "a table"
    if settings.data_dir:
        raise InputError("--data_dir needs --task_name, such as --task_name=rte.")
    raise InputError(
        "There is no data. Give --task_name for a GLUE task, --train_dataset_path and "
        "--eval_dataset_path for tables or TFRecords, or --tfds_name."
    )


def _names_records(patterns: str, flag: str) -> bool:
    return patterns != "-" and is_tfrecord(expand_paths(patterns, flag)[0])


def _refuse_unused_flags(settings: DataSettings, reader: Reader) -> None:
    defaults = DataSettings()
    unused = _UNUSED[reader]
    # The folder may be $GLUE_DIR, which nobody asked for in this job.
    if reader != "a GLUE task" and settings.data_dir != os.path.expanduser(
        os.getenv("GLUE_DIR", "")
    ):
        unused += ("data_dir",)
    for flag in unused:
        if getattr(settings, flag) not in (getattr(defaults, flag), ""):
            raise InputError(f"--{flag} has no effect when the data is {reader}. Leave it out.")
    if settings.data_dir and settings.tfds_data_dir:
        raise InputError("--data_dir and --tfds_data_dir both say where the data is. Give one.")


def _finish(data: JobData, settings: DataSettings, stages: Stages, trained: Task | None) -> JobData:
    """The steps that GLUE and TFRecords share. The reader of tables has its own."""
    if settings.problem_type not in (None, data.task.problem_type):
        raise InputError(
            f"--problem_type={settings.problem_type} does not fit the data, which is "
            f"{data.task.problem_type}. Leave the flag out."
        )
    data = fit.follow_trained_task(data, trained, stages.train)
    _log_labels(data)
    if settings.class_weights and data.train is not None:
        from kjbert.data.tables.class_weights import apply_class_weights

        weighted = apply_class_weights(data.train, data.task, settings.class_weights)
        data = dataclasses.replace(data, train=weighted)
    return data


def _log_labels(data: JobData) -> None:
    examples = data.train or data.evals.get("eval")
    if examples is not None and examples.labels is not None:
        logger.info("%s", data.task.describe_labels(examples.labels))
