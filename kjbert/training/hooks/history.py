"""What each step and validation gave."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kjbert.training.schedule import Schedule

# By validation set, then by metric.
Scores = dict[str, dict[str, float]]


class StepRecord(NamedTuple):
    step: int
    loss: float
    learning_rate: float
    tokens: int
    seconds: float
    metric: float  # the task's `batch_metric`

    def line(self) -> dict[str, Any]:
        """Of history.jsonl."""
        return {
            "step": int(self.step),
            "loss": self.loss,
            "learning_rate": self.learning_rate,
            "tokens": int(self.tokens),
            "seconds": round(self.seconds, 6),
        }


class History:
    """A checkpoint holds all of it."""

    def __init__(self, schedule: Schedule) -> None:
        self.validations: dict[int, Scores] = {}
        self.schedule, self._numbers = schedule, array("d")

    def restore(self, steps: np.ndarray, validations: Mapping[str, Scores]) -> None:
        self._numbers = array("d", steps.ravel())
        self.validations = {int(step): scores for step, scores in validations.items()}

    def add_step(self, record: StepRecord) -> None:
        self._numbers.extend(record)

    def __len__(self) -> int:
        return len(self._numbers) // len(StepRecord._fields)

    @property
    def tokens(self) -> int:
        return int(
            sum(self._numbers[StepRecord._fields.index("tokens") :: len(StepRecord._fields)])
        )

    def steps(self, after: int = 0, until: int | None = None) -> np.ndarray:
        """A copy, with a row for each step and a column for each field of `StepRecord`."""
        width = len(StepRecord._fields)
        stop = None if until is None else until * width
        return np.array(self._numbers[after * width : stop]).reshape(-1, width)

    def loop_means(self, step: int) -> StepRecord:
        """Over the steps of its loop of `steps_per_loop`, up to this one."""
        before = (step - 1) % self.schedule.steps_per_epoch % self.schedule.settings.steps_per_loop
        return StepRecord(*self.steps(step - before - 1, step).mean(0).tolist())

    def lines(self) -> Iterator[dict[str, Any]]:
        for step, row in enumerate(self.steps().tolist(), 1):
            yield StepRecord(*row).line()
            if step in self.validations:
                yield {"step": step, **self.validations[step]}
