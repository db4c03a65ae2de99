"""Describes the server that a bundle is for, its Python, and the wheels that suit it."""

import re
import tarfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from kjbert.errors import InputError
from kjbert.extras import shipped
from kjbert.storage import paths

_OLD_TAGS = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}  # glibc 2.N
_INTERPRETER = re.compile(r"((?:[^/]+/){0,3})bin/python3\.(\d+)")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_KIND = "such as an install_only .tar.gz of python-build-standalone"


@dataclass(frozen=True)
class Target:
    """Holds the server's processor and its versions of Python and glibc."""

    machine: str
    python: tuple[int, int]
    glibc: int  # the N of 2.N
    archive: Path | None = None  # a standalone Python, to use in place of the server's own
    interpreter: str = ""  # its path in the archive

    def __str__(self) -> str:
        return f"{self.machine} Linux with Python {self.python_version} and glibc 2.{self.glibc}"

    @property
    def python_version(self) -> str:
        """The version of Python as text, such as "3.11"."""
        return f"{self.python[0]}.{self.python[1]}"

    @property
    def markers(self) -> dict[str, str]:
        """All environment markers, since an omitted one would take this machine's value."""
        return {
            "implementation_name": "cpython",
            "implementation_version": f"{self.python_version}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": f"{self.python_version}.0",
            "python_version": self.python_version,
            "sys_platform": "linux",
        }

    @property
    def platforms(self) -> list[str]:
        """The platform tags of the wheels that the server can run, best first."""
        names = []
        for minor in range(self.glibc, 4, -1):
            names += [f"manylinux_2_{minor}", *(old for old, n in _OLD_TAGS.items() if n == minor)]
        return [f"{name}_{self.machine}" for name in names]

    def wheel_tags(self) -> list[tags.Tag]:
        """Return the full tags of the wheels that the server can run, best first."""
        name = f"cp{self.python[0]}{self.python[1]}"
        return [
            *tags.cpython_tags(self.python, [name], self.platforms),
            *tags.compatible_tags(self.python, name, self.platforms),
        ]

    def pins(self, lists: Iterable[Path]) -> dict[str, str]:
        """Return the version of each package in the pinned `lists` that the server needs."""
        versions: dict[str, str] = {}
        for path in lists:
            for line in path.read_text(encoding="utf-8").splitlines():
                if line.strip() and not line.startswith("#"):
                    pin = Requirement(line)
                    if pin.marker is None or pin.marker.evaluate(self.markers):
                        versions[canonicalize_name(pin.name)] = next(iter(pin.specifier)).version
        return versions


def oldest_glibc(wheels: Iterable[Path]) -> int:
    """Return the N of the oldest glibc 2.N that runs all these wheels."""

    def needed(tag: tags.Tag) -> int:
        named = re.match(r"manylinux_2_(\d+)_", tag.platform)
        return int(named[1]) if named else _OLD_TAGS.get(tag.platform.partition("_")[0], 0)

    minimums = (min(map(needed, parse_wheel_filename(wheel.name)[3])) for wheel in wheels)
    return max(minimums, default=0)


def pinned_lists(extras: Iterable[str]) -> list[Path]:
    """Return the paths of the pinned lists for the base install and for `extras`."""
    return [shipped("launch") / "pins" / f"{name}.txt" for name in ("base", *extras)]


def archive_target(path: str, machine: str, version: tuple[int, int] | None, glibc: int) -> Target:
    """Return the target that runs the Python in an archive, which is checked but not unpacked."""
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
    return Target(machine, packed, glibc, local, wrapper if wrapper in members else best[0])
