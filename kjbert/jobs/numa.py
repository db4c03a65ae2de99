"""Runs `train` as one pinned process for each of $KJBERT_NUMA_NODES, for launch/numa.sh."""

import logging
import os
import signal
import sys
from contextlib import suppress

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.distributed.rendezvous import free_port
from kjbert.errors import InputError
from kjbert.runtime.children import Child
from kjbert.runtime.planning.cores import allowed_cpus, parse_cpu_list, pin
from kjbert.runtime.planning.machine import read_machine

log = logging.getLogger("kjbert.jobs.numa")  # __name__ is __main__

_NODES = "KJBERT_NUMA_NODES"
_TRAIN = (sys.executable, "-P", "-m", "kjbert.train")


def main(argv: list[str]) -> None:
    """Start the processes with the flags `argv`, pass signals on, and exit with their status."""
    settings = parse_train(argv)
    if settings.hosts.num_processes > 1:
        raise InputError(
            "launch/numa.sh chooses --num_processes itself. Leave the hosts flags out."
        )
    if not settings.stages.train:
        raise InputError("launch/numa.sh is for jobs that train. Use launch/run.sh.")
    # Linux takes a page from the node that first touches it, so pinning also places the memory.
    if len(groups := _groups_of_cpus()) == 1:
        pin(groups[0])
        os.execv(sys.executable, [*_TRAIN, *argv])

    children: list[Child] = []
    stopped: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        stopped.append(number)
        for child in children:
            child.send(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    shared = [*argv, f"--coordinator_address={address}", f"--num_processes={len(groups)}"]
    for i, cpus in enumerate(groups):
        log.info("Process %d: CPUs %s.", i, ",".join(map(str, cpus)))
        command = [*_TRAIN, *shared, f"--process_id={i}"]
        # In a group of its own, or Ctrl-C would come twice, which means not to save.
        children.append(Child(command, cpus=cpus, when_orphaned=signal.SIGTERM))
        if stopped:
            children[-1].send(stopped[0])
            break
    statuses = [child.wait() for child in children]
    status = next(filter(None, statuses), 0)
    raise SystemExit(status if status >= 0 else 128 - status)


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
