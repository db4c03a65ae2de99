"""The record of every step and validation of a run."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kjbert.training.schedule import Schedule

Scores = dict[str, dict[str, float]]  # by validation set, and then by metric


class StepRecord(NamedTuple):
    """What one training step measured. Every hook gets it."""

    step: int
    loss: float
    learning_rate: float
    tokens: int
    seconds: float
    metric: float  # the task's `batch_metric` on the training batch, such as accuracy

    def line(self) -> dict[str, Any]:
        """Return the step as a line of history.jsonl."""
        line = {"step": int(self.step), "loss": self.loss, "learning_rate": self.learning_rate}
        return line | {"tokens": int(self.tokens), "seconds": round(self.seconds, 6)}


class History:
    """The records of all steps so far, and the validations' scores by step."""

    def __init__(self, schedule: Schedule) -> None:
        self.validations: dict[int, Scores] = {}
        self.schedule, self._numbers = schedule, array("d")

    def restore(self, steps: np.ndarray, validations: Mapping[str, Scores]) -> None:
        """Take over the array of `steps()` and the scores that a checkpoint stored."""
        self._numbers = array("d", steps.ravel())
        self.validations = {int(step): scores for step, scores in validations.items()}

    def add_step(self, record: StepRecord) -> None:
        """Append the record of the next step."""
        self._numbers.extend(record)

    def __len__(self) -> int:
        return len(self._numbers) // len(StepRecord._fields)

    @property
    def tokens(self) -> int:
        """The number of tokens that were trained on so far."""
        return int(self.steps()[:, StepRecord._fields.index("tokens")].sum())

    def steps(self, after: int = 0, until: int | None = None) -> np.ndarray:
        """Return a copy of the records as an array [steps, fields of `StepRecord`]."""
        width = len(StepRecord._fields)
        stop = None if until is None else until * width
        return np.array(self._numbers[after * width : stop]).reshape(-1, width)

    def loop_means(self, step: int) -> StepRecord:
        """Return the mean record from the start of this loop of `steps_per_loop` up to `step`."""
        before = (step - 1) % self.schedule.steps_per_epoch % self.schedule.settings.steps_per_loop
        return StepRecord(*self.steps(step - before - 1, step).mean(0).tolist())

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield all lines of history.jsonl: each step, and after it any validation."""
        for step, row in enumerate(self.steps().tolist(), 1):
            yield StepRecord(*row).line()
            if step in self.validations:
                yield {"step": step, **self.validations[step]}
