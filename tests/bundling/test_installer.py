import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from kjbert import __version__
from kjbert.bundling.installer import mismatches
from kjbert.errors import InputError
from tests.bundling.conftest import PYTHON

MACHINE = platform.machine()
OTHER = "aarch64" if MACHINE == "x86_64" else "x86_64"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="bundles install on Linux")


def shell(*command, **env):
    env = {**os.environ, "PYTHONPATH": "", "KJBERT_PYTHON": sys.executable, **env}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)


def install(bundle, **env):
    return shell("sh", bundle / "install.sh", "--nocompile", **env)


def write_archive(machine=MACHINE, version=PYTHON, script=""):
    """Its python3.N has only the start of a program, and its python3 runs `script`."""
    header = b"\x7fELF".ljust(18, b"\0") + {"x86_64": b"\x3e\0", "aarch64": b"\xb7\0"}[machine]
    with tarfile.open("build.tar.gz", "w:gz") as archive:
        for name, body in ((f"python{version}", header), ("python3", script.encode())):
            member = tarfile.TarInfo(f"./python/bin/{name}")
            member.size, member.mode = len(body), 0o755
            archive.addfile(member, io.BytesIO(body))
    return "--python_archive=build.tar.gz"


@on_linux
def test_it_installs_without_pip_and_again_after_a_move(desk):
    bundle = desk.bundle(f"--platform={MACHINE}")
    assert subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=bundle).returncode == 0
    (bundle / "launch" / "run.sh").chmod(0o644)
    assert install(bundle).returncode == 0
    code = "import native, plain; print(native.TAG, plain.TAG); import pip"
    done = shell(bundle / ".venv/bin/python", "-c", code)
    assert done.stdout.endswith(f"{MACHINE} data\n") and "No module named 'pip'" in done.stderr
    assert os.access(bundle / "launch" / "run.sh", os.X_OK)
    assert "Installed already" in install(bundle).stderr
    assert shell(bundle / "launch" / "setup.sh").stderr == ""
    lacking = shell(bundle / "launch" / "setup.sh", KJBERT_EXTRAS="onnx")
    assert lacking.returncode == 2 and "--extras=onnx" in lacking.stderr
    code = "from kjbert.extras import require; require('onnx', 'onnx', 'The export')"
    message = shell(bundle / ".venv/bin/python", "-I", "-c", code).stderr.splitlines()[-1]
    assert "--extras=onnx" in message and "pip" not in message

    moved = bundle.rename(bundle.with_name("elsewhere"))
    assert "Installing" in shell(moved / "launch" / "setup.sh").stderr
    assert shell(moved / ".venv/bin/kjbert", "--version").stdout == f"kjbert {__version__}\n"


@on_linux
def test_damage_is_named_before_anything_is_installed(desk):
    bundle = desk.bundle(f"--platform={MACHINE}")
    wheel = bundle / "wheels" / "plain-1.0-py3-none-any.whl"
    shutil.copy(wheel, wheel.with_name("stray-1.0-py3-none-any.whl"))
    wheel.write_bytes(wheel.read_bytes()[:-1])
    (bundle / "flags" / "rte.flags").unlink()
    done = install(bundle)
    assert done.returncode == 2 and not (bundle / ".venv").exists()
    for part in (f"{wheel.name} has changed", "rte.flags is missing", "any.whl is not in SHA"):
        assert part in done.stderr


@on_linux
def test_a_wrong_machine_and_a_wrong_python_are_told(desk):
    bundle = desk.bundle(f"--platform={OTHER}")
    done = install(bundle)
    assert done.returncode == 2 and f"{OTHER} Linux, and this machine is {MACHINE}" in done.stderr
    done = install(bundle, KJBERT_PYTHON="false")
    assert done.returncode == 2 and f"Linux {OTHER}, glibc 2.27 or newer" in done.stderr
    manifest = bundle / "bundle.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "has format 2" in install(bundle).stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"glibc": "2.100"}, []),
        ({"glibc": "2.9"}, ["has 2.9"]),
        ({"glibc": ""}, ["no glibc"]),
        ({"python": "3.12", "glibc": "2.17"}, ["this is 3.12", "has 2.17"]),
    ],
)
def test_each_misfit_has_its_sentence(change, words):
    manifest = {"platform": "aarch64", "python": "3.11", "glibc": "2.28"}
    found = mismatches(manifest, manifest | change)
    assert all(word in sentence for word, sentence in zip(words, found, strict=True))


@on_linux
def test_the_packed_python_is_checked_and_used(desk):
    archive = write_archive(script=f'#!/bin/sh\ntouch used\nexec "{sys.executable}" "$@"')
    bundle = desk.bundle(f"--platform={MACHINE}", "--python_version=", archive)
    damaged = Path(shutil.copytree(bundle, "damaged"))
    (damaged / "python.tar.gz").write_bytes(b"")
    assert "python.tar.gz is missing or has changed" in install(damaged, KJBERT_PYTHON="").stderr
    assert not Path("used").exists()
    assert install(bundle, KJBERT_PYTHON="").returncode == 0 and Path("used").exists()

    broken = desk.bundle(f"--platform={MACHINE}", write_archive(script="#!/bin/sh\nexit 126"))
    assert "does not run here" in install(broken, KJBERT_PYTHON="").stderr


def test_a_wrong_archive_is_refused_on_the_desktop(desk):
    for options, message in (
        ({"machine": "x86_64"}, "not built for aarch64"),
        ({"machine": "aarch64", "version": "3.9"}, "3.11 or newer"),
        ({"machine": "aarch64", "version": "3.99"}, "Leave --python_version out"),
        ({"machine": "aarch64", "version": "2.7"}, "holds no bin/python3"),
    ):
        with pytest.raises(InputError, match=message):
            desk.bundle(write_archive(**options))
    Path("build.tar.gz").write_bytes(Path("build.tar.gz").read_bytes()[:60])
    with pytest.raises(InputError, match="damaged"):
        desk.bundle("--python_archive=build.tar.gz")
