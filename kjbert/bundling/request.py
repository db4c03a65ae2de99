"""Parses the flags of `bundle`: its own, and those of the job or sweep that it packs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kjbert.config import foreign
from kjbert.config.reader import FlagReader, Given
from kjbert.config.resolve import build_settings, drop_overridden
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import Flag
from kjbert.studies.sweeps import request as sweep
from kjbert.studies.sweeps.design import expand

_SUMMARY = (
    "Build one folder that installs and trains on a Linux server with no network: kjbert, its "
    "dependencies, and the models and data that the flags of train or sweep name, as in "
    "--platform=aarch64 --flagfile=rte.flags --output=rte-bundle."
)
# fmt: off
FLAGS = tuple(replace(flag, topic="bundle") for flag in (
    Flag("output", "path", "The folder to make.", required=True),
    Flag("platform", "choice", "The server's processor, as `uname -m` prints it there.",
         choices=("aarch64", "x86_64"), required=True),
    Flag("python_version", "string", "The server's Python, such as 3.12.",
         default_text="that of python_archive, else 3.11"),
    Flag("python_archive", "path",
         "A standalone Python for the server, as a .tar.gz, to use in place of its own."),
    Flag("glibc_version", "string",
         "The server's glibc, as `ldd --version` prints it there. No wheel will need a newer one.",
         default="2.28"),
    Flag("extras", "list", "Optional packages to pack, or none.", default=(),
         choices=("tensorflow", "onnx", "gcs"), default_text="those that the flags need"),
))
# fmt: on


@dataclass(frozen=True)
class Workload:
    """Describes the job or sweep that is to run on the server. Its flags may be incomplete."""

    flags: dict[str, Given]  # of train, and of sweep apart from --sweep itself
    axes: dict[str, list[Given]]  # the values of each swept flag
    jobs: list[JobSettings]  # one job for each combination of swept values, with one seed
    command: str  # "train" or "sweep"


@dataclass(frozen=True)
class BundleRequest:
    """Holds the checked flags of `kjbert bundle`."""

    output: Path
    machine: str
    python: tuple[int, int] | None
    python_archive: str | None
    glibc: int  # the N of 2.N
    extras: tuple[str, ...]
    workload: Workload


def parse_request(argv: Sequence[str]) -> BundleRequest:
    """Parse and check the command line of `kjbert bundle`."""
    foreign_flags = [entry.flag for entry in foreign.FOREIGN_FLAGS.values()]
    all_flags = [*FLAGS, *TRAIN_FLAGS.values(), *sweep.FLAGS, *foreign_flags]
    answer_help(argv, "bundle", _SUMMARY, all_flags)
    reader = FlagReader(all_flags)
    reader.read_words(argv)
    last = {name: items[-1] for name, items in reader.result().items()}
    values = {f.name: last[f.name].value if f.name in last else f.default for f in FLAGS}
    for flag in FLAGS:
        if flag.required and values[flag.name] is None:
            raise InputError(f"{flag.option} is required. {flag.help}")
    if "://" in values["output"]:
        raise InputError(f"{last['output']} must be a folder on this machine.")
    version = values["python_version"]
    python = (3, _minor_version("python_version", version, 3, minimum=11)) if version else None
    glibc = _minor_version("glibc_version", values["glibc_version"], 2, minimum=17)

    given = drop_overridden({name: last[name] for name in last if name in TRAIN_FLAGS})
    if any(flag.name in last for flag in sweep.FLAGS):
        workload = _parse_sweep(argv, last, given)
    else:
        foreign.check_foreign({f.name: last[f.name] for f in foreign_flags if f.name in last})
        workload = Workload(given, {}, [build_settings(given)], "train")
    output, archive, extras = Path(values["output"]), values["python_archive"], values["extras"]
    return BundleRequest(output, values["platform"], python, archive, glibc, extras, workload)


def _minor_version(name: str, text: str, major: int, minimum: int) -> int:
    version = re.fullmatch(rf"{major}\.(\d\d?)(\.\d+)?", text.strip())
    if not version or int(version[1]) < minimum:
        remedy = " For a server with an older one, see --python_archive." if major == 3 else ""
        raise InputError(f"--{name}={text} must be a version from {major}.{minimum} up.{remedy}")
    return int(version[1])


def _parse_sweep(argv: Sequence[str], last: dict[str, Given], flags: dict[str, Given]) -> Workload:
    """Parse the flags as `sweep` does, so that both commands agree on which flags win."""
    bundle_flags = {flag.name for flag in FLAGS}
    for name in bundle_flags & last.keys():
        if last[name].where:
            raise InputError(f"{last[name]}: with a sweep, give this flag on the command line.")
    words, remaining = [] if "job_dir" in last else ["--job-dir=unused"], iter(argv)
    for word in remaining:
        name, sign, _ = word.lstrip("-").partition("=")
        if not (word.startswith("-") and name.replace("-", "_") in bundle_flags):
            words.append(word)
        elif not sign:
            next(remaining)  # its value
    request = sweep.parse_request(words)
    jobs = [setting.jobs[0] for group in expand(request) for setting in group.settings]

    flags |= {f.name: last[f.name] for f in sweep.FLAGS if f.name in last and f.name != "sweep"}
    # The seeds may come from --seed, --num_seeds or --sweep=seed. Only one way is kept.
    axes, seeds = dict(request.axes), [item.value for item in request.seeds]
    if "num_seeds" in flags and seeds == _consecutive_seeds(flags):
        return Workload(flags, axes, jobs, "sweep")
    flags.pop("num_seeds", None)
    if seeds != _consecutive_seeds(flags) or not axes:
        axes["seed"] = request.seeds
    return Workload(flags, axes, jobs, "sweep")


def _consecutive_seeds(flags: Mapping[str, Given]) -> list[int]:
    first = flags["seed"].value if "seed" in flags else TRAIN_FLAGS["seed"].default
    return list(range(first, first + (flags["num_seeds"].value if "num_seeds" in flags else 1)))
