"""Parses the flags of `bundle` and of the job or sweep that it packs, and writes bundle.flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath

from kjbert.bundling.target import Target, archive_target
from kjbert.config import flagfile, foreign
from kjbert.config.parse import take_values, train_given
from kjbert.config.reader import FlagReader, Given
from kjbert.config.render import flag_values
from kjbert.config.resolve import build_settings
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS, with_flag
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import PATH_KINDS, Flag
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
         choices=("tensorflow", "onnx", "gcs", "mpi"), default_text="those that the flags need"),
))
# fmt: on
_OUTPUTS = ("job_dir", "model_export_path")
_ROW = Flag("row", "list", "Quotes values as --sweep reads them.", default=())

Places = Mapping[tuple[str, str | None], str]  # see `InputPacker.places`


@dataclass(frozen=True)
class BundleRequest:
    """The checked flags of `kjbert bundle`. Those of the job or sweep may be incomplete."""

    output: Path
    target: Target
    extras: tuple[str, ...]
    command: str  # "train" or "sweep"
    flags: dict[str, Given]  # of train, and of sweep apart from --sweep itself
    axes: dict[str, list[Given]]  # the values of each swept flag
    jobs: list[JobSettings]  # one job for each combination of swept values, with one seed


def parse_request(argv: Sequence[str]) -> BundleRequest:
    """Parse and check the command line of `kjbert bundle`."""
    all_flags = [*FLAGS, *TRAIN_FLAGS.values(), *sweep.FLAGS, *foreign.FLAGS]
    answer_help(argv, "bundle", _SUMMARY, all_flags)
    occurrences = FlagReader(all_flags).read_words(argv)
    values = take_values(FLAGS, occurrences)
    if "://" in values["output"]:
        raise InputError(f"--output={values['output']} must be a folder on this machine.")
    machine, version = values["platform"], values["python_version"]
    python = (3, _minor_version("python_version", version, 3, minimum=11)) if version else None
    glibc = _minor_version("glibc_version", values["glibc_version"], 2, minimum=17)
    target = Target(machine, python or (3, 11), glibc)
    if archive := values["python_archive"]:
        target = archive_target(archive, machine, python, glibc)

    request = partial(BundleRequest, Path(values["output"]), target, values["extras"])
    flags = train_given(occurrences)
    sweep_flags = {f.name: occurrences[f.name][-1] for f in sweep.FLAGS if f.name in occurrences}
    if not sweep_flags:
        return _with_models(request("train", flags, {}, [build_settings(flags)]))

    # `sweep` itself reads these flags, so that both commands agree on which of them win.
    occurrences.setdefault("job_dir", [sweep.swept(TRAIN_FLAGS["job_dir"], "unused")])
    parsed = sweep.request_of(occurrences)
    jobs = [setting.jobs[0] for group in expand(parsed) for setting in group.settings]
    flags |= {name: item for name, item in sweep_flags.items() if name != "sweep"}
    # The seeds may come from --seed, --num_seeds or --sweep=seed. Only one way is kept.
    axes, seeds = dict(parsed.axes), [item.value for item in parsed.seeds]
    if "num_seeds" not in flags or seeds != _consecutive_seeds(flags):
        flags.pop("num_seeds", None)
        if seeds != _consecutive_seeds(flags) or not axes:
            axes["seed"] = parsed.seeds
    return _with_models(request("sweep", flags, axes, jobs))


def _with_models(request: BundleRequest) -> BundleRequest:
    """Choose the model now if no flag names one, since the server could not download it."""
    if not any(job.leaves_model_open for job in request.jobs):
        return request
    from kjbert.jobs.train.model_choice import with_chosen_model  # --help need not wait for it

    by_data = {job.data: job for job in request.jobs}
    chosen = [flag_values(with_chosen_model(job)) for job in by_data.values()]
    values = {name: chosen[0][name] for name in ("initial_checkpoint", "old_classes")}
    if any(each[name] != values[name] for each in chosen for name in values):
        raise InputError("These data sets call for different models. Give --initial_checkpoint.")
    flags = request.flags | {name: sweep.swept(TRAIN_FLAGS[name], v) for name, v in values.items()}
    jobs = [
        with_flag(job, "initial_checkpoint", values["initial_checkpoint"]) for job in request.jobs
    ]
    return replace(request, flags=flags, jobs=jobs)


def _minor_version(name: str, text: str, major: int, minimum: int) -> int:
    version = re.fullmatch(rf"{major}\.(\d\d?)(\.\d+)?", text.strip())
    if not version or int(version[1]) < minimum:
        remedy = " For a server with an older one, see --python_archive." if major == 3 else ""
        raise InputError(f"--{name}={text} must be a version from {major}.{minimum} up.{remedy}")
    return int(version[1])


def _consecutive_seeds(flags: Mapping[str, Given]) -> list[int]:
    first = flags["seed"].value if "seed" in flags else TRAIN_FLAGS["seed"].default
    return list(range(first, first + (flags["num_seeds"].value if "num_seeds" in flags else 1)))


def flag_file_text(request: BundleRequest, places: Places) -> str:
    """Return bundle.flags: the flags as they were given, with each input at its bundled place."""
    texts = {item.flag.option: _text(item, places) for item in request.flags.values()}
    # Where no flag named the data's folder, the server must not look for one of its own.
    for name in ("data_dir", "tfds_data_dir"):
        if name not in request.axes and not texts.get(f"--{name}"):
            used = {places.get((name, getattr(job.data, name))) for job in request.jobs} - {None}
            if used:
                texts[f"--{name}"] = str(used.pop())
    named = texts.get("--data_dir") or texts.get("--tfds_data_dir")
    if named and not all(job.data.task_name or job.data.tfds_name for job in request.jobs):
        raise InputError(
            "The sweep mixes named data sets with files, which one flag file cannot point at. "
            "Make a bundle for each kind."
        )
    lines = [_line(option, text) for option, text in texts.items() if text is not None]
    for name, items in request.axes.items():
        values = _ROW.write([_text(item, places) or "" for item in items])
        lines.append(_line("--sweep", f"{name}={values}"))
    return "\n".join([flagfile.HEADER, f"# For `kjbert {request.command}`.", *lines]) + "\n"


def _text(item: Given, places: Places) -> str | None:
    """Return a flag's value in the bundle, or None for an input that another flag overrides."""
    flag = item.flag
    if item.value is None or flag.kind not in PATH_KINDS:
        return flag.write(item.value)
    if flag.name not in _OUTPUTS:
        name = "initial_checkpoint" if flag.name == "predict_checkpoint_path" else flag.name
        return places.get((name, item.value))
    # Outputs are paths on the server, so use the text as typed, in which ~ is not yet expanded.
    if PureWindowsPath(item.text).drive and not item.text.startswith("//"):
        raise InputError(f"{item} is a path of Windows. Give the server's, such as runs/first.")
    return item.text.replace("\\", "/")


def _line(option: str, text: str) -> str:
    # `write_line` may escape the value, and the folder mark would then not be expanded.
    if flagfile.FOLDER_MARK in text:
        return f"{option}={text}"
    return flagfile.write_line(option, text)
