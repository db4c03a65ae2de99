"""Writes bundle.flags: the flags as they were given, with each input at its place in the bundle."""

from collections.abc import Mapping
from pathlib import PureWindowsPath

from kjbert.bundling.request import Work
from kjbert.config import flagfile
from kjbert.config.flag import Flag
from kjbert.config.reader import Given
from kjbert.errors import InputError

Places = Mapping[tuple[str, str | None], str]

_OUTPUTS = ("job_dir", "model_export_path")
_ROW = Flag("row", "list", "Quotes values as --sweep reads them.")


def render(work: Work, places: Places) -> str:
    texts = {item.flag.option: _text(item, places) for item in work.flags.values()}
    # Where no flag named the data's folder, the server must not look for one of its own.
    for name in ("data_dir", "tfds_data_dir"):
        if name not in work.axes and not texts.get(f"--{name}"):
            used = {places.get((name, getattr(job.data, name))) for job in work.jobs} - {None}
            if used:
                texts[f"--{name}"] = str(used.pop())
    _check_one_kind(work, texts)
    lines = [_line(option, text) for option, text in texts.items() if text is not None]
    for name, items in work.axes.items():
        values = _ROW.write([_text(item, places) or "" for item in items])
        lines.append(_line("--sweep", f"{name}={values}"))
    return "\n".join([flagfile.HEADER, f"# For `kjbert {work.command}`.", *lines]) + "\n"


def _text(item: Given, places: Places) -> str | None:
    """None for an input that no job reads, since another flag takes its place."""
    flag = item.flag
    if item.value is None or flag.kind not in ("path", "paths", "source"):
        return flag.write(item.value)
    if flag.name not in _OUTPUTS:
        name = "initial_checkpoint" if flag.name == "predict_checkpoint_path" else flag.name
        return places.get((name, item.value))
    # These are the server's paths. The text, unlike the value, has its ~ still.
    if PureWindowsPath(item.text).drive and not item.text.startswith("//"):
        raise InputError(f"{item} is a path of Windows. Give the server's, such as runs/first.")
    return item.text.replace("\\", "/")


def _line(option: str, text: str) -> str:
    # Written exactly, as awkward values are, the mark would stay unexpanded.
    if flagfile.FOLDER_MARK in text:
        return f"{option}={text}"
    return flagfile.write_line(option, text)


def _check_one_kind(work: Work, texts: Mapping[str, str | None]) -> None:
    named = texts.get("--data_dir") or texts.get("--tfds_data_dir")
    if named and not all(job.data.task_name or job.data.tfds_name for job in work.jobs):
        raise InputError(
            "The sweep mixes named data sets with files, which one flag file cannot point at. "
            "Make a bundle for each kind."
        )
