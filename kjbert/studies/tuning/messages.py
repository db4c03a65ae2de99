"""What `tune` and a candidate's process tell each other."""

from dataclasses import dataclass

from kjbert.config.settings import JobSettings
from kjbert.data.examples import JobData
from kjbert.spec import Architecture

PARTS = ("attention", "feed_forward", "embeddings", "optimizer", "summing", "waiting", "other")
PROFILED_STEPS = 2  # unless they are quick


@dataclass(frozen=True)
class Job:
    """The user's job, read and tokenized once for all candidates."""

    settings: JobSettings
    architecture: Architecture
    data: JobData


@dataclass(frozen=True)
class WarmUp:
    step_seconds: float
    peak_bytes: int
    loss: float
    cpus: tuple[int, ...]  # that the process may run on
    shares: dict[str, float]  # of a step's time, by PARTS


@dataclass(frozen=True)
class Turn:
    steps: int
    tokens: int
    seconds: float
