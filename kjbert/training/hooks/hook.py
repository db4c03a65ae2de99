"""What goes on beside the steps. The custom loop and Keras's `fit()` run the same hooks."""

from dataclasses import dataclass

from kjbert.distributed.group import ProcessGroup
from kjbert.runtime.signals import Stop
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.history import Scores, StepRecord


@dataclass(frozen=True)
class Process:
    """What the parts of a job share of the process that runs it."""

    clock: Clock
    stop: Stop
    group: ProcessGroup


class Hook:
    """All its methods are called on the main thread, between steps."""

    def open(self) -> None:
        """Before the first step, with the state loaded."""

    def after_step(self, record: StepRecord) -> None:
        pass

    def after_validation(self, step: int, scores: Scores) -> None:
        """An overlapped validation's result comes some steps after its own."""

    def finish(self, stopped: bool) -> None:
        """After the last whole step, of a run that ended or that a signal `stopped`."""

    def close(self) -> None:
        """However the run ended."""
