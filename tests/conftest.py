import compileall
import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# Set before anything imports JAX or a cloud library. Models stay in the user's own cache.
_user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_cache = tempfile.TemporaryDirectory(prefix="kjbert-tests-")
os.environ.setdefault("HF_HOME", str(_user_cache / "huggingface"))
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ["KERAS_BACKEND"] = "jax"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ.pop("GLUE_DIR", None)
# The tests start hundreds of processes, which would each compile the same source and the same few
# programs. The workers inherit one cache, which lasts for this run of the tests.
if "PYTEST_XDIST_WORKER" not in os.environ:
    compileall.compile_dir(ROOT / "kjbert", quiet=2)  # even under PYTHONDONTWRITEBYTECODE
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/programs"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # toy models take longer to compile than to run
gc.set_threshold(100_000)  # as in a command
# A shell's background job ignores SIGINT, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def eight_devices():
    """Or else the first test that trains in this process would choose the devices for all."""
    from kjbert.config.settings import CoreSettings
    from kjbert.runtime.start import start_runtime
    from tests.toys import toy_architecture

    start_runtime(CoreSettings(num_devices=8), toy_architecture(), None)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real GLUE sets, TFRecords and checkpoints."""
    folder = Path(os.environ.get("KJBERT_TEST_DATA") or ROOT.parent / "shared" / "data").resolve()
    if not (folder / "glue").is_dir():
        pytest.skip(f"no real test data in {folder}; set KJBERT_TEST_DATA")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip fails under CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The flags of a toy job, without its job directory."""
    from tests.commands import toy_flags

    return toy_flags(tmp_path_factory.mktemp("toy"))
