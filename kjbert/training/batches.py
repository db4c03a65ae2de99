"""Makes each step's batch, as a function of the seed and the step alone."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity, balance, even_cuts, lay_out, split_tile
from kjbert.keras_bridge.stock import STOCK_TILE_TOKENS
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.cost_model import micro_batch_tokens
from kjbert.tasks import Task
from kjbert.training.schedule import Schedule, shuffled
from kjbert.training.steps.common import Batch, Targets

_AHEAD = 8  # batches that are made at a time


class HostBatch(NamedTuple):
    """A step's batch, and what the host knows of it. Keras's `fit()` carries it as its input."""

    batch: Batch
    owners: np.ndarray  # [micro-batches, labels]: the index of each label's example, or -1
    totals: np.ndarray  # the step's number, its counted picks and its tokens


@dataclass(frozen=True)
class BatchLayout:
    """How a batch is cut into micro-batches, which run in turn, and those into the devices' tiles.

    For the native kernels, the batch alone decides the micro-batches and the order of their
    examples. XLA pays for a tile's empty places, so for it the examples are dealt into tiles of
    equally many.
    """

    native: bool
    devices: int  # of all processes
    micro_batches: int  # at most
    token_limit: int  # that a micro-batch passes by at most one example
    whole: Capacity  # of a micro-batch
    tile: Capacity
    longest: int  # that the encoder sees at a time
    window: int | None

    @classmethod
    def plan(
        cls,
        architecture: Architecture,
        task: Task | None,
        engine: str,
        devices: int,
        *,
        tokens: int,
        examples: int,
        longest: int,
    ) -> Self:
        """For batches of at most so many `tokens` and `examples`, none longer than `longest`.

        `engine` is "native", "xla" or "stock".
        """
        window, share = (task.window, task.selected_share) if task else (None, 0)
        window = window if window and longest > window else None
        limit = micro_batch_tokens(architecture)
        count = -(-tokens // limit)
        if engine == "stock":
            count = -(-examples // (devices * max(1, STOCK_TILE_TOKENS // longest)))
        count = min(count, examples)

        def capacity(tokens: int, examples: int) -> Capacity:
            return Capacity.of(tokens, examples + (tokens // window if window else 0), share)

        if engine == "native":
            whole = capacity(min(tokens, limit + longest), examples)
            tile = capacity(min(whole.tokens, whole.tokens // devices + longest + 1), examples)
        else:
            parts = count * devices
            tile = capacity(min(tokens, tokens // parts + longest), -(-examples // parts))
            whole = Capacity(*(devices * size for size in tile))
        return cls(
            engine == "native", devices, count, limit, whole, tile, window or longest, window
        )

    def shares(self, indices: np.ndarray, lengths: np.ndarray) -> list[list[np.ndarray]]:
        """For each micro-batch, the examples of each device."""
        if not self.native:
            count = min(self.micro_batches, -(-len(indices) // self.devices))
            dealt = balance(indices, lengths, self.micro_batches * self.devices)
            return [dealt[n * self.devices :][: self.devices] for n in range(count)]
        cuts = even_cuts(lengths, min(-(-lengths.sum() // self.token_limit), self.micro_batches))
        parts = zip(np.split(indices, cuts[1:-1]), np.split(lengths, cuts[1:-1]), strict=True)
        return [
            np.split(part, even_cuts(sizes, self.devices)[1:-1])
            for part, sizes in parts
            if len(part)
        ]


def make_batch(
    examples: Examples,
    indices: np.ndarray,
    layout: BatchLayout,
    own: slice,
    seed: int,
    step: int,
    factor: float,
) -> tuple[Batch, np.ndarray]:
    """The first two fields of `HostBatch`, with tiles for the `own` devices.

    Each loss counts `factor` times its example's weight.
    """
    micro_batches = layout.shares(
        indices, examples.offsets[indices + 1] - examples.offsets[indices]
    )
    rows = layout.micro_batches, layout.whole.selected
    tiles = layout.tile.empty_vectors(len(range(layout.devices)[own]), layout.micro_batches)
    owners, places = np.full(rows, -1), np.full(rows, layout.whole.selected, np.int32)
    labels = np.zeros(rows, np.int32)
    for number, shares in enumerate(micro_batches):
        chosen = np.concatenate(shares)
        whole, picks_places = lay_out(examples, chosen, layout.window, seed, step)
        cuts = np.cumsum([0, *map(len, shares)])
        if layout.window:
            cuts = picks_places.searchsorted(cuts)
        split_tile(
            whole, cuts[own.start or 0 :][: len(tiles) + 1], layout.tile.tile_of(tiles[:, number])
        )
        places[number, : len(picks_places)], labels[number, : len(whole.targets)] = (
            picks_places,
            whole.targets,
        )
        labelled = chosen if layout.window else chosen[picks_places]
        owners[number, : len(labelled)] = labelled
    weights = 1.0 if examples.weights is None else examples.weights[owners]
    targets = Targets(
        labels=labels if examples.targets is not None else examples.truth[owners],
        weights=np.where(owners < 0, 0, weights * factor).astype(np.float32),
        examples=places,
        draw=np.random.default_rng([seed, step, 0]).random(layout.micro_batches, np.float32),
    )
    return Batch(tiles, targets, np.array(len(micro_batches), np.int32)), owners


class Batches:
    """Every example once an epoch, in a full shuffle.

    `devices` counts those of all processes, and only the `own` ones get tiles. `word_rows` gives
    each token id's row in the table that is trained.
    """

    def __init__(
        self,
        task: Task,
        examples: Examples,
        schedule: Schedule,
        architecture: Architecture,
        engine: str,
        word_rows: np.ndarray,
        devices: int,
        own: slice,
    ) -> None:
        self._examples, self._schedule, self._word_rows = examples, schedule, word_rows
        self._task, self._own = task, own
        self._counted = np.ones(len(examples), int)
        self._lengths, self._epoch, self._order = examples.lengths, -1, np.zeros(0, int)
        size = min(schedule.settings.train_batch_size, len(examples))
        firsts = range(0, len(examples), size)
        epochs = range(-(-schedule.total // schedule.steps_per_epoch))
        most = max(np.add.reduceat(self._lengths[self._shuffle(n)], firsts).max() for n in epochs)
        sizes = {"tokens": int(most), "examples": size, "longest": int(self._lengths.max())}
        self.layout = BatchLayout.plan(architecture, task, engine, devices, **sizes)

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step, which counts from 1."""
        epoch, number = divmod(step - 1, self._schedule.steps_per_epoch)
        if epoch != self._epoch:
            self._begin(epoch)
        size = self._schedule.settings.train_batch_size
        return self._order[number * size : (number + 1) * size]

    def make(self, step: int) -> HostBatch:
        seed, indices = self._schedule.settings.seed, self.indices(step)
        counted = max(1, self._counted[indices].sum())
        batch, owners = make_batch(
            self._examples, indices, self.layout, self._own, seed, step, 1 / counted
        )
        ids = batch.tiles[..., self.layout.tile.places().token_ids]
        ids[...] = self._word_rows[ids]
        totals = step, counted, self._lengths[indices].sum()
        return HostBatch(batch, owners, np.array(totals, np.int32))

    def ahead(self, first: int) -> Generator[HostBatch, None, None]:
        """The batches from step `first` on, made in a thread that stays a few steps ahead.

        It makes several at a time, since it competes for the interpreter with the start of a step.
        """

        def make_from(start: int) -> list[HostBatch]:
            return [self.make(step) for step in range(start, min(start + _AHEAD, end))]

        end = self._schedule.total + 1
        with ThreadPoolExecutor(1, "kjbert-pack") as packer:
            made = make_from(first)
            for start in range(first + _AHEAD, end + _AHEAD, _AHEAD):
                making = packer.submit(make_from, start)
                yield from made
                made = making.result()

    def _begin(self, epoch: int) -> None:
        self._epoch, self._order = epoch, self._shuffle(epoch)
        task, shown, seed = self._task, self._examples, self._schedule.settings.seed
        if shown.targets is not None:
            ids, targets = task.of_epoch(shown.token_ids, shown.targets, shown.offsets, seed, epoch)
            self._examples = replace(shown, token_ids=ids, targets=targets)
            self._counted = np.add.reduceat(task.counted(targets), shown.offsets[:-1], dtype=int)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return shuffled(len(self._lengths), self._schedule.settings.seed, epoch)
