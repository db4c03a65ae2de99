"""The build script and the launcher's check, on a copy of their files."""

import runpy
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, environment


@pytest.fixture
def script(tmp_path):
    kernels = tmp_path / "kjbert" / "kernels"
    shutil.copytree(ROOT / "kjbert" / "kernels", kernels, ignore=shutil.ignore_patterns("built"))
    return kernels / "build.py"


def pretend_built(script):
    script.with_name("built").mkdir()
    for path in runpy.run_path(str(script))["missing"]():
        path.touch()


def change_a_header(script):
    with (script.parent / "c" / "processors" / "neon.h").open("a") as header:
        header.write("\n")


def test_the_launcher_notices_a_changed_source(script, tmp_path):
    launcher = shutil.copytree(ROOT / "launch", tmp_path / "launch") / "environment.py"
    lacks_kernels = runpy.run_path(str(launcher))["lacks_kernels"]
    assert lacks_kernels()
    pretend_built(script)
    assert not lacks_kernels()
    change_a_header(script)
    assert lacks_kernels()


def test_a_failed_build_warns_and_leaves_no_stale_library(script, tmp_path):
    pretend_built(script)
    change_a_header(script)
    (tmp_path / "ziglang.py").write_text("raise SystemExit(1)")
    env = environment(PYTHONPATH=str(tmp_path))
    done = subprocess.run([sys.executable, "-P", script], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("warning: kjbert's native kernels")
    assert not any(script.with_name("built").iterdir())
