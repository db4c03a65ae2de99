"""What the suites share: the request, a scratch folder, and the commands of the contestants."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kjbert.config.parse import parse_train
from kjbert.config.settings import JobSettings
from kjbert.errors import InputError
from kjbert.runtime.cores import restrict_to, usable_cores
from kjbert.studies.benchmark import environment
from kjbert.studies.benchmark.process import Program
from kjbert.studies.benchmark.turns import run_alone

PEER_SCRIPTS = Path(__file__).parent / "peers"


@dataclass
class Arena:
    scratch: Path
    job_flags: Sequence[str]
    programs: Sequence[str]
    variants: Sequence[str]
    cache: str
    rows: int | None
    turn_seconds: float
    given_python: str | None
    trials: int | None = None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.programs if name != "kjbert"]

    @functools.cached_property
    def peers_python(self) -> str | None:
        """None where there is no call for the peers' environment."""
        if not self.peers and not self.given_python:
            return None
        return environment.peers_python(self.given_python)

    @functools.cached_property
    def cores(self) -> int:
        """As many as kjbert uses for this job."""
        return self.settings().cores.num_cores or usable_cores()

    def confine(self) -> None:
        """Keep this process to the job's cores, so that all contestants inherit the same ones."""
        if self.cores > usable_cores():
            raise InputError(
                f"--num_cores={self.cores}, but this process may use only {usable_cores()}. "
                "Lower it, or leave it out to use them all."
            )
        restrict_to(self.cores)

    def folder(self, name: str) -> Path:
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def settings(self, *more_flags: str) -> JobSettings:
        return parse_train(self._train_flags("kjbert", more_flags))

    def kjbert(self, name: str, module: str, *arguments: str) -> Program:
        """A module of kjbert, with a cache folder of its own that starts empty."""
        folder = self.folder(name)
        command = [sys.executable, "-m", module, *arguments]
        variables = environment.child_environment(folder / "cache")
        return Program(name, command, folder / "log", environment=variables)

    def train(self, name: str, *more_flags: str) -> Program:
        program = self.kjbert(name, "kjbert.train", *self._train_flags(name, more_flags))
        # A job writes run.flags once it has read the model and the data, and before it compiles.
        folder = self.job_dir(name)
        return replace(program, progress=folder / "history.jsonl", loaded=folder / "run.flags")

    def arithmetic(self, name: str) -> dict[str, str]:
        """The precision and kernels that a finished job used, or the first trial of a sweep."""
        train = json.loads(min(self.job_dir(name).rglob("metrics.json")).read_text())["train"]
        return {key: train[key] for key in ("precision", "kernels")}

    def job_dir(self, name: str) -> Path:
        return self.scratch / name / "job"

    def peer(
        self, name: str, script: str, job: Mapping[str, Any], python: str | None = None
    ) -> Program:
        """A script of `peers/`, which finds its job in a JSON file."""
        folder = self.folder(name)
        progress = folder / "progress.jsonl"
        places = {"name": name, "progress": str(progress), "output": str(self.job_dir(name))}
        (folder / "job.json").write_text(json.dumps({**job, **places, "threads": self.cores}))
        python = python or self.peers_python
        assert python is not None
        command = [python, str(PEER_SCRIPTS / script), str(folder / "job.json")]
        variables = environment.child_environment(folder / "cache", peer=True)
        return Program(name, command, folder / "log", progress, variables)

    def rehearse_imports(self, peer: Program) -> None:
        """Find a missing package early, and leave the peer's modules compiled and cached."""
        run_alone(replace(peer, command=peer.command[:2], endless=False))

    def describe(self) -> dict[str, Any]:
        return environment.describe_machine(self.cores, self.peers_python)

    def _train_flags(self, name: str, more_flags: Sequence[str]) -> list[str]:
        return [*self.job_flags, *more_flags, f"--job-dir={self.job_dir(name)}"]
