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
from kjbert.distributed.group import ProcessGroup
from kjbert.kernels.program import Program
from kjbert.kernels.xla_call import XlaCall
from kjbert.model.dropout import Array
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.runtime.background import background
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
        return lambda: setattr(self, "_step", lowered.compile())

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

    def _lowered(self, function: Callable[..., Any], specs: Any, arguments: Any) -> Any:
        everywhere = on_each_device(function, self._mesh, specs, REPLICATED)
        shardings = jax.tree.map(partial(NamedSharding, self._mesh), specs)
        jitted = jax.jit(everywhere, in_shardings=shardings, compiler_options=_COMPILER_OPTIONS)
        return jitted.lower(*arguments)


class MultiProcessStep(NativeStep):
    """The same step in three functions, between which the host sums over the processes.

    Every process holds the whole state, and makes the same update from the same summed gradient.
    Each layer's gradient is summed as soon as it is complete, while the backward pass goes on.
    """

    def __init__(
        self, gradient: NativeGradient, settings: TrainingSettings, mesh: Mesh, group: ProcessGroup
    ) -> None:
        super().__init__(gradient, settings, mesh)
        self._group = group

    def compile(self, state: StepState, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        def forward(weights: Arrays, batch: Batch, number: Array) -> Array:
            device, micro_batch = jax.lax.axis_index(AXIS), MicroBatch.of(batch, number)
            return self.gradient.forward(device, weights, micro_batch)[1]

        def backward(weights: Arrays, batch: Batch, number: Array, logits: Array) -> Any:
            device, micro_batch = jax.lax.axis_index(AXIS), MicroBatch.of(batch, number)
            return self.gradient.backward(device, weights, micro_batch, logits)

        def update(arrays: Arrays, factors: Array) -> Array:
            return self.update(jax.lax.axis_index(AXIS), arrays | {"factors": factors}, ())[1]

        weights, factors = state.weights | frozen, np.zeros(4, np.float32)
        arguments, specs = (
            (weights, batch, np.int32(0)),
            (REPLICATED, common.BATCH_SPECS, REPLICATED),
        )
        first = self._lowered(forward, specs, arguments)
        second = self._lowered(backward, (*specs, REPLICATED), (*arguments, first.out_info))
        third = self._lowered(
            update, (REPLICATED, REPLICATED), (weights | moments_of(state.slots), factors)
        )

        def compile_all() -> None:
            self._forward, self._backward = first.compile(), second.compile()
            self._update = third.compile()

        return compile_all

    def _run(self, weights: Arrays, moments: Arrays, factors: Array, batch: Batch) -> StepResult:
        group, team, results = self._group, self.gradient.team, []
        group.exchange(None)  # Past this, every process finishes the step.
        for number in range(batch.micro_batches):
            logits = np.array(self._forward(weights, batch, np.int32(number)))
            team.check()
            arguments = weights, batch, np.int32(number), group.sum(logits)
            passed = team.wait_for_barriers(0)
            backward = background(partial(self._run_backward, *arguments))
            try:
                if number == batch.micro_batches - 1:
                    self._sum_gradient(passed, backward.result)
            finally:
                results.append(backward.result())
        norm = jax.block_until_ready(self._update(weights | moments, factors))
        return StepResult(np.stack([logits for _, logits in results]), norm)

    def _run_backward(self, *arguments: Any) -> Any:
        try:
            return jax.block_until_ready(self._backward(*arguments))
        except BaseException:
            self.gradient.team.fail()
            raise

    def _sum_gradient(self, passed: int, wait_for_end: Callable[[], Any]) -> None:
        """Sum each bucket over the processes as soon as the running backward pass completes it.

        `passed` is the number of barriers that the team had passed before that pass began.
        """
        ops, team = self.gradient.ops, self.gradient.team
        last = max(ops.complete_after.values())
        for barriers, part in self._gradient_buckets():
            if barriers == last:
                wait_for_end()
            else:
                team.wait_for_barriers(passed + barriers)
            team.check()
            self._group.sum(ops.gradient[part])
        if WORD_EMBEDDINGS in ops.gradient_slices:  # Only the rows of the batch's words travel.
            wait_for_end()
            words = ops.gradient_of(WORD_EMBEDDINGS)
            used = self._group.sum(np.array(words.any(1), np.int32)) > 0
            words[used] = self._group.sum(words[used])

    def _gradient_buckets(self) -> list[tuple[int, slice]]:
        """Return slices of the gradient, each with the barrier after which it is complete."""
        ops = self.gradient.ops
        buckets: list[list[int]] = []
        for name, part in ops.gradient_slices.items():
            barriers = 0 if name == WORD_EMBEDDINGS else ops.complete_after.get(name, 0)
            if buckets and buckets[-1][0] == barriers:
                buckets[-1][2] = part.stop
            else:
                buckets.append([barriers, part.start, part.stop])
        return [(after, slice(start, stop)) for after, start, stop in sorted(buckets) if after]
