#!/usr/bin/env python3
"""Writes launch/pins/ from pyproject.toml. It needs uv.

Versions that are already pinned stay where they can. Arguments go to `uv pip compile`, such as
`--upgrade` or `--upgrade-package=pyarrow`.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "launch" / "pins"
HEADER = "# Written by launch/pin.py. Install with pip's --no-deps.\n"
HAS_CPU_BUILD = "sys_platform == 'linux' and platform_machine == 'x86_64'"
HAS_ONE_BUILD = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def expand(requirements: list[str], extras: dict[str, list[str]]) -> list[str]:
    """Spell out kjbert's own extras, and take TensorFlow's smaller build where there is one."""
    lines = []
    for line in requirements:
        if own := re.fullmatch(r"kjbert\[(.*)\]", line):
            lines += [item for name in own[1].split(",") for item in expand(extras[name], extras)]
        elif bounds := re.fullmatch(r"tensorflow([<>=].*)", line):
            lines += [f"tensorflow-cpu{bounds[1]}; {HAS_CPU_BUILD}", f"{line}; {HAS_ONE_BUILD}"]
        else:
            lines.append(line)
    return lines


def resolve(requirements: list[str], preferred: list[str], options: list[str]) -> list[str]:
    """Pin `requirements` for Linux and macOS and every supported Python."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.txt").write_text("\n".join(requirements))
        (folder / "out.txt").write_text("\n".join(preferred))
        # keras-hub declares it, and BERT never uses it.
        (folder / "excluded.txt").write_text("tensorflow-text")
        # TensorFlow caps h5py at a version that has no wheel for Python 3.14.
        (folder / "overrides.txt").write_text(
            "h5py>=3.11,<3.15; python_version < '3.14'\nh5py>=3.15,<4; python_version >= '3.14'"
        )
        command = "uv pip compile in.txt -o out.txt --excludes excluded.txt --universal --quiet"
        command += " --overrides overrides.txt --python-version 3.11 --no-header --no-annotate"
        subprocess.run([*command.split(), *options], cwd=folder, check=True)
        lines = (folder / "out.txt").read_text().splitlines()
    return [line for line in lines if "==" in line and not line.startswith("#")]


def main(options: list[str]) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    base, extras = project["dependencies"], project["optional-dependencies"]
    groups = {name: expand(lines, extras) for name, lines in extras.items()}
    # The launcher builds no wheel, and takes XLA's header from the base list's JAX.
    groups["build"] = [line for line in settings["build-system"]["requires"] if "ziglang" in line]
    old = [line for path in PINS.glob("*.txt") for line in path.read_text().splitlines()]
    # All together first, so that any choice of extras agrees on every version.
    every = resolve(base + [line for lines in groups.values() for line in lines], old, options)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.write("\n".join(every))
        constraints.flush()
        fixed = ["--constraints", constraints.name]
        pinned = {"base": resolve(base, every, fixed)}
        for name, lines in groups.items():
            pins = resolve(base + lines, every, fixed)
            pinned[name] = [pin for pin in pins if pin not in pinned["base"]]
    for name, pins in pinned.items():
        (PINS / f"{name}.txt").write_text(HEADER + "\n".join(pins) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
