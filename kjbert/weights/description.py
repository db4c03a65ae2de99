"""`kjbert.json`: what kjbert knows about a trained model and other formats have no place for."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kjbert import formats, tasks
from kjbert.errors import InputError
from kjbert.model.familiarity import Familiarity
from kjbert.model.heads import POOLINGS
from kjbert.model.spec import TrainedModel
from kjbert.tasks import Task
from kjbert.weights.tensors import open_safetensors, save_safetensors
from kjbert.weights.textfiles import read_json, write_json

DESCRIPTION_FILE = "kjbert.json"
FAMILIARITY_FILE = "familiarity.safetensors"


@dataclasses.dataclass(frozen=True)
class Description:
    """The content of a model's kjbert.json."""

    task: Task
    lower_case: bool | None
    numbers: dict[str, Any]  # see `Architecture.numbers`
    pooling: str
    familiarity: Familiarity | None = None


def write_description(model: TrainedModel, folder: Path) -> None:
    """Write kjbert.json and any `familiarity` into `folder`, with checksums of its HDF5 files."""
    checked = sorted(folder.glob("*.weights.h5"))
    if model.familiarity:
        save_safetensors(vars(model.familiarity), folder / FAMILIARITY_FILE)
        checked.append(folder / FAMILIARITY_FILE)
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
        "checksums": {file.name: _checksum(file) for file in checked},
    }
    write_json(folder / DESCRIPTION_FILE, content)


def read_description(folder: Path) -> Description | None:
    """Read the folder's kjbert.json, if it has one. Refuse weights that fail their checksums."""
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
        checksums = dict(content.get("checksums", {}))
        if not (folder / FAMILIARITY_FILE).is_file():  # The model predicts without it.
            checksums.pop(FAMILIARITY_FILE, None)
        for name, checksum in checksums.items():
            if not (folder / name).is_file() or _checksum(folder / name) != checksum:
                raise InputError(
                    f"{folder / name} is damaged: it does not have the checksum in "
                    f"{DESCRIPTION_FILE}. Copy the model again, or run its job's `kjbert train` "
                    "command again, which rebuilds it from the last checkpoint."
                )
        lower_case = content.get("do_lower_case")
        familiarity = _read_familiarity(folder) if FAMILIARITY_FILE in checksums else None
        return Description(task, lower_case, dict(content["architecture"]), pooling, familiarity)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the model again.") from None


def _read_familiarity(folder: Path) -> Familiarity:
    tensors = open_safetensors(folder / FAMILIARITY_FILE)
    return Familiarity(**{name: np.array(tensor.read()) for name, tensor in tensors.items()})


def _checksum(path: Path) -> str:
    """Hash a whole file, since damage to HDF5's structure is as harmful as damage to a weight."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
