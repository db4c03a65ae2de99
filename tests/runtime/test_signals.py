import signal
import subprocess
import sys

import pytest

from tests.commands import environment

PRELUDE = """
import ctypes, operator, signal, time
from functools import partial
from kjbert import cli
from kjbert.runtime import signals as handling
from kjbert.runtime.signals import Stop
handling.SHORT_SECONDS, handling.LONG_SECONDS = {}

def stick(*signals):
    "No bytecode runs between these calls, and the last one never gives the interpreter back."
    lock, libc = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    calls = [partial(libc["raise"], signal.Signals["SIG" + name].value) for name in signals]
    list(map(operator.call, calls + [partial(libc.pthread_mutex_lock, lock)] * 2))

def main(argv):
    with Stop({!r}, command=True) as stop:
        {}
cli.run(main)
"""


def ended(seconds, response, body):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE.format(seconds, response, body)],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's mutex")
@pytest.mark.parametrize(
    ("seconds", "response", "signals"),
    [
        ((0.1, 999), "exit", ["TERM"]),
        ((999, 0.1), "defer", ["TERM"]),
        ((0.1, 999), "defer", ["INT", "INT"]),
    ],
)
def test_a_signal_ends_a_stuck_process(seconds, response, signals):
    done = ended(seconds, response, f"stick(*{signals})")
    assert done.returncode == -signal.SIGKILL and "is stuck" in done.stderr


def test_a_save_gets_its_time():
    body = "signal.raise_signal(signal.SIGTERM); time.sleep(0.3); stop.check()"
    done = ended((0.01, 999), "defer", body)
    assert (done.returncode, done.stderr) == (143, "")
