"""The forward and backward passes on the native kernels, as parts of a JAX function.

The kernels give a micro-batch's logits. JAX computes the loss, and hands its gradient back to the
kernels. They leave the weights' gradient in one array, which the process's devices share.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.library import Team
from kjbert.kernels.program import BARRIER, Argument, Buffer, Instruction, MemoryPlan, Program
from kjbert.kernels.recording import recorded_inputs
from kjbert.kernels.xla_call import XlaCall
from kjbert.model.dropout import Array
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture
from kjbert.runtime.mesh import AXIS
from kjbert.training.batches import BatchLayout
from kjbert.training.steps.common import Arrays, Batch, MicroBatch, Objective, over_micro_batches


class NativeGradient:
    """Records both passes of a model on `ops`, and holds the memory of their activations.

    The lowest `frozen` blocks are not trained. With `reads_features`, the batch brings their
    output. The methods are traced under `shard_map`. Their `device` is the device's number as the
    call before returned it, which keeps the calls in order: see `XlaCall`.
    """

    def __init__(
        self,
        ops: TrainingOps,
        team: Team,
        layout: BatchLayout,
        architecture: Architecture,
        objective: Objective,
        frozen: int = 0,
        reads_features: bool = False,
    ) -> None:
        self.ops, self.team, self.objective = ops, team, objective
        inputs = recorded_inputs()
        if reads_features:
            features = Argument("features", inputs.rows.count, architecture.hidden_size)
            inputs = inputs._replace(features=ops.copy(features))
        names = {name: name for name in ops.shapes}
        logits = ForwardPass(architecture, ops, names, inputs, True, frozen).logits()
        self.logits_shape = layout.whole.selected, logits.width
        local = Argument("logits", logits.rows, logits.width, is_shared=True)
        gather = Instruction("all_gather", [logits, local, Argument("logits", *self.logits_shape)])
        forward, backward = [*ops.instructions, BARRIER, gather], ops.backward(logits)
        deferred, kept = ops.deferred()
        self._plan = plan = MemoryPlan([*forward, *backward, *deferred], kept={logits, *kept})
        self._slots = slots = plan.allocate(layout.whole._asdict())
        fields = {name: place.start for name, place in layout.tile.places()._asdict().items()}
        self._forward = XlaCall(
            Program(ops.library, forward, plan, ["logits"], fields), team, slots
        )
        self._backward = XlaCall(Program(ops.library, backward, plan, [], fields), team, slots)
        self.deferred = XlaCall(Program(ops.library, deferred, plan), team, slots)
        self.packing = self.call_of([*ops.packing_instructions(), BARRIER])
        copy = Instruction("copy", [ops.gradient, Argument("gradient", 1, len(ops.gradient))])
        self._export = self.call_of([BARRIER, copy], "gradient")

    @property
    def programs(self) -> list[Program]:
        """The kernel programs of the forward pass and of the backward pass."""
        return [self._forward.program, self._backward.program, self.deferred.program]

    def memory_of(self, buffer: Buffer) -> np.ndarray:
        """Return a buffer's matrix, which has the rows of a whole micro-batch."""
        return self._slots[self._plan.slots[buffer]].reshape(-1, buffer.width)

    def call_of(self, instructions: Sequence[Instruction], *outputs: str) -> XlaCall:
        """Return a call of other instructions on the same team. They must use no `Buffer`."""
        program = Program(self.ops.library, instructions, MemoryPlan(()), outputs)
        return XlaCall(program, self.team, ())

    def forward(self, device: Array, weights: Arrays, micro_batch: MicroBatch) -> Sequence[Array]:
        """Return the device, and the logits [selected, outputs], with 0 for other processes."""
        return self._forward(device, weights | micro_batch._asdict(), self.logits_shape)

    def backward(
        self, device: Array, weights: Arrays, micro_batch: MicroBatch, logits: Array
    ) -> tuple[Array, Array]:
        """Add a micro-batch to the gradient, from the `logits` of all processes.

        Return the device, and the logits of each label.
        """
        d_logits, logits = jax.grad(self.objective, has_aux=True)(logits, micro_batch.targets)
        given = {"d_logits": d_logits, "tile": micro_batch.tile, "micro_batch": micro_batch.number}
        return self._backward(device, weights | micro_batch.targets._asdict() | given)[0], logits

    def both_passes(self, device: Array, weights: Arrays, batch: Batch) -> tuple[Array, Array]:
        """Run both passes for each micro-batch, and return the device and all the logits."""

        def run(micro_batch: MicroBatch, device: Array) -> tuple[Array, Array]:
            device, logits = self.forward(device, weights, micro_batch)
            return self.backward(device, weights, micro_batch, logits)

        if not self.objective.is_given:
            return over_micro_batches(run, batch, device, self.logits_shape[1])
        # `TrainStep.logits` has left the first micro-batch's activations, and all logits are known.
        unread = jnp.zeros(self.logits_shape)
        device, _ = self.backward(device, weights, MicroBatch.of(batch, 0), unread)
        device = jax.lax.fori_loop(
            1,
            batch.micro_batches,
            lambda n, device: run(MicroBatch.of(batch, n), device)[0],
            device,
        )
        return device, jnp.zeros(())

    def __call__(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Arrays, Array]:
        """Act as a `DeviceGradient`. XLA then updates the weights, so each call packs them."""
        (device,) = self.packing(jax.lax.axis_index(AXIS), weights | frozen)
        device, logits = self.both_passes(device, weights | frozen, batch)
        _, flat = self._export(device, {}, self.ops.gradient.shape)
        slices = self.ops.gradient_slices
        return {name: flat[slices[name]].reshape(a.shape) for name, a in weights.items()}, logits
