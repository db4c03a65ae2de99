"""Downloads from buckets into a local cache, and gives other libraries' downloads a timeout."""

import contextlib
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kjbert import scratch
from kjbert.errors import InputError, RunError
from kjbert.storage import bucket, disk

logger = logging.getLogger(__name__)

# Another run may still be reading a version that has been replaced in the bucket.
_KEEP_UNUSED_SECONDS = 24 * 3600
_TIMEOUTS = (5, 120)  # seconds to connect, and to wait for more of an answer


def fetch(url: str) -> Path:
    """Return an up-to-date copy of the file or folder at `url`, under the same name."""
    folder, name = url.rsplit("/", 1)
    version = bucket.version(url)
    if version is not None:
        return _cached(url, folder, {name: version}) / name
    # While a folder is being replaced, its complete new content is in the staging folder.
    in_bucket = url.count("/") > 2
    replacing = in_bucket and bucket.version(scratch.beside(url, "ready")) is not None
    source = scratch.beside(url, "new") if replacing else url
    files = bucket.listing(source, recursive=True).files
    if not files:
        raise _missing(url)
    return _cached(url, source, files, inside=name) / name


def fetch_files(urls: Sequence[str]) -> list[Path]:
    """Return up-to-date copies, in one local folder, of some files of one remote folder."""
    folder, files = urls[0].rsplit("/", 1)[0], {}
    for url in urls:
        if (version := bucket.version(url)) is None:
            raise _missing(url)
        files[url.rsplit("/", 1)[1]] = version
    copy = _cached(f"{folder}/{{{','.join(sorted(files))}}}", folder, files)
    return [copy / name for name in files]


@contextlib.contextmanager
def short_http_timeouts() -> Iterator[None]:
    """Give every call of `requests` in the block a timeout and at most one retry to connect.

    TensorFlow Datasets and Kaggle set no timeout themselves.
    """
    from requests import adapters

    adapter: Any = adapters.HTTPAdapter
    original = adapter.send

    def send(self: Any, request: Any, **options: Any) -> Any:
        self.max_retries = self.max_retries.new(connect=1, other=1)
        options["timeout"] = options.get("timeout") or _TIMEOUTS
        return original(self, request, **options)

    adapter.send = send
    try:
        yield
    finally:
        adapter.send = original


def _cached(label: str, source: str, files: Mapping[str, str], inside: str = "") -> Path:
    versions = scratch.cache_dir("buckets") / _digest(label)
    entry = versions / _digest(repr(sorted(files.items())))
    if not all((entry / inside / name).is_file() for name in files):
        logger.info("Downloading %s.", label)
        with disk.reporting_full_disk(f"a copy of {label} to {versions.parent}"):
            versions.mkdir(exist_ok=True)
            _remove_unused(versions)
            with scratch.temporary_folder(versions, "download") as work:
                for name, version in files.items():
                    _download(f"{source}/{name}", version, work, os.path.join(inside, name))
                try:
                    work.rename(entry)
                except OSError:  # Another process was quicker, or the entry has lost some files.
                    shutil.copytree(work, entry, copy_function=os.replace, dirs_exist_ok=True)
    os.utime(entry)
    return entry


def _download(url: str, version: str, folder: Path, name: str) -> None:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise InputError(f"{url} has a name that no file on a disk can have. Rename the object.")
    target = folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        bucket.download(url, target)
        disk.sync(target)
        if bucket.version(url) == version:
            return
    raise RunError(f"{url} changed while it was being downloaded. Run the same command again.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _remove_unused(versions: Path) -> None:
    for entry in versions.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                shutil.rmtree(entry)


def _missing(url: str) -> InputError:
    return InputError(f"{url} does not exist. Check the path with `gcloud storage ls`.")
