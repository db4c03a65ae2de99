"""Narrows the plan that JAX started with, once the data shows how much work a step has."""

import logging

import numpy as np

from kjbert.config.settings import CoreSettings, TrainingSettings
from kjbert.data.examples import Examples, JobData
from kjbert.kernels.choice import choose_arithmetic, choose_instruction_set
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.cost_model import (
    TYPICAL_KEPT_SHARES,
    KeptShares,
    StepWork,
    Topology,
    fastest_plan,
    step_seconds,
    typical_rates,
)
from kjbert.runtime.planning.machine import Machine
from kjbert.runtime.planning.plan import CorePlan
from kjbert.wording import count

log = logging.getLogger(__name__)

_SAMPLED_BATCHES = 8


class Planner:
    """Estimates how long one job's steps take on one machine, for any plan of cores."""

    def __init__(
        self,
        training: TrainingSettings,
        architecture: Architecture,
        data: JobData,
        machine: Machine,
        processes: int,
        hosts: int = 1,
    ) -> None:
        training = choose_arithmetic(training, architecture, data.epoch_size, data.task)
        instruction_set = choose_instruction_set(training.kernels, training.pack)
        self._work = step_work(architecture, data, training)
        self._topology = Topology(len(machine.nodes), processes, hosts)
        self._rates = typical_rates(training.precision) if instruction_set else None

    def seconds(self, plan: CorePlan) -> float | None:
        """Return the estimated time of a step, or None without the native kernels."""
        if self._rates is None:
            return None
        return sum(step_seconds(self._work, self._rates, plan, self._topology).values())

    def narrowed(self, largest: CorePlan, given: CoreSettings) -> CorePlan:
        """Return the fastest plan within `largest` that keeps the `given` core flags."""
        if self._rates is None:
            return largest
        return fastest_plan(self._work, self._rates, largest, given, self._topology)

    def announce(self, largest: CorePlan, given: CoreSettings) -> CorePlan:
        """Return the `narrowed` plan, and log it if it differs from `largest`."""
        if (plan := self.narrowed(largest, given)) != largest:
            log.info(
                "A step has about %s, so training takes %s: more would be no faster, by estimate.",
                *(count(round(self._work.tokens), "token"), plan),
            )
        if plan.cores < largest.cores:
            log.info(
                "That leaves %s idle. A larger --train_batch_size would use more, and so would "
                "`kjbert sweep`. `kjbert tune` measures what is fastest here.",
                count(largest.cores - plan.cores, "core"),
            )
        return plan


def step_work(architecture: Architecture, data: JobData, training: TrainingSettings) -> StepWork:
    """Describe a step for the cost model. `training` must have no `auto` left in its arithmetic."""
    arch, examples = architecture.for_task(data.task), data.training_examples
    frozen, size = training.frozen_blocks(arch), min(training.train_batch_size, data.epoch_size)
    size = size * len(examples) // data.epoch_size  # An encoder's rows have several texts each.
    batches = np.random.default_rng(0).integers(len(examples), size=(_SAMPLED_BATCHES, size))
    trained_words, batch_words = _count_words(examples), _count_words(examples.take(batches[0]))
    if frozen or head_of(arch).ties_word_embeddings:  # No embedding is trained, or all are.
        trained_words = batch_words = 0 if frozen else arch.vocab_size
    layers = arch.num_hidden_layers - max(frozen - 1, 0)
    kept = TYPICAL_KEPT_SHARES if training.gradients == "sampled" else KeptShares()
    lengths = examples.lengths[batches]
    return StepWork(arch, lengths, layers, trained_words, batch_words, training.precision, kept)


def _count_words(examples: Examples) -> int:
    return int(np.count_nonzero(np.bincount(examples.token_ids)))
