"""Packs examples end to end, without padding, into the arrays that the encoder reads."""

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
    """The examples that one device runs at a time. The head reads only the *selected* tokens."""

    # int32 [3, 4]. A row each for the tokens, the examples and the selected tokens: the start and
    # stop of this tile's within the micro-batch, then the start and stop of its process's.
    extents: Any
    starts: Any  # int32 [examples + 1]: each example's first token, then the number of tokens
    token_ids: Any  # int32 [tokens]
    positions: Any  # int32 [tokens]
    segments: Any  # int32 [tokens]
    keys: Any  # uint32 [tokens]: the random keys for dropout and sampling
    selected_starts: Any  # int32 [examples + 1]: like `starts`, for the selected tokens
    selected: Any  # int32 [selected]: their indexes among the tokens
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
    """The largest sizes that a tile may have. XLA compiles one program for each capacity."""

    tokens: int
    examples: int
    selected: int

    @classmethod
    def of(cls, tokens: int, examples: int, selected_share: float) -> "Capacity":
        """Allow one selected token for each example, plus `selected_share` of all tokens."""
        return cls(tokens, examples, min(tokens, math.ceil(selected_share * tokens) + examples))

    def places(self) -> Tile:
        """Return each field's slice of a tile that is stored as one int32 vector, for speed."""
        by_token, starts, by_selected = [self.tokens] * 4, self.examples + 1, [self.selected] * 3
        ends = itertools.accumulate([12, starts, *by_token, starts, *by_selected], initial=0)
        return Tile._make(slice(start, stop) for start, stop in itertools.pairwise(ends))

    def empty_vectors(self, *outer: int) -> np.ndarray:
        """Return an array of shape [*outer, size] of empty tiles, each stored as one vector."""
        return np.zeros((*outer, self.places()[-1].stop), np.int32)

    def tile_of(self, vectors: Any) -> Tile:
        """Split such vectors, from NumPy or JAX, into a tile's fields. In NumPy they are views."""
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
    """Pack the examples at `indices` into a tile.

    Also return, for each selected token, its example's position in `indices`. With a `window`, a
    longer example becomes several of the tile's. The random keys depend on `seed`, `step`, the
    example's index and the token's position. Without a seed they are arbitrary.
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
    if examples.prompt_lengths is not None:  # Pooling starts at an example's selected token.
        selected = selected + examples.prompt_lengths[indices]
    if examples.targets is not None:
        selected = np.flatnonzero(examples.targets[source] != UNREAD)
        targets = examples.targets[source[selected]]
    extents = [[0, count] * 2 for count in (len(owners), len(starts) - 1, len(selected))]
    by_token = examples.token_ids[source], positions, examples.segment_ids[source]
    by_selected = selected.searchsorted(starts), selected
    keys = keys.astype(np.uint32)
    fields = [np.asarray(array, np.int32) for array in (extents, starts, *by_token)]
    fields += [keys, *(array.astype(np.int32) for array in by_selected), keys[selected]]
    return Tile._make([*fields, targets.astype(np.int32)]), owners[selected]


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
    """Return `parts + 1` indexes that cut examples into runs of about equally many tokens.

    No run exceeds the mean by more than the longest example.
    """
    ends = lengths.cumsum()
    return np.searchsorted(ends - lengths / 2, np.arange(parts + 1) * (lengths.sum() / parts))


def balance(indices: np.ndarray, lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Divide `indices` into `parts` shares with equally many examples, keeping their order.

    No share exceeds another by more tokens than the longest example has.
    """
    loads, owner = np.zeros(parts, int), np.empty(len(indices), int)
    order = np.argsort(-lengths, kind="stable")
    for start in range(0, len(order), parts):
        next_longest = order[start : start + parts]
        owner[next_longest] = np.argsort(loads, kind="stable")[: len(next_longest)]
        loads[owner[next_longest]] += lengths[next_longest]
    return [indices[owner == part] for part in range(parts)]


def fill(indices: np.ndarray, lengths: np.ndarray, tokens: int, examples: int) -> list[np.ndarray]:
    """Cut `indices` into the longest runs of at most `tokens` tokens and `examples` examples."""
    ends, runs, start = np.cumsum(lengths), [], 0
    while start < len(indices):
        fitting = np.searchsorted(ends, ends[start] - lengths[start] + tokens, "right")
        stop = min(int(fitting), start + examples)
        assert stop > start
        runs.append(indices[start:stop])
        start = stop
    return runs
