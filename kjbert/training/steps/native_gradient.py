"""The forward and backward passes on the native kernels, as parts of a JAX function.

The kernels give a micro-batch's logits. JAX computes the loss, and hands its gradient back to the
kernels. They leave the weights' gradient in one array, which the
process's devices share.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from kjbert.kernels.backward import Sampling, TrainingOps
from kjbert.kernels.library import Team
from kjbert.kernels.program import (
    BARRIER,
    SELECTED,
    TOKENS,
    Argument,
    Instruction,
    MemoryPlan,
    Program,
)
from kjbert.kernels.recording import recorded_inputs
from kjbert.kernels.xla_call import XlaCall
from kjbert.model.dropout import Array
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture
from kjbert.runtime.mesh import AXIS
from kjbert.training.batches import BatchLayout
from kjbert.training.steps.common import (
    Arrays,
    Batch,
    MicroBatch,
    Objective,
    over_micro_batches,
)


@dataclass(frozen=True)
class NativeModelSpec:
    """What the native passes compute."""

    library: Path
    architecture: Architecture
    shapes: Mapping[str, tuple[int, ...]]  # of all weights, the head's included
    trained: Collection[str]
    precision: str
    sampling: Sampling | None
    frozen: int = 0  # see `ForwardPass`
    reads_features: bool = False  # whether tiles bring the frozen layers' output


class NativeGradient:
    """Holds the programs of both passes, the activations' memory, the packed weights and the
    gradient. Its methods are traced on each device, under `shard_map`.

    `device` is always the device's number, as the call before returned it: see `XlaCall`.
    """

    def __init__(
        self, spec: NativeModelSpec, objective: Objective, layout: BatchLayout, team: Team
    ) -> None:
        self._objective, self.team = objective, team
        arch, rows = spec.architecture, layout.whole._asdict()
        self.ops = ops = TrainingOps(
            *(spec.library, spec.precision, spec.shapes, spec.trained),
            *(rows, spec.sampling, team.devices * team.threads),
        )
        inputs = recorded_inputs()
        if spec.reads_features:
            inputs = inputs._replace(
                features=ops.copy(Argument("features", TOKENS, arch.hidden_size))
            )
        names = {name: name for name in spec.shapes}
        logits = ForwardPass(arch, ops, names, inputs, True, spec.frozen).logits()
        self._logits_shape = layout.whole.selected, logits.width
        gathered = (
            Argument("logits", SELECTED, logits.width, True),
            Argument("logits", *self._logits_shape),
        )
        forward = [*ops.instructions, BARRIER, Instruction("all_gather", [logits, *gathered])]
        backward = ops.backward(logits)
        plan = MemoryPlan([*forward, *backward], kept=[logits])
        slots = plan.allocate(rows)
        fields = {name: place.start for name, place in layout.tile.places()._asdict().items()}
        self._forward = XlaCall(
            Program(spec.library, forward, plan, ["logits"], fields), team, slots
        )
        self._backward = XlaCall(Program(spec.library, backward, plan, [], fields), team, slots)
        packing = [
            Instruction(
                "pack_weights",
                [ops.weight(name), forms.columns, forms.rows],
                {"precision": forms.precision},
            )
            for name, forms in ops.packed_weights.items()
        ]
        self.packing = self.call_of([*packing, BARRIER])
        whole = Argument("gradient", 1, len(ops.gradient))
        self._export = self.call_of(
            [BARRIER, Instruction("copy", [ops.gradient, whole])], "gradient"
        )

    @property
    def programs(self) -> list[Program]:
        return [self._forward.program, self._backward.program]

    def call_of(self, instructions: Sequence[Instruction], *outputs: str) -> XlaCall:
        """Another program for the same team, which has no buffers."""
        return XlaCall(
            Program(self.ops.library, instructions, MemoryPlan(()), outputs), self.team, ()
        )

    def forward(
        self, device: Array, weights: Arrays, micro_batch: MicroBatch
    ) -> tuple[Array, Array]:
        """Return the device, and the logits of this process's devices, among zeros."""
        device, logits = self._forward(device, weights | micro_batch._asdict(), self._logits_shape)
        return device, logits

    def backward(
        self, device: Array, weights: Arrays, micro_batch: MicroBatch, logits: Array
    ) -> tuple[Array, Array]:
        """Add a micro-batch to the gradient, from the `logits` of all processes.

        Return the device, and the logits of each label.
        """
        d_logits, logits = jax.grad(self._objective, has_aux=True)(logits, micro_batch.targets)
        given = {"d_logits": d_logits, "tile": micro_batch.tile, "micro_batch": micro_batch.number}
        return self._backward(device, weights | micro_batch.targets._asdict() | given)[0], logits

    def both_passes(self, device: Array, weights: Arrays, batch: Batch) -> tuple[Array, Array]:
        """`forward` and `backward` for each micro-batch. Return the device and all the logits."""

        def run(micro_batch: MicroBatch, device: Array) -> tuple[Array, Array]:
            device, logits = self.forward(device, weights, micro_batch)
            return self.backward(device, weights, micro_batch, logits)

        return over_micro_batches(run, batch, device, self._logits_shape[1])

    def __call__(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Arrays, Array]:
        """A `DeviceGradient`, for an optimizer that XLA applies. It packs the weights anew."""
        (device,) = self.packing(jax.lax.axis_index(AXIS), weights | frozen)
        device, logits = self.both_passes(device, weights | frozen, batch)
        _, whole = self._export(device, {}, self.ops.gradient.shape)
        return {n: whole[self.ops.places[n]].reshape(a.shape) for n, a in weights.items()}, logits
