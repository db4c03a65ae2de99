"""The step of a job in several processes.

Every process holds the whole state, and makes the same update from the same summed gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kjbert.distributed.group import ProcessGroup
from kjbert.runtime.background import background
from kjbert.runtime.mesh import aligned
from kjbert.training.optimizers import WORD
from kjbert.training.parcels import Parcel, Parcels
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
    """The step's two halves. The main thread sums over the processes while the first one runs."""

    overlaps = sparse = True  # the benchmark measures what each gains

    def __init__(self, group: ProcessGroup, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        whole, split, self._group = self._whole, self._split, group
        self._devices = list(recipe.mesh.devices)
        self._parcels = Parcels(state.weights, len(self._devices))
        self._gradients: Any = jax.jit(
            partial(gradients_of, recipe, deliver=self._parcels.deliver),
            in_shardings=(whole, whole, split),
            out_shardings=split,
            compiler_options=self._options,
        )
        # Each process pads the word table with rows of its own, to suit its devices.
        rows = state.weights[WORD].shape[0] if WORD in state.weights else 0
        self._words = min(group.exchange(rows))
        self._zeros = aligned(np.zeros(max(a.size for a in state.weights.values()), np.float32))
        self.program = self._jit(partial(take_step, recipe), split, split, split)

    def compile(self, state: State, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        first = self._gradients.lower(state.weights, frozen, batch)
        second = self.program.lower(state, self._summed(), *first.out_info[1:])

        def compile_both() -> None:
            self._gradients, self.program = self._compiled(first), second.compile()

        return compile_both

    def __call__(self, state: State, frozen: Arrays, batch: Batch) -> tuple[State, Outcome]:
        self._workspace.follow()
        self._group.exchange(None)  # past this, every process finishes the step
        passing = background(partial(self._pass, state.weights, frozen, batch))
        try:
            if not self.overlaps:
                passing.result()
            tiles = np.count_nonzero(batch.tiles.tokens, axis=1).clip(1).sum()
            for parcel in self._parcels.arriving(tiles):
                self._sum(parcel)
        finally:
            _, losses, logits = passing.result()
        loss = self._group.sum(np.asarray(losses).sum(keepdims=True))
        return self._run(state, self._summed(), self._on_first_device(loss), logits)

    def _pass(self, *arguments: Any) -> Any:
        try:
            return jax.block_until_ready(self._gradients(*arguments))
        except BaseException:
            self._parcels.abandon()
            raise

    def _sum(self, parcel: Parcel) -> None:
        if WORD not in parcel.shapes:
            self._group.sum(parcel.vectors[0])
            return
        words = parcel.arrays(parcel.vectors[0])[WORD][: self._words]
        used: Any = slice(None)
        if self.sparse:  # only the rows of the batch's words travel
            used = self._group.sum(np.array(words.any(1), np.int32)) > 0
        words[used] = self._group.sum(words[used])

    def _summed(self) -> Arrays:
        totals = (parcel.arrays(parcel.vectors[0]) for parcel in self._parcels)
        return {name: self._on_first_device(a) for each in totals for name, a in each.items()}

    def _on_first_device(self, total: np.ndarray) -> jax.Array:
        """The others get zeros, since the update adds up the devices' parts."""
        zeros, count = self._zeros[: total.size].reshape(total.shape), len(self._devices)
        shards = jax.device_put([total, *[zeros] * (count - 1)], self._devices, may_alias=True)
        shape = count * len(total), *total.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._split, shards)
