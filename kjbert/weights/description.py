"""`kjbert.json`: what kjbert knows about a trained model and other formats have no place for."""

import dataclasses
from pathlib import Path
from typing import Any

import xxhash

from kjbert import formats, tasks
from kjbert.errors import InputError
from kjbert.model.heads import POOLINGS
from kjbert.model.spec import TrainedModel
from kjbert.tasks import Task
from kjbert.weights.textfiles import read_json, write_json

DESCRIPTION_FILE = "kjbert.json"
# Whole files, since damage to HDF5's own structure has all sorts of effects.
_CHECKED = "*.weights.h5"


@dataclasses.dataclass(frozen=True)
class Description:
    task: Task
    lower_case: bool | None
    config: dict[str, Any]  # `Architecture.numbers`
    pooling: str


def write_description(model: TrainedModel, folder: Path) -> None:
    """Call it after a preset's weights are written."""
    task, thresholds = model.task.to_json(), model.task.decision_thresholds
    task.pop("thresholds", None)  # they stand beside the labels, for programs without kjbert
    content = {
        "format_version": formats.MODEL.version,
        "labels": task.pop("labels"),
        **({"thresholds": thresholds} if thresholds else {}),
        "task": task,
        "do_lower_case": model.vocabulary.lower_case if model.vocabulary else None,
        "architecture": model.architecture.numbers(),
        "pooling": model.architecture.pooling,
        "checksums": {file.name: _checksum(file) for file in sorted(folder.glob(_CHECKED))},
    }
    write_json(folder / DESCRIPTION_FILE, content)


def read_description(folder: Path) -> Description | None:
    """Also refuses weights that are not those that it was written for."""
    path = folder / DESCRIPTION_FILE
    if not path.is_file():
        return None
    content = read_json(path)
    formats.MODEL.check(content.get("format_version"), path)
    try:
        labels, thresholds = list(map(str, content["labels"])), content.get("thresholds", [])
        if len(thresholds) not in (0, len(labels)) or not all(0 < t < 1 for t in thresholds):
            raise ValueError("thresholds must be one number between 0 and 1 for each label")
        if set(thresholds) == {0.5}:
            thresholds = []
        task = tasks.stored({**content["task"], "labels": labels, "thresholds": thresholds})
        if not isinstance(task.max_seq_length, int):
            raise KeyError("max_seq_length")
        if (pooling := content.get("pooling", "cls")) not in POOLINGS:
            raise KeyError("pooling")
        for name, checksum in dict(content.get("checksums", {})).items():
            if not (folder / name).is_file() or _checksum(folder / name) != checksum:
                raise InputError(
                    f"{folder / name} is damaged: it does not have the checksum in "
                    f"{DESCRIPTION_FILE}. Copy the model again, or run its job's `kjbert train` "
                    "command again, which rebuilds it from the last checkpoint."
                )
        lower_case = content.get("do_lower_case")
        return Description(task, lower_case, dict(content["architecture"]), pooling)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the model again.") from None


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
