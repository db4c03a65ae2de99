"""What a training step takes and gives, and the parts that native.py and xla.py share."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from kjbert.model.dropout import Array
from kjbert.runtime.mesh import REPLICATED, SHARDED

Arrays = dict[str, Array]
Carry = TypeVar("Carry")

# Steps that are queued together can deadlock in XLA.
ONE_STEP_AT_A_TIME = threading.Lock()


class StepState(NamedTuple):
    """The values of the Keras variables that a step changes, by name."""

    weights: Arrays
    slots: Arrays  # the optimizer's variables


class Targets(NamedTuple):
    """What the loss needs for a whole micro-batch. `selected` counts the positions with logits."""

    labels: Array  # [selected, ...]; where examples are read in windows, one for each example
    weights: Array  # float32 [selected]: the factor of each label's loss, which is 0 for padding
    examples: Array  # int32 [selected]: each position's example, from 0; `selected` for padding
    draw: Array  # float32 []: a uniform random number, for sampling the examples


class Batch(NamedTuple):
    """A step's examples. Those of each micro-batch are split over the devices."""

    tiles: Array  # int32 [devices, micro-batches, size]: see `Capacity.tile_of`
    targets: Targets  # Each array starts with [micro-batches].
    micro_batches: Array  # int32 []: how many of them are used
    # float32 [devices, micro-batches, tokens, hidden]: the frozen layers' output, if it is cached
    features: Array = None


BATCH_SPECS = Batch(SHARDED, REPLICATED, REPLICATED, SHARDED)  # type: ignore[arg-type]


class MicroBatch(NamedTuple):
    """What one device sees of a micro-batch."""

    number: Array
    tile: Array
    targets: Targets
    features: Array

    @classmethod
    def of(cls, batch: Batch, number: Any) -> "MicroBatch":
        """Return micro-batch `number` of one device's part of a batch."""
        select = partial(
            jax.lax.dynamic_index_in_dim, index=number, keepdims=False, allow_negative_indices=False
        )
        tile, features = jax.tree.map(lambda a: select(a.squeeze(0)), (batch.tiles, batch.features))
        return cls(jnp.int32(number), tile, jax.tree.map(select, batch.targets), features)


class StepResult(NamedTuple):
    """What a step returns beside the next state."""

    logits: Array  # [micro-batches, selected, outputs], in the order of the labels
    norm: Array  # of the gradient. If it is not finite, the step has changed no weight.


StepOutput = tuple[StepState, StepResult]


class TrainStep(Protocol):
    """A compiled training step: the forward pass, the backward pass and the update."""

    def compile(self, state: StepState, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        """Trace for these shapes, and return a function that compiles without holding the GIL."""

    def __call__(self, state: StepState, frozen: Arrays, batch: Batch) -> StepOutput:
        """Take one step. Only the returned state may be used afterwards."""

    def logits(self, state: StepState, frozen: Arrays, batch: Batch) -> np.ndarray:
        """Run the forward pass of a step whose objective is `GIVEN_GRADIENT`, just before it.

        Returns the logits of all processes, as [micro-batches in use, selected, outputs].
        """


@dataclass(frozen=True)
class Objective:
    """The loss of a micro-batch."""

    losses: Callable[[Array, Array], Array]  # of each label, from the labels and their logits
    averages_windows: bool = False  # whether an example's logits are the mean of its windows'
    is_given: bool = False  # see `GIVEN_GRADIENT`

    def __call__(self, logits: Array, targets: Targets) -> tuple[Array, Array]:
        """Return the loss and each label's logits. If it is not finite, its gradient is NaN."""
        if self.averages_windows:
            sums, counts = (
                jax.ops.segment_sum(rows, targets.examples, len(rows), indices_are_sorted=True)
                for rows in (logits, jnp.ones(len(logits)))
            )
            logits = sums / jnp.maximum(counts, 1)[:, None]
        loss = (self.losses(targets.labels, logits) * targets.weights).sum()
        return loss * jnp.where(jnp.isfinite(loss), 1, jnp.nan), logits


# For a loss that couples the examples of a whole batch, as in-batch negatives do. The caller first
# gets all `TrainStep.logits`, and gives the loss's gradient for them as the labels. The step then
# runs each micro-batch again, with the same dropout, so its memory does not grow with the batch.
GIVEN_GRADIENT = Objective(lambda gradient, logits: (gradient * logits).sum(-1), is_given=True)


def logits_in_turn(forward: Callable[[Array], Array], batch: Batch) -> np.ndarray:
    """Stack the logits that `forward` gives for each micro-batch's number. The first runs last."""
    with ONE_STEP_AT_A_TIME:
        numbers = reversed(np.arange(batch.micro_batches, dtype=np.int32))
        return np.stack([np.array(forward(number)) for number in numbers][::-1])


def over_micro_batches(
    run: Callable[[MicroBatch, Carry], tuple[Carry, Array]],
    batch: Batch,
    carry: Carry,
    outputs: int,
) -> tuple[Carry, Array]:
    """On one device, call `run` for each micro-batch. It returns the next carry and the logits.

    Return the last carry, and all the logits as [micro-batches, selected, outputs].
    """
    if len(batch.targets.examples) == 1:
        carry, logits = run(MicroBatch.of(batch, 0), carry)
        return carry, logits[None]

    def add(number: Array, previous: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, logits = run(MicroBatch.of(batch, number), previous[0])
        return carry, previous[1].at[number].set(logits)

    no_logits = jnp.zeros((*batch.targets.examples.shape, outputs), jnp.float32)
    return jax.lax.fori_loop(0, batch.micro_batches, add, (carry, no_logits))


def slot_spec(shape: Collection[int], mesh: Mesh) -> PartitionSpec:
    """Return an optimizer slot's sharding: by rows if it is a matrix that divides evenly."""
    rows, *rest = shape or [1]
    return SHARDED if rest and not rows % mesh.size else REPLICATED
