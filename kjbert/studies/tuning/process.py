"""Starts a candidate's process, asks it things, and ends it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import kjbert
from kjbert.errors import InputError, RunError
from kjbert.studies.tuning.candidates import Candidate
from kjbert.studies.tuning.messages import Job


class OutOfTime(Exception):
    """An answer did not come before the deadline."""


class CandidateProcess:
    """Idle but between a request and its answer. It answers once unasked, when it is ready."""

    def __init__(self, candidate: Candidate, job: Job) -> None:
        self.candidate = candidate
        self.started = time.monotonic()
        self.pipe, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # This very kjbert, wherever it was imported from.
        path = [str(Path(kjbert.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kjbert.studies.tuning.worker", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for `tune` alone, which then ends this
            )
        self._send(replace(job, settings=replace(job.settings, cores=candidate.flags)))

    def ask(self, deadline: float, *request: object) -> Any:
        """Call a method of `Rig`, given by its name and arguments."""
        self._send(request)
        return self.answer(deadline)

    def answer(self, deadline: float) -> Any:
        try:
            if not self.pipe.poll(max(0.0, deadline - time.monotonic())):
                raise OutOfTime
            return self.pipe.recv()
        except (EOFError, OSError):
            raise self._failure() from None

    def close(self) -> None:
        if self._process.returncode is None:
            # The group also holds whatever it started, such as a checkpoint's converter.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.pipe.close()
        self._log.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # it has died, and `answer` says why
            self.pipe.send(message)

    def _failure(self) -> InputError | RunError:
        status = self._process.wait()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").strip()
        if status == 2 and "error: " in output:
            return InputError(output.partition("error: ")[2])
        if status == -signal.SIGKILL:
            return RunError("Its process was killed, perhaps for lack of memory.")
        last = output.rpartition("\n")[2]
        return RunError(f"Its process ended with status {status}. {last}".strip())
