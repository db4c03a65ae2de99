"""What a training step takes and gives, and the parts that every kind of step shares.

`native_step.py` has the step on the native kernels, and `xla_step.py` the one in plain JAX.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from kjbert.model.dropout import Array
from kjbert.runtime.mesh import REPLICATED, SHARDED

Arrays = dict[str, Array]
Carry = TypeVar("Carry")

# Steps that are queued together can deadlock in XLA.
ONE_STEP_AT_A_TIME = threading.Lock()


class State(NamedTuple):
    """The values of the Keras variables that a step changes, by name."""

    weights: Arrays
    slots: Arrays  # the optimizer's


class Targets(NamedTuple):
    """What the loss needs of a whole micro-batch. Every device has all of it."""

    labels: Array  # [picks, ...]; where examples are read in windows, one for each example
    weights: Array  # float32, for each label: its loss's factor, which is 0 for an empty place
    examples: Array  # int32 [picks]: each pick's example, from 0; `picks` for an empty place
    draw: Array  # float32 []: a uniform random number, for sampling the examples


class Batch(NamedTuple):
    """A step's examples. Those of each micro-batch are split over the devices."""

    tiles: Array  # int32 [devices, micro-batches, size]: see `Capacity.tile_of`
    targets: Targets  # Each array starts with [micro-batches].
    micro_batches: Array  # int32 []: how many of them are used
    # float32 [devices, micro-batches, tokens, hidden]: the frozen layers' output, where it is kept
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
        """From a device's part of the batch."""

        def own(array: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(
                array, number, 0, False, allow_negative_indices=False
            )

        tile, features = jax.tree.map(lambda a: own(a.squeeze(0)), (batch.tiles, batch.features))
        return cls(jnp.int32(number), tile, jax.tree.map(own, batch.targets), features)


class StepResult(NamedTuple):
    logits: Array  # [micro-batches, picks, outputs], in the order of the labels
    norm: Array  # of the gradient. If it is not finite, the step has changed no weight.


class Step(Protocol):
    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        """Trace for these shapes. The function returned compiles, and leaves the interpreter
        free."""

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, StepResult]:
        """Take one step. Only the returned state may be used afterwards."""


@dataclass(frozen=True)
class Objective:
    """The loss of a micro-batch."""

    losses: Callable[[Array, Array], Array]  # of each label, from the labels and their logits
    averages_windows: bool = False  # whether an example's logits are the mean of its picks'

    def __call__(self, logits: Array, targets: Targets) -> tuple[Array, Array]:
        """The loss, and the logits of each label. A loss that is not finite has a NaN gradient."""
        if self.averages_windows:
            counts = sum_by_example(jnp.ones(len(logits)), targets)
            logits = sum_by_example(logits, targets) / jnp.maximum(counts, 1)[:, None]
        loss = (self.losses(targets.labels, logits) * targets.weights).sum()
        return loss * jnp.where(jnp.isfinite(loss), 1, jnp.nan), logits


def sum_by_example(by_pick: Array, targets: Targets) -> Array:
    """Row e is the sum of the rows of example e. There are as many rows as before."""
    return jax.ops.segment_sum(by_pick, targets.examples, len(by_pick), indices_are_sorted=True)


def over_micro_batches(
    run: Callable[[MicroBatch, Carry], tuple[Carry, Array]],
    batch: Batch,
    carry: Carry,
    outputs: int,
) -> tuple[Carry, Array]:
    """On one device, call `run` for each micro-batch. It returns the next carry and the logits.

    The result is the last carry, and all the logits.
    """
    if len(batch.targets.examples) == 1:
        carry, logits = run(MicroBatch.of(batch, 0), carry)
        return carry, logits[None]

    def add(number: Array, so_far: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, logits = run(MicroBatch.of(batch, number), so_far[0])
        return carry, so_far[1].at[number].set(logits)

    no_logits = jnp.zeros((*batch.targets.examples.shape, outputs), jnp.float32)
    return jax.lax.fori_loop(0, batch.micro_batches, add, (carry, no_logits))


def slot_spec(shape: Collection[int], mesh: Mesh) -> PartitionSpec:
    """Under XLA, a device holds a slice of a matrix's moments if its rows divide among them."""
    rows, *rest = shape or [1]
    return SHARDED if rest and not rows % mesh.size else REPLICATED
