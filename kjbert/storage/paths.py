"""Input paths, which may be on a disk or in a Google Cloud Storage bucket."""

import fnmatch
import glob as disk_glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from kjbert.errors import InputError
from kjbert.storage import bucket, disk, downloads, gcs

AnyPath = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_WILDCARD = re.compile(r"[*?\[]")


def is_remote(path: AnyPath) -> bool:
    """Whether `path` is a gs:// URL. Any other kind of URL is refused."""
    url = _URL.match(os.fspath(path))
    if url and url[0] != gcs.SCHEME:
        raise InputError(
            f"{path}: {url[0]} paths are not supported. Give a path on this machine, or a gs:// "
            "path in Google Cloud Storage."
        )
    return url is not None


def names_memory(path: str) -> bool:
    """Whether `path` is what a job's flags say of a table that was passed in Python."""
    return path in ("<train_data>", "<eval_data>")


def backend(path: AnyPath) -> ModuleType:
    """Return the module that reads and writes `path`."""
    return bucket if is_remote(path) else disk


def exists(path: AnyPath) -> bool:
    """Whether `path` is a file or a folder."""
    return backend(path).exists(os.fspath(path))


def is_dir(path: AnyPath) -> bool:
    """Whether `path` is a folder; in a bucket, whether any object lies under it."""
    return backend(path).is_dir(os.fspath(path))


def join(path: AnyPath, *parts: str) -> str:
    """Append relative names to `path`."""
    if not is_remote(path):
        return os.path.join(path, *parts)
    return "/".join([str(path).rstrip("/"), *(part.strip("/") for part in parts if part)])


def parent(path: AnyPath) -> str:
    """Return the folder that holds `path`. A bucket is its own parent."""
    if not is_remote(path):
        given = Path(path)
        return str(given.parent if given.name not in ("", "..") else given.resolve().parent)
    inner = str(path)[len(gcs.SCHEME) :].rstrip("/")
    return gcs.SCHEME + inner.rsplit("/", 1)[0]


def absolute(path: AnyPath) -> str:
    """Return one spelling for all that name the same place."""
    return str(path).rstrip("/") if _URL.match(str(path)) else os.path.realpath(path)


def contains(folder: AnyPath, path: AnyPath) -> bool:
    """Whether `path` is `folder` or lies under it."""
    return f"{absolute(path)}/".startswith(absolute(folder).rstrip("/") + "/")


def glob(pattern: AnyPath) -> list[str]:
    """Return the files and folders that match, sorted. No wildcard matches a "/" or a first ".".

    A path that exists as written is its own only match, so names may hold brackets.
    """
    pattern = os.fspath(pattern)
    if exists(pattern):
        return [pattern]
    if not is_remote(pattern):
        return sorted(disk_glob.glob(pattern))
    return sorted(_matches(pattern.rstrip("/"), files=True)) if _WILDCARD.search(pattern) else []


def local(path: AnyPath) -> Path:
    """Return `path` itself on a disk, else a cached download of that file or folder."""
    return downloads.fetch(str(path).rstrip("/")) if is_remote(path) else Path(path)


def local_files(files: Sequence[str]) -> list[Path]:
    """Like `local`, for files of one folder that must stay side by side, such as a checkpoint's."""
    if not files or not is_remote(files[0]):
        return [Path(file) for file in files]
    names = [file.rsplit("/", 1)[1] for file in files]
    folder = downloads.fetch_some(parent(files[0]), names)
    return [folder / name for name in names]


def _matches(pattern: str, *, files: bool) -> Iterator[str]:
    """List only the folders that match so far. gcsfs's `glob` lists every object below them."""
    if not _WILDCARD.search(gcs.split(pattern)[1]):
        yield pattern
        return
    folder, last = pattern.rsplit("/", 1)
    for url in _matches(folder, files=False):
        for name in bucket.children(url) if files else bucket.folders(url):
            if fnmatch.fnmatchcase(name, last) and (last.startswith(".") or name[:1] != "."):
                yield f"{url}/{name}"
