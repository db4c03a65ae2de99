"""Records a backward pass for several ranks, which may send rows in place of gradients.

A dense layer's gradient is x.T @ dy over the rows that sampling has kept. With few rows, x and dy
are far smaller than their product. Then the backward pass only sets them aside, the ranks send them
to each other, and the product comes afterwards, over the rows of all ranks in the batch's order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kjbert.kernels.backward import PRODUCTS_PER_FLUSH, TrainingOps
from kjbert.kernels.program import Buffer, Instruction
from kjbert.kernels.recording import ACTIVATIONS, WeightMatrix


class KeptRows(NamedTuple):
    """One dense layer's kept rows. Each rank's stand at the start of its part of the buffers."""

    x: Buffer  # after the activation
    dy: Buffer
    factors: Buffer  # each row's factor in the gradient, and 0 where there is no row
    kernel: WeightMatrix
    bias: str | None
    precision: str


class KeptRowOps(TrainingOps):
    """Sets the rows of some dense layers aside, and lists them in `kept_rows`.

    Args:
        arguments: those of `TrainingOps`.
        sends_rows: decides for a layer, from its most rows in a micro-batch and its matrix's shape.
        allocate: returns memory for so many floats of packed weights.
        host_rank, host_size: this rank's place among those that divide the products.
    """

    def __init__(
        self,
        *arguments: Any,
        sends_rows: Callable[[int, tuple[int, ...]], bool],
        allocate: Callable[[int], np.ndarray],
        host_rank: int,
        host_size: int,
    ) -> None:
        super().__init__(*arguments)
        self.kept_rows: list[KeptRows] = []
        self._sends_rows, self._allocate = sends_rows, allocate
        self._host_rank, self._host_size = host_rank, host_size

    def owners(self, host_size: int) -> list[int]:
        """Return for each of `kept_rows` which of a host's ranks multiplies and updates it."""
        sizes = [math.prod(self.shapes[layer.kernel.name]) for layer in self.kept_rows]
        loads, owners = [0] * host_size, [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += sizes[index]
        return owners

    def deferred(self) -> tuple[list[Instruction], list[Buffer]]:
        forward, self.instructions = self.instructions, []
        complete_after, self.complete_after = self.complete_after, {}
        for layer, owner in zip(self.kept_rows, self.owners(self._host_size), strict=True):
            if owner == self._host_rank:
                super()._dense_weight_gradients(layer.x, "identity", *layer[1:])
        self._flush()
        products, self.instructions, self.complete_after = (
            self.instructions,
            forward,
            complete_after,
        )
        return products, [buffer for layer in self.kept_rows for buffer in layer[:3]]

    def _dense_weight_gradients(
        self,
        x: Buffer,
        activation: str,
        dy: Buffer,
        factors: Buffer,
        kernel: WeightMatrix,
        bias: str | None,
        precision: str,
    ) -> None:
        names = {kernel.name, bias or kernel.name}
        # The gradient of a tied or shared matrix has other terms too, so it is always summed.
        is_only_use = self._uses[kernel.name] == 1 and not kernel.transposed
        rows, shape = self._capacity[str(x.rows)], self.shapes[kernel.name]
        if not (
            names <= self.gradient_slices.keys() and is_only_use and self._sends_rows(rows, shape)
        ):
            super()._dense_weight_gradients(x, activation, dy, factors, kernel, bias, precision)
            return
        copies = Buffer(x.rows, x.width), Buffer(x.rows, dy.width), Buffer(x.rows, 1)
        self.kept_rows.append(KeptRows(*copies, kernel, bias, precision))
        # Otherwise the copies might get memory that other devices still read in the same stage.
        self.emit("reserve", *copies)
        attributes: dict[str, float] = {"activation": ACTIVATIONS.index(activation)}
        self._first_stage.append(
            Instruction("copy_kept_rows", [x, dy, factors, *copies], attributes, self._scope)
        )
        self._read_only.add(dy)
        self._queued_weights.update(names)
        if len(self.kept_rows) % PRODUCTS_PER_FLUSH == 0:
            self._flush()
