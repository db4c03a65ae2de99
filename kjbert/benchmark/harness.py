"""Runs a suite: checks its flags, starts and ends its processes, and stores its figures."""

import functools
import json
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kjbert import formats, scratch
from kjbert.benchmark import environment, turns
from kjbert.benchmark.suites import PEER_SCRIPTS, SUITES
from kjbert.benchmark.turns import Contestant, Measurement
from kjbert.config.parse import parse_train
from kjbert.config.settings import JobSettings, Stages
from kjbert.errors import InputError, RunError
from kjbert.flag import flag_field
from kjbert.runtime.planning.cores import restrict_to, usable_cores
from kjbert.runtime.planning.plan import cores_to_use
from kjbert.runtime.signals import Stop
from kjbert.storage import paths
from kjbert.studies.worker import Worker

logger = logging.getLogger(__name__)

PEERS_FOLDER = Path(__file__).parent / "peers"


def run_benchmark(job_flags: Sequence[str], **flags: Any) -> dict[str, Any]:
    """Run a suite on the job of `job_flags`, and write and return its figures. See `Harness`."""
    suite, started = flags["suite"], time.localtime()
    flags["programs"], flags["variant"] = _programs_and_variants(suite, flags)
    default_path = time.strftime(f"runs/benchmarks/{suite}-%Y%m%d-%H%M%S.json")
    path = _writable(flags["output"] or default_path)
    with Stop("raise"), scratch.temporary_folder(None, "bench") as folder, ExitStack() as stack:
        harness = Harness(stack, folder, list(job_flags), **flags)
        restrict_to(harness.cores)  # All contestants inherit the same CPUs.
        figures = pkgutil.resolve_name(f"{__package__}.suites.{SUITES[suite].function}")(harness)
    result = {
        "format_version": formats.BENCHMARK.version,
        "suite": suite,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z", started),
        "flags": list(job_flags),
        "cache": harness.cache,
        "turn_seconds": harness.turn_seconds,
        **figures,
        **environment.describe_machine(harness.cores, harness.python_of_peers),
    }
    text = json.dumps(result, indent=2) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise RunError(f"{path} cannot be written ({error}). The figures:\n{text}") from None
    logger.info("Wrote %s.", path)
    return result


@dataclass
class Harness:
    """Holds the flags of `kjbert bench`, and describes and runs contestants for a suite."""

    stack: ExitStack  # closed when the suite ends
    scratch: Path
    job_flags: list[str]  # the flags of `train` that describe the job
    # fmt: off
    suite: str = flag_field("benchmark", "choice", "train",
        f"What to time: {'; '.join(s.description for s in SUITES.values())}.", choices=(*SUITES,))
    programs: Sequence[str] | None = flag_field("benchmark", "list", None, "The contestants.",
        choices=("kjbert", *dict.fromkeys(peer for s in SUITES.values() for peer in s.peers)),
        default_text="all that the suite has; only kjbert beside a variant")
    variant: Sequence[str] = flag_field("benchmark", "string", (),
        "Also run kjbert with these further flags, as in --variant='--num_devices=1'.",
        repeatable=True)
    cache: str = flag_field("benchmark", "choice", "cold",
        "With cold, kjbert starts with an empty cache folder. With warm, each of its jobs first "
        "runs once untimed, which leaves downloads and converted checkpoints there.",
        choices=("cold", "warm"))
    rows: int | None = flag_field("benchmark", "integer", None,
        "Rows in the smaller file of the suites read and predict, or in all for serve, embed and "
        "onnxruntime.", minimum=10, default_text="100,000 to read or serve; 8,000 to embed; the "
        "task's test set to predict; its validation set for onnxruntime")
    trials: int | None = flag_field("benchmark", "integer", None,
        "Learning rates in the suite sweep.", minimum=1, default_text="8")
    turn_seconds: float = flag_field("benchmark", "float", 1.0,
        "The length of a usual turn.", minimum=0.01, maximum=5)
    peers_python: str | None = flag_field("benchmark", "path", None,
        "The Python of an environment that has the peers.",
        default_text="one is installed in the cache folder")
    output: str | None = flag_field("benchmark", "path", None,
        "The JSON file for the figures.", default_text="runs/benchmarks/SUITE-TIME.json")
    # fmt: on

    @property
    def peers(self) -> list[str]:
        """The chosen programs that run in the peers' Python environment."""
        return [name for name in self.programs or () if name in PEER_SCRIPTS]

    @functools.cached_property
    def python_of_peers(self) -> str | None:
        """The peers' interpreter, which is installed if need be. None if no peer is wanted."""
        wanted = self.peers or self.peers_python
        return environment.peers_python(self.peers_python) if wanted else None

    @functools.cached_property
    def cores(self) -> int:
        """The number of cores that kjbert uses for the job, and that every contestant gets."""
        return cores_to_use(self.settings().cores.num_cores, usable_cores())

    def folder(self, name: str) -> Path:
        """Create the scratch folder `name`, and return it."""
        (self.scratch / name).mkdir(exist_ok=True)
        return self.scratch / name

    def job_dir(self, name: str) -> Path:
        """Return the job directory of the contestant `name`."""
        return self.scratch / name / "job"

    def settings(self, *flags: str) -> JobSettings:
        """Return the job's settings, with `flags` added."""
        return parse_train([*self.job_flags, *flags, f"--job-dir={self.job_dir('kjbert')}"])

    def training_job(self, *flags: str) -> JobSettings:
        """Return `settings`, and refuse a job that does more or less than train and validate."""
        settings = self.settings(*flags)
        if settings.stages not in (Stages(), Stages(evaluate=False)):
            raise InputError(
                "The benchmark times jobs that train and validate. Leave out --mode, --do_predict "
                "and --test_dataset_path; --suite=predict times prediction."
            )
        if settings.output.model_export_path:
            raise InputError("The benchmark keeps no model. Leave out --model_export_path.")
        return settings

    def module(self, name: str, module: str, *arguments: str) -> Contestant:
        """Describe a run of `python -m module`, with a cache folder of its own."""
        folder, command = self.folder(name), [sys.executable, "-m", module, *arguments]
        return Contestant(name, command, folder / "log", None, environment.variables(folder))

    def job(self, name: str, *flags: str, command: str = "train") -> Contestant:
        """Describe a run of `kjbert train`, or of another `command`, on the job plus `flags`."""
        folder = self.job_dir(name)
        run = self.module(name, f"kjbert.{command}", *self.job_flags, *flags, f"--job-dir={folder}")
        if command != "train":
            return run
        # A job writes run.flags once it has read the model and the data, and before it compiles.
        return replace(run, progress=folder / "history.jsonl", loaded=folder / "run.flags")

    def peer(
        self, name: str, job: Mapping[str, Any], script: str = "", python: str | None = None
    ) -> Contestant:
        """Describe a run of the peer `name`, or of another `script`, that reads `job` as JSON."""
        folder, python = self.folder(name), python or self.python_of_peers
        assert python is not None
        progress, file = folder / "progress.jsonl", folder / "job.json"
        places = {"name": name, "progress": str(progress), "output": str(self.job_dir(name))}
        file.write_text(json.dumps({**job, **places, "threads": self.cores}))
        command = [python, str(PEERS_FOLDER / (script or PEER_SCRIPTS[name])), str(file)]
        variables = environment.variables(folder, peer=True)
        return Contestant(name, command, folder / "log", progress, variables)

    def worker(self, name: str, target: str, *arguments: object, **options: Any) -> Worker:
        """Start a `Worker` for `target`, "module:name" in `suites/`, that ends with the suite."""
        variables = environment.variables(self.folder(name)) | options.pop("environment", {})
        target = f"{__package__}.suites.{target}"
        worker = _NamedWorker(target, *arguments, environment=variables, **options)
        worker.name = name
        return self.stack.enter_context(worker)

    def trained_model(self, export_formats: str, *flags: str) -> Path:
        """Train the job without timing it, and return its job directory."""
        logger.info("Training the model, untimed, in a scratch folder and not in --job-dir.")
        turns.run_alone(self.job("model", f"--export_formats={export_formats}", *flags))
        return self.job_dir("model")

    def arithmetic(self, name: str) -> dict[str, str]:
        """Return the precision, gradients and kernels of a finished job, or of a sweep's first."""
        train = json.loads(min(self.job_dir(name).rglob("metrics.json")).read_text())["train"]
        return {key: train[key] for key in ("precision", "gradients", "kernels")}

    def take_turns(self, contestants: Sequence[Contestant]) -> dict[str, Measurement]:
        """Run the contestants in turns to their ends, and return the measurements by name."""
        logger.info("Taking turns: %s.", ", ".join(each.name for each in contestants))
        return turns.take_turns(contestants, self.turn_seconds)


class Timed(NamedTuple):
    """The wall-clock time, the CPU time and the result of one call."""

    seconds: float
    cpu_seconds: float
    result: Any


def timed(function: Callable[..., Any], *arguments: Any) -> Timed:
    """Call `function` in this process, and time it."""
    start, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return Timed(time.perf_counter() - start, time.process_time() - cpu, result)


class _NamedWorker(Worker):
    name = ""  # for the message if it fails

    def failure(self) -> InputError | RunError:
        return turns.failure(self, self.name)


def _programs_and_variants(name: str, flags: dict[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
    """Check the flags against the suite `name`, and fill in --programs and --variant."""
    suite, programs, variants = SUITES[name], flags["programs"], flags["variant"]
    known = ("kjbert", *suite.peers)
    for flag in ("variant", "cache", "rows", "trials"):
        if flags[flag] not in (None, (), "cold") and flag not in suite.flags:
            raise InputError(f"--{flag} has no effect with --suite={name}. Leave it out.")
    if programs is None:
        if variants:
            return ("kjbert",), variants
        return () if suite.variants else known, suite.variants
    if unknown := [program for program in programs if program not in known]:
        raise InputError(
            f"--programs={unknown[0]} has no part in --suite={name}. "
            f"Choose among {', '.join(known)}."
        )
    if "variant" not in suite.flags and "kjbert" not in programs:
        raise InputError(f"--suite={name} always runs kjbert. Add it to --programs.")
    if not programs and not variants:
        raise InputError("There is nothing to time. Give --programs or --variant.")
    return programs, variants


def _writable(output: str) -> Path:
    """A run can take an hour, so a file that cannot be written is refused before it starts."""
    path = Path(output)
    existing = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    right_kind = not existing.is_dir() if existing is path else existing.is_dir()
    if paths.is_remote(output) or not right_kind or not os.access(existing, os.W_OK):
        raise InputError(f"--output={output} cannot be written. Name a file on a local disk.")
    return path
