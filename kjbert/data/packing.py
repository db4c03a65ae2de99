"""Lays examples end to end, without padding, in the arrays that the encoder reads."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from kjbert.data.examples import Examples
from kjbert.model.context import ModelInputs
from kjbert.model.dropout import token_keys
from kjbert.model.ops import RowLayout
from kjbert.tasks.tokens import UNREAD


class Tile(NamedTuple):
    """The examples that one device runs at a time. A *pick* is a token that the head reads."""

    # int32 [3, 4]. For the tokens, the examples and the selected: where this tile's start and stop
    # among those of its micro-batch, and where those of its process do.
    extents: Any
    starts: Any  # int32 [examples + 1]: each example's first token, and then their number
    token_ids: Any  # int32 [tokens]
    positions: Any  # int32 [tokens]
    segments: Any  # int32 [tokens]
    keys: Any  # uint32 [tokens]: what dropout and sampling hash
    selected_starts: Any  # int32 [examples + 1]: like `starts`, for the selected
    selected: Any  # int32 [selected]: the token of each
    selected_keys: Any  # uint32 [selected]
    targets: Any  # int32 [selected]: the labels of a task that reads single tokens

    def model_inputs(self, longest: int, features: Any = None) -> ModelInputs:
        """Return the inputs of a forward pass on `JaxOps`. No example has over `longest` tokens."""
        tokens, examples, selected = self.extents[:, 1] - self.extents[:, 0]
        rows = RowLayout(tokens, self.keys, examples, self.starts)
        head_rows = RowLayout(selected, self.selected_keys, examples, self.selected_starts)
        by_token = self.token_ids, self.positions, self.segments
        return ModelInputs(
            *by_token, rows, head_rows, longest, self.selected, self.targets, features
        )


class Capacity(NamedTuple):
    """The most rows of each kind that some tiles have. XLA compiles for one capacity."""

    tokens: int
    examples: int
    selected: int

    @classmethod
    def of(cls, tokens: int, examples: int, selected_share: float) -> "Capacity":
        """Each example has one pick, and at most `selected_share` of its tokens more."""
        return cls(tokens, examples, min(tokens, math.ceil(selected_share * tokens) + examples))

    def places(self) -> Tile:
        """Where each field lies when a tile is one vector of int32, which is quicker to hand to
        JAX."""
        tokens, starts, selected = self.tokens, self.examples + 1, self.selected
        sizes = Tile(
            12, starts, tokens, tokens, tokens, tokens, starts, selected, selected, selected
        )
        ends = itertools.accumulate(sizes)
        return Tile._make(slice(end - size, end) for end, size in zip(ends, sizes, strict=True))

    def empty_vectors(self, *outer: int) -> np.ndarray:
        """Tiles without examples, each as one vector."""
        return np.zeros((*outer, self.places()[-1].stop), np.int32)

    def tile_of(self, vectors: Any) -> Tile:
        """The fields of such vectors, from NumPy or JAX. In NumPy they are views."""
        tile = Tile._make(vectors[..., place] for place in self.places())
        extents = tile.extents.reshape(*vectors.shape[:-1], 3, 4)
        keys, selected_keys = tile.keys.view(np.uint32), tile.selected_keys.view(np.uint32)
        return tile._replace(extents=extents, keys=keys, selected_keys=selected_keys)


def lay_out(
    examples: Examples,
    indices: np.ndarray,
    window: int | None = None,
    seed: int | None = None,
    step: int = 0,
) -> tuple[Tile, np.ndarray]:
    """The tile of these examples, and for each pick the place of its example in `indices`.

    With a `window`, a longer example becomes several of the tile's. The keys follow from `seed`,
    `step`, the example's index and the position. Without a seed they are arbitrary.
    """
    first = examples.offsets[indices]
    lengths = examples.offsets[indices + 1] - first
    owners = np.arange(len(indices)).repeat(lengths)
    positions = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
    source = first[owners] + positions
    keys = positions if seed is None else token_keys(seed, step, indices[owners], positions)
    positions = positions % window if window else positions
    starts = np.append(np.flatnonzero(positions == 0), len(owners))
    selected, targets = starts[:-1], np.zeros(len(starts) - 1)
    if examples.targets is not None:
        selected = np.flatnonzero(examples.targets[source] != UNREAD)
        targets = examples.targets[source[selected]]
    extents = [[0, count] * 2 for count in (len(owners), len(starts) - 1, len(selected))]
    by_token = examples.token_ids[source], positions, examples.segment_ids[source]
    first_fields = (np.asarray(each, np.int32) for each in (extents, starts, *by_token))
    keys, by_selected = keys.astype(np.uint32), (selected.searchsorted(starts), selected)
    last_fields = (
        *(each.astype(np.int32) for each in by_selected),
        keys[selected],
        targets.astype("i4"),
    )
    return Tile._make([*first_fields, keys, *last_fields]), owners[selected]


def split_tile(whole: Tile, cuts: np.ndarray, parts: Tile) -> None:
    """Fill `parts`, one tile for each device of a process, with runs of the examples of `whole`.

    Device d gets the examples from cuts[d] to cuts[d + 1].
    """
    bounds = np.stack([whole.starts[cuts], cuts, whole.selected_starts[cuts]], axis=1)
    parts.extents[..., 0], parts.extents[..., 1] = bounds[:-1], bounds[1:]
    parts.extents[..., 2], parts.extents[..., 3] = bounds[0], bounds[-1]
    for device, extents in enumerate(parts.extents.tolist()):
        tokens, examples, selected = (slice(start, stop) for start, stop, _, _ in extents)
        for name, rows in (("starts", tokens), ("selected_starts", selected)):
            starts = getattr(parts, name)[device]
            starts[:] = rows.stop - rows.start
            starts[: examples.stop - examples.start] = getattr(whole, name)[examples] - rows.start
        for names, rows in ((_BY_TOKEN, tokens), (_BY_SELECTED, selected)):
            for name in names:
                getattr(parts, name)[device, : rows.stop - rows.start] = getattr(whole, name)[rows]
        parts.selected[device, : selected.stop - selected.start] -= tokens.start


_BY_TOKEN = ("token_ids", "positions", "segments", "keys")
_BY_SELECTED = ("selected", "selected_keys", "targets")


def even_cuts(lengths: np.ndarray, parts: int) -> np.ndarray:
    """Where to cut some examples, in their order, into runs of about equally many tokens.

    There are `parts + 1` cuts. No run exceeds the mean by more than the longest example.
    """
    ends = lengths.cumsum()
    return np.searchsorted(ends - lengths / 2, np.arange(parts + 1) * (lengths.sum() / parts))


def balance(indices: np.ndarray, lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Deal some examples into shares of equally many, each in the examples' own order.

    No share exceeds another by more tokens than the longest example has.
    """
    loads, owner = np.zeros(parts, int), np.empty(len(indices), int)
    order = np.argsort(-lengths, kind="stable")
    for start in range(0, len(order), parts):
        dealt = order[start : start + parts]
        owner[dealt] = np.argsort(loads, kind="stable")[: len(dealt)]
        loads[owner[dealt]] += lengths[dealt]
    return [indices[owner == part] for part in range(parts)]


def fill(indices: np.ndarray, lengths: np.ndarray, tokens: int, examples: int) -> list[np.ndarray]:
    """Cut the examples, in their order, into the longest runs within both limits."""
    ends, runs, start = np.cumsum(lengths), [], 0
    while start < len(indices):
        fitting = np.searchsorted(ends, ends[start] - lengths[start] + tokens, "right")
        stop = min(int(fitting), start + examples)
        assert stop > start
        runs.append(indices[start:stop])
        start = stop
    return runs
