"""The processes of one toy job, on loopback."""

import subprocess
import sys
import time
from contextlib import contextmanager

from kjbert.distributed.rendezvous import free_port
from tests.commands import environment

PATIENCE = 900


@contextmanager
def started(*flags_of_each):
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    shared = [f"--coordinator_address={address}", f"--num_processes={len(flags_of_each)}"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "kjbert.train", *flags, *shared, f"--process_id={i}"],
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i, flags in enumerate(flags_of_each)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def ends(processes):
    """Each one's exit status and output."""
    outputs = [process.communicate(timeout=PATIENCE)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def wait_until(condition, processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout and process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
