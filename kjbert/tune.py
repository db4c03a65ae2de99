"""`kjbert tune`: find the fastest cores, devices and threads for a job."""

import re
import time
from dataclasses import replace

from kjbert import cli
from kjbert.config.parse import parse_command
from kjbert.config.resolve import check_complete
from kjbert.errors import InputError
from kjbert.flag import Flag

_SUMMARY = (
    "Time a job's real training step with different numbers of cores, devices and threads, and "
    "write scaling.csv, tuned.flags and scaling.html. The flags of train describe the job, as in "
    "--flagfile=rte.flags. The results go to --job-dir; to tune/ inside it where it comes from a "
    "flag file or holds another job."
)
_FLAGS = (
    Flag(
        "time_budget",
        "float",
        "Seconds for the whole command, start-up and compilation included.",
        default=300,
        above=0,
        maximum=86400,
    ),
    Flag(
        "max_rounds",
        "integer",
        "End before the budget does, once each setting has had this many turns.",
        default=40,
        minimum=1,
    ),
    Flag(
        "max_settings",
        "integer",
        "Time only this many settings, the most informative ones.",
        minimum=1,
        default_text="all that the budget allows",
    ),
)
_JOB_DIR = re.compile(r"--?(job|model|output)[-_]dir(=|$)")


def main(argv: list[str]) -> None:
    """Time the job that the flags `argv` describe, and write the results."""
    started = time.monotonic()
    flags = [replace(flag, topic="tuning") for flag in _FLAGS]
    parsed = parse_command(argv, name="tune", summary=_SUMMARY, flags=flags, train_flags=True)
    check_complete(parsed.settings)
    if not parsed.settings.stages.train:
        raise InputError(
            "tune times training steps, and this job does not train. Give --mode=train_and_eval."
        )
    # Only now, so that --help and flag mistakes answer at once.
    from kjbert.studies.tuning.study import run_tuning
    from kjbert.studies.tuning.turns import Limits

    own_folder = any(_JOB_DIR.match(word) for word in argv)
    run_tuning(parsed.settings, Limits(started, **parsed.values), own_folder)


if __name__ == "__main__":
    cli.run(main)
