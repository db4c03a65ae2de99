"""Makes each step's batch, as a function of the seed and the step alone."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kjbert.data.capacity import plan_capacity
from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity, Tile, balance, lay_out, owners_of
from kjbert.kernels.dropout import token_keys
from kjbert.spec import Architecture
from kjbert.tasks import Task, TokenTask
from kjbert.training.schedule import Schedule
from kjbert.training.step import Batch

_AHEAD = 8
_ALL = slice(None)


class Drawn(NamedTuple):
    """A step's batch, and what the host knows of it. Keras's `fit()` carries it as its input."""

    batch: Batch
    places: np.ndarray  # [devices, tiles, examples]: each example's index, or -1
    owners: np.ndarray  # [devices, tiles, picks]: the same for each pick
    totals: np.ndarray  # the step's number, and of all processes the counted picks and the tokens


def make_batch(
    examples: Examples,
    shares: Sequence[np.ndarray],
    capacity: Capacity,
    seed: int,
    step: int,
    factor: float,
) -> tuple[Batch, np.ndarray, np.ndarray]:
    """The first three fields of `Drawn`. Each loss counts `factor` times its weight."""
    tile, places = lay_out(examples, shares, capacity)
    tile = with_keys(tile, places, seed, step)
    owners = owners_of(tile, places)
    weights = 1.0 if examples.weights is None else examples.weights[owners]
    factors = np.where(owners < 0, 0, weights * factor).astype(np.float32)
    labels = examples.truth[places] if tile.targets is None else tile.targets
    return Batch(tile, labels, factors), places, owners


def with_keys(tile: Tile, places: np.ndarray, seed: int, step: int) -> Tile:
    """Fill in dropout's keys."""
    real = np.arange(tile.keys.shape[-1]) < tile.tokens[..., None]
    owners = np.repeat(places, np.diff(tile.starts).ravel())
    tile.keys[real] = token_keys(seed, step, owners, tile.positions[real])
    tile.first_keys[places >= 0] = tile.keys[real][tile.positions[real] == 0]
    return tile


class Batches:
    """Every example once an epoch, in a full shuffle, shared out over the devices by tokens.

    `devices` counts those of all processes, and only the `own` ones get tiles. `word_rows` gives
    each token id's row in the table that is trained.
    """

    def __init__(
        self,
        task: Task,
        examples: Examples,
        schedule: Schedule,
        architecture: Architecture,
        word_rows: np.ndarray,
        devices: int,
        own: slice = _ALL,
    ) -> None:
        self._examples, self._schedule, self._word_rows = examples, schedule, word_rows
        self._task, self._devices, self._own = task, devices, own
        self._counted = np.ones(len(examples), int)
        self._lengths, self._epoch, self._order = examples.lengths, -1, np.zeros(0, int)
        size, longest = min(schedule.settings.train_batch_size, len(examples)), self._lengths.max()
        most = max(
            np.add.reduceat(
                self._lengths[self._shuffle(epoch)], range(0, len(examples), size)
            ).max()
            for epoch in range(-(-schedule.total // schedule.steps_per_epoch))
        )
        tokens = min(most, most // devices + longest)
        self.capacity = plan_capacity(
            architecture, int(tokens), -(-size // devices), int(longest), schedule.settings.pack
        )._replace(picked_share=task.picked_share)

    def indices(self, step: int) -> np.ndarray:
        epoch, number = divmod(step - 1, self._schedule.steps_per_epoch)
        if epoch != self._epoch:
            self._begin(epoch)
        size = self._schedule.settings.train_batch_size
        return self._order[number * size : (number + 1) * size]

    def make(self, step: int) -> Drawn:
        settings, indices = self._schedule.settings, self.indices(step)
        shares = balance(indices, self._lengths[indices], self._devices)[self._own]
        # Every pick weighs 1 / counted in the end. With scale_loss each device's loss has that
        # factor already, and the gradients are summed.
        counted = max(1, self._counted[indices].sum())
        factor = (1 if settings.scale_loss else self._devices) / counted
        batch, places, owners = make_batch(
            self._examples, shares, self.capacity, settings.seed, step, factor
        )
        batch.tiles.token_ids[...] = self._word_rows[batch.tiles.token_ids]
        return Drawn(batch, places, owners, np.array([step, counted, self._lengths[indices].sum()]))

    def ahead(self, first: int) -> Generator[Drawn, None, None]:
        """The batches from step `first` on, made in a thread that stays a few steps ahead.

        It makes several at a time, since it competes for the interpreter with the start of a step.
        """

        def make_from(start: int) -> list[Drawn]:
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
        if isinstance(task, TokenTask) and shown.targets is not None:
            ids, targets = task.of_epoch(shown.token_ids, shown.targets, shown.offsets, seed, epoch)
            self._examples = replace(shown, token_ids=ids, targets=targets)
            self._counted = np.add.reduceat(task.counted(targets), shown.offsets[:-1], dtype=int)

    def _shuffle(self, epoch: int) -> np.ndarray:
        seed = self._schedule.settings.seed
        return np.random.default_rng([seed, epoch]).permutation(len(self._lengths))
