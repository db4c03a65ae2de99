"""The step in which XLA applies a Keras optimizer, and every device holds a replica of the weights.

Jobs take it where the native kernels do not run. `kjbert.keras_model` takes it for the user's own
optimizer, with the native kernels' gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from kjbert.data.packing import Capacity, Tile
from kjbert.distributed.group import ProcessGroup
from kjbert.kernels.jax_ops import JaxOps
from kjbert.model.context import NamedArrays
from kjbert.model.dropout import Array
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture
from kjbert.runtime.mesh import AXIS, REPLICATED, on_each_device
from kjbert.training.steps.common import (
    BATCH_SPECS,
    ONE_STEP_AT_A_TIME,
    Arrays,
    Batch,
    MicroBatch,
    Objective,
    State,
    StepResult,
    over_micro_batches,
    slot_spec,
)
from kjbert.training.steps.optimizers import KerasUpdate

# On one device: from the trained weights, the frozen ones and the batch, to the gradient and the
# logits of all of this process's devices.
DeviceGradient = Callable[[Arrays, Arrays, Batch], tuple[Arrays, Array]]


@dataclass(frozen=True)
class PackedEncoder:
    """The forward pass in plain JAX, on a tile whose examples have at most `longest` tokens."""

    architecture: Architecture
    precision: str
    longest: int
    frozen: int = 0  # see `ForwardPass`

    def logits(
        self, weights: NamedArrays, tile: Tile, training: bool = False, features: Array = None
    ) -> Array:
        ops, inputs = JaxOps(self.precision), tile.model_inputs(self.longest, features)
        return ForwardPass(self.architecture, ops, weights, inputs, training, self.frozen).logits()


def autodiff_gradient(
    encoder: Any,
    objective: Objective,
    capacity: Capacity,
    outputs: int,
    weights: Arrays,
    frozen: Arrays,
    batch: Batch,
) -> tuple[Arrays, Array]:
    """A `DeviceGradient` by JAX's own differentiation of a `PackedEncoder` or a `StockEncoder`."""

    def loss(weights: Arrays, micro_batch: MicroBatch) -> tuple[Array, Array]:
        tile, targets = capacity.tile_of(micro_batch.tile), micro_batch.targets
        own = encoder.logits(weights | frozen, tile, True, micro_batch.features)
        # The other devices' rows are zeros here, which changes no gradient of this one's.
        (start, stop), rows = tile.extents[2, :2], len(targets.examples)
        places = start + np.arange(len(own))
        places = jnp.where(places < stop, places, rows)
        return objective(jnp.zeros((rows, outputs)).at[places].set(own, mode="drop"), targets)

    def add_gradient(micro_batch: MicroBatch, total: Arrays) -> tuple[Arrays, Array]:
        gradient, logits = jax.grad(loss, has_aux=True)(weights, micro_batch)
        return jax.tree.map(jnp.add, total, gradient), logits

    zeros = jax.tree.map(jnp.zeros_like, weights)
    return jax.lax.psum(over_micro_batches(add_gradient, batch, zeros, outputs), AXIS)


class XlaStep:
    """See `Step`. With several processes, the host sums the gradient between the two halves."""

    def __init__(
        self,
        gradient: DeviceGradient,
        update: KerasUpdate,
        mesh: Mesh,
        state: State,
        group: ProcessGroup,
    ) -> None:
        """Only the shapes of `state` count."""
        whole, self._group = NamedSharding(mesh, REPLICATED), group
        slots = {k: NamedSharding(mesh, slot_spec(v.shape, mesh)) for k, v in state.slots.items()}
        layout = State(dict.fromkeys(state.weights, whole), slots)
        batch = jax.tree.map(partial(NamedSharding, mesh), BATCH_SPECS)
        everywhere = on_each_device(
            gradient, mesh, (REPLICATED, REPLICATED, BATCH_SPECS), REPLICATED
        )

        def train_step(state: State, frozen: Arrays, batch: Batch) -> tuple[State, StepResult]:
            gradient, logits = everywhere(state.weights, frozen, batch)
            return finish_step(state, gradient, logits)

        @jax.named_scope("optimizer")
        def finish_step(state: State, gradient: Arrays, logits: Array) -> tuple[State, StepResult]:
            state, norm = update(state, gradient)
            return state, StepResult(logits, norm)

        jit = partial(jax.jit, out_shardings=(layout, whole), donate_argnums=0)
        self._gradient: Any = None
        self.program: Any = jit(train_step, in_shardings=(layout, whole, batch))
        if group.size > 1:
            self._gradient = jax.jit(everywhere, in_shardings=(whole, whole, batch))
            self.program = jit(finish_step, in_shardings=(layout, whole, whole))

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        first = self._gradient and self._gradient.lower(state.weights, frozen, batch)
        lowered = self.program.lower(state, *(first.out_info if first else (frozen, batch)))

        def compile_all() -> None:
            self._gradient, self.program = first and first.compile(), lowered.compile()

        return compile_all

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, StepResult]:
        arguments: Any = frozen, batch
        with ONE_STEP_AT_A_TIME:
            if self._gradient:
                self._group.exchange(None)  # Past this, every process finishes the step.
                own = self._gradient(state.weights, frozen, batch)
                arguments = jax.tree.map(lambda array: self._group.sum(np.array(array)), own)
            state, result = self.program(state, *arguments)
            return state, jax.block_until_ready(result)
