"""Describes the server that a bundle is for, and which packages and wheels suit it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

_OLD_TAGS = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}  # glibc 2.N


@dataclass(frozen=True)
class Target:
    """Holds the server's processor and its versions of Python and glibc."""

    machine: str
    python: tuple[int, int]
    glibc: int  # the N of 2.N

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


def shipped(name: str) -> Path:
    """Return the folder `flags` or `launch`, from an installed package or from a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def pinned_lists(extras: Iterable[str]) -> list[Path]:
    """Return the paths of the pinned lists for the base install and for `extras`."""
    return [shipped("launch") / "pins" / f"{name}.txt" for name in ("base", *extras)]
