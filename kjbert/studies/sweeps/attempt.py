"""Starts a trial as a `kjbert.train` process, on cores of its own."""

import fcntl
import hashlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO

from kjbert.config.render import flag_values
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.cached import SHARING
from kjbert.errors import RunError
from kjbert.runtime.children import Child
from kjbert.runtime.planning.cores import allowed_cpus, best_cpus
from kjbert.scratch import cache_dir
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.studies.sweeps.trials import Trial

_LOG = "log.txt"


class CorePool:
    """Hands out CPUs. File locks keep two processes of one sweep from taking the same CPU."""

    def __init__(self, sweep: str) -> None:
        cpus = allowed_cpus()
        self._cpus = best_cpus(cpus, len(cpus))
        self._reserved: set[int] = set()  # by this process, in case the file system has no locks
        place = f"{socket.gethostname()} {paths.absolute(sweep)}"
        self._prefix = cache_dir("cores") / hashlib.sha256(os.fsencode(place)).hexdigest()[:16]

    def take(self, count: int, cleanup: ExitStack) -> list[int] | None:
        """Reserve `count` CPUs until `cleanup` closes. Return None if too few are free."""
        taken = []
        with ExitStack() as files:
            for cpu in self._cpus:
                file = files.enter_context(open(f"{self._prefix}-{cpu}", "wb"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    file.close()
                    continue
                except OSError:  # a file system without locks
                    pass
                if cpu not in self._reserved:
                    taken.append(cpu)
                if len(taken) == count:
                    self._reserved.update(taken)
                    cleanup.callback(self._reserved.difference_update, taken)
                    cleanup.enter_context(files.pop_all())
                    return sorted(taken)
        return None


def start_trial(trial: Trial, folder: Folder, cpus: list[int], cleanup: ExitStack) -> Child:
    """Start training `trial` in `folder` on `cpus`. Closing `cleanup` kills the process."""
    job = replace(
        trial.job,
        cores=replace(trial.job.cores, num_cores=len(cpus)),
        output=replace(trial.job.output, job_dir=folder.path),
    )
    flags = [f"{TRAIN_FLAGS[name].option}={text}" for name, text in flag_values(job).items()]
    # With --overwrite an unfinished run still resumes, but one whose data changed starts anew.
    command = [sys.executable, "-m", "kjbert.train", *flags, "--overwrite"]
    folder.check_writable()
    try:
        log = cleanup.enter_context(_open_log(folder))
        log.write(f"Trial {trial}, on CPUs {','.join(map(str, cpus))}.\n".encode(errors="replace"))
        log.flush()
        environment = os.environ | {SHARING: "1"}  # Trials share their tokenized data.
        # It stays in the sweep's process group, so that Ctrl-Z holds the trials too.
        child = Child(command, log, environment=environment, cpus=cpus, own_group=False)
        return cleanup.enter_context(child)
    except OSError as error:
        raise RunError(f"The trial in {folder.path} could not be started: {error}") from None


@contextmanager
def _open_log(folder: Folder) -> Iterator[IO[bytes]]:
    """Open the trial's log for appending. A log in a bucket gets its new lines only at the end."""
    remote = folder.is_remote
    with tempfile.TemporaryFile("a+b") if remote else open(folder.url(_LOG), "a+b") as log:
        try:
            yield log
        finally:
            if remote:
                earlier = folder.read_bytes(_LOG) if folder.exists(_LOG) else b""
                log.seek(0)
                folder.write_bytes(_LOG, earlier + log.read())
