"""Writes bundle.flags: the flags as they were given, with each input at its place in the bundle."""

from collections.abc import Mapping
from pathlib import PureWindowsPath

from kjbert.bundling.request import Workload
from kjbert.config import flagfile
from kjbert.config.reader import Given
from kjbert.errors import InputError
from kjbert.flag import Flag

Places = Mapping[tuple[str, str | None], str]

_OUTPUTS = ("job_dir", "model_export_path")
_ROW = Flag("row", "list", "Quotes values as --sweep reads them.")


def render(workload: Workload, places: Places) -> str:
    """Return the text of bundle.flags. `places` is `InputPacker.places`."""
    texts = {item.flag.option: _text(item, places) for item in workload.flags.values()}
    # Where no flag named the data's folder, the server must not look for one of its own.
    for name in ("data_dir", "tfds_data_dir"):
        if name not in workload.axes and not texts.get(f"--{name}"):
            used = {places.get((name, getattr(job.data, name))) for job in workload.jobs} - {None}
            if used:
                texts[f"--{name}"] = str(used.pop())
    _check_one_kind(workload, texts)
    lines = [_line(option, text) for option, text in texts.items() if text is not None]
    for name, items in workload.axes.items():
        values = _ROW.write([_text(item, places) or "" for item in items])
        lines.append(_line("--sweep", f"{name}={values}"))
    return "\n".join([flagfile.HEADER, f"# For `kjbert {workload.command}`.", *lines]) + "\n"


def _text(item: Given, places: Places) -> str | None:
    """Return a flag's value in the bundle, or None for an input that another flag overrides."""
    flag = item.flag
    if item.value is None or flag.kind not in ("path", "paths", "source"):
        return flag.write(item.value)
    if flag.name not in _OUTPUTS:
        name = "initial_checkpoint" if flag.name == "predict_checkpoint_path" else flag.name
        return places.get((name, item.value))
    # Outputs are paths on the server, so use the text as typed, in which ~ is not yet expanded.
    if PureWindowsPath(item.text).drive and not item.text.startswith("//"):
        raise InputError(f"{item} is a path of Windows. Give the server's, such as runs/first.")
    return item.text.replace("\\", "/")


def _line(option: str, text: str) -> str:
    # `write_line` may escape the value, and the folder mark would then not be expanded.
    if flagfile.FOLDER_MARK in text:
        return f"{option}={text}"
    return flagfile.write_line(option, text)


def _check_one_kind(workload: Workload, texts: Mapping[str, str | None]) -> None:
    named = texts.get("--data_dir") or texts.get("--tfds_data_dir")
    if named and not all(job.data.task_name or job.data.tfds_name for job in workload.jobs):
        raise InputError(
            "The sweep mixes named data sets with files, which one flag file cannot point at. "
            "Make a bundle for each kind."
        )
