"""Makes each step's batch, as a function of the seed and the step alone."""

from collections.abc import Generator, Iterable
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

_PREFETCHED = 8  # batches that are made at a time


class HostBatch(NamedTuple):
    """A step's batch, with the bookkeeping that stays on the host. All its leaves are arrays."""

    batch: Batch
    owners: np.ndarray  # [micro-batches, labels]: the index of each label's example, or -1
    counts: np.ndarray  # [3]: the step's number, the positions in its loss, and its tokens


@dataclass(frozen=True)
class BatchLayout:
    """How a batch is cut into micro-batches, which run in turn, and those into one tile a device.

    On the native kernels, neither the micro-batches nor the order of their examples depend on the
    devices. XLA computes a tile's empty rows too, so there all tiles get equally many examples.
    """

    native: bool
    devices: int  # of all processes
    micro_batches: int  # the most that a batch has
    token_limit: int  # A micro-batch exceeds this by at most one example.
    whole: Capacity  # the array sizes of a whole micro-batch
    tile: Capacity  # those of one device's part of it
    longest: int  # the longest sequence that the encoder sees
    window: int | None  # the length at which examples are cut into windows, if any is longer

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
        divided_limit: int | None = None,
    ) -> Self:
        """Return the layout for batches of at most so many `tokens` and `examples`.

        No example has over `longest` tokens. `engine` is "native", "xla", or "stock" for KerasNLP's
        own layers. Where one micro-batch is not enough, `divided_limit` lowers their tokens.
        """
        window, share = (task.window, task.selected_share) if task else (None, 0)
        window = window if window and longest > window else None
        native, limit = engine == "native", micro_batch_tokens(architecture)
        if divided_limit and tokens > limit:
            limit = min(limit, divided_limit)
        count = -(-tokens // limit)
        if engine == "stock":
            count = -(-examples // (devices * max(1, STOCK_TILE_TOKENS // longest)))
        count = min(count, examples)

        def capacity(tokens: int, examples: int) -> Capacity:
            return Capacity.of(tokens, examples + (tokens // window if window else 0), share)

        if native:
            whole = capacity(min(tokens, limit + longest), examples)
            tile = capacity(min(whole.tokens, whole.tokens // devices + longest + 1), examples)
        else:
            parts = count * devices
            tile = capacity(min(tokens, tokens // parts + longest), -(-examples // parts))
            whole = Capacity(*(devices * size for size in tile))
        return cls(native, devices, count, limit, whole, tile, window or longest, window)

    def fitted_to(self, batches: Iterable[np.ndarray]) -> Self:
        """Leave room only for as many examples as the micro-batches of these `batches` have.

        Each is its examples' lengths. This matters where an example's logits are a whole vector.
        """
        if not self.native:  # There the examples are dealt out evenly.
            return self
        alone = replace(self, devices=1)
        most = max(len(part) for lengths in batches for (part,) in alone.divide(lengths, lengths))
        whole, tile = (Capacity.of(each.tokens, most, 0) for each in (self.whole, self.tile))
        return replace(self, whole=whole, tile=tile)

    def divide(self, indices: np.ndarray, lengths: np.ndarray) -> list[list[np.ndarray]]:
        """Divide a batch's example `indices` by micro-batch, and then by device."""
        if not self.native:
            count = min(self.micro_batches, -(-len(indices) // self.devices))
            dealt = balance(indices, lengths, self.micro_batches * self.devices)
            return [dealt[n * self.devices :][: self.devices] for n in range(count)]
        cuts = even_cuts(lengths, min(-(-lengths.sum() // self.token_limit), self.micro_batches))
        parts = zip(np.split(indices, cuts[1:-1]), np.split(lengths, cuts[1:-1]), strict=True)
        return [np.split(part, even_cuts(n, self.devices)[1:-1]) for part, n in parts if len(part)]


def make_batch(
    examples: Examples,
    indices: np.ndarray,
    layout: BatchLayout,
    local: slice,
    seed: int,
    step: int,
    factor: float,
) -> tuple[Batch, np.ndarray]:
    """Return the `batch` and the `owners` of a `HostBatch` for the examples at `indices`.

    Only the `local` devices get tiles. Each loss counts `factor` times its example's weight.
    """
    lengths = examples.offsets[indices + 1] - examples.offsets[indices]
    micro_batches = layout.divide(indices, lengths)
    shape = layout.micro_batches, layout.whole.selected
    tiles = layout.tile.empty_vectors(len(range(layout.devices)[local]), layout.micro_batches)
    owners, labels = np.full(shape, -1), np.zeros(shape, np.int32)
    example_numbers = np.full(shape, layout.whole.selected, np.int32)
    for number, by_device in enumerate(micro_batches):
        chosen = np.concatenate(by_device)
        whole, example_of = lay_out(examples, chosen, layout.window, seed, step)
        cuts = np.cumsum([0, *map(len, by_device)])  # where each device's examples start
        if layout.window:
            cuts = example_of.searchsorted(cuts)
        local_cuts = cuts[local.start or 0 :][: len(tiles) + 1]
        split_tile(whole, local_cuts, layout.tile.tile_of(tiles[:, number]))
        example_numbers[number, : len(example_of)] = example_of
        labels[number, : len(whole.targets)] = whole.targets
        labelled = chosen if layout.window else chosen[example_of]
        owners[number, : len(labelled)] = labelled
    weights = 1.0 if examples.weights is None else examples.weights[owners]
    targets = Targets(
        labels=labels if examples.targets is not None else examples.truth[owners],
        weights=np.where(owners < 0, 0, weights * factor).astype(np.float32),
        examples=example_numbers,
        draw=np.random.default_rng([seed, step, 0]).random(layout.micro_batches, np.float32),
    )
    return Batch(tiles, targets, np.array(len(micro_batches), np.int32)), owners


class Batches:
    """A run's batches, which show every example once an epoch, in a full shuffle.

    `devices` counts those of all processes, of which this one has the `local` ones. `word_rows`
    gives each token id's row in the embedding table that is trained.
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
        local: slice,
    ) -> None:
        self._examples, self._schedule, self._word_rows = examples, schedule, word_rows
        self._task, self._local = task, local
        self._counted = np.ones(len(examples), int)  # each example's positions in the loss
        self._lengths, self._epoch, self._order = examples.lengths, -1, np.zeros(0, int)
        self.layout = self._plan(architecture, engine, devices)

    def indices(self, step: int) -> np.ndarray:
        """Return the indices of the examples of `step`, which counts from 1."""
        epoch, number = divmod(step - 1, self._schedule.steps_per_epoch)
        if epoch != self._epoch:
            self._begin_epoch(epoch)
        size = self._schedule.settings.train_batch_size
        return self._order[number * size : (number + 1) * size]

    def make(self, step: int) -> HostBatch:
        """Return the batch of `step`."""
        seed, indices = self._schedule.settings.seed, self.indices(step)
        counted = max(1, self._counted[indices].sum())
        batch, owners = make_batch(
            self._examples, indices, self.layout, self._local, seed, step, 1 / counted
        )
        ids = batch.tiles[..., self.layout.tile.places().token_ids]
        ids[...] = self._word_rows[ids]
        counts = step, counted, self._lengths[indices].sum()
        return HostBatch(batch, owners, np.array(counts, np.int32))

    def prefetch(self, first: int) -> Generator[HostBatch, None, None]:
        """Yield the batches from step `first` on, which a thread makes a few steps ahead.

        The thread makes several at a time, since it competes for the GIL with the start of a step.
        """

        def make_from(start: int) -> list[HostBatch]:
            return [self.make(step) for step in range(start, min(start + _PREFETCHED, end))]

        end = self._schedule.total + 1
        with ThreadPoolExecutor(1, "kjbert-pack") as packer:
            ready = make_from(first)
            for start in range(first + _PREFETCHED, end + _PREFETCHED, _PREFETCHED):
                upcoming = packer.submit(make_from, start)
                yield from ready
                ready = upcoming.result()

    def _plan(self, architecture: Architecture, engine: str, devices: int) -> BatchLayout:
        """Return a layout that holds the largest batch of the run."""
        schedule, count = self._schedule, len(self._examples)
        size = min(schedule.settings.train_batch_size, count)
        epochs = range(-(-schedule.total // schedule.steps_per_epoch))
        orders = (shuffled(count, schedule.settings.seed, epoch) for epoch in epochs)
        starts = range(0, count, size)
        tokens = max(np.add.reduceat(self._lengths[order], starts).max() for order in orders)
        sizes = {"tokens": int(tokens), "examples": size, "longest": int(self._lengths.max())}
        return BatchLayout.plan(architecture, self._task, engine, devices, **sizes)

    def _begin_epoch(self, epoch: int) -> None:
        """Shuffle, and let the task draw the epoch's inputs anew, as masked-LM does its masks."""
        task, old, seed = self._task, self._examples, self._schedule.settings.seed
        self._epoch, self._order = epoch, shuffled(len(old), seed, epoch)
        if old.targets is not None:
            ids, targets = task.epoch_inputs(old.token_ids, old.targets, old.offsets, seed, epoch)
            self._examples = replace(old, token_ids=ids, targets=targets)
            self._counted = np.add.reduceat(task.counted(targets), old.offsets[:-1], dtype=int)
