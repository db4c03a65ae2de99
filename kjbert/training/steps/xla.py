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
from kjbert.training.steps import common
from kjbert.training.steps.common import Arrays, Batch, MicroBatch, StepOutput, StepState
from kjbert.training.steps.optimizers import KerasUpdate

# Runs on each device. Given the trained weights, the frozen ones and the batch, it returns the
# gradient and the logits of all of this process's devices.
DeviceGradient = Callable[[Arrays, Arrays, Batch], tuple[Arrays, Array]]


@dataclass(frozen=True)
class PackedEncoder:
    """The forward pass in plain JAX, on a tile whose examples have at most `longest` tokens."""

    architecture: Architecture
    precision: str
    longest: int
    frozen: int = 0  # the number of frozen blocks

    def logits(
        self, weights: NamedArrays, tile: Tile, training: bool = False, features: Array = None
    ) -> Array:
        """Return the logits [selected, outputs]. `features` is the frozen layers' cached output."""
        ops, inputs = JaxOps(self.precision), tile.model_inputs(self.longest, features)
        return ForwardPass(self.architecture, ops, weights, inputs, training, self.frozen).logits()


@dataclass(frozen=True, eq=False)
class AutodiffGradient:
    """A `DeviceGradient` by JAX's own differentiation."""

    encoder: Any  # a `PackedEncoder` or a `StockEncoder`
    objective: common.Objective
    capacity: Capacity  # of a tile
    outputs: int

    def forward(self, weights: Arrays, batch: Batch, number: Array) -> Array:
        """Return the logits of all of this process's devices for one micro-batch."""
        return jax.lax.psum(self._logits(weights, MicroBatch.of(batch, number)), AXIS)

    def _logits(self, weights: Arrays, micro_batch: MicroBatch) -> Array:
        tile, count = self.capacity.tile_of(micro_batch.tile), len(micro_batch.targets.examples)
        local = self.encoder.logits(weights, tile, True, micro_batch.features)
        # The other devices' logits are zeros here, which does not change this one's gradient.
        start, stop = tile.extents[2, :2]  # of its logits
        rows = start + np.arange(len(local))
        rows = jnp.where(rows < stop, rows, count)
        return jnp.zeros((count, self.outputs)).at[rows].set(local, mode="drop")

    def __call__(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Arrays, Array]:
        def loss(weights: Arrays, micro_batch: MicroBatch) -> tuple[Array, Array]:
            return self.objective(self._logits(weights | frozen, micro_batch), micro_batch.targets)

        def add_gradient(micro_batch: MicroBatch, total: Arrays) -> tuple[Arrays, Array]:
            gradient, logits = jax.grad(loss, has_aux=True)(weights, micro_batch)
            return jax.tree.map(jnp.add, total, gradient), logits

        zeros = jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.psum(
            common.over_micro_batches(add_gradient, batch, zeros, self.outputs), AXIS
        )


class XlaStep:
    """A `TrainStep` for the shapes of `state`.

    With several processes it is two programs, between which the host sums the gradient. For
    `logits` it needs `forward`, which is `AutodiffGradient.forward`.
    """

    def __init__(
        self,
        gradient: DeviceGradient,
        update: KerasUpdate,
        mesh: Mesh,
        state: StepState,
        group: ProcessGroup,
        forward: Callable[[Arrays, Batch, Array], Array] | None = None,
    ) -> None:
        replicated, self._group = NamedSharding(mesh, REPLICATED), group
        slots = {
            k: NamedSharding(mesh, common.slot_spec(v.shape, mesh)) for k, v in state.slots.items()
        }
        layout = StepState(dict.fromkeys(state.weights, replicated), slots)
        batch = jax.tree.map(partial(NamedSharding, mesh), common.BATCH_SPECS)
        specs = REPLICATED, REPLICATED, common.BATCH_SPECS
        everywhere = on_each_device(gradient, mesh, specs, REPLICATED)

        def train_step(state: StepState, frozen: Arrays, batch: Batch) -> StepOutput:
            gradient, logits = everywhere(state.weights, frozen, batch)
            return finish_step(state, gradient, logits)

        @jax.named_scope("optimizer")
        def finish_step(state: StepState, gradient: Arrays, logits: Array) -> StepOutput:
            state, norm = update(state, gradient)
            return state, common.StepResult(logits, norm)

        jit = partial(jax.jit, out_shardings=(layout, replicated), donate_argnums=0)
        self._gradient: Any = None
        self._forward: Any = forward and jax.jit(
            on_each_device(forward, mesh, (REPLICATED, common.BATCH_SPECS, REPLICATED), REPLICATED),
            in_shardings=(replicated, batch, replicated),
        )
        self.program: Any = jit(train_step, in_shardings=(layout, replicated, batch))
        if group.size > 1:
            self._gradient = jax.jit(everywhere, in_shardings=(replicated, replicated, batch))
            self.program = jit(finish_step, in_shardings=(layout, replicated, replicated))

    def compile(self, state: StepState, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        first = self._gradient and self._gradient.lower(state.weights, frozen, batch)
        lowered = self.program.lower(state, *(first.out_info if first else (frozen, batch)))

        forward = self._forward and self._forward.lower(state.weights | frozen, batch, np.int32(0))

        def compile_all() -> None:
            self._forward = forward and forward.compile()
            self._gradient, self.program = first and first.compile(), lowered.compile()

        return compile_all

    def logits(self, state: StepState, frozen: Arrays, batch: Batch) -> np.ndarray:
        self._group.exchange(None)
        forward = partial(self._forward, state.weights | frozen, batch)
        return self._group.sum(common.logits_in_turn(forward, batch))

    def __call__(self, state: StepState, frozen: Arrays, batch: Batch) -> StepOutput:
        arguments: Any = frozen, batch
        with common.ONE_STEP_AT_A_TIME:
            if self._gradient:
                self._group.exchange(None)  # Past this, every process finishes the step.
                local = self._gradient(state.weights, frozen, batch)
                arguments = jax.tree.map(lambda array: self._group.sum(np.array(array)), local)
            state, result = self.program(state, *arguments)
            return state, jax.block_until_ready(result)
