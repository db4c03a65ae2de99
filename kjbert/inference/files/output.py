"""Checks and writes --output: a file that appears whole or not at all, or a stream."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import PurePosixPath

from kjbert.data.tables.formats.sources import STANDARD_STREAM
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.storage.disk import reporting_full_disk
from kjbert.storage.folder import Folder


def output_format(output: str, chosen: str | None, formats: Sequence[str]) -> str:
    """Return the format that was `chosen`, or else the one that the output's ending shows."""
    ending = PurePosixPath(output).suffix.lower().replace(".ndjson", ".jsonl")[1:]
    by_ending = ending if ending in formats else None
    if chosen and by_ending not in (None, "tsv" if chosen == "glue" else chosen):
        raise InputError(f"--output={output} has the ending of another format. Change the ending.")
    if name := chosen or by_ending or ("jsonl" if _is_stream(output) else None):
        return name
    raise InputError(
        f"--output={output} does not show a format. End it in .{', .'.join(formats[:-1])} or "
        f".{formats[-1]}, or set --output_format."
    )


def check_output(output: str, source: str | None, overwrite: bool) -> None:
    """Refuse an output that is the input `source`, or that exists without `overwrite`."""
    if output in (STANDARD_STREAM, "/dev/stdout") and sys.stdout is None:
        raise InputError("Standard output is closed. Name a file with --output.")
    if source and _is_same_file(source, output):
        raise InputError(f"--output={output} is the input file. Give the output another name.")
    if _is_stream(output):
        return
    if output.endswith("/") or paths.is_dir(output):
        raise InputError(f"--output={output} is a folder. Name a file, such as out.jsonl.")
    if paths.exists(output) and not overwrite:
        raise InputError(f"{output} exists. Give --output another name, or set --overwrite.")


def write_output(output: str, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to a file or a stream. None is computed until the output is writable."""
    if not _is_stream(output):
        target = output if paths.is_remote(output) else os.path.realpath(output)
        folder = Folder(paths.parent(target))
        folder.check_writable()
        folder.write_chunks(target.rpartition("/")[2], chunks)
        return
    with (
        reporting_full_disk(output),
        nullcontext(sys.stdout.buffer) if output == STANDARD_STREAM else open(output, "ab") as file,
    ):
        for chunk in chunks:
            file.write(chunk)
            file.flush()


def _is_stream(output: str) -> bool:
    """A pipe or a device is written in place: a rename would replace it with a file."""
    if output in (STANDARD_STREAM, "/dev/stdout"):
        return True
    return os.path.exists(output) and not (os.path.isfile(output) or os.path.isdir(output))


def _is_same_file(source: str, output: str) -> bool:
    if paths.is_remote(source) or paths.is_remote(output):
        return source == output
    try:
        read = sys.stdin.fileno() if source == STANDARD_STREAM else source
        written = sys.stdout.fileno() if output == STANDARD_STREAM else output
        return os.path.isfile(read) and os.path.samefile(read, written)
    except (OSError, ValueError, AttributeError):  # one does not exist, or is no real stream
        return False
