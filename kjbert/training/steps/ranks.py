"""The native training step of several ranks, each of which has a share of the batch's examples.

While the backward pass goes on, the ranks send each layer's kept rows, or else sum its gradient:
whichever is smaller. The ranks of one host share one copy of the weights and the moments, and
divide the update among themselves. Every host makes the same update.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from kjbert.config.settings import TrainingSettings
from kjbert.kernels.kept_rows import KeptRowOps, KeptRows
from kjbert.kernels.program import LINE_FLOATS, ROW_KINDS, Program
from kjbert.model.dropout import Array
from kjbert.model.names import WORD_EMBEDDINGS
from kjbert.runtime.background import background
from kjbert.runtime.mesh import AXIS, REPLICATED
from kjbert.runtime.planning.cost_model import TYPICAL_KEPT_SHARES, rows_are_smaller
from kjbert.training.batches import BatchLayout
from kjbert.training.steps.common import (
    BATCH_SPECS,
    Arrays,
    Batch,
    MicroBatch,
    StepResult,
    StepState,
)
from kjbert.training.steps.native import NativeStep
from kjbert.training.steps.native_gradient import NativeGradient
from kjbert.training.steps.optimizers import moments_of, square_instructions, update_instructions

if TYPE_CHECKING:
    from kjbert.distributed.mpi import Host, MpiGroup, Transfers


def ops_for_ranks(
    layout: BatchLayout, gradients: str, group: "MpiGroup", host: "Host", *arguments: Any
) -> KeptRowOps:
    """Return the `TrainingOps` of these `arguments` for one rank. All ranks choose alike."""
    share = TYPICAL_KEPT_SHARES.weight_rows if gradients == "sampled" else 1
    on_host = min(group.exchange(host.size))

    def sends_rows(rows: int, shape: tuple[int, ...]) -> bool:
        return rows_are_smaller(share * rows * layout.micro_batches, shape, on_host)

    place = {"host_rank": host.rank, "host_size": host.size}
    return KeptRowOps(*arguments, sends_rows=sends_rows, allocate=host.allocate, **place)


class MultiRankStep(NativeStep):
    """The step as several JAX functions, between and beside which the main thread calls MPI."""

    def __init__(
        self,
        gradient: NativeGradient,
        settings: TrainingSettings,
        mesh: Mesh,
        layout: BatchLayout,
        group: "MpiGroup",
        host: "Host",
    ) -> None:
        super().__init__(gradient, settings, mesh)
        assert isinstance(gradient.ops, KeptRowOps)
        self._ops = ops = gradient.ops
        self._tile, self._group, self._host = layout.tile, group, host
        places = group.exchange([host.rank, host.size])
        owners = {size: ops.owners(size) for _, size in places}
        # For each dense layer whose rows travel: the ranks that need them, one on every host.
        self._receivers = {
            layer.kernel.name: [r for r, (own, size) in enumerate(places) if owners[size][n] == own]
            for n, layer in enumerate(ops.kept_rows)
        }
        summed = dict(ops.gradient_slices)
        shares = dict.fromkeys(summed, (host.rank, host.size))
        pieces = []  # of the gradient, whose squares this rank adds to the norm
        for layer in ops.kept_rows:
            for name in filter(None, (layer.kernel.name, layer.bias)):
                part = summed.pop(name)
                del shares[name]
                if group.rank in self._receivers[layer.kernel.name]:
                    shares[name] = 0, 1
                    pieces.append(ops.gradient[part])
        for part in _joined(summed.values()):
            pieces.append(np.array_split(ops.gradient[part], host.size)[host.rank])
        # Unless the head shares the word embeddings, only the batch's words have a gradient.
        self._sums_words = WORD_EMBEDDINGS in summed and WORD_EMBEDDINGS not in ops.packed_weights
        if self._sums_words:
            del summed[WORD_EMBEDDINGS]
        self._summed = summed
        squaring, self._squares = square_instructions(pieces)
        self._square_sum = np.zeros((1, 1))
        # Hosts with other numbers of ranks would round the norm differently, so one decides.
        self._computes_norm = bool(host.sum(group.leads))
        self._squaring = gradient.call_of(squaring)
        update = update_instructions(ops, settings, shares, self._square_sum)
        self.update = gradient.call_of(update, "norm")
        self._buckets = list(self._plan_buckets())

    @property
    def programs(self) -> list[Program]:
        return [*super().programs, self._squaring.program]

    def pack(self, weights: Mapping[str, np.ndarray]) -> None:
        if self._host.rank == 0:  # The others read the result only after the first step's exchange.
            super().pack(weights)

    def compile(self, state: StepState, frozen: Arrays, batch: Batch) -> Callable[[], None]:
        gradient, device = self.gradient, partial(jax.lax.axis_index, AXIS)

        def backward(weights: Arrays, batch: Batch, number: Array, logits: Array) -> Any:
            return gradient.backward(device(), weights, MicroBatch.of(batch, number), logits)

        def multiply(extents: Array, number: Array) -> Array:
            return gradient.deferred(device(), {"tile": extents, "micro_batch": number})[0]

        def square(nothing: Array) -> Array:
            return self._squaring(device() + nothing, {})[0]

        def update(arrays: Arrays, factors: Array) -> Array:
            return self.update(device(), arrays | {"factors": factors}, ())[1]

        weights, number, two = state.weights | frozen, np.int32(0), (REPLICATED, REPLICATED)
        arguments, specs = (weights, batch, number), (REPLICATED, BATCH_SPECS, REPLICATED)
        first = self._lowered_forward(weights, batch)
        lowered = [
            first,
            self._lowered(backward, (*specs, REPLICATED), (*arguments, first.out_info)),
            self._lowered(multiply, two, (np.zeros((len(ROW_KINDS), 4), np.int32), number)),
            self._lowered(square, (REPLICATED,), (number,)),
            self._lowered(update, two, (weights | moments_of(state.slots), np.zeros(4, "f4"))),
        ]

        def compile_all() -> None:
            compiled = (each.compile() for each in lowered)
            self._forward, self._backward, self._multiply, self._square, self._update = compiled

        return compile_all

    def logits(self, state: StepState, frozen: Arrays, batch: Batch) -> np.ndarray:
        self._group.exchange(None)
        return self._group.sum(super().logits(state, frozen, batch))

    def _run(self, weights: Arrays, moments: Arrays, factors: Array, batch: Batch) -> StepResult:
        group, team, results = self._group, self.gradient.team, []
        tiles = self._tile.tile_of(np.asarray(batch.tiles))
        words = np.unique(tiles.token_ids).tolist() if self._sums_words else []
        # Past this exchange, every rank finishes the step.
        extents, words = zip(
            *group.exchange([tiles.extents[0, ..., 2:].tolist(), words]), strict=True
        )
        last = int(batch.micro_batches) - 1
        for number in map(np.int32, range(last + 1)):
            spans = np.array(extents)[:, number]  # [ranks, kinds of rows, start and stop]
            if number == 0 and self.gradient.objective.is_given:  # `logits` left its activations
                logits = np.zeros(self.gradient.logits_shape, np.float32)
            else:
                logits = np.array(self._forward(weights, batch, number))
            team.check()
            arguments = weights, batch, number, group.sum(logits)
            passed, transfers = team.wait_for_barriers(0), group.transfers()
            backward = background(partial(self._run_backward, *arguments))
            try:
                self._start_transfers(transfers, backward, passed, spans, number == last)
            finally:
                results.append(backward.result()[1])
            team.check()
            if self._sums_words and number == last:
                table, used = (
                    self._ops.gradient_of(WORD_EMBEDDINGS),
                    np.unique(np.concatenate(words)),
                )
                table[used] = group.sum(table[used])
            transfers.finish()
            if self._ops.kept_rows:
                whole = np.outer(spans[-1, :, 1], [0, 1, 0, 1]).astype(np.int32)
                jax.block_until_ready(self._multiply(whole, number))
        if self._computes_norm:
            jax.block_until_ready(self._square(np.int32(0)))
        team.check()
        self._square_sum[:] = group.sum(self._squares.sum(keepdims=True))
        norm = jax.block_until_ready(self._update(weights | moments, factors))
        self._host.sum()  # The other ranks' parts of the update are done too.
        return StepResult(np.stack(results), norm)

    def _run_backward(self, *arguments: Any) -> Any:
        try:
            return jax.block_until_ready(self._backward(*arguments))
        except BaseException:
            self.gradient.team.fail()
            raise

    def _start_transfers(
        self, transfers: "Transfers", backward: Future[Any], passed: int, spans: Any, sums: bool
    ) -> None:
        """Start each bucket's transfers as soon as the running `backward` pass has completed it.

        The team had `passed` so many barriers before that pass. Gradients travel only with `sums`.
        """
        team, end = self.gradient.team, max(self._ops.complete_after.values())

        def is_complete(barriers: int) -> bool:
            return backward.done() or team.wait_for_barriers(0) >= passed + barriers

        for barriers, parts, layers in self._buckets:
            transfers.advance(until=partial(is_complete, barriers))
            if barriers == end:  # No barrier follows the last kernels.
                backward.result()
            else:
                team.wait_for_barriers(passed + barriers)
            team.check()
            for layer in layers:
                self._send_rows(transfers, layer, spans[:, ROW_KINDS.index(str(layer.x.rows))])
            for part in parts if sums else ():
                transfers.sum(self._ops.gradient[part])

    def _send_rows(self, transfers: "Transfers", layer: KeptRows, spans: np.ndarray) -> None:
        """Start moving a layer's kept rows. `spans` has each rank's first row and its stop."""
        own, receivers = self._group.rank, self._receivers[layer.kernel.name]
        x, dy, factors = map(self.gradient.memory_of, layer[:3])
        start, stop = spans[own]
        kept = slice(start, start + np.count_nonzero(factors[start:stop]))
        for rank in receivers:
            for array in (x[kept], dy[kept], factors[start:stop]) if rank != own else ():
                transfers.send(array, rank)
        for rank, (start, stop) in enumerate(spans if own in receivers else ()):
            for array in (x, dy, factors) if rank != own else ():
                transfers.receive(array[start:stop], rank)

    def _plan_buckets(self) -> Iterator[tuple[int, list[slice], list[KeptRows]]]:
        """Yield a number of barriers, with the gradients and the rows that are complete by then."""
        after = self._ops.complete_after
        for barriers in sorted(set(after.values())):
            parts = (part for name, part in self._summed.items() if after.get(name) == barriers)
            layers = [each for each in self._ops.kept_rows if after[each.kernel.name] == barriers]
            yield barriers, _joined(parts), layers


def _joined(parts: Iterable[slice]) -> list[slice]:
    """Merge those of the gradient's ascending slices that only padding separates."""
    merged: list[slice] = []
    for part in parts:
        if merged and part.start == LINE_FLOATS * math.ceil(merged[-1].stop / LINE_FLOATS):
            part = slice(merged.pop().start, part.stop)
        merged.append(part)
    return merged
