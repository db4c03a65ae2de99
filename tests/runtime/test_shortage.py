import errno
import re
import subprocess
import sys

import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.errors import InputError
from kjbert.model.spec import Architecture
from kjbert.runtime import start
from kjbert.runtime.planning import memory as shortage
from kjbert.runtime.planning.plan import CorePlan
from tests.commands import environment, metrics

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limits")
BASE = Architecture(30522, 768, 12, 12, 3072, max_position_embeddings=512)


def limited(limit, *words):
    done = subprocess.run(
        ["bash", "-c", f'ulimit {limit} && exec "$@"', "-", sys.executable, *words],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@on_linux
@pytest.mark.parametrize(
    ("limit", "statuses"),
    [("-v 250000", [2]), ("-d 170000", [2]), ("-v 700000", [0, 1, 2]), ("-v 820000", [0, 1])],
)
def test_a_job_under_a_limit_runs_or_says_why_not(toy, tmp_path, limit, statuses):
    job = tmp_path / "job"
    flags = [*toy, "--max_steps=1", "--num_cores=1", f"--job-dir={job}"]
    done = limited(limit, "-m", "kjbert.train", *flags)
    assert done.returncode in statuses, done.stderr
    if done.returncode:
        assert re.match(f"error: .*memory.*`ulimit {limit[:2]}`", done.stderr.splitlines()[-1])
        assert done.returncode == 1 or not job.exists()
    else:
        assert metrics(job)["train"]["steps"] == 1


@on_linux
def test_the_heap_leaves_limited_addresses_to_others():
    code = "from kjbert.runtime.planning.memory import *; keep_heap(); mmap.mmap(-1, 4 << 30)"
    assert limited("-v 4600000", "-c", code).returncode == 0


@on_linux
def test_keras_without_room_is_an_error_and_no_hang():
    code = """
import resource, numpy, psutil
from kjbert import cli
from kjbert.runtime.keras_import import import_keras
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (50 << 20),) * 2)
cli.run(lambda argv: import_keras())
"""
    assert limited("-v unlimited", "-c", code).stderr.startswith("error: The process ran out")


@on_linux
def test_openblas_needs_no_memory_once_a_job_has_started():
    """Without a buffer, NumPy's copy ends the process and SciPy's never returns."""
    code = """
import mmap, signal
from kjbert.runtime.planning.memory import limit_blas_threads
limit_blas_threads()
import numpy
from kjbert.config.settings import CoreSettings
from kjbert.runtime import keras_import, start
from kjbert.model.spec import Architecture
start.start_runtime(CoreSettings(), Architecture(9, 16, 1, 2, 32), None)
keras_import._load_blas()
from scipy.linalg import blas
square, taken = numpy.ones((300, 300)), []
try:
    while True:
        taken.append(mmap.mmap(-1, 8 << 20))
except OSError:
    taken.pop()
signal.alarm(60)
print((square @ square)[0, 0], blas.dgemm(1, square, square)[0, 0])
"""
    assert limited("-v 2000000", "-c", code).stdout == "300.0 300.0\n"


@pytest.mark.parametrize(
    ("gigabytes", "training", "outcome"),
    [
        (1, TrainingSettings(), "refused"),
        (1, TrainingSettings(freeze_layers=0.75), "warned"),
        (2, TrainingSettings(), "warned"),
        (4, TrainingSettings(), "silent"),
        (2, None, "silent"),
    ],
)
def test_bert_base_in_a_cgroup(monkeypatch, caplog, gigabytes, training, outcome):
    for name in ("cgroup_memory", "memory_limit"):
        monkeypatch.setattr(shortage, name, lambda: gigabytes * 10**9)
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
    if training:
        training = start.TrainingMemory(training.frozen_blocks(BASE), False, True)
    try:
        start._check_memory(CorePlan(2, 2, 2), BASE, training)
    except InputError as error:
        assert outcome == "refused" and "its cgroup allows 1,000 MB" in str(error)
    else:
        assert outcome == ("warned" if "may need up to" in caplog.text else "silent")


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "in another language"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes."),
        RuntimeError("can't start new thread"),
        ImportError("libjax_common.so: failed to map segment from shared object"),
    ],
)
def test_a_shortage_is_known_behind_another_error(error):
    outer = ImportError("This requires the scipy module.")
    assert shortage.explain_shortage(outer) is None
    outer.__context__ = error
    assert shortage.explain_shortage(outer).startswith("The process ran out of memory")
