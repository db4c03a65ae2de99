"""Publishes a model and its exports."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from kjbert.config.settings import OutputSettings
from kjbert.errors import InputError
from kjbert.jobs.files.directory import EXPORTS, MODEL, OUTPUTS
from kjbert.jobs.quality.quantization_check import InaccurateExportError
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.weights.description import write_description
from kjbert.weights.export import check_formats, write_format, write_own_format

log = logging.getLogger(__name__)

_ELSEWHERE = "saved_model at "
# In --model_export_path, so that exporting the same model there again needs no --overwrite.
_CHECKSUM_FILE = "weights.xxh128"


def wanted_exports(
    settings: OutputSettings, source_kind: str, architecture: Architecture
) -> list[str]:
    """The exports that the flags ask for, as `write_exports` takes them. Checks the extras."""
    formats = settings.export_formats
    if formats is None:
        formats = ("saved_model",) if source_kind == "tensorflow" else ()
    check_formats(
        [*formats, *(["saved_model"] if settings.model_export_path else [])], architecture
    )
    elsewhere = settings.model_export_path
    if not elsewhere:
        return list(formats)
    if paths.absolute(elsewhere) == paths.absolute(paths.join(settings.job_dir, MODEL)):
        return list(dict.fromkeys([*formats, "saved_model"]))
    if paths.contains(elsewhere, settings.job_dir):
        raise InputError(
            f"--model_export_path={elsewhere} holds the job directory, and an export replaces its "
            "folder. Give a folder of its own."
        )
    taken = [name for name in OUTPUTS if name != EXPORTS]
    taken += [f"{EXPORTS}/{name}" for name in formats if name != "saved_model"]
    for place in (paths.join(settings.job_dir, name) for name in taken):
        if paths.contains(place, elsewhere) or paths.contains(elsewhere, place):
            raise InputError(
                f"--model_export_path={elsewhere} overlaps {place}, which the job writes too. "
                "Give a folder of its own."
            )
    return [*formats, _ELSEWHERE + paths.absolute(elsewhere)]


def check_export_path(
    exports: Iterable[str], own: Iterable[str], overwrite: bool, model: TrainedModel | None = None
) -> None:
    """Refuse a --model_export_path that holds anything but this run's `own` export, or `model`."""
    for name in exports:
        if name.startswith(_ELSEWHERE):
            target = Folder(name.removeprefix(_ELSEWHERE))
            found = target.list()
            if found and "saved_model.pb" not in found:
                raise InputError(
                    f"--model_export_path: {target.path} holds other files, and an export "
                    "replaces its folder. Give a new or empty one."
                )
            stored = target.read_bytes(_CHECKSUM_FILE) if _CHECKSUM_FILE in found else None
            is_own = name in own or (model and stored == _checksum(model))
            if found and not (is_own or overwrite):
                raise InputError(
                    f"--model_export_path: {target.path} holds another model. Give a new folder, "
                    "or pass --overwrite to replace it."
                )
            Folder(paths.parent(target.path)).check_writable()


def is_written(folder: Folder, export: str, recorded: Iterable[str]) -> bool:
    if export.startswith(_ELSEWHERE):
        return export in recorded
    return folder.exists(
        f"{MODEL}/saved_model.pb" if export == "saved_model" else f"{EXPORTS}/{export}"
    )


def write_model(folder: Folder, model: TrainedModel, exports: Iterable[str]) -> None:
    """`model/`: the preset, and the SavedModel beside it if that is among the exports."""
    with folder.publishing(MODEL) as place:
        kind = write_own_format(model, place)
        if "saved_model" in exports:
            write_format("saved_model", model, place)
    if model.task.window:
        log.info("Outside kjbert, a long text's logits are the mean of those of its windows.")
    with_saved = " and a SavedModel" if "saved_model" in exports else ""
    log.info("Wrote %s%s to %s", kind, with_saved, folder.url(MODEL))


def write_exports(
    folder: Folder, model: TrainedModel, exports: Iterable[str], score: Callable[[Path], None]
) -> list[str]:
    """Write the exports that lie outside `model/`. `score` checks the graph of a quantized one.

    Return a message for each that failed its check, and was not published. The caller ends with
    that error once the rest of its work is stored.
    """
    refused = []
    for name in exports:
        if name.startswith(_ELSEWHERE):
            path = name.removeprefix(_ELSEWHERE)
            parent = paths.parent(path)
            target, child, name = Folder(parent), path[len(parent) :].strip("/"), "saved_model"
        elif name != "saved_model":
            target, child = folder, f"{EXPORTS}/{name}"
        else:
            continue
        try:
            with target.publishing(child) as place:
                write_format(name, model, place)
                if name == "onnx_int8":
                    score(place / "model.onnx")
                if name == "saved_model":
                    write_description(model, place)
                    (place / _CHECKSUM_FILE).write_bytes(_checksum(model))
        except InaccurateExportError as error:
            refused.append(
                f"The {name} export is not written. {error} Use --export_formats=onnx, or "
                "kjbert's own --precision=int8."
            )
        else:
            log.info("Wrote the %s export to %s", name, target.url(child))
    return refused


def _checksum(model: TrainedModel) -> bytes:
    digest = xxhash.xxh3_128()
    for name in sorted(model.weights):
        digest.update(np.ascontiguousarray(model.weights[name]).data)
    return digest.hexdigest().encode() + b"\n"
