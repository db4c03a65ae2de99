"""Makes .venv from the pinned lists and builds the kernels, with the standard library alone.

Usage: environment.py [--check] [EXTRA ...]. With --check it only says, by its exit status, whether
the environment that runs it is up to date. $KJBERT_EXTRAS names further extras.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "launch" / "pins"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "kjbert-stamp.json"
KERNEL_BUILDER = ROOT / "kjbert" / "kernels" / "build.py"
PROGRAM = '#!/bin/sh\nexec "$(dirname "$0")/python" -P -m kjbert "$@"\n'


def expected_stamp(extras: list[str]) -> dict[str, str]:
    """Return the stamp of an environment that has the base list and `extras`."""
    stamp = {"format": "1", "root": str(ROOT)}
    for name in ("base", *extras):
        stamp[f"{name}.txt"] = hashlib.sha256((PINS / f"{name}.txt").read_bytes()).hexdigest()
    return stamp


def installed_stamp() -> dict[str, str]:
    """Return the stamp of the present environment, which is empty if there is none."""
    try:
        return dict(json.loads(STAMP.read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def site_packages() -> Path | None:
    """Return the environment's site-packages, or None if its Python is gone or has changed."""
    code = (
        "import pip, sys, sysconfig; assert sys.version_info >= (3, 11); "
        "print(sysconfig.get_path('purelib'))"
    )
    try:
        answer = subprocess.run([PYTHON, "-I", "-c", code], capture_output=True, text=True)
    except OSError:
        return None
    return Path(answer.stdout.rstrip("\n")) if answer.returncode == 0 else None


def create() -> Path:
    """Make an empty environment, and return its site-packages folder."""
    if VENV.exists() and any(VENV.iterdir()) and not (VENV / "pyvenv.cfg").exists():
        sys.exit(f"error: {VENV} is not a virtual environment. Move it away and run this again.")
    subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], stdout=sys.stderr)
    site = site_packages()
    if site is None:
        sys.exit(
            f"error: {sys.executable} could not make {VENV}. "
            "On Debian and Ubuntu, install the package python3-venv."
        )
    return site


def pip_install(names: list[str]) -> bool:
    """Install the pinned lists with these names, and return whether pip succeeded."""
    lists = [f"--requirement={PINS / name}.txt" for name in names]
    # Without --no-deps, keras-hub would bring tensorflow-text and TensorFlow.
    options = ["--no-deps", "--no-compile", "--quiet", "--disable-pip-version-check"]
    pip = [str(PYTHON), "-I", "-m", "pip", "install", *options, *lists]
    return subprocess.run(pip, stdout=sys.stderr, stdin=subprocess.DEVNULL).returncode == 0


def install(extras: list[str]) -> None:
    """Bring the environment up to date with the base list and `extras`."""
    site, before = site_packages(), installed_stamp()
    if site is None or before.get("root", str(ROOT)) != str(ROOT):
        site, before = create(), {}
    elif expected_stamp(extras).items() <= before.items() and (site / "kjbert.pth").exists():
        return  # another process has just done it
    # Extras of earlier runs stay, and must move with the base list.
    extras = sorted({*extras, *(name for name in known_extras() if f"{name}.txt" in before)})
    print(f"Installing into {VENV}: {', '.join(['base', *extras])}.", file=sys.stderr, flush=True)
    # A stamp with no list in it, so that an install cut short is done again.
    STAMP.write_text(json.dumps({key: "" for key in before} | {"root": str(ROOT)}))
    if not pip_install(["base", *extras]):
        sys.exit("error: pip could not install the pinned packages. BUILD_NOTES.md may help.")
    (site / "kjbert.pth").write_bytes(os.fsencode(ROOT) + b"\n")
    (VENV / "bin" / "kjbert").write_text(PROGRAM)
    (VENV / "bin" / "kjbert").chmod(0o755)
    # On all cores, where pip would use one. Some packages ship files that do not compile.
    compileall = [str(PYTHON), "-I", "-W", "ignore", "-m", "compileall", "-qq", "-j", "0"]
    subprocess.run([*compileall, site, ROOT / "kjbert"], stdout=sys.stderr)
    STAMP.write_text(json.dumps(expected_stamp(extras), indent=2))


def lacks_kernels() -> bool:
    """Return whether any library of native kernels has yet to be compiled."""
    return bool(runpy.run_path(str(KERNEL_BUILDER))["missing"]())


def build_kernels() -> None:
    """Compile the kernels. A failure only warns, since kjbert also runs without them."""
    print("Compiling the native kernels.", file=sys.stderr, flush=True)
    if not pip_install(["build"]):
        print("warning: pip could not install the C compiler, ziglang.", file=sys.stderr)
    subprocess.run([PYTHON, "-I", KERNEL_BUILDER], stdout=sys.stderr, stdin=subprocess.DEVNULL)


def known_extras() -> list[str]:
    """Return the names of the extras that have a pinned list."""
    return sorted({path.stem for path in PINS.glob("*.txt")} - {"base", "build"})


def main(argv: list[str]) -> int:
    extras = [word for word in argv if word != "--check"]
    extras += os.environ.get("KJBERT_EXTRAS", "").replace(",", " ").split()
    unknown = sorted(set(extras) - set(known_extras()))
    if "--check" in argv:
        on_path = str(ROOT) in sys.path  # false once the environment's Python has changed version
        current = not unknown and expected_stamp(extras).items() <= installed_stamp().items()
        return 0 if on_path and current and not lacks_kernels() else 1
    if unknown:
        choices = ", ".join(known_extras())
        print(f"error: KJBERT_EXTRAS has {unknown[0]}; choose from {choices}.", file=sys.stderr)
        return 2
    # Jobs of an array start at the same moment. NFS locks only a file that is open for writing.
    with open(ROOT / ".venv.lock", "w") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        install(extras)
        if lacks_kernels():
            build_kernels()
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
