"""The tape of reverse-mode differentiation, and the order in which the devices compute gradients.

Each device goes backward through its own examples. The gradients of activations are sparse, so a
row that sampling has dropped costs nothing. The weights' gradients are sums over the rows of all
devices: the devices meet about once a layer, and each then computes a slice of them.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kjbert.kernels.program import (
    BARRIER,
    LINE_FLOATS,
    Argument,
    Buffer,
    Instruction,
    aligned_floats,
)
from kjbert.kernels.recording import NOT_PACKED, PRECISIONS, RecordingOps, WeightMatrix

MICRO_BATCH = Argument("micro_batch", 1)  # its number within the batch


class Sampling(NamedTuple):
    """The thresholds of sampling, as multiples of the root mean square of the gradient's sizes.

    Something smaller than its threshold is kept with a probability in proportion to its size.
    """

    examples: float  # against the other examples of the micro-batch
    input_rows: float  # a token, for the gradient of a dense layer's input, against its example's
    weight_rows: float  # the same, for the gradient of the layer's weights


@dataclass
class PackedWeights:
    """A matrix as the right operand of `x @ w` (its columns) and of `x @ w.T` (its rows)."""

    columns: np.ndarray = field(default_factory=lambda: NOT_PACKED)
    rows: np.ndarray = field(default_factory=lambda: NOT_PACKED)
    columns_precision: int = 0  # Both are indices of PRECISIONS.
    rows_precision: int = 0


class TapeOps(RecordingOps):
    """Records the forward pass in `instructions`. Then `backward` records the gradients.

    Args:
        shapes: the shape of every weight, by name. Weights are arguments of the programs.
        trained: the names of the weights that get a gradient.
        capacity: the most rows of each kind in a micro-batch.
        sampling: None for the exact gradient.
        team_threads: the number of threads of all devices together.
    """

    def __init__(
        self,
        library: Path,
        precision: str,
        shapes: Mapping[str, tuple[int, ...]],
        trained: Collection[str],
        capacity: Mapping[str, int],
        sampling: Sampling | None,
        team_threads: int,
    ) -> None:
        super().__init__(library, precision, shapes)
        self._capacity, self._sampling, self._team_threads = capacity, sampling, team_threads
        self.packed_weights: dict[str, PackedWeights] = {}
        self.kept_counts = np.zeros(5, np.int64)  # c/sampling.c adds to these.

        sizes = {name: math.prod(shapes[name]) for name in trained}
        starts = np.cumsum([0, *(size + -size % LINE_FLOATS for size in sizes.values())]).tolist()
        self.gradient = aligned_floats(starts[-1], zeros=True)  # of all trained weights
        offsets = zip(sizes, starts, strict=False)
        self.gradient_slices = {name: slice(at, at + sizes[name]) for name, at in offsets}
        # After how many of the backward pass's barriers each weight's gradient is complete.
        self.complete_after: dict[str, int] = {}

        self._tape: list[tuple[Buffer, str, Callable[[], None]]] = []
        self._gradients: dict[Buffer, Buffer | None] = {}  # has every buffer that needs one
        self._read_only: set[Buffer] = set()  # gradients that something else will still read
        self._uses = Counter[str]()
        self._first_stage: list[Instruction] = []
        self._second_stage: list[Instruction] = []
        self._queued_weights: set[str] = set()
        self._barriers = 0

    def weight(self, name: str) -> Argument:
        *rows, width = self.shapes[name]
        return Argument(name, math.prod(rows), width)

    def gradient_of(self, name: str) -> np.ndarray:
        """Return a view of one weight's part of `gradient`, as a matrix."""
        return self.gradient[self.gradient_slices[name]].reshape(-1, self.shapes[name][-1])

    def packed(self, kernel: WeightMatrix, precision: str) -> np.ndarray:
        forms = self.packed_weights.setdefault(kernel.name, PackedWeights())
        form, shape = "rows" if kernel.transposed else "columns", self.shapes[kernel.name]
        if getattr(forms, form) is NOT_PACKED:
            setattr(forms, form, self._empty_packed(shape, kernel.transposed, precision))
            setattr(forms, f"{form}_precision", PRECISIONS.index(precision))
        return getattr(forms, form)

    def packing_instructions(self) -> list[Instruction]:
        """Return the kernel calls that fill `packed_weights` from the weights."""
        return [
            Instruction(
                "pack_weights",
                [self.weight(name), w.columns, w.rows],
                {"columns_precision": w.columns_precision, "rows_precision": w.rows_precision},
            )
            for name, w in self.packed_weights.items()
        ]

    def backward(self, logits: Buffer) -> list[Instruction]:
        """Return the instructions that take the gradient of the `logits` to that of the weights.

        Their argument "d_logits" has the rows of the whole micro-batch. Sampling also reads
        "examples", which gives each row's example, and a uniform random number "draw".
        """
        forward, self.instructions = self.instructions, []
        local, sparse = Argument("d_logits", logits.rows, logits.width, True), sparse_like(logits)
        if self._sampling:
            rows = self._capacity[str(logits.rows)]
            whole = Argument("d_logits", rows, logits.width), Argument("examples", rows)
            operands = local, *whole, Argument("draw", 1), sparse, self.kept_counts
            self.emit("sample_examples", *operands, threshold=self._sampling.examples)
        else:
            self.emit("to_sparse", local, sparse)
        self._gradients[logits] = sparse
        for output, scope, differentiate in reversed(self._tape):
            if self._gradients[output]:
                with self.scope(scope):
                    differentiate()
        self._flush()
        backward, self.instructions = self.instructions, forward
        self._tape.clear()  # Its functions refer to this object, whose memory must go promptly.
        return backward

    def deferred(self) -> tuple[list[Instruction], list[Buffer]]:
        """Return what `backward` has left for later, and the buffers that must last until then."""
        return [], []

    def _record(
        self, y: Buffer, inputs: Collection[object], differentiate: Callable[[], None]
    ) -> Buffer:
        """Put an operation on the tape, if any of its `inputs` needs a gradient."""
        if any(each in self._gradients or each in self.gradient_slices for each in inputs):
            self._gradients[y] = None
            self._tape.append((y, self._scope, differentiate))
        return y

    def _gradient(self, y: Buffer) -> Buffer:
        gradient = self._gradients[y]
        assert gradient
        return gradient

    def _accumulator(self, x: Buffer) -> Buffer:
        """Return the gradient of `x` so far, in a buffer that may be changed in place."""
        gradient = self._gradients[x]
        if gradient and gradient not in self._read_only:
            return gradient
        self.emit("clear", fresh := sparse_like(x))
        if gradient:
            self.emit("accumulate", gradient, fresh)
        self._gradients[x] = fresh
        return fresh

    def _add_gradient(self, x: Buffer, gradient: Buffer) -> None:
        """Add `gradient` to that of `x`, if `x` needs one."""
        if self._gradients.get(x):
            self.emit("accumulate", gradient, self._accumulator(x))
        elif x in self._gradients:
            self._gradients[x] = gradient

    def _queue(
        self,
        names: Sequence[str | None],
        kernel: str,
        *operands: Buffer,
        second: bool = False,
        **more: float,
    ) -> None:
        """Queue a kernel that computes the gradients of the weights `names` from all devices.

        It runs in the next `_flush`: after the first barrier, or after the `second`.
        """
        trained = [name for name in names if name and name in self.gradient_slices]
        if not trained:
            return
        if self._queued_weights.intersection(trained):  # Two kernels must not add to one at once.
            self._flush()
        # The gradient of a frozen weight, or of a bias that the layer lacks, is thrown away.
        shapes = [self.shapes[name] if name else self.shapes[trained[0]][-1:] for name in names]
        gradients = [
            self.gradient_of(name) if name and name in trained else np.zeros(shape, "f4")
            for name, shape in zip(names, shapes, strict=True)
        ]
        attributes = {"shared": any(name in self.complete_after for name in trained), **more}
        instruction = Instruction(
            kernel, [MICRO_BATCH, *operands, *gradients], attributes, self._scope
        )
        (self._second_stage if second else self._first_stage).append(instruction)
        self._read_only.update(operands)
        self._queued_weights.update(trained)

    def _flush(self) -> None:
        """Record the queued kernels in two stages, each behind a barrier."""
        if self._queued_weights:
            self.instructions += [BARRIER, *self._first_stage, BARRIER, *self._second_stage]
            self._barriers += 2
        self.complete_after |= dict.fromkeys(self._queued_weights, self._barriers + 1)
        self._first_stage, self._second_stage, self._queued_weights = [], [], set()


def sparse_like(x: Buffer) -> Buffer:
    """Return a buffer for the gradient of `x`, with a mask of the rows that are present."""
    return Buffer(x.rows, x.width, present=Buffer(x.rows, 1))
