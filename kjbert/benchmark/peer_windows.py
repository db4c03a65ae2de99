"""A tagger's or a reader's data for the Trainer, which gets the very windows that kjbert sees.

So its whole command is spared reading and tokenizing, and it scores only the loss.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from kjbert.config.settings import JobSettings
from kjbert.data.cached import load_training_data
from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.jobs.train.recipe import Facts, settle
from kjbert.tasks import Task
from kjbert.tasks.question_answering import QuestionAnswering, wanted_ends
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import UNREAD
from kjbert.weights.source import open_source

_IGNORED = -100  # PyTorch's target of a token without a loss


def describe_windows(
    settings: JobSettings, folder: Path
) -> tuple[JobSettings, int, dict[str, Any]]:
    """The settings with the recipe's choices, the number of windows, and the peer's data."""
    source = open_source(settings.model)
    data = load_training_data(
        settings.data,
        settings.stages,
        architecture=source.architecture,
        vocabulary=source.vocabulary,
        trained_task=source.task,
        seed=settings.training.seed,
    )
    if not isinstance(data.task, Tagging | QuestionAnswering):
        raise InputError(
            "The peers need a GLUE task, tagging or question answering. To train on any other "
            "data, add --programs=kjbert."
        )
    files = {key: _write(folder / f"{key}.jsonl", data.task, e) for key, e in data.splits.items()}
    described = {
        "head": data.task.transformers_class,
        "num_outputs": data.task.num_outputs,
        "train": files["train"],
        "evals": [files[key] for key in data.evals],
    }
    return (
        settle(settings, source.architecture, Facts.of(data))[0],
        len(data.training_examples),
        described,
    )


def _write(path: Path, task: Task, examples: Examples) -> str:
    windows = examples.in_windows(task)[0]
    assert windows.targets is not None
    with path.open("w") as file:
        for part in map(slice, windows.offsets, windows.offsets[1:]):
            row = {"input_ids": windows.token_ids[part]}
            row |= (
                {"token_type_ids": windows.segment_ids[part]} if windows.segment_ids.any() else {}
            )
            targets = windows.targets[part]
            if isinstance(task, Tagging):
                row["labels"] = np.where(targets == UNREAD, _IGNORED, targets)
            else:
                row["start_positions"], row["end_positions"] = wanted_ends(targets).argmax(0)
            file.write(json.dumps({key: value.tolist() for key, value in row.items()}) + "\n")
    return str(path)
