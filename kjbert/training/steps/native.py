"""The training step on the native kernels.

It is one JAX function of the Keras model's variables and a sharded batch. Each variable's replicas
are one array in the process's memory, which the update kernel changes in place.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.program import Program
from kjbert.kernels.xla_call import XlaCall
from kjbert.model.dropout import Array
from kjbert.runtime.mesh import AXIS, REPLICATED, on_each_device
from kjbert.training.steps import common
from kjbert.training.steps.common import Arrays, Batch, MicroBatch, StepResult, StepState
from kjbert.training.steps.native_gradient import NativeGradient
from kjbert.training.steps.optimizers import advance, moments_of, update_instructions

# XLA computes only the loss here, which is too small to gain by threads or by optimizing. And XLA
# rewrites and fuses arithmetic in one way for one device and in another for several, so without
# these passes turned off, the last bits of the gradient would depend on the number of devices.
_COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": "algsimp,fusion,cpu-parallel-task-assigner",
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,  # They take three times as long to compile.
}


def train_step(
    gradient: NativeGradient,
    update: XlaCall,
    weights: Arrays,
    moments: Arrays,
    factors: Array,
    batch: Batch,
) -> StepResult:
    """Run one device's part of a step. `factors` are the optimizer's, from `advance`."""
    device, logits = gradient.both_passes(jax.lax.axis_index(AXIS), weights, batch)
    _, norm = update(device, weights | moments | {"factors": factors}, ())
    return StepResult(logits, norm)


class NativeStep:
    """A `TrainStep` for one process. Call `pack` once the weights have their values."""

    def __init__(self, gradient: NativeGradient, settings: TrainingSettings, mesh: Mesh) -> None:
        self.gradient, self._settings, self._mesh = gradient, settings, mesh
        self._step: Any = None
        self._forward: Any = None
        self.update = gradient.call_of(update_instructions(gradient.ops, settings), "norm")

    @property
    def programs(self) -> list[Program]:
        """The kernel programs that a step runs, whose times make a profile."""
        return [*self.gradient.programs, self.update.program]

    def pack(self, weights: Mapping[str, np.ndarray]) -> None:
        """Pack the dense layers' weights. From then on, the update keeps them packed."""
        self.gradient.packing.program.run(weights, self.gradient.team.all_threads)

    def compile(self, state: StepState, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        step = partial(train_step, self.gradient, self.update)
        arguments = state.weights | frozen, moments_of(state.slots), np.zeros(4, np.float32), batch
        lowered = self._lowered(
            step, (REPLICATED, REPLICATED, REPLICATED, common.BATCH_SPECS), arguments
        )
        first = self.gradient.objective.is_given and self._lowered_forward(arguments[0], batch)

        def compile_all() -> None:
            self._forward, self._step = first and first.compile(), lowered.compile()

        return compile_all

    def logits(self, state: StepState, frozen: Arrays, batch: Batch) -> np.ndarray:
        logits = common.logits_in_turn(partial(self._forward, state.weights | frozen, batch), batch)
        self.gradient.team.check()
        return logits

    def __call__(
        self, state: StepState, frozen: Arrays, batch: Batch
    ) -> tuple[StepState, StepResult]:
        scalars, factors = advance(self._settings, state.slots)
        with common.ONE_STEP_AT_A_TIME:
            result = self._run(state.weights | frozen, moments_of(state.slots), factors, batch)
        self.gradient.team.check()
        return StepState(state.weights, state.slots | scalars), result

    def _run(self, weights: Arrays, moments: Arrays, factors: Array, batch: Batch) -> StepResult:
        return jax.block_until_ready(self._step(weights, moments, factors, batch))

    def _lowered_forward(self, weights: Arrays, batch: Batch) -> Any:
        """Trace the forward pass of one micro-batch, whose number is the third argument."""

        def forward(weights: Arrays, batch: Batch, number: Array) -> Array:
            device = jax.lax.axis_index(AXIS)
            return self.gradient.forward(device, weights, MicroBatch.of(batch, number))[1]

        specs = REPLICATED, common.BATCH_SPECS, REPLICATED
        return self._lowered(forward, specs, (weights, batch, np.int32(0)))

    def _lowered(self, function: Callable[..., Any], specs: Any, arguments: Any) -> Any:
        everywhere = on_each_device(function, self._mesh, specs, REPLICATED)
        shardings = jax.tree.map(partial(NamedSharding, self._mesh), specs)
        jitted = jax.jit(everywhere, in_shardings=shardings, compiler_options=_COMPILER_OPTIONS)
        return jitted.lower(*arguments)
