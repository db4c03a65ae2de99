"""A split as the reader of tables gives it, before any row is held out or tokenized."""

import re
import shlex

from kjbert.config.settings import DataSettings
from kjbert.data.readers.reader import Request
from kjbert.data.readers.table import TableReader
from tests.toys import toy_architecture, toy_vocabulary


def read_split(path, **flags):
    """The training split and the task. A validation file is read too, if there is one."""
    settings = DataSettings(train_dataset_path=str(path), **flags)
    reader = TableReader(Request(settings, {}, None, toy_architecture(), toy_vocabulary(), None))
    split = reader.find("train")(True)
    if validation := reader.find("eval"):
        validation(True)
    return split, reader.task()


def label_names(split, task):
    """Each row's class, or the list of its labels, or its score."""
    if task.several_labels:
        return [[task.labels[k] for k in row.nonzero()[0]] for row in split.labels]
    return [task.labels[k] for k in split.labels] if task.labels else split.labels.tolist()


def remedies(message):
    """Each reading that a message offers, as the flags that a user would copy from it."""
    value = r"--\w+=(?:'[^']*'|[^\s;]*[^\s;.,])(?: --skip_bad_rows)?"
    return [as_settings(shlex.split(found)) for found in re.findall(value, str(message))]


def as_settings(arguments):
    flags = dict((*word[2:].split("=", 1), True)[:2] for word in arguments)
    return {k: tuple(v.split(",")) if k == "text_columns" else v for k, v in flags.items()}
