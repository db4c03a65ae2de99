"""What changes in training when several processes share it.

Every process holds the whole state and makes the same update from the same summed gradient. Only
the gradient and the validation's logits are computed in parts.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import jax
import numpy as np

from kjbert.runtime.background import background
from kjbert.runtime.mesh import aligned
from kjbert.runtime.team import Team
from kjbert.training.history import History, Scores, StepRecord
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
from kjbert.training.validation import Scored, Snapshot, Validation


class SharedStep(Step):
    """The step's two halves, with the sum over the processes between them."""

    def __init__(self, team: Team, recipe: Recipe, state: State) -> None:
        super().__init__(recipe, state)
        whole, split, self._team = self._whole, self._split, team
        self._gradients: Any = jax.jit(
            partial(gradients_of, recipe),
            in_shardings=(whole, whole, split),
            out_shardings=split,
            compiler_options=self._options,
        )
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
        self._team.exchange(None)  # past this, every process finishes the step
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
            rows = self._team.sum(np.array(total.any(1), np.int32)) > 0
            total[rows] = self._team.sum(total[rows])
        else:
            self._team.sum(total)
        parts = [total, *[aligned(np.zeros_like(total))] * len(others)] if others else [total]
        devices = [shard.device for shard in array.addressable_shards]
        shards = jax.device_put(parts, devices, may_alias=True)
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


class SharedValidation(Validation):
    """Each process scores its part of the examples in the background. All count one result."""

    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team, self._own = team, slice(team.process, None, team.size)
        self._part: Future[dict[str, np.ndarray]] | None = None

    def start(self, snapshot: Snapshot, check: Callable[[], None]) -> None:
        assert self.pending is None
        self.pending = snapshot
        self._part = background(lambda: self._logits(snapshot, check))

    def collect(self, block: bool) -> None:
        team = self._team
        if self._part is None or not (block or all(team.exchange(self._part.done()))):
            return
        assert self.pending is not None
        part = self._part.result()
        team.exchange(None)
        logits = {name: team.sum(own) for name, own in part.items()}
        own = self._judge(self.pending, logits)
        # The last digit of a score may depend on the processor, and no decision must.
        scored = Scored(own.step, team.from_leader(own.scores), own.logits, own.weights)
        self._part, self._result = None, Future()
        self._result.set_result(scored)
        super().collect(block=True)

    def close(self) -> None:
        self._cancelled = True
        if self._part is not None:
            wait([self._part])
        super().close()


class UnwrittenHistory(History):
    """For the processes that leave the job directory to process 0."""

    def open(self) -> None:
        pass

    def add_step(self, record: StepRecord) -> None:
        self._numbers.extend(record)

    def add_validation(self, step: int, scores: Scores) -> None:
        self.validations[step] = scores

    def close(self) -> None:
        pass

    def tidy(self) -> None:
        pass
