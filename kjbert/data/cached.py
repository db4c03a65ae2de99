"""A cache of tokenized data that the trials of a sweep share, keyed by the content of its inputs.

A job outside a sweep does not use it, since nobody would read the entry. Token-level and search
tasks are not cached either, because their labels are objects and not arrays.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kjbert import tasks
from kjbert.config.settings import DataSettings, Stages
from kjbert.data.examples import Examples, JobData
from kjbert.data.glue.tasks import find_task
from kjbert.data.glue.tsv import find_file
from kjbert.data.load import load_job_data
from kjbert.data.rows import TextRows
from kjbert.data.tables.formats.folders import files_under
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError, RunError
from kjbert.findings import Finding
from kjbert.scratch import cache_dir
from kjbert.storage import array_file, paths
from kjbert.storage.folder import Folder

SHARING = "KJBERT_SHARE_DATA"  # set in the environment of a trial
MOST_BYTES = 2 << 30
# The fields of `JobData` that are plain values.
_FACTS = (
    "name",
    "holds_out",
    "has_few_rows",
    "num_folds",
    "num_unlabelled",
    "tuning_only_calibrates",
)

LogLine = tuple[str, int, str]  # the logger's name, the level, the message


def load_training_data(settings: DataSettings, stages: Stages, **model: Any) -> JobData:
    """Call `load_job_data`, through the cache if this process is a trial of a sweep."""
    load = load_shared_data if os.environ.get(SHARING) else load_job_data
    return load(settings, stages, **model)


def load_shared_data(settings: DataSettings, stages: Stages, **model: Any) -> JobData:
    """Return the result of `load_job_data` from the cache, and repeat its log, or else store it."""
    key, folder = _key(settings, stages, model), cache_dir("data")
    if key and (entry := _read(folder / key)):
        for name, level, text in entry[1]:
            logging.getLogger(name).log(level, "%s", text)
        return entry[0]
    with _recording_log() as lines:
        data = load_job_data(settings, stages, **model)
    has_objects = data.task.per_token or data.task.searches
    # A file that changed while it was read must not be stored under its old content.
    if key and not has_objects and key == _key(settings, stages, model):
        # A cache that cannot be written only costs time.
        with suppress(OSError, InputError, RunError):
            _write(folder / key, data, lines)
            # A trial's flags spell out what the recipe chose, for the same data.
            length = data.task.max_seq_length if data.recipe == "auto" else settings.max_seq_length
            explicit = replace(settings, recipe=data.recipe, max_seq_length=length)
            with suppress(OSError):  # as when it is there already
                os.link(folder / key, folder / str(_key(explicit, stages, model)))
            _trim(folder)
    return data


def seed_matters(settings: DataSettings) -> bool:
    """Return whether validation rows may be held out, which is the data's only use of the seed."""
    return not (settings.task_name or settings.eval_dataset_path)


def _key(settings: DataSettings, stages: Stages, model: dict[str, Any]) -> str | None:
    """Hash all that the data depends on. Return None if that is impossible, as for a pipe."""
    if not stages.train or model.keys() & {"replay", "history"}:  # another job's rows
        return None
    arguments = {**model, "seed": model["seed"] if seed_matters(settings) else None}
    arguments.pop("encoder", None)  # a function, which only the search tasks call
    # Python's version stands for its Unicode tables, and the readers' source for their rules.
    digest = xxhash.xxh3_128(
        ascii((settings, stages, arguments, sys.version, np.__version__)).encode()
    )
    code = sorted(
        py for source in (__file__, tasks.__file__) for py in Path(source).parent.rglob("*.py")
    )
    try:
        for name in [*map(str, code), *_files(settings, stages)]:
            if name == "-" or not (file := paths.local(name)).is_file():
                return None
            digest.update(ascii((name, file.stat().st_size)).encode())
            with file.open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    digest.update(chunk)
    except (InputError, OSError):
        return None
    return digest.hexdigest()


def _files(settings: DataSettings, stages: Stages) -> Iterator[str]:
    """Yield every file that a reader may open."""
    used = {"train": True, "eval": stages.evaluate or stages.predict, "test": stages.predict}
    used["unlabelled"] = True
    given = {key: getattr(settings, f"{key}_dataset_path") for key in used}
    for key, patterns in given.items():
        if patterns and used[key]:
            for path in expand_paths(patterns, f"{key}_dataset_path"):
                inner = files_under(path) if paths.is_dir(path) else None
                yield from [path] if inner is None else (paths.join(path, name) for name in inner)
    if settings.input_meta_data_path:
        yield settings.input_meta_data_path
    prepared = settings.tfds_name
    if settings.task_name and settings.data_dir:
        glue = find_task(settings.task_name)
        for key, split in glue.splits.items():
            if used[key.partition("_")[0]]:
                with suppress(InputError):  # a split that is absent changes the key by that
                    yield find_file(glue, settings.data_dir, split.file)
    elif settings.task_name and not (given["train"] and (given["eval"] or not used["eval"])):
        prepared = f"glue/{settings.task_name}"
    if prepared:
        from kjbert.data.tfds.prepare import open_builder

        with open_builder(prepared, settings.tfds_data_dir) as builder:
            folder = paths.local(str(builder.data_dir))
        yield from sorted(str(path) for path in folder.iterdir() if path.is_file())


@contextmanager
def _recording_log() -> Iterator[list[LogLine]]:
    lines: list[LogLine] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((record.name, record.levelno, record.getMessage()))

    logger, listener = logging.getLogger("kjbert.data"), Listener()
    logger.addHandler(listener)
    try:
        yield lines
    finally:
        logger.removeHandler(listener)


def _write(path: Path, data: JobData, lines: list[LogLine]) -> None:
    arrays = {
        f"{key}/{field}": array
        for key, split in data.splits.items()
        for field, array in vars(split).items()
        if array is not None
    }
    # As an array, since the size of a manifest is limited.
    rows = {key: list(map(list, source.columns)) for key, source in data.rows.items()}
    arrays["rows"] = np.frombuffer(json.dumps(rows).encode(), np.uint8)
    if sum(array.nbytes for array in arrays.values()) <= MOST_BYTES:
        manifest = {"task": data.task.to_json(), "log": lines}
        manifest |= {"recipe": data.recipe, "findings": data.findings}
        manifest["facts"] = {name: getattr(data, name) for name in _FACTS}
        array_file.write(Folder(path.parent), path.name, arrays, manifest)


def _read(path: Path) -> tuple[JobData, list[LogLine]] | None:
    """Return a cache entry's data and log, or None if the entry is missing or damaged."""
    try:
        os.utime(path)
        entry = array_file.read(Folder(path.parent), path.name)
    except (OSError, InputError, array_file.DamagedError):
        return None
    stored = json.loads(entry.arrays.pop("rows").tobytes())
    rows = {key: TextRows(list(map(tuple, texts)), *more) for key, (texts, *more) in stored.items()}
    fields: dict[str, dict[str, Any]] = {}
    for name, array in entry.arrays.items():
        key, field = name.split("/")
        fields.setdefault(key, {})[field] = array
    splits = {key: Examples(**arrays) for key, arrays in fields.items()}
    manifest = entry.manifest
    findings = tuple(map(Finding._make, manifest["findings"]))
    task = tasks.stored(manifest["task"])
    data = JobData(task, rows=rows, recipe=manifest["recipe"], findings=findings)
    data = replace(data, **manifest["facts"])
    return data.with_splits(splits), manifest["log"]


def _trim(folder: Path) -> None:
    """Delete the entries used longest ago. Other processes may be doing the same."""
    entries = [(path.stat(), path) for path in folder.iterdir()]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += status.st_size
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)
