"""Parses the flags of `tune`."""

import re
import time
from dataclasses import dataclass

from kjbert.config.parse import parse_command
from kjbert.config.resolve import check_complete
from kjbert.config.settings import JobSettings
from kjbert.errors import InputError
from kjbert.flag import flag_field, flags_of

_SUMMARY = (
    "Time a job's real training step with different numbers of cores, devices and threads, and "
    "write scaling.csv, tuned.flags and scaling.html. The flags of train describe the job, as in "
    "--flagfile=rte.flags. The results go to --job-dir; to tune/ inside it where it comes from a "
    "flag file or holds another job."
)


# fmt: off
@dataclass(frozen=True)
class TuningRequest:
    """The job to time, and the limits on how much is timed."""

    settings: JobSettings
    started: float  # when the command began, by time.monotonic
    job_dir_typed: bool  # --job-dir was on the command line, and not only in a flag file
    time_budget: float = flag_field("tuning", "float", 300,
        "Seconds for the whole command, start-up and compilation included.", above=0, maximum=86400)
    max_rounds: int = flag_field("tuning", "integer", 40,
        "End before the budget does, once each setting has had this many turns.", minimum=1)
    max_settings: int | None = flag_field("tuning", "integer", None,
        "Time only this many settings, the most informative ones.", minimum=1,
        default_text="all that the budget allows")
# fmt: on


def parse_request(argv: list[str]) -> TuningRequest:
    """Parse and check the command line of `kjbert tune`."""
    started, flags = time.monotonic(), flags_of(TuningRequest)
    parsed = parse_command(argv, name="tune", summary=_SUMMARY, flags=flags, train_flags=True)
    check_complete(parsed.settings)
    if not parsed.settings.stages.train:
        raise InputError(
            "tune times training steps, and this job does not train. Give --mode=train_and_eval."
        )
    typed = any(re.match(r"--?(job|model|output)[-_]dir(=|$)", word) for word in argv)
    from kjbert.jobs.train.model_choice import with_chosen_model  # --help need not wait for it

    return TuningRequest(with_chosen_model(parsed.settings), started, typed, **parsed.values)
