"""Works with paths that may be on a disk or in a Google Cloud Storage bucket."""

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
    """Return whether `path` is a gs:// URL. Any other kind of URL raises InputError."""
    url = _URL.match(os.fspath(path))
    if url and url[0] != gcs.SCHEME:
        raise InputError(
            f"{path}: {url[0]} paths are not supported. Give a path on this machine, or a gs:// "
            "path in Google Cloud Storage."
        )
    return url is not None


def backend(path: AnyPath) -> ModuleType:
    """Return the module that reads and writes `path`."""
    return bucket if is_remote(path) else disk


def exists(path: AnyPath) -> bool:
    """Return whether `path` is a file or a folder."""
    return backend(path).exists(os.fspath(path))


def is_dir(path: AnyPath) -> bool:
    """Return whether `path` is a folder. In a bucket, that means some object lies under it."""
    return backend(path).is_dir(os.fspath(path))


def join(path: AnyPath, *parts: str) -> str:
    """Append relative names to `path`."""
    if not is_remote(path):
        return os.path.join(path, *parts)
    return "/".join([str(path).rstrip("/"), *(part.strip("/") for part in parts if part)])


def parent(path: AnyPath) -> str:
    """Return the folder that holds `path`. A bucket is its own parent."""
    if not is_remote(path):
        is_named = Path(path).name not in ("", "..")
        return str((Path(path) if is_named else Path(path).resolve()).parent)
    inner = str(path)[len(gcs.SCHEME) :].rstrip("/")
    return gcs.SCHEME + inner.rsplit("/", 1)[0]


def absolute(path: AnyPath) -> str:
    """Return the canonical form of `path`, with symbolic links resolved."""
    return str(path).rstrip("/") if _URL.match(str(path)) else os.path.realpath(path)


def contains(folder: AnyPath, path: AnyPath) -> bool:
    """Return whether `path` is `folder` or lies under it."""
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
    """Return a local path for a file or folder, downloading it first if it is in a bucket."""
    return downloads.fetch(str(path).rstrip("/")) if is_remote(path) else Path(path)


def local_files(files: Sequence[str]) -> list[Path]:
    """Return local paths for files that must stay in one folder, such as a checkpoint's shards."""
    return downloads.fetch_files(files) if is_remote(files[0]) else list(map(Path, files))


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
