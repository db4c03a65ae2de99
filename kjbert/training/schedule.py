"""Turns epochs into steps, and gives each step its learning rate."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from kjbert.config.settings import TrainingSettings


def shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    """Return the indices of so many `examples`, in the order in which `epoch` shows them."""
    return np.random.default_rng([seed, epoch]).permutation(examples)


@dataclass(frozen=True)
class Schedule:
    """When a run on so many `examples` validates, saves and ends. Steps count from 1."""

    settings: TrainingSettings
    examples: int
    validations_per_epoch: float = 1

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch, of which the last may be short."""
        return -(-self.examples // self.settings.train_batch_size)

    @property
    def total(self) -> int:
        """The number of steps in the whole run."""
        epochs = round(self.settings.num_train_epochs * self.steps_per_epoch, 6)
        return self.settings.max_steps or max(1, math.ceil(epochs))

    def learning_rate(self, step: int) -> float:
        """Return the rate of `step`: a linear warm-up from 0, and then a linear decay.

        As in TensorFlow's Model Garden, the decay's line starts at step 0, not after the warm-up.
        """
        done, peak, end = step - 1, self.settings.learning_rate, self.settings.end_lr
        warmup = int(round(self.total * self.settings.warmup_proportion, 6))
        if done < warmup:
            return peak * done / warmup
        return end + (peak - end) * (1 - done / self.total)

    def saves(self, step: int) -> bool:
        """Whether a checkpoint is due: after each epoch, or each validation if those are rarer."""
        rarer = self.validations_per_epoch < 1
        return self.validates(step) if rarer else step % self.steps_per_epoch == 0

    def ends_loop(self, step: int) -> bool:
        """Whether `step` ends a loop of `steps_per_loop` steps. Each epoch starts a new loop."""
        in_epoch = step % self.steps_per_epoch
        return in_epoch % self.settings.steps_per_loop == 0 or step == self.total

    def validates(self, step: int) -> bool:
        """Whether the model is validated after `step`. After the last step it always is."""
        parts = Fraction(self.validations_per_epoch).limit_denominator(1000)  # 0.3333 is a third
        epoch = self.steps_per_epoch
        return step * parts // epoch > (step - 1) * parts // epoch or step == self.total
