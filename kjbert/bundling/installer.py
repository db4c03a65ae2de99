"""Installs a bundle into its own .venv, with the standard library alone and no network.

The bundle's install.sh runs this file as a script, so it imports nothing of kjbert. Slow imports
are inside the functions, since every launch of a job runs it with --check.
"""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "bundle.json"
CHECKSUMS = "SHA256SUMS"
SCRIPTS = (".sh", ".sbatch")
_STAMP = ".venv/kjbert-bundle"  # written last, to record which bundle is installed
_LAUNCHER = '#!/bin/sh\nexec "$(dirname "$0")/python" -P -m kjbert "$@"\n'


class InstallError(Exception):
    """The bundle is damaged or does not suit this machine (exit status 2)."""


def sha256(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def this_machine() -> dict[str, str]:
    """Return this machine's platform, Python and glibc, in the form that the manifest uses."""
    glibc = ""
    with contextlib.suppress(ValueError, OSError):  # another C library
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    python = f"{sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
    if sys.implementation.name != "cpython":
        python += f" ({sys.implementation.name})"
    machine = platform.machine() if sys.maxsize > 2**32 else f"32-bit {platform.machine()}"
    if sys.platform != "linux":
        machine += f" {platform.system()}"
    return {"platform": machine, "python": python, "glibc": glibc}


def mismatches(manifest: dict[str, Any], machine: dict[str, str]) -> list[str]:
    """Return a message for each way in which the machine differs from what the bundle needs."""
    problems = []
    if machine["platform"] != manifest["platform"]:
        problems.append(
            f"The bundle is for {manifest['platform']} Linux, and this machine is "
            f"{machine['platform']}. Build it again with this machine's --platform."
        )
    if machine["python"] != manifest["python"]:
        problems.append(
            f"The bundle is for Python {manifest['python']}, and this is {machine['python']}. "
            "Name that Python in KJBERT_PYTHON, or build the bundle again with this one's "
            "--python_version, or with --python_archive."
        )
    if _version_numbers(machine["glibc"]) < _version_numbers(manifest["glibc"]):
        problems.append(
            f"The wheels need glibc {manifest['glibc']} or newer, and this machine has "
            f"{machine['glibc'] or 'no glibc'}. Install on a newer system, or in a container."
        )
    return problems


def _version_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]


def verify(root: Path) -> list[str]:
    """Check every file against its checksum, and return the files' names."""
    *lines, unfinished = (root / CHECKSUMS).read_text("utf-8", errors="replace").split("\n")
    sums = {line[66:].rstrip("\r"): line[:64] for line in lines}  # "DIGEST  NAME"
    # The wheels are listed last, so a truncated list lacks at least one of them.
    wheels = {f"wheels/{wheel.name}" for wheel in root.glob("wheels/[!.]*.whl")}
    faults = [f"{CHECKSUMS} is cut short"] if unfinished or MANIFEST not in sums else []
    faults += [f"{name} is not in {CHECKSUMS}" for name in sorted(wheels - sums.keys())]
    for name, expected in sums.items():
        if not (root / name).is_file():
            faults.append(f"{name} is missing")
        elif sha256(root / name) != expected:
            faults.append(f"{name} has changed")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise InstallError(
            f"The bundle is not as it was built: {'; '.join(faults[:5])}{more}. "
            "Copy it again, in binary mode, into an empty folder."
        )
    return list(sums)


def unpack_wheel(wheel: Path, environment: Path, site: Path) -> None:
    """Install as pip would, apart from the packages' own commands, which kjbert never runs."""
    import zipfile

    places = {"purelib": site, "platlib": site, "data": environment}
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            folder, parts = site, member.filename.split("/")
            if member.is_dir() or (parts[0].endswith(".data") and parts[1] not in places):
                continue
            if parts[0].endswith(".data"):
                folder, parts = places[parts[1]], parts[2:]
            if ".." in parts:
                raise InstallError(f"{wheel.name} has a file outside its folder: {member.filename}")
            member.filename = "/".join(parts)
            path = Path(archive.extract(member, folder))
            if member.external_attr >> 16 & 0o111:  # The high bits hold the Unix mode.
                _make_executable(path)


def _make_executable(path: Path) -> None:
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.


def install(root: Path, compile_bytecode: bool) -> None:
    """Verify the bundle at `root`, and make its .venv anew from its wheels."""
    import subprocess
    import venv

    _log("Checking the files.")
    names = verify(root)
    environment = root / ".venv"
    _log(f"Installing into {environment}.")
    (root / _STAMP).unlink(missing_ok=True)  # first, in case this is cut short
    venv.EnvBuilder(clear=True, symlinks=True).create(environment)
    site = environment / "lib" / f"python3.{sys.version_info[1]}" / "site-packages"
    for name in names:
        if name.startswith("wheels/"):
            unpack_wheel(root / name, environment, site)
        elif name.endswith(SCRIPTS):
            _make_executable(root / name)  # a copy through Windows or a zip file loses that
    (site / "kjbert.pth").write_bytes(os.fsencode(root) + b"\n")
    (environment / "bin" / "kjbert").write_text(_LAUNCHER)
    _make_executable(environment / "bin" / "kjbert")
    if compile_bytecode:
        # Some packages ship files that do not compile.
        command = [sys.executable, "-I", "-W", "ignore", "-m", "compileall", "-qq", "-j", "0"]
        subprocess.run([*command, site, root / "kjbert"])
    (root / _STAMP).write_bytes(_stamp(root))
    _log(f"Installed. The program is {environment / 'bin' / 'kjbert'}.")


def _stamp(root: Path) -> bytes:
    """Return bytes that change with the bundle's content, its location and its Python."""
    state = [FORMAT_VERSION, sha256(root / CHECKSUMS), str(root), os.path.realpath(sys.executable)]
    return json.dumps(state).encode()


def _is_installed(root: Path) -> bool:
    with contextlib.suppress(OSError):
        return (root / _STAMP).read_bytes() == _stamp(root) and (root / ".venv/bin/python").exists()
    return False


def _read_manifest(root: Path, extras: list[str]) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((root / MANIFEST).read_bytes()))
    except (ValueError, TypeError):
        raise InstallError(f"{root / MANIFEST} is damaged. Copy the bundle again.") from None
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InstallError(
            f"The bundle has format {manifest.get('format_version')}, and this installer reads "
            f"format {FORMAT_VERSION}. Copy the bundle again, into an empty folder."
        )
    if lacking := sorted(set(extras) - set(manifest["extras"])):
        raise InstallError(
            f"The bundle lacks an extra. Build it with --extras={','.join(lacking)}."
        )
    return manifest


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main(argv: list[str]) -> int:
    """Install the bundle that holds this file if that is needed, and return the exit status."""
    import fcntl

    parser = argparse.ArgumentParser("install.sh", description="Install this bundle of kjbert.")
    parser.add_argument("--nocompile", action="store_true", help="leave bytecode to the first run")
    parser.add_argument("--check", action="store_true", help="exit with 0 if installed, else 1")
    parser.add_argument("extras", nargs="*", help="extras that the bundle must have")
    options = parser.parse_args(argv)
    extras = options.extras + os.environ.get("KJBERT_EXTRAS", "").replace(",", " ").split()
    root = Path(__file__).resolve().parents[2]
    try:
        if problems := mismatches(_read_manifest(root, extras), this_machine()):
            raise InstallError("\nerror: ".join(problems))
        if options.check:
            return 0 if _is_installed(root) else 1
        # Jobs of an array start at the same moment, and some network file systems have no locks.
        with open(root / ".venv.lock", "w") as lock:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if _is_installed(root):
                _log(f"Installed already. To install again, delete {root / '.venv'}.")
            else:
                install(root, not options.nocompile)
    except InstallError as refusal:
        _log(f"error: {refusal}")
        return 2
    except OSError as error:
        _log(f"error: The bundle could not be installed: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
