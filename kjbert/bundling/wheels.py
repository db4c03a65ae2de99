"""Gets a wheel of each pinned package for the server, through pip and its usual settings."""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from kjbert import scratch
from kjbert.bundling.target import Target
from kjbert.errors import InputError, RunError

log = logging.getLogger(__name__)

Pins = Mapping[str, str]  # package -> version

# Published only as source, and pure Python, so that a wheel built here runs anywhere.
SOURCE_ONLY = ("promise",)
_NO_MATCH = re.compile(r"No matching distribution found for ([\w.-]+)==")
_NO_NETWORK = re.compile(r"Retrying \(Retry|Could not fetch URL|Max retries exceeded")


def gather_wheels(pins: Pins, target: Target) -> list[Path]:
    """Return a wheel for each pin. They are cached, so only the first bundle needs the network."""
    cache = scratch.cache_dir("wheels")
    wheels, missing = _choose(pins, target, cache)
    if missing:
        log.info("Downloading %d packages for %s.", len(missing), target)
        with scratch.temporary_folder(cache, "wheels") as work:
            _download({n: v for n, v in missing.items() if n not in SOURCE_ONLY}, target, str(work))
            for name in missing.keys() & SOURCE_ONLY:
                result = _pip("wheel", f"--wheel-dir={work}", f"{name}=={missing[name]}")
                if result.returncode:
                    raise _failure(result.stdout)
            for wheel in work.glob("*.whl"):
                os.replace(wheel, cache / wheel.name)
        wheels, missing = _choose(pins, target, cache)
    if missing:
        raise InputError(
            f"There is no wheel for {target} of: "
            f"{', '.join(f'{name} {version}' for name, version in missing.items())}. "
            "Try another --python_version, fewer --extras, or a higher --glibc_version if the "
            "server has it. Or build the wheels on such a machine, and name their folder in "
            "PIP_FIND_LINKS."
        )
    return wheels


def _choose(pins: Pins, target: Target, folder: Path) -> tuple[list[Path], Pins]:
    """Return each pin's wheel in `folder` that suits the target best, and the pins with none."""
    ranks = {tag: rank for rank, tag in enumerate(target.wheel_tags())}
    fitting = []
    for wheel in folder.glob("*.whl"):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        if name in pins and version == Version(pins[name]) and tags & ranks.keys():
            fitting.append((min(ranks[tag] for tag in tags if tag in ranks), name, wheel))
    best = {name: wheel for _, name, wheel in sorted(fitting, reverse=True)}
    return list(best.values()), {name: pin for name, pin in pins.items() if name not in best}


def _download(pins: Pins, target: Target, folder: str) -> None:
    """Download the wheels that exist. pip stops at a missing one, so retry without that one."""
    options = [f"--dest={folder}", "--only-binary=:all:", "--implementation=cp"]
    options += [f"--python-version={target.python_version}"]
    options += [f"--abi=cp{target.python[0]}{target.python[1]}"]
    options += [f"--platform={name}" for name in target.platforms]
    remaining = dict(pins)
    while remaining:
        result = _pip("download", *options, *(f"{name}=={pin}" for name, pin in remaining.items()))
        if not result.returncode:
            return
        unmatched = _NO_MATCH.search(result.stdout)
        name = canonicalize_name(unmatched[1]) if unmatched else ""
        if name not in remaining or _NO_NETWORK.search(result.stdout):
            raise _failure(result.stdout)
        del remaining[name]


def _pip(command: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    if importlib.util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
    elif program := shutil.which("pip3") or shutil.which("pip"):
        pip = [program]  # any Python's will do, since the target is spelt out
    else:
        raise InputError(
            f"Packing wheels needs pip. To install it, run: {sys.executable} -m ensurepip"
        )
    # Without --no-deps, pip would follow the desktop's markers, and bring TensorFlow.
    options = ["--no-deps", "--retries=1", "--quiet", "--no-input", "--disable-pip-version-check"]
    return subprocess.run(
        [*pip, command, *options, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _failure(output: str) -> Exception:
    if _NO_NETWORK.search(output):
        return InputError(
            "pip cannot reach its package index. Build the bundle on a machine with a network, "
            "or name a mirror in PIP_INDEX_URL. To work offline, set PIP_NO_INDEX=1 and name an "
            "earlier bundle's wheels/ in PIP_FIND_LINKS."
        )
    return RunError("pip could not get the wheels:\n" + "\n".join(output.splitlines()[-12:]))
