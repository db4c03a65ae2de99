"""The training step on the native kernels.

It is one JAX function of the Keras model's variables and a sharded batch. Each variable's replicas
are one array in the process's memory, which the update kernel changes in place.
"""

from collections.abc import Callable, Iterator, Mapping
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
from kjbert.training.steps.common import (
    BATCH_SPECS,
    ONE_STEP_AT_A_TIME,
    Arrays,
    Batch,
    MicroBatch,
    State,
    StepResult,
)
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
    """One device's part of a step."""
    device, logits = gradient.both_passes(jax.lax.axis_index(AXIS), weights, batch)
    _, norm = update(device, weights | moments | {"factors": factors}, ())
    return StepResult(logits, norm)


class NativeStep:
    """See `Step`. Call `pack` once the weights have their values."""

    def __init__(self, gradient: NativeGradient, settings: TrainingSettings, mesh: Mesh) -> None:
        self.gradient, self._settings, self._mesh = gradient, settings, mesh
        self.update = gradient.call_of(update_instructions(gradient.ops, settings), "norm")

    @property
    def programs(self) -> list[Program]:
        """Those that a step runs, for a profile."""
        return [*self.gradient.programs, self.update.program]

    def pack(self, weights: Mapping[str, np.ndarray]) -> None:
        """Pack the dense layers' weights. From then on, the update keeps them packed."""
        team = self.gradient.team
        self.gradient.packing.program.run(weights, team.devices * team.threads)

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        step = partial(train_step, self.gradient, self.update)
        given = state.weights | frozen, moments_of(state.slots), np.zeros(4, np.float32), batch
        lowered = self._lowered(step, (REPLICATED, REPLICATED, REPLICATED, BATCH_SPECS), given)
        return lambda: setattr(self, "_step", lowered.compile())

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, StepResult]:
        scalars, factors = advance(self._settings, state.slots)
        with ONE_STEP_AT_A_TIME:
            result = self._run(state.weights | frozen, moments_of(state.slots), factors, batch)
        self.gradient.team.check()
        return State(state.weights, state.slots | scalars), result

    def _run(self, weights: Arrays, moments: Arrays, factors: Array, batch: Batch) -> StepResult:
        return jax.block_until_ready(self._step(weights, moments, factors, batch))  # type: ignore[attr-defined]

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

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        def forward(weights: Arrays, batch: Batch, number: Array) -> Array:
            device, micro_batch = jax.lax.axis_index(AXIS), MicroBatch.of(batch, number)
            return self.gradient.forward(device, weights, micro_batch)[1]

        def backward(weights: Arrays, batch: Batch, number: Array, logits: Array) -> Any:
            device, micro_batch = jax.lax.axis_index(AXIS), MicroBatch.of(batch, number)
            return self.gradient.backward(device, weights, micro_batch, logits)

        def update(arrays: Arrays, factors: Array) -> Array:
            return self.update(jax.lax.axis_index(AXIS), arrays | {"factors": factors}, ())[1]

        weights = state.weights | frozen
        given, specs = (weights, batch, np.int32(0)), (REPLICATED, BATCH_SPECS, REPLICATED)
        first = self._lowered(forward, specs, given)
        second = self._lowered(backward, (*specs, REPLICATED), (*given, first.out_info))
        given_last = weights | moments_of(state.slots), np.zeros(4, np.float32)
        third = self._lowered(update, (REPLICATED, REPLICATED), given_last)

        def compile_all() -> None:
            self._forward, self._backward, self._update = (
                f.compile() for f in (first, second, third)
            )

        return compile_all

    def _run(self, weights: Arrays, moments: Arrays, factors: Array, batch: Batch) -> StepResult:
        group, team, results = self._group, self.gradient.team, []
        group.exchange(None)  # Past this, every process finishes the step.
        for number in range(batch.micro_batches):
            logits = np.array(self._forward(weights, batch, np.int32(number)))
            team.check()
            given = weights, batch, np.int32(number), group.sum(logits)
            passed, passing = team.wait_for_barriers(0), background(partial(self._pass, *given))
            try:
                if number == batch.micro_batches - 1:
                    self._sum_gradient(passed, passing.result)
            finally:
                results.append(passing.result())
        norm = jax.block_until_ready(self._update(weights | moments, factors))
        return StepResult(np.stack([logits for _, logits in results]), norm)

    def _pass(self, *arguments: Any) -> Any:
        try:
            return jax.block_until_ready(self._backward(*arguments))
        except BaseException:
            self.gradient.team.fail()
            raise

    def _sum_gradient(self, passed: int, wait_for_end: Callable[[], Any]) -> None:
        """`passed` is the number of barriers that the team had passed before the backward pass."""
        ops, team = self.gradient.ops, self.gradient.team
        last = max(ops.complete_after.values())
        for barriers, part in self._complete_parts():
            if barriers == last:
                wait_for_end()
            else:
                team.wait_for_barriers(passed + barriers)
            team.check()
            self._group.sum(ops.gradient[part])
        if WORD_EMBEDDINGS in ops.places:  # Only the rows of the batch's words travel.
            wait_for_end()
            words = ops.gradient_of(WORD_EMBEDDINGS)
            used = self._group.sum(np.array(words.any(1), np.int32)) > 0
            words[used] = self._group.sum(words[used])

    def _complete_parts(self) -> Iterator[tuple[int, slice]]:
        """Runs of the gradient, each with the barriers after which it is complete."""
        ops = self.gradient.ops
        runs: list[list[int]] = []
        for name, place in ops.places.items():
            barriers = 0 if name == WORD_EMBEDDINGS else ops.complete_after.get(name, 0)
            if runs and runs[-1][0] == barriers:
                runs[-1][2] = place.stop
            else:
                runs.append([barriers, place.start, place.stop])
        return (
            (barriers, slice(start, stop)) for barriers, start, stop in sorted(runs) if barriers
        )
