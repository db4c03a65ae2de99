"""Writes settings back as flags, for `run.flags`."""

import glob
import os
from collections.abc import Mapping
from dataclasses import replace

from kjbert.config import flagfile
from kjbert.config.resolve import MODES, STAGE_FLAGS
from kjbert.config.settings import JobSettings, is_path
from kjbert.config.table import SECTION_OF, TRAIN_FLAGS, get_flag
from kjbert.flag import Flag


def flag_values(settings: JobSettings) -> dict[str, str]:
    """Return the text of each flag that repeats the run from any folder, by the flag's name.

    A flag that is not set has an empty text. Automatic core settings and
    `overwrite` are left out.
    """
    values = _stage_values(settings)
    for name, flag in TRAIN_FLAGS.items():
        if name not in SECTION_OF or name == "overwrite":
            continue
        value = get_flag(settings, name)
        automatic = flag.topic == "cores" and flag.kind == "integer" and value == 0
        if not automatic:
            values[name] = _with_absolute_paths(flag, flag.write(value))
    return values


def render_flags(settings: JobSettings, resolved: Mapping[str, object] | None = None) -> str:
    """Return a flag file that repeats the job, with the `resolved` values of automatic flags."""
    values = flag_values(settings)
    for name, value in (resolved or {}).items():
        values[name] = _with_absolute_paths(TRAIN_FLAGS[name], TRAIN_FLAGS[name].write(value))
    lines, topic = [flagfile.HEADER], None
    for name, flag in TRAIN_FLAGS.items():
        if name in values:
            if flag.topic != topic:
                topic = flag.topic
                lines += ["", f"# {topic}"]
            lines.append(flagfile.write_line(flag.option, values[name]))
    return "\n".join(lines) + "\n"


def _stage_values(settings: JobSettings) -> dict[str, str]:
    """Return the `mode` that gives the job's stages, or the `do_*` flags if none does."""
    for mode, stages in MODES.items():
        if settings.data.test_dataset_path and not stages.export_only:
            stages = replace(stages, predict=True)
        if stages == settings.stages:
            return {"mode": mode}
    return {
        name: str(getattr(settings.stages, stage)).lower() for name, stage in STAGE_FLAGS.items()
    }


def _with_absolute_paths(flag: Flag, text: str) -> str:
    if not is_path(text):
        return text
    if flag.kind == "path":
        return _absolute(text)
    if flag.kind == "source" and (os.path.exists(text) or os.path.exists(f"{text}.index")):
        return _absolute(text)
    if flag.kind == "paths":
        parts = [text] if os.path.exists(text) else [part.strip() for part in text.split(",")]
        return ",".join(_absolute_pattern(part) for part in parts if part)
    return text


def _absolute_pattern(pattern: str) -> str:
    if os.path.exists(pattern) or glob.escape(pattern) == pattern or "://" in pattern:
        return _absolute(pattern)
    # Brackets in the working directory's name must not become part of the glob.
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))


def _absolute(path: str) -> str:
    if "://" in path:
        return path
    # Dropping "link/.." by its text would lead to another folder.
    short, real = os.path.abspath(path), os.path.realpath(path)
    return short if os.path.realpath(short) == real else real
