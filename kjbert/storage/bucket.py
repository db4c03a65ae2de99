"""Reads and writes files and folders in a bucket, where only the write of one object is atomic.

Every function takes whole gs:// URLs. A function that `disk` also has keeps the contract that is
documented there.
"""

import contextlib
import functools
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from kjbert import scratch
from kjbert.storage import gcs

BLOCK_BYTES = 32 * 2**20
UPLOADS = "uploads"  # the cache folder in which folders are built before their upload


class Listing(NamedTuple):
    """Holds the relative names of the files and folders under a URL."""

    files: dict[str, str]  # name -> the result of `version`
    folders: list[str]


def listing(url: str, *, recursive: bool = False, first_only: bool = False) -> Listing:
    """List what lies under `url` taken as a folder; a recursive listing has only files.

    gcsfs's `ls` fails alike for an empty folder and for a missing bucket, and its `isdir` answers
    no where permission is denied.
    """
    bucket, key = gcs.split(url)
    prefix = f"{key}/" if key else ""
    query = {"prefix": prefix or None, "delimiter": None if recursive else "/"}
    contents = Listing({}, [])
    while True:
        with gcs.client(url, "list") as client:
            page = client.call("GET", "b/{}/o", bucket, json_out=True, **query)
        for item in page.get("items", []):
            if not item["name"].endswith("/"):  # Some tools mark a folder with such an object.
                contents.files[item["name"][len(prefix) :]] = _version(item)
        contents.folders.extend(name[len(prefix) : -1] for name in page.get("prefixes", []))
        query["pageToken"] = page.get("nextPageToken")
        if not query["pageToken"] or (first_only and any(contents)):
            return contents


def version(url: str) -> str | None:
    """Return a string that changes with the content of the object, or None if it is absent."""
    bucket, key = gcs.split(url)
    with contextlib.suppress(FileNotFoundError), gcs.client(url, "read") as client:
        if key:
            return _version(client.call("GET", "b/{}/o/{}", bucket, key, json_out=True))
    return None


def exists(url: str) -> bool:
    return version(url) is not None or is_dir(url)


def is_dir(url: str) -> bool:
    return any(listing(url, first_only=True)) or not gcs.split(url)[1]


def children(url: str) -> list[str]:
    files, subfolders = listing(url)
    return list({*files, *subfolders})


def folders(url: str) -> list[str]:
    return listing(url).folders


def check_writable(url: str) -> None:
    listing(url, first_only=True)
    probe = scratch.temporary(f"{url}/probe")
    write(probe, [b"kjbert"])
    _delete(probe)


def read(url: str) -> bytes:
    with gcs.client(url, "read") as client:
        return client.call("GET", client.url(url))[1]


@contextlib.contextmanager
def reading(url: str) -> Iterator[IO[bytes]]:
    with gcs.client(url, "read") as client:
        file = client.open(url, "rb", block_size=BLOCK_BYTES, cache_type="readahead")
    # Translate the errors of each read, but not those of the caller's code between the reads.
    file.read = gcs.client(url, "read")(file.read)
    with file:
        # A gzip-encoded object arrives decompressed, so its stored size and ranges do not apply.
        yield io.BytesIO(read(url)) if file.details.get("contentEncoding") == "gzip" else file


def download(url: str, target: Path) -> None:
    """Copy an object to a local file. Without the header, gcsfs would trust the stored size."""
    with gcs.client(url, "read") as client:
        client.get_file(url, str(target), headers={"Accept-Encoding": "gzip"})


def write(url: str, chunks: Iterable[bytes | memoryview], durable: bool = True) -> None:
    """Upload an object, which appears whole or not at all, and is always durable."""
    with gcs.client(url, "write") as client:
        file = client.open(url, "wb", block_size=BLOCK_BYTES, consistency="size")
    try:
        for chunk in chunks:
            with gcs.client(url, "write"):
                file.write(chunk)
        with gcs.client(url, "write"):
            if file.tell() >= BLOCK_BYTES:
                file.close()
            else:  # Nothing was sent yet, and closing would take two requests.
                _write_small(client, url, file.buffer.getvalue())
    finally:
        file.closed = True  # Otherwise garbage collection would commit a truncated object.


def remove(url: str) -> None:
    _delete(url)
    for name in listing(url, recursive=True).files:
        _delete(f"{url}/{name}")


def staging(url: str) -> contextlib.AbstractContextManager[Path]:
    return scratch.temporary_folder(scratch.cache_dir(UPLOADS), "upload")


def publish(source: Path, url: str) -> None:
    """Upload beside the target, commit with one marker, and only then copy into place."""
    settle(url)
    staged = scratch.beside(url, "new")
    names = sorted(str(f.relative_to(source)) for f in source.rglob("*") if f.is_file())
    for name in names:
        with open(source / name, "rb") as file:
            write(f"{staged}/{name}", iter(functools.partial(file.read, BLOCK_BYTES), b""))
    write(scratch.beside(url, "ready"), [_marker(names)])
    settle(url)


def settle(url: str) -> None:
    """Finish a committed replacement, or drop one that was not. Safe to repeat after a kill."""
    staged, marker = scratch.beside(url, "new"), scratch.beside(url, "ready")
    if version(marker) is not None:
        names = listing(staged, recursive=True).files
        if read(marker) == _marker(names):  # Otherwise someone has deleted some of the files.
            # The old files go first: other programs may find some missing, but never a mix.
            remove(url)
            for name in names:
                _copy(f"{staged}/{name}", f"{url}/{name}")
        _delete(marker)
    remove(staged)


def _write_small(client: Any, url: str, data: bytes) -> None:
    if not data:  # The emulator takes an empty object only as a multipart upload.
        client.pipe_file(url, data)
        return
    # gcsfs's own upload is multipart with bare newlines. A server may then take a last byte of
    # "\r" for part of the boundary, and drop it.
    bucket, key = gcs.split(url)
    route = client.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
    headers = {"Content-Type": "application/octet-stream"}
    client.call("POST", route, bucket, uploadType="media", name=key, headers=headers, data=data)


def _copy(source: str, target: str) -> None:
    with gcs.client(target, "copy to") as client:
        client.cp_file(source, target)


def _delete(url: str) -> None:
    # Not `rm_file`, which deletes the bucket itself when the URL names no object.
    with contextlib.suppress(FileNotFoundError), gcs.client(url, "delete") as client:
        client.call("DELETE", "b/{}/o/{}", *gcs.split(url))


def _version(item: dict[str, Any]) -> str:
    return f"{item.get('generation')}-{item.get('size')}-{item.get('crc32c')}"


def _marker(names: Iterable[str]) -> bytes:
    return "\n".join(sorted(names)).encode()
