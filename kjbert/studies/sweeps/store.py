"""The sweep's directory: which trials have finished or failed, and who is at work on which.

sweep.json                    the format's version, and the defaults that the sweep began with
trials/NAME/                  the trial's job directory, and its log.txt
state/NAME.finished.json      or NAME.failed.json, or in a search NAME.pruned.json
state/NAME/                   the claim of the process that runs it
state/search/NUMBER.json      a search's proposals, beside the claim of the process that adds one
"""

import json
import os
import re
import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from kjbert import formats
from kjbert.config.defaults import FIRST_DEFAULTS, current_defaults
from kjbert.errors import InputError
from kjbert.jobs.files import directory as jobs
from kjbert.jobs.files.directory import JobDirectory, plain_scores
from kjbert.storage.folder import LOCK_PREFIX, Folder
from kjbert.storage.lock import HEARTBEAT_SECONDS, JobLock, identity, is_alive
from kjbert.studies.sweeps.design import MARKER, OUTPUTS
from kjbert.studies.sweeps.trials import Trial

Record = dict[str, Any]

_SEARCH = "state/search"


class Store:
    """Reads and writes a sweep's directory. `finished`, `failed` and `pruned` go by trial name."""

    def __init__(self, path: str, prunes: bool = False) -> None:
        """Refuse a directory that is not a sweep's. Nothing is written yet.

        Unless the sweep `prunes`, a trial that a search stopped early is still to be run.
        """
        self.folder = Folder(path)
        self.defaults, self.auto_keeps_best = current_defaults(), False
        self.finished: dict[str, Record] = {}
        self.failed: dict[str, Record] = {}
        self.pruned: dict[str, Record] = {}
        self._kinds = {"finished": self.finished, "failed": self.failed}
        self._kinds |= {"pruned": self.pruned} if prunes else {}
        self._claims_seen: dict[str, tuple[list[bytes], float]] = {}
        if os.path.isfile(path):
            raise InputError(f"--job-dir={path} is a file. Name a folder.")
        # Listed first: another process that is just starting writes the marker before all else.
        taken = set(self.folder.list()) & {*OUTPUTS, *jobs.OUTPUTS}
        if not self.folder.exists(MARKER):
            if taken:
                raise InputError(
                    f"{self.folder.path} holds {min(taken)}, and is not a sweep's directory. "
                    "Choose another --job-dir."
                )
            return
        marker = self._read(MARKER)
        if marker is None or not isinstance(stored := marker.get("defaults", {}), dict):
            raise InputError(
                f"{self.folder.url(MARKER)} is damaged, or is not kjbert's. Choose another "
                "--job-dir."
            )
        self.defaults |= FIRST_DEFAULTS | stored
        self.auto_keeps_best = bool(marker.get("auto_keeps_best", True))

    def create(self) -> None:
        """Mark the directory as a sweep's, and store the defaults that the sweep begins with."""
        self.folder.check_writable()
        if not self.folder.exists(MARKER):
            self._write(MARKER, {"defaults": self.defaults, "auto_keeps_best": False})

    def job(self, trial: Trial) -> JobDirectory:
        """Return the job directory of `trial`."""
        return JobDirectory(self.folder.url(f"trials/{trial.name}"))

    def refresh(self, trials: Sequence[Trial]) -> None:
        """Read what other processes have recorded. A damaged record counts as missing."""
        files = set(self.folder.list("state"))
        for name in (trial.name for trial in trials if not self.is_settled(trial)):
            self.failed.pop(name, None)
            for kind, records in self._kinds.items():
                file = f"{name}.{kind}.json"
                if file in files and (record := self._read(f"state/{file}")):
                    records[name] = record
                    break

    def is_settled(self, trial: Trial) -> bool:
        """Return whether `trial` has finished or was pruned, so that no rerun tries it again."""
        return trial.name in self.finished or trial.name in self.pruned

    def has_ended(self, trial: Trial) -> bool:
        """Return whether `trial` has finished, was pruned or has failed."""
        return self.is_settled(trial) or trial.name in self.failed

    def proposals(self, known: Container[int]) -> Iterator[tuple[int, Record | None]]:
        """Yield a search's numbered proposals, except the `known`. A damaged one is None."""
        names = (re.fullmatch(r"([1-9][0-9]*)\.json", name) for name in self.folder.list(_SEARCH))
        for number in sorted(int(name[1]) for name in names if name and int(name[1]) not in known):
            match record := self._read(f"{_SEARCH}/{number}.json"):
                case {"trial": str(), "values": dict(), "seconds": float() | int()}:
                    yield number, record
                case _:
                    yield number, None

    def propose(self, number: int, proposal: Record) -> None:
        """Store a search's proposal under `number`."""
        self._write(f"{_SEARCH}/{number}.json", proposal)

    def claim(self, name: str) -> JobLock | None:
        """Acquire the lock of a trial by name, or of "search". None if a live process holds it."""
        place = Folder(self.folder.url(f"state/{name}"))
        if self._seems_held(place):
            return None
        try:
            return JobLock(place).__enter__()
        except InputError:
            place.check_writable()  # if that passes, another process was quicker
            return None

    def _seems_held(self, place: Folder) -> bool:
        """Check the lock without waiting for another host's heartbeat, as `JobLock` would."""
        try:
            names = [name for name in place.list() if name.startswith(LOCK_PREFIX)]
            claims = [place.read_bytes(name) for name in names]
            alive = [is_alive(json.loads(claim)) for claim in claims]
        except (OSError, ValueError, AttributeError):
            return False
        if all(answer is False for answer in alive):
            return False
        before, since = self._claims_seen.get(place.path, ([], 0.0))
        if claims != before:
            since = time.monotonic()
            self._claims_seen[place.path] = (claims, since)
        return time.monotonic() - since < 3 * HEARTBEAT_SECONDS

    def collect(self, trial: Trial) -> bool:
        """Record the trial's results if its job finished on the checked data. Return if it did."""
        folder = self.job(trial)
        job = folder.record()
        if not (job and job.finished and folder.exists("metrics.json")):
            return False
        if any(job.content[name] != value for name, value in trial.inputs.content.items()):
            return False
        metrics = folder.metrics()
        record = {
            "scores": {
                f"{split}_{name}".removeprefix("eval_"): value
                for split, scores in metrics.items()
                if split.startswith("eval")
                for name, value in plain_scores(scores).items()
            },
            "halves": metrics.get("halves"),
            "majority": metrics["majority"],
            "train_loss": metrics["train"]["loss"],
            "steps": metrics["train"]["steps"],
            "train_seconds": metrics["train"]["seconds"],
            "tokens_per_second": metrics["train"]["tokens_per_second"],
            "seconds": metrics["time"]["total"],
            "cores": metrics["cores"]["cores"],
            "devices": metrics["cores"]["devices"],
            "host": identity()["host"],
        }
        folder.remove("checkpoints")
        self._write(f"state/{trial.name}.finished.json", record)
        self.finished[trial.name] = record
        self.forget_failure(trial)
        return True

    def record_pruning(self, trial: Trial, record: Record) -> None:
        """Record a pruned trial whose process has ended, and delete its models and checkpoints."""
        self._write(f"state/{trial.name}.pruned.json", record)
        self.pruned[trial.name] = record
        for name in ("checkpoints", "model", "export"):
            self.job(trial).remove(name)

    def record_failure(self, trial: Trial, error: str) -> None:
        """Record that `trial` failed with the message `error`."""
        # The attempt's name tells a new failure from the one that a rerun is there to retry.
        self.failed[trial.name] = {"error": error, "attempt": os.urandom(8).hex()}
        self._write(f"state/{trial.name}.failed.json", self.failed[trial.name])

    def forget_failure(self, trial: Trial) -> None:
        """Remove the record of the trial's failure, if it has one."""
        self.failed.pop(trial.name, None)
        self.folder.remove(f"state/{trial.name}.failed.json")

    def _write(self, name: str, record: Record) -> None:
        stored = {"format_version": formats.SWEEP.version, **record}
        self.folder.write_text(name, json.dumps(stored, indent=2) + "\n")

    def _read(self, name: str) -> Record | None:
        try:
            record = json.loads(self.folder.read_bytes(name))
            formats.SWEEP.check(record.pop("format_version"), self.folder.url(name))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return record
