"""A split as the reader of tables gives it, before any row is held out or tokenized."""

import os
import re
import shlex

import pytest

from kjbert.config.settings import DataSettings
from kjbert.data.readers.reader import ReadRequest
from kjbert.data.readers.table import TableReader
from kjbert.errors import InputError
from kjbert.inference.files import predict as predict_file
from tests.inference.test_predict_file import WordCounter
from tests.toys import toy_architecture, toy_vocabulary


def read_split(path, **flags):
    """The training split and the task. A validation file is read too, if there is one."""
    settings = DataSettings(train_dataset_path=str(path), **flags)
    reader = TableReader(
        ReadRequest(settings, {}, None, toy_architecture(), toy_vocabulary(), None)
    )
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


def pairs(path, **flags):
    """Each row's one text and its label."""
    split, task = read_split(path, **flags)
    return list(zip((text for (text,) in split.rows.texts), label_names(split, task), strict=True))


def offered(path, **flags):
    """The readings that a stop offers, each of which is tried."""
    with pytest.raises(InputError) as stop:
        read_split(path, **flags)
    found = remedies(stop.value)
    return [(remedy, *read_split(path, **flags | remedy)) for remedy in found]


def predicted(task, path, **flags):
    """The texts that `predict` reads, and how many of them it scores."""
    model, texts = WordCounter(task), []
    encode = model.tokenizer.encode
    model.tokenizer.encode = lambda rows: encode(texts.extend(rows) or rows)
    summary = predict_file.predict_file(
        model, predict_file.PredictRequest(str(path), os.devnull, **flags)
    )
    return [" / ".join(row) for row in texts], summary.scores.get("examples", 0)
