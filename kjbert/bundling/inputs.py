"""Copies the models and data that a job reads into the bundle, and records where each went."""

import glob
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from kjbert.config.flagfile import FOLDER_MARK
from kjbert.config.settings import DataSettings, JobSettings, ModelSettings, Stages
from kjbert.data.glue.tasks import find_task
from kjbert.data.glue.tsv import find_file
from kjbert.data.tables.formats.folders import files_under
from kjbert.data.tfds.prepare import open_builder
from kjbert.data.tfrecord.file import expand_paths
from kjbert.errors import InputError
from kjbert.jobs.files.directory import RECORD, REPLAY, job_of
from kjbert.storage import paths
from kjbert.weights.hubs import fetch, fetch_files, pinned_name
from kjbert.weights.sentence_encoder import fetch_modules
from kjbert.weights.source import open_source
from kjbert.weights.tensorflow import checkpoint as tf_checkpoint

log = logging.getLogger(__name__)

_HUBS = ("hf://", "kaggle://")
# A clone of a model's repository also holds its weights in other formats, and its history.
_MODEL_FILES = (
    *("*.json", "*.safetensors", "*.weights.h5"),
    *("vocab.txt", "merges.txt", "*.model", "assets/tokenizer/*"),
    *("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"),  # modules, such as 1_Pooling
)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model.weights.h5")


class InputPacker:
    """Copies inputs under `root`. `places[flag, value]` is the new value for the flag file."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names: dict[tuple[str, str], Path] = {}
        self._seen: set[object] = set()
        self.places: dict[tuple[str, str | None], str] = {}
        self.has_tf_checkpoint = False

    def add(self, job: JobSettings) -> None:
        """Copy the model and the data of a job, unless an earlier job had the same."""
        if self._first_time(job.model):
            self._add_model(job.model)
        if self._first_time((job.data, job.stages)):
            self._add_files(job.data)
            self._add_named_data(job.data, job.stages)

    def _add_model(self, model: ModelSettings) -> None:
        if name := model.initial_checkpoint:
            if prefix := _tf_prefix(name):
                place = self._add_tf_checkpoint(prefix, model.bert_config_file)
            else:
                open_source(model)  # a wrong model is better found here than after the upload
                place = self._add_model_folder(name)
            self._record("initial_checkpoint", name, place)
        if config := model.bert_config_file:
            folder = self._folder("models", config, "config")
            self._record("bert_config_file", config, self._copy(config, folder))
            self._copy_beside(config, ["vocab.txt"], folder)
        if vocabulary := model.vocab_file:
            folder = self._folder("models", vocabulary, "vocabulary")
            self._record("vocab_file", vocabulary, self._copy(vocabulary, folder))

    def _add_model_folder(self, name: str) -> Path:
        if name.startswith(_HUBS) or not paths.is_dir(name):
            source = fetch(name)
            if pinned := pinned_name(name, source):
                fetch_modules(source, partial(fetch_files, pinned, source))
        else:
            source = paths.local(_model_folder(name))
        # Kaggle's handles end in a version, and a job's model is always in model/.
        parts = re.split(r"[/\\:]+", os.path.abspath(name) if os.path.exists(name) else name)
        title = next((w for w in reversed(parts) if w and w != "model" and not w.isdigit()), "")
        folder = self._folder("models", name, title)
        for file in {file for pattern in _MODEL_FILES for file in source.glob(pattern)}:
            self._copy(str(file), folder / file.parent.relative_to(source))
        if (job := job_of(name)) and job.exists(REPLAY):  # training on from it needs its rows
            for stored in filter(job.exists, (RECORD, REPLAY)):
                self._copy(job.url(stored), folder)
        return folder

    def _add_tf_checkpoint(self, prefix: str, config_file: str | None) -> Path:
        self.has_tf_checkpoint = True
        shards = paths.glob(f"{glob.escape(prefix)}.data-?????-of-?????")
        if not shards:
            raise InputError(f"{prefix}.index is there, but not its weights. Copy all its files.")
        folder = self._folder("models", prefix, _base_name(paths.absolute(paths.parent(prefix))))
        configs = self._copy_beside(prefix, ["bert_config.json", "config.json"], folder)
        if not configs and not config_file:
            raise InputError(
                f"{prefix} is a TensorFlow checkpoint, and there is no bert_config.json beside it. "
                "Give its config with --bert_config_file."
            )
        self._copy_beside(prefix, ["vocab.txt"], folder)
        for shard in shards:
            self._copy(shard, folder)
        return self._copy(f"{prefix}.index", folder).with_suffix("")

    def _add_files(self, data: DataSettings) -> None:
        for split in ("train", "eval", "test", "unlabelled"):
            flag = f"{split}_dataset_path"
            if path := getattr(data, flag):
                self._record(flag, path, *map(self._copy_data, expand_paths(path, flag)))
        if (path := data.teacher) and self._first_time(path):
            self._record("teacher", path, self._add_model_folder(path))
        if path := data.input_meta_data_path:
            self._record("input_meta_data_path", path, self._copy_data(path))

    def _copy_data(self, file: str) -> Path:
        """Copy a file or folder of data. Files that shared a folder share one in the bundle too."""
        if paths.is_dir(file):
            return self._copy_data_folder(file)
        parent = paths.absolute(paths.parent(file))
        return self._copy(file, self._folder("data", parent, _base_name(parent)))

    def _copy_data_folder(self, folder: str) -> Path:
        """Copy a folder of texts and keep the names within it, which may be its classes."""
        origin, source = paths.absolute(folder), paths.local(folder)
        copy = self._folder("data", f"all of {origin}", _base_name(origin))
        for name in files_under(folder):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, copy / name)
        return copy

    def _add_named_data(self, data: DataSettings, stages: Stages) -> None:
        if data.tfds_name:
            self._add_tfds(data.tfds_name, data.tfds_data_dir)
        if not data.task_name:
            if data.data_dir or (data.tfds_data_dir and not data.tfds_name):
                raise InputError("Give --task_name, so that the task's data can be packed.")
            return
        task = find_task(data.task_name)
        reads_test = stages.predict and not (data.test_dataset_path or data.eval_dataset_path)
        needed = {
            "train": stages.train and not data.train_dataset_path,
            "eval": (stages.evaluate and not data.eval_dataset_path) or reads_test,
        }
        if data.data_dir:
            folder = self._folder("data", f"tasks in {data.data_dir}", "glue")
            self._record("data_dir", data.data_dir, folder)
            # Splits that this job leaves alone go along too, for a later one.
            for key, split in task.splits.items():
                try:
                    file = find_file(task, data.data_dir, split.file)
                except InputError:
                    if needed.get(key.partition("_")[0]):
                        raise
                else:
                    self._copy(file, (folder / task.folder / split.file).parent)
        elif any(needed.values()) or data.tfds_data_dir:
            if not task.tfds_texts:
                raise InputError(f"--task_name={task.name} is read from files. Give --data_dir.")
            self._add_tfds(f"glue/{task.name}", data.tfds_data_dir)

    def _add_tfds(self, name: str, data_dir: str | None) -> None:
        with open_builder(name, data_dir) as builder:
            source, full_name = Path(builder.data_dir), builder.info.full_name
        folder = self._folder("data", f"TFDS in {data_dir}", "tfds")
        self._record("tfds_data_dir", data_dir, folder)
        if self._first_time(folder / full_name):
            shutil.copytree(source, folder / full_name, copy_function=shutil.copyfile)

    def _copy_beside(self, path: str, names: Iterable[str], folder: Path) -> list[Path]:
        files = (paths.join(paths.parent(path), name) for name in names)
        return [self._copy(file, folder) for file in files if paths.exists(file)]

    def _copy(self, file: str, folder: Path) -> Path:
        """Copy a file into `folder` once, under a plain and unique name, and return the copy."""
        if not paths.exists(file):
            raise InputError(f"{file} does not exist. Check the path.")
        local = paths.local(file)
        if not local.is_file():
            raise InputError(f"{file} cannot be packed, since it is not a file. Name a file.")
        copy = self._unique_path(folder, file, _base_name(file))
        if not copy.exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(local, copy)
        return copy

    def _folder(self, kind: str, origin: str, title: str) -> Path:
        return self._unique_path(self._root / kind, origin, title)

    def _unique_path(self, parent: Path, origin: str, title: str) -> Path:
        key = (str(parent), origin)
        if key not in self._names:
            # Such a name survives a comma list, a glob, and a trip between file systems.
            name = re.sub(r"[^\w.-]", "_", title, flags=re.ASCII).strip(".") or "files"
            taken = {p.name.lower() for p in self._names.values() if p.parent == parent}
            names = itertools.chain([name], (f"{n}-{name}" for n in itertools.count(2)))
            self._names[key] = parent / next(n for n in names if n.lower() not in taken)
        return self._names[key]

    def _record(self, flag: str, value: str | None, *copies: Path) -> None:
        relative = [copy.relative_to(self._root).as_posix() for copy in copies]
        if (flag, value) not in self.places:
            more = f" and {len(relative) - 1} more" if len(relative) > 1 else ""
            log.info("Packing %s as %s%s.", value or "the prepared data", relative[0], more)
        self.places[flag, value] = ",".join(f"{FOLDER_MARK}/{name}" for name in relative)

    def _first_time(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new


def _tf_prefix(name: str) -> str | None:
    if name.startswith(_HUBS):
        return None
    if prefix := tf_checkpoint.as_prefix(name):
        return prefix
    if not paths.is_dir(name) or _has_weights(folder := _model_folder(name)):
        return None
    return tf_checkpoint.find_in_folder(folder)


def _model_folder(path: str) -> str:
    """Return the model's folder if `path` is a job directory, and otherwise `path` itself."""
    inner = paths.join(path, "model")
    is_job = not _has_weights(path) and paths.exists(paths.join(inner, "config.json"))
    return _model_folder(inner) if is_job else path


def _has_weights(folder: str) -> bool:
    return any(paths.exists(paths.join(folder, file)) for file in _WEIGHTS)


def _base_name(path: str) -> str:
    return os.path.basename(path.rstrip("/"))
