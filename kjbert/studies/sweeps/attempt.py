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

from kjbert.cache import cache_dir
from kjbert.config.render import flag_values
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.cached import SHARING
from kjbert.errors import RunError
from kjbert.runtime.children import Child
from kjbert.runtime.planning.cores import allowed_cpus, best_cpus
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from kjbert.studies.sweeps.trials import Trial

_LOG = "log.txt"


class CorePool:
    """Hands out CPUs. File locks keep two processes of one sweep from taking the same CPU."""

    def __init__(self, sweep: str) -> None:
        cpus = allowed_cpus()
        self._cpus = best_cpus(cpus, len(cpus))
        self._mine: set[int] = set()
        place = f"{socket.gethostname()} {paths.absolute(sweep)}"
        self._prefix = cache_dir("cores") / hashlib.sha256(os.fsencode(place)).hexdigest()[:16]

    def take(self, count: int, holder: ExitStack) -> list[int] | None:
        """Reserve `count` CPUs until `holder` closes. Return None if too few are free."""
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
                if cpu not in self._mine:
                    taken.append(cpu)
                if len(taken) == count:
                    self._mine.update(taken)
                    holder.callback(self._mine.difference_update, taken)
                    holder.enter_context(files.pop_all())
                    return sorted(taken)
        return None


def start_trial(trial: Trial, folder: Folder, cpus: list[int], holder: ExitStack) -> Child:
    """Start training `trial` in `folder` on `cpus`. The process is killed when `holder` closes."""
    job = replace(
        trial.job,
        cores=replace(trial.job.cores, num_cores=len(cpus)),
        output=replace(trial.job.output, job_dir=folder.path),
    )
    flags = [f"{TRAIN_FLAGS[name].option}={text}" for name, text in flag_values(job).items()]
    # An unfinished run resumes under --overwrite; one on data that changed is replaced.
    command = [sys.executable, "-m", "kjbert.train", *flags, "--overwrite"]
    folder.check_writable()
    try:
        log = holder.enter_context(_open_log(folder))
        log.write(f"Trial {trial}, on CPUs {','.join(map(str, cpus))}.\n".encode(errors="replace"))
        log.flush()
        # It stays in the sweep's process group, so that Ctrl-Z holds the trials too.
        return holder.enter_context(
            Child(command, log, environment=os.environ | {SHARING: "1"}, cpus=cpus, own_group=False)
        )
    except OSError as error:
        raise RunError(f"The trial in {folder.path} could not be started: {error}") from None


@contextmanager
def _open_log(folder: Folder) -> Iterator[IO[bytes]]:
    """A bucket's file cannot be appended to, so it gets its new lines at the end."""
    with (
        tempfile.TemporaryFile("a+b") if folder.is_remote else open(folder.url(_LOG), "a+b") as log
    ):
        try:
            yield log
        finally:
            if folder.is_remote:
                earlier = folder.read_bytes(_LOG) if folder.exists(_LOG) else b""
                log.seek(0)
                folder.write_bytes(_LOG, earlier + log.read())
