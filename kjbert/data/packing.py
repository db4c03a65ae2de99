"""Shares examples out over devices, and lays each share end to end in tiles of one shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kjbert.data.examples import Examples
from kjbert.tasks.tokens import UNREAD


class Capacity(NamedTuple):
    """The one shape that a program is compiled for."""

    tokens: int  # of a tile
    examples: int  # of a tile
    longest: int  # example
    tiles: int = 1  # of a device
    picked_share: float = 1.0  # see `Task`

    @property
    def picks(self) -> int:
        """Of a tile, for a head on tokens."""
        return min(self.tokens, math.ceil(self.picked_share * self.tokens) + self.examples)


class Tile(NamedTuple):
    """What a program sees of some examples. On the host, arrays start with [devices, tiles]."""

    tokens: Any  # int32 []
    examples: Any  # int32 []
    starts: Any  # int32 [examples + 1]: the place of each [CLS], and then `tokens`
    token_ids: Any  # uint32 [tokens]
    positions: Any  # uint32 [tokens]
    segments: Any  # uint32 [tokens]
    keys: Any  # uint32 [tokens]: dropout's
    first_keys: Any  # uint32 [examples]: those of the [CLS] tokens
    features: Any = None  # float32 [tokens, hidden]: the frozen layers' output, where it is kept
    picks: Any = None  # uint32 [picks]: the tokens that a head on tokens reads, then the capacity
    targets: Any = None  # int32 [picks]


def balance(indices: np.ndarray, lengths: np.ndarray, devices: int) -> list[np.ndarray]:
    """Split a batch into shares of equally many examples, each in the batch's own order.

    No share exceeds another by more tokens than the longest example has.
    """
    loads, owner = np.zeros(devices, int), np.empty(len(indices), int)
    order = np.argsort(-lengths, kind="stable")
    for start in range(0, len(order), devices):
        dealt = order[start : start + devices]
        owner[dealt] = np.argsort(loads, kind="stable")[: len(dealt)]
        loads[owner[dealt]] += lengths[dealt]
    return [indices[owner == device] for device in range(devices)]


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


def capacity_for(tokens: int, examples: int, longest: int, tile: Capacity) -> Capacity:
    """Room for any share of at most that many tokens and examples, in tiles of at most `tile`."""
    if tokens <= tile.tokens and examples <= tile.examples:
        return Capacity(tokens, examples, longest)
    size = max(tile.tokens, 2 * longest)
    # A tile is closed when it has no room for the longest example, or has all its examples.
    tiles = 1 + tokens // (size - longest) + examples // tile.examples
    return Capacity(size, min(examples, tile.examples), longest, tiles)


def lay_out(
    examples: Examples, shares: Sequence[np.ndarray], capacity: Capacity
) -> tuple[Tile, np.ndarray]:
    """A device's tiles for each share, with dropout's keys at 0, and which example lies where.

    The second is [devices, tiles, examples], with -1 for an empty place.
    """
    outer, offsets = (len(shares), capacity.tiles), examples.offsets
    places = np.full((*outer, capacity.examples), -1)
    for own, share in zip(places, shares, strict=True):
        runs = fill(share, offsets[share + 1] - offsets[share], capacity.tokens, capacity.examples)
        for number, run in enumerate(runs):
            own[number, : len(run)] = run
    lengths = np.where(places < 0, 0, offsets[places + 1] - offsets[places])
    starts = np.zeros((*outer, capacity.examples + 1), np.int32)
    np.cumsum(lengths, axis=-1, out=starts[..., 1:])
    counts, sizes = starts[..., -1].copy(), lengths.ravel()
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    source = np.repeat(offsets[places.ravel()], sizes) + positions
    by_token = np.zeros((4, *outer, capacity.tokens), np.uint32)
    real = np.arange(capacity.tokens) < counts[..., None]
    by_token[:3, real] = examples.token_ids[source], positions, examples.segment_ids[source]
    first_keys = np.zeros(places.shape, np.uint32)
    filled = (places >= 0).sum(-1, dtype=np.int32)
    tile = Tile._make([counts, filled, starts, *by_token, first_keys, None, None, None])
    if examples.targets is None:
        return tile, places
    targets = np.full(real.shape, UNREAD, np.int32)
    targets[real] = examples.targets[source]
    picks = np.argsort(targets == UNREAD, kind="stable")[..., : capacity.picks]
    targets = np.take_along_axis(targets, picks, -1)
    picks = np.where(targets == UNREAD, capacity.tokens, picks).astype(np.uint32)
    return tile._replace(picks=picks, targets=targets), places


def owners_of(tile: Tile, places: np.ndarray) -> np.ndarray:
    """Like `places`, for each row of the logits."""
    if tile.picks is None:
        return places
    before = (tile.picks[..., None] >= tile.starts[..., None, 1:-1]).sum(-1)
    return np.where(tile.targets == UNREAD, -1, np.take_along_axis(places, before, -1))
