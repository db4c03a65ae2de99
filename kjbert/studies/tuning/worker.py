"""A candidate's process: devices and threads are fixed when JAX loads, so each needs its own."""

import os
import queue
import threading
from multiprocessing.connection import Connection
from typing import Any

from kjbert import cli
from kjbert.runtime.cores import allowed_cpus, restrict_to
from kjbert.runtime.start import start_runtime


def main(argv: list[str]) -> None:
    """Answer the requests on the pipe whose descriptor is given. The first is the job."""
    pipe = Connection(int(argv[0]))
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    job, cpus = requests.get(), allowed_cpus()
    plan = start_runtime(
        job.settings.cores, job.architecture, job.settings.training.train_batch_size
    )
    # It compiles on any core, and picks its own only when the other candidates are idle.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)

    from kjbert.studies.tuning.rig import Rig

    rig = Rig(job, plan)
    pipe.send(None)
    request = requests.get()
    if job.settings.cores.num_cores:
        restrict_to(plan.cores)
    while True:
        method, *arguments = request
        pipe.send(getattr(rig, method)(*arguments))
        request = requests.get()


def _listen(pipe: Connection, requests: "queue.SimpleQueue[Any]") -> None:
    """The pipe closes when `tune` ends, by SIGKILL too, and this process must not outlive it."""
    try:
        while True:
            requests.put(pipe.recv())
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    cli.run(main)
