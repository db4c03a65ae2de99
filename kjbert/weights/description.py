"""`kjbert.json`: what kjbert knows about a trained model and other formats have no place for."""

import dataclasses
from pathlib import Path
from typing import Any

from kjbert import formats, tasks
from kjbert.errors import InputError
from kjbert.spec import TrainedModel
from kjbert.tasks import Task
from kjbert.weights.textfiles import read_json, write_json

DESCRIPTION_FILE = "kjbert.json"


@dataclasses.dataclass(frozen=True)
class Description:
    task: Task
    lower_case: bool | None
    config: dict[str, Any]  # `Architecture.numbers`
    pooling: str


def write_description(model: TrainedModel, folder: Path) -> None:
    task = model.task.to_json()
    content = {
        "format_version": formats.MODEL.version,
        "labels": task.pop("labels"),
        "task": task,
        "do_lower_case": model.vocabulary.lower_case if model.vocabulary else None,
        "architecture": model.architecture.numbers(),
        "pooling": model.architecture.pooling,
    }
    write_json(folder / DESCRIPTION_FILE, content)


def read_description(folder: Path) -> Description | None:
    path = folder / DESCRIPTION_FILE
    if not path.is_file():
        return None
    content = read_json(path)
    formats.MODEL.check(content.get("format_version"), path)
    try:
        task = tasks.stored({**content["task"], "labels": list(map(str, content["labels"]))})
        if not isinstance(task.max_seq_length, int):
            raise KeyError("max_seq_length")
        if (pooling := content.get("pooling", "cls")) not in ("cls", "mean"):
            raise KeyError("pooling")
        lower_case = content.get("do_lower_case")
        return Description(task, lower_case, dict(content["architecture"]), pooling)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the model again.") from None
