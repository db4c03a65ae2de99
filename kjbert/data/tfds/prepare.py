"""Finds a data set of TensorFlow Datasets (TFDS), downloading and preparing it the first time.

TFDS is kept from its own cloud look-ups and, for text, from loading TensorFlow.
"""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kjbert.data.tfrecord.file import frame_records
from kjbert.errors import InputError
from kjbert.extras import IMPORT_LOCK, require
from kjbert.scratch import cache_dir
from kjbert.storage import paths
from kjbert.storage.downloads import short_http_timeouts

log = logging.getLogger(__name__)

# name[/config][:version]. A namespace ("huggingface:...") would fetch code from elsewhere.
_NAME = re.compile(r"(\w+(?:/\w[\w.+-]*)?)(?::([\d*]+\.[\d*]+\.[\d*]+))?")
_INFO = "dataset_info.json"


@contextlib.contextmanager
def open_builder(name: str, data_dir: str | None) -> Iterator[Any]:
    """Yield the builder of a prepared data set. Use TFDS only inside: it imports as it goes."""
    parts = _NAME.fullmatch(name)
    if not parts:
        raise InputError(
            f"--tfds_name={name} is not the name of a data set in TFDS's own catalogue. "
            "Write it as name, name/config or name/config:1.0.0, such as glue/sst2."
        )
    if data_dir and paths.is_remote(data_dir):
        data_dir = _download_prepared(data_dir, parts[1], parts[2])
    with IMPORT_LOCK, _no_cloud():
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility

        visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
        tfds.core.utils.gcs_utils._is_gcs_disabled = True
        tfds.disable_progress_bar()
        # A user's own folder is read, but written only where the flag names it.
        usual = os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")
        folders = [data_dir] if data_dir else [usual, str(cache_dir("tfds"))]
        found = (_find_prepared(tfds, name, folder) for folder in folders if os.path.isdir(folder))
        yield next(filter(None, found), None) or _prepare(tfds, name, folders[-1])


def _download_prepared(data_dir: str, name: str, version: str | None) -> str:
    found = paths.glob(paths.join(data_dir, name, version or "*.*.*", _INFO))
    if not found and not paths.exists(paths.join(data_dir, _INFO)):
        raise InputError(
            f"{data_dir} has no prepared {name}/VERSION/{_INFO}, and a bucket is only read. Give "
            "--tfds_name with its config, or a --tfds_data_dir on this machine."
        )
    newest = max(
        map(paths.parent, found),
        key=lambda folder: [int(part) for part in re.findall(r"\d+", folder.rsplit("/", 1)[1])],
        default=data_dir,
    )
    return str(paths.local(newest))


def _find_prepared(tfds: Any, name: str, folder: str) -> Any:
    try:
        if not (Path(folder) / _INFO).exists():
            return tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
        builder = tfds.builder_from_directory(folder)
    except tfds.core.DatasetNotFoundError:
        return None
    except Exception as error:  # a damaged folder fails in many ways
        raise InputError(
            f"{name} in {folder} cannot be read ({_summary(error)}). Delete it to prepare it again."
        ) from None
    if not f"{builder.info.full_name}/".startswith(f"{name.partition(':')[0]}/"):
        raise InputError(f"{folder} holds {builder.info.full_name}, not {name}. Check the flags.")
    return builder


def _prepare(tfds: Any, name: str, folder: str) -> Any:
    from filelock import FileLock

    try:
        builder = tfds.builder(name, data_dir=folder, try_gcs=False, file_format="tfrecord")
        log.info("Downloading and preparing %s in %s. This is done once.", name, folder)
        os.makedirs(folder, exist_ok=True)
        with (
            FileLock(Path(folder) / ".kjbert.lock"),  # the trials of a sweep start together
            _plain_files(sys.modules[type(builder).__module__]),
            contextlib.redirect_stdout(io.StringIO()),
            short_http_timeouts(),
        ):
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        return tfds.builder_from_directory(builder.data_dir)
    except tfds.core.DatasetNotFoundError as error:
        close = re.search(r"Did you mean: \S+ -> (\w+)", str(error))
        hint = f" Did you mean {close[1]}?" if close else ""
        raise InputError(
            f"TensorFlow Datasets has no data set {name}, and none is prepared in {folder}.{hint} "
            "Check --tfds_name and --tfds_data_dir."
        ) from None
    except Exception as error:  # each data set's own code fails in its own way
        if isinstance(error, ImportError) and "tensorflow'" in str(error):
            require("tensorflow", "tensorflow", f"Preparing {name}")
        files = "GLUE's files with --data_dir" if name.startswith("glue/") else "a table"
        raise InputError(
            f"TensorFlow Datasets could not download and prepare {name} ({_summary(error)}). Check "
            f"the name and the network. To work offline, give {files}, or a prepared "
            "--tfds_data_dir."
        ) from None


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def _no_cloud() -> Iterator[None]:
    """Turn off TFDS's cloud look-ups temporarily: a user's own gs:// paths may need them."""
    wanted = {"NO_GCE_CHECK": "true", "EPATH_USE_TF": "0"}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


class _ModuleProxy:
    """Stands in for a module. It has the given attributes, and loads the module for any other."""

    def __init__(self, real: Any, **attributes: Any):
        self.__dict__.update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


class _RecordWriter(io.BufferedWriter):
    """Replaces TensorFlow's `TFRecordWriter`. TFDS's other format works only on Linux."""

    def __init__(self, path: str) -> None:
        super().__init__(io.FileIO(path, "w"))

    def write(self, record: Any) -> int:
        return super().write(next(frame_records([record])))


@contextlib.contextmanager
def _plain_files(builder_module: Any) -> Iterator[None]:
    """Let TFDS open local files with Python. It would load TensorFlow for that alone."""
    from tensorflow_datasets.core import file_adapters, shuffle
    from tensorflow_datasets.core.download import extractor
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as real

    def open_file(name: str, mode: str = "r") -> Any:
        if "b" in mode:
            return open(name, mode)
        return open(name, mode, encoding="utf-8", newline="\n")

    gfile = _ModuleProxy(
        lambda: real.io.gfile,
        GFile=open_file,
        exists=os.path.exists,
        listdir=os.listdir,
        remove=os.remove,
    )
    proxy = _ModuleProxy(
        lambda: real,
        io=_ModuleProxy(lambda: real.io, gfile=gfile, TFRecordWriter=_RecordWriter),
        compat=_ModuleProxy(lambda: real.compat, as_text=os.fsdecode),
    )
    users = (extractor, file_adapters, shuffle, builder_module)
    modules = [module for module in users if vars(module).get("tf") is real]
    for module in modules:
        module.tf = proxy
    try:
        yield
    finally:
        for module in modules:
            module.tf = real
