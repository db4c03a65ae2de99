"""Publishes a model and its exports."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from kjbert.config.settings import OutputSettings
from kjbert.errors import InputError
from kjbert.jobs.files.directory import EXPORTS, MODEL, OUTPUTS
from kjbert.jobs.files.record import weights_checksum
from kjbert.jobs.quality.quantization_check import InaccurateExportError
from kjbert.model.spec import Architecture, TrainedModel
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.weights.description import write_description
from kjbert.weights.export import check_formats, write_format, write_own_format

log = logging.getLogger(__name__)

_EXTERNAL_PREFIX = "saved_model at "  # With a path, it names an export to --model_export_path.
# In --model_export_path, so that exporting the same model there again needs no --overwrite.
_CHECKSUM_FILE = "weights.xxh128"


def wanted_exports(
    settings: OutputSettings, source_kind: str, architecture: Architecture
) -> list[str]:
    """Return the names of the exports that the flags ask for. Refuse any that cannot be written."""
    formats = settings.export_formats
    if formats is None:
        formats = ("saved_model",) if source_kind == "tensorflow" else ()
    export_path = settings.model_export_path
    check_formats([*formats, "saved_model"] if export_path else list(formats), architecture)
    if not export_path:
        return list(formats)
    if paths.absolute(export_path) == paths.absolute(paths.join(settings.job_dir, MODEL)):
        return list(dict.fromkeys([*formats, "saved_model"]))
    if paths.contains(export_path, settings.job_dir):
        raise InputError(
            f"--model_export_path={export_path} holds the job directory, and an export replaces "
            "its folder. Give a folder of its own."
        )
    taken = [name for name in OUTPUTS if name != EXPORTS]
    taken += [f"{EXPORTS}/{name}" for name in formats if name != "saved_model"]
    for place in (paths.join(settings.job_dir, name) for name in taken):
        if paths.contains(place, export_path) or paths.contains(export_path, place):
            raise InputError(
                f"--model_export_path={export_path} overlaps {place}, which the job writes too. "
                "Give a folder of its own."
            )
    return [*formats, _EXTERNAL_PREFIX + paths.absolute(export_path)]


def check_export_path(
    exports: Iterable[str],
    recorded: Iterable[str],
    overwrite: bool,
    model: TrainedModel | None = None,
) -> None:
    """Refuse a --model_export_path that holds anything but a `recorded` export, or `model`."""
    for name in (name for name in exports if name.startswith(_EXTERNAL_PREFIX)):
        target = Folder(name.removeprefix(_EXTERNAL_PREFIX))
        files = target.list()
        if files and "saved_model.pb" not in files:
            raise InputError(
                f"--model_export_path: {target.path} holds other files, and an export replaces "
                "its folder. Give a new or empty one."
            )
        stored = target.read_bytes(_CHECKSUM_FILE) if _CHECKSUM_FILE in files else None
        is_own = name in recorded or (model and stored == _checksum(model))
        if files and not (is_own or overwrite):
            raise InputError(
                f"--model_export_path: {target.path} holds another model. Give a new folder, or "
                "pass --overwrite to replace it."
            )
        Folder(paths.parent(target.path)).check_writable()


def is_written(folder: Folder, export: str, recorded: Iterable[str]) -> bool:
    """Return whether an export exists. One outside the job counts only if it is `recorded`."""
    if export.startswith(_EXTERNAL_PREFIX):
        return export in recorded
    name = f"{MODEL}/saved_model.pb" if export == "saved_model" else f"{EXPORTS}/{export}"
    return folder.exists(name)


def write_model(folder: Folder, model: TrainedModel, exports: Iterable[str]) -> None:
    """Write `model/`, with a SavedModel in it if that is among the exports."""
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
        if name.startswith(_EXTERNAL_PREFIX):
            path = name.removeprefix(_EXTERNAL_PREFIX)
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
    return weights_checksum(model.weights, sorted(model.weights)).encode() + b"\n"
