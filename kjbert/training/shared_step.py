"""The step of a job in several processes.

Every process holds the whole state, and makes the same update from the same summed gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kjbert.distributed.group import ProcessGroup
from kjbert.runtime.mesh import aligned
from kjbert.training.optimizers import WORD
from kjbert.training.step import (
    Arrays,
    Batch,
    Outcome,
    Recipe,
    State,
    Step,
    gradients_of,
    take_step,
)


class SharedStep(Step):
    """The step's two halves, with the sum over the processes between them."""

    def __init__(self, group: ProcessGroup, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        whole, split, self._group = self._whole, self._split, group
        self._gradients: Any = jax.jit(
            partial(gradients_of, recipe),
            in_shardings=(whole, whole, split),
            out_shardings=split,
            compiler_options=self._options,
        )
        # Each process pads the word table with rows of its own, to suit its devices.
        rows = state.weights[WORD].shape[0] if WORD in state.weights else 0
        self._words = min(group.exchange(rows))
        self.program = self._jit(partial(take_step, recipe), split, split, split)

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        first = self._gradients.lower(state.weights, frozen, batch)
        second = self.program.lower(state, *first.out_info)

        def compile_both() -> None:
            self._gradients, self.program = self._compiled(first), second.compile()

        return compile_both

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, Outcome]:
        self._workspace.follow()
        gradients, losses, logits = jax.block_until_ready(
            self._gradients(state.weights, frozen, batch)
        )
        self._group.exchange(None)  # past this, every process finishes the step
        for name in sorted(gradients):
            gradients[name] = self._summed(gradients[name], sparse=name == WORD)
        return self._run(state, gradients, self._summed(losses), logits)

    def _summed(self, array: jax.Array, sparse: bool = False) -> jax.Array:
        """The first device gets the sum over all processes' devices, and the others get zeros."""
        first, *others = (np.asarray(shard.data) for shard in array.addressable_shards)
        total = aligned(first, copy=True)
        for other in others:
            total += other
        if sparse:  # only the rows of the batch's words travel
            words = total[: self._words]
            used = self._group.sum(np.array(words.any(1), np.int32)) > 0
            words[used] = self._group.sum(words[used])
        else:
            self._group.sum(total)
        parts = [total, *[aligned(np.zeros_like(total))] * len(others)] if others else [total]
        devices = [shard.device for shard in array.addressable_shards]
        shards = jax.device_put(parts, devices, may_alias=True)
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
