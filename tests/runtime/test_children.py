import os
import signal
import subprocess
import sys
import tempfile

import pytest

from kjbert.errors import InputError, RunError
from kjbert.runtime.children import Child, stop_all
from kjbert.runtime.planning.cores import allowed_cpus
from tests.commands import environment


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def log():
    with tempfile.TemporaryFile("a+b") as file:
        file.write(b"error: of an earlier attempt\n")
        file.flush()
        yield file


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux pins a process")
def test_only_the_child_is_pinned(log):
    cpus = allowed_cpus()
    with Child(python("import os; print(*os.sched_getaffinity(0))"), log, cpus=cpus[-1:]) as child:
        assert (child.wait(), child.output()) == (0, str(cpus[-1]))
    assert allowed_cpus() == cpus


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("print('error: No file.\\nGive one.'); raise SystemExit(2)", InputError, "No file.\nGive"),
        ("1 / 0", RunError, "It ended with status 1. ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", RunError, "It was killed by signal 9, perhaps"),
    ],
)
def test_a_failure_says_why(log, code, kind, message):
    with Child(python(code), log) as child:
        failure = child.failure()
    assert type(failure) is kind and str(failure).startswith(message)


def test_a_suspended_child_is_stopped_too(log):
    with Child(python("import time; time.sleep(600)"), log) as child:
        child.send(signal.SIGSTOP)
        stop_all([child], 300)
        assert child.poll() == -signal.SIGTERM


@pytest.mark.parametrize("own_group", [True, False])
def test_an_orphan_gets_its_signal(own_group):
    orphan = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: print("saved") or __import__("sys").exit())
print("ready", flush=True)
time.sleep(300)
"""
    parent = f"""
from kjbert.runtime.children import Child
child = Child({python(orphan)}, own_group={own_group}, when_orphaned=15)
print("ready", flush=True)
child.wait()
"""
    with subprocess.Popen(
        [sys.executable, "-c", parent], env=environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.read(12).count("ready") == 2
        process.kill()
        assert process.stdout.read() == "saved\n"
