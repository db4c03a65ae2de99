"""The interface of the hooks, which both the custom loop and Keras's `fit()` call."""

from dataclasses import dataclass

from kjbert.distributed.group import ProcessGroup
from kjbert.runtime.signals import Stop
from kjbert.training.hooks.clock import Clock
from kjbert.training.hooks.history import Scores, StepRecord


@dataclass(frozen=True)
class Process:
    """The running process's clock, its stop signal, and the group of processes that it is in."""

    clock: Clock
    stop: Stop
    group: ProcessGroup

    def alone(self) -> "Process":
        """Return this process in a group of its own, for a model that it trains by itself."""
        return Process(self.clock, self.stop, ProcessGroup())


class Hook:
    """A side effect of training. All its methods are called on the main thread, between steps."""

    def open(self) -> None:
        """Called before the first step, with the state loaded."""

    def after_step(self, record: StepRecord) -> None:
        """Called after each step."""

    def after_validation(self, step: int, scores: Scores) -> None:
        """Called with the scores of the model of `step`, which may arrive some steps later."""

    def finish(self, stopped: bool) -> None:
        """Called after the last step. `stopped` says whether a signal cut the run short."""

    def close(self) -> None:
        """Called at the very end, even after an error."""
