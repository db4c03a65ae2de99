"""Inspects the archive of a standalone Python, without unpacking or running it."""

import re
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kjbert.errors import InputError
from kjbert.storage import paths

_INTERPRETER = re.compile(r"((?:[^/]+/){0,3})bin/python3\.(\d+)")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_KIND = "such as an install_only .tar.gz of python-build-standalone"


@dataclass(frozen=True)
class PythonArchive:
    """Describes a checked archive of Python for the server."""

    archive: Path
    interpreter: str  # its path in the archive
    version: tuple[int, int]


def inspect_archive(path: str, machine: str, version: tuple[int, int] | None) -> PythonArchive:
    """Describe the archive, or raise InputError if it lacks a Python that suits the server."""
    flag = f"--python_archive={path}"
    if not paths.exists(path) or paths.is_dir(path):
        raise InputError(f"{flag} is not a file. Give an archive of Python, {_KIND}.")
    local = paths.local(path)
    try:
        with tarfile.open(local) as archive:
            members = {str(PurePosixPath(member.name)): member for member in archive}
            matches = (_INTERPRETER.fullmatch(n) for n, member in members.items() if member.isreg())
            best = min(filter(None, matches), key=lambda match: len(match[0]), default=None)
            program = archive.extractfile(members[best[0]]) if best else None
            header = program.read(20) if program else b""
    except (tarfile.TarError, EOFError, zlib.error):
        raise InputError(
            f"{flag} is damaged, or is not a tar file with gzip, bzip2 or xz. Give one, {_KIND}."
        ) from None
    if not best:
        raise InputError(f"{flag} holds no bin/python3.N. Give a built Python, {_KIND}.")
    is_elf = header.startswith(b"\x7fELF")
    if not is_elf or _ELF_MACHINES.get(int.from_bytes(header[18:], "little")) != machine:
        raise InputError(f"{flag} is not built for {machine} Linux. Give the build that is.")
    packed = (3, int(best[2]))
    if packed < (3, 11):
        raise InputError(f"{flag} holds Python 3.{packed[1]}. Give 3.11 or newer.")
    if version not in (None, packed):
        raise InputError(f"{flag} holds Python 3.{packed[1]}. Leave --python_version out.")
    # bin/python3 may be a script that sets the interpreter's surroundings up.
    wrapper = f"{best[1]}bin/python3"
    return PythonArchive(local, wrapper if wrapper in members else best[0], packed)
