"""Chooses the folder for `tune`'s results, and renders scaling.csv and tuned.flags."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest

from kjbert import formats
from kjbert.config import flagfile
from kjbert.config.settings import JobSettings
from kjbert.errors import InputError
from kjbert.jobs.files.directory import OUTPUTS, REPORT
from kjbert.storage.folder import LOCK_PREFIX, Folder
from kjbert.studies.tables import csv_text
from kjbert.studies.tuning.candidates import CoreCandidate
from kjbert.studies.tuning.figures import SettingSpeed
from kjbert.studies.tuning.turns import Timings


def results_folder(job_dir: str, own_folder: bool) -> Folder:
    """Return `job_dir` if it was named for `tune` and no job uses it, or else tune/ inside it."""
    folder = Folder(job_dir)
    if own_folder and not _taken(folder):
        return folder
    inner = Folder(folder.url("tune"))
    if _taken(inner):
        raise InputError(f"{inner.path} holds another job's files. Choose another --job-dir.")
    return inner


def _taken(folder: Folder) -> bool:
    """Return whether a job uses the folder. A report.html alone does not show that."""
    names = set(folder.list()) - {REPORT}
    return any(name.startswith(LOCK_PREFIX) or name in OUTPUTS for name in names)


def scaling_csv(results: Sequence[SettingSpeed], chosen: SettingSpeed, timings: Timings) -> str:
    """Return scaling.csv, with a row for each setting, including those that were left out."""
    rows = [_setting(one.candidate, "timed", one is chosen) | _figures(one) for one in results]
    rows += [_setting(one, reason, False) for one, reason in timings.left_out.items()]
    version, guesses = formats.SCALING.version, [one.predicted for one in results]
    return csv_text(
        [
            row | {"format_version": version, "predicted_relative_speed": guess and f"{guess:.3g}"}
            for row, guess in zip_longest(rows, guesses)
        ]
    )


def _setting(candidate: CoreCandidate, status: str, recommended: bool) -> dict[str, object]:
    return {
        **asdict(candidate.plan),
        "roles": "; ".join(candidate.roles),
        "status": status,
        "recommended": recommended,
    }


def _figures(result: SettingSpeed) -> dict[str, object]:
    def rounded(value: object) -> object:
        if not isinstance(value, float):
            return value
        return f"{value:.6g}" if math.isfinite(value) else None

    warm = result.warm_up
    figures = {
        "rounds": result.rounds,
        "step_seconds": result.step_seconds,
        "tokens_per_second": result.tokens_per_second,
        "relative_speed": result.relative,
        "relative_low": result.low,
        "relative_high": result.high,
        "speed_up": result.speed_up,
        "efficiency": result.efficiency,
        **{f"{part}_seconds": share * result.step_seconds for part, share in warm.shares.items()},
        "peak_bytes": warm.peak_bytes,
        "loss": warm.loss,
        "cpus": " ".join(map(str, warm.cpus)),
    }
    return {name: rounded(value) for name, value in figures.items()}


def tuned_flags(chosen: CoreCandidate, verdict: str, settings: JobSettings) -> str:
    """Return the flag file of `chosen`. It sets every core flag, so that no earlier value stays."""
    flags = chosen.flags
    notes = [*textwrap.wrap(verdict, 96), "Give this file after the job's own flags. 0: automatic."]
    lines = [
        flagfile.HEADER,
        *(f"# {note}" for note in notes),
        f"--num_cores={flags.num_cores or settings.cores.num_cores}",
        f"--num_devices={flags.num_devices}",
        f"--intra_op_parallelism_threads={flags.intra_op_parallelism_threads}",
        "# The batch that was timed, which --per_device_batch_size would tie to the devices.",
        f"--train_batch_size={settings.training.train_batch_size}",
    ]
    return "\n".join(lines) + "\n"
