"""What the suites share: the request, a scratch folder, and the commands of the contestants."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kjbert.benchmark import environment
from kjbert.benchmark.contestant import Program
from kjbert.benchmark.turns import run_alone
from kjbert.config.parse import parse_train
from kjbert.config.settings import JobSettings, Stages
from kjbert.errors import InputError
from kjbert.runtime.planning.cores import usable_cores
from kjbert.runtime.planning.plan import cores_to_use
from kjbert.studies.worker import Worker

PEER_SCRIPTS = Path(__file__).parent / "peers"


@dataclass
class Workspace:
    """All fields but the first two are the flags of `bench`."""

    scratch: Path
    job_flags: Sequence[str]
    programs: Sequence[str]
    variant: Sequence[str]
    cache: str
    rows: int | None
    trials: int | None
    turn_seconds: float
    peers_python: str | None

    @property
    def peers(self) -> list[str]:
        """The programs that run in the peers' environment."""
        return [name for name in self.programs if name not in ("kjbert", "openvino")]

    @functools.cached_property
    def python_of_peers(self) -> str | None:
        """None where there is no call for the peers' environment."""
        if not self.peers and not self.peers_python:
            return None
        return environment.peers_python(self.peers_python)

    @functools.cached_property
    def cores(self) -> int:
        """As many as kjbert uses for this job."""
        return cores_to_use(self.settings().cores.num_cores, usable_cores())

    def folder(self, name: str) -> Path:
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def settings(self, *more_flags: str) -> JobSettings:
        return parse_train(self._train_flags("kjbert", more_flags))

    def training_job(self, *more_flags: str) -> JobSettings:
        settings = self.settings(*more_flags)
        if settings.stages not in (Stages(), Stages(evaluate=False)):
            raise InputError(
                "The benchmark times jobs that train and validate. Leave out --mode, --do_predict "
                "and --test_dataset_path; --suite=predict times prediction."
            )
        if settings.output.model_export_path:
            raise InputError("The benchmark keeps no model. Leave out --model_export_path.")
        return settings

    def worker(
        self,
        name: str,
        target: str,
        *arguments: object,
        cpus: Sequence[int] = (),
        packages: Path | None = None,
    ) -> Worker:
        """A function of this package that times itself, in a process of its own.

        It can also import from the folder `packages`.
        """
        variables = environment.child_environment(self.folder(name) / "cache")
        variables |= {"PYTHONPATH": str(packages)} if packages else {}
        return Worker(f"{__package__}.{target}", *arguments, environment=variables, cpus=cpus)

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
        """The precision, gradients and kernels that a finished job used, or the first trial of a
        sweep."""
        train = json.loads(min(self.job_dir(name).rglob("metrics.json")).read_text())["train"]
        return {key: train[key] for key in ("precision", "gradients", "kernels")}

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
        python = python or self.python_of_peers
        assert python is not None
        command = [python, str(PEER_SCRIPTS / script), str(folder / "job.json")]
        variables = environment.child_environment(folder / "cache", peer=True)
        return Program(name, command, folder / "log", progress, variables)

    def rehearse_imports(self, peer: Program) -> None:
        """Find a missing package early, and leave the peer's modules compiled and cached."""
        run_alone(replace(peer, command=peer.command[:2], endless=False))

    def _train_flags(self, name: str, more_flags: Sequence[str]) -> list[str]:
        return [*self.job_flags, *more_flags, f"--job-dir={self.job_dir(name)}"]
