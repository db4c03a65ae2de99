"""What launch/numa.sh runs: `train` as one pinned process for each NUMA node."""

import logging
import os
import signal
import sys
from dataclasses import replace

from kjbert import cli
from kjbert.config.parse import parse_train
from kjbert.distributed.rendezvous import free_port
from kjbert.errors import InputError
from kjbert.families import parameter_count
from kjbert.runtime.children import Child
from kjbert.runtime.cores import parse_cpu_list, pin
from kjbert.runtime.machine import Machine, plan_machine, read_machine

log = logging.getLogger("kjbert.jobs.numa")  # __name__ is __main__

_NODES = "KJBERT_NUMA_NODES"
_TRAIN = (sys.executable, "-P", "-m", "kjbert.train")


def main(argv: list[str]) -> None:
    settings = parse_train(argv)
    if settings.hosts.num_processes > 1:
        raise InputError(
            "launch/numa.sh chooses --num_processes itself. Leave the hosts flags out."
        )
    if not settings.stages.train:
        raise InputError("launch/numa.sh is for jobs that train. Use launch/run.sh.")
    from kjbert.weights.source import open_source

    machine = _with_users_nodes(read_machine())
    parameters = parameter_count(open_source(settings.model).architecture)
    plans = plan_machine(machine, settings.cores, parameters, settings.training.train_batch_size)
    if len(plans) < len(machine.nodes):
        log.info(
            "The memory, the batch or the CPU quota is too small for a process on each of %d NUMA "
            "nodes, so there will be %d.",
            *(len(machine.nodes), len(plans)),
        )
    # Linux takes a page from the node that first touches it, so pinning also places the memory.
    if len(plans) == 1:
        pin(plans[0].cpus)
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
    shared = [*argv, f"--coordinator_address={address}", f"--num_processes={len(plans)}"]
    for i, plan in enumerate(plans):
        log.info("Process %d: CPUs %s.", i, ",".join(map(str, plan.cpus)))
        command = [*_TRAIN, *shared, f"--process_id={i}"]
        # In a group of its own, or Ctrl-C would come twice, which means not to save.
        children.append(Child(command, cpus=plan.cpus, when_orphaned=signal.SIGTERM))
        if stopped:
            children[-1].send(stopped[0])
            break
    statuses = [child.wait() for child in children]
    status = next(filter(None, statuses), 0)
    raise SystemExit(status if status >= 0 else 128 - status)


def _with_users_nodes(machine: Machine) -> Machine:
    if not (text := os.environ.get(_NODES)):
        return machine
    known = {cpu.number: cpu for cpu in machine.cpus}
    try:
        nodes = [parse_cpu_list(part) for part in text.split()]
        cpus = [known[n]._replace(socket=0, node=i) for i, node in enumerate(nodes) for n in node]
    except (KeyError, ValueError):
        cpus = []
    if not cpus:
        raise InputError(
            f"{_NODES}={text} must list CPUs that this process may use, with a space between "
            "nodes, as in '0-7 8-15'."
        )
    return replace(machine, cpus=tuple(cpus))


if __name__ == "__main__":
    cli.run(main)
