"""Runs `train` as one pinned rank for each of $KJBERT_NUMA_NODES, for launch/numa.sh."""

import json
import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.distributed.launch import local_launcher
from kjbert.errors import InputError, RunError
from kjbert.jobs.files.directory import JobDirectory
from kjbert.runtime.children import Child
from kjbert.runtime.planning.cores import allowed_cpus, parse_cpu_list, pin
from kjbert.runtime.planning.machine import read_machine

log = logging.getLogger("kjbert.jobs.numa")  # __name__ is __main__

_NODES = "KJBERT_NUMA_NODES"
_TRAIN = (sys.executable, "-P", "-m", "kjbert.train")
# The launcher takes only a few dozen arguments, and may lose the last of the output. So each rank
# reads its command from a file, and writes straight to this process's standard error.
_RANK = """
import json, os, sys
command, environment, groups, stderr = json.load(open(sys.argv[1]))
os.dup2(stderr, 2)
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, groups[int(os.environ["PMI_RANK"])])
os.execve(command[0], command, environment | dict(os.environ))
"""


def main(argv: list[str]) -> None:
    """Start the ranks with the flags `argv`, pass signals on, and exit with their status."""
    groups = _groups_of_cpus()
    settings = parse_train(argv, len(groups))
    if not settings.stages.train:
        raise InputError("launch/numa.sh is for jobs that train. Use launch/run.sh.")
    if len(groups) == 1:
        pin(groups[0])
        os.execv(sys.executable, [*_TRAIN, *argv])
    for rank, cpus in enumerate(groups):
        log.info("Rank %d: CPUs %s.", rank, ",".join(map(str, cpus)))
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump([[*_TRAIN, *argv], dict(os.environ), groups, stderr := os.dup(2)], file)
        file.flush()
        command = [*local_launcher(len(groups)), sys.executable, "-I", "-c", _RANK, file.name]
        # In a group of its own, or Ctrl-C would come twice, which means not to save.
        needed = {name: text for name, text in os.environ.items() if name.startswith("LD_")}
        launcher = Child(
            command, environment=needed, pass_fds=[stderr], when_orphaned=signal.SIGTERM
        )
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                passed = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
                signal.signal(number, lambda *_, n=passed: os.kill(launcher.pid, n))  # type: ignore[misc]
        if status := launcher.wait():
            raise SystemExit(status if status > 0 else 128 - status)
    # This launcher also returns 0 after a rank was killed.
    if not ((record := JobDirectory(settings.output.job_dir).record()) and record.finished):
        raise RunError("A rank has died. Run the same command again to go on.")


def _groups_of_cpus() -> list[list[int]]:
    allowed, text = allowed_cpus(), os.environ.get(_NODES, "").strip()
    if text == "all":
        return [sorted(cpu.number for cpu in node) for node in read_machine().nodes]
    with suppress(ValueError):
        groups = [parse_cpu_list(part) for part in text.split()] or [allowed]
        if all(group and set(group) <= set(allowed) for group in groups):
            return groups
    raise InputError(
        f"{_NODES}={text} must be all, or list CPUs that this process may use, with a space "
        "between nodes, as in '0-7 8-15'."
    )


if __name__ == "__main__":
    cli.run(main)
