"""Starts the ranks of one command with the real mpiexec, on loopback."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kjbert.distributed.launch import local_launcher

PATIENCE = 900
GFORKER = local_launcher(1)[:1]  # It opens no port.
HYDRA = [str(Path(GFORKER[0]).with_name("mpiexec")), "-launcher", "fork", "-localhost", "127.0.0.1"]


@contextmanager
def started(module, *flags_of_each, launcher=HYDRA, **variables):
    """Run `python -m module` as one rank for each list of flags."""
    from tests.commands import environment  # The ranks of some tests import this file too.

    words = []
    for flags in flags_of_each:
        words += [":", "-n", "1", sys.executable, "-m", module, *map(str, flags)]
    job = psutil.Popen(
        [*launcher, *words[1:]],
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield job
    finally:
        if job.poll() is None:
            for process in [*job.children(recursive=True), job]:
                with suppress(psutil.Error):
                    process.kill()
        job.wait()
        job.stdout.close()


def output_of(job, status=0):
    """Wait for the launcher, check its exit status, and return all that the ranks wrote."""
    output = job.communicate(timeout=PATIENCE)[0]
    assert job.returncode == status if status is not None else job.returncode, output
    return output


def run(module, *flags_of_each, status=0, **options):
    with started(module, *flags_of_each, **options) as job:
        return output_of(job, status)


def ranks_of(job):
    """Return the ranks' processes, in order."""
    pythons = (each for each in job.children(recursive=True) if "-m" in each.cmdline()[:3])
    return sorted(pythons, key=lambda each: each.environ()["PMI_RANK"])


def wait_until(condition, job):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert job.poll() is None, job.stdout and job.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
