"""A job's state, batches and compiled step: training without files or validation."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding

from kjbert.data.examples import Examples, JobData
from kjbert.data.packing import Capacity, Tile
from kjbert.data.passages import inference_windows
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import DivergedError
from kjbert.inference.scorer import Forward, Scorer, packed_capacity
from kjbert.kernels.choice import choose_form, make_ops
from kjbert.kernels.native import NativeOps
from kjbert.model.encoder import Encoder, Named, PackedEncoder
from kjbert.model.stock import StockEncoder
from kjbert.model.windows import encoder_for
from kjbert.runtime.background import background
from kjbert.runtime.mesh import WHOLE, local_mesh, place
from kjbert.runtime.plan import CorePlan
from kjbert.spec import Architecture, Weights
from kjbert.tasks import TokenTask
from kjbert.training.batches import Batches, Drawn, with_keys
from kjbert.training.binding import bind_devices
from kjbert.training.frozen import FrozenOutputs
from kjbert.training.history import StepRecord
from kjbert.training.optimizers import KerasUpdate, NativeUpdate
from kjbert.training.schedule import Schedule
from kjbert.training.shared_step import SharedStep
from kjbert.training.state import TrainState
from kjbert.training.step import Batch, Recipe, Step, Update, slot_spec

log = logging.getLogger(__name__)

_ALONE, _ALL = ProcessGroup(), slice(None)


class Learner:
    """Making one traces the step. `compile` may then run in a thread, beside `load`."""

    def __init__(
        self,
        schedule: Schedule,
        architecture: Architecture,
        data: JobData,
        cores: CorePlan,
        eval_batch_size: int,
        group: ProcessGroup = _ALONE,
    ) -> None:
        assert data.train is not None
        settings, task, architecture = (
            schedule.settings,
            data.task,
            architecture.for_task(data.task),
        )
        self.schedule, self._architecture, self.data = schedule, architecture, data
        self._examples, self._group, scale = data.lessons, group, (0.0, 1.0)
        if data.recipe == "auto" and (scale := task.target_scale(data.train.truth)) != (0, 1):
            scaled = (self._examples.truth - scale[0]) / scale[1]
            self._examples = dataclasses.replace(self._examples, labels=scaled)
        self.scale = scale
        self._mesh = mesh = local_mesh(cores.devices)
        self._frozen = settings.frozen_blocks(architecture)
        self._form = choose_form(settings.kernels, settings.pack)
        self._threads = cores.threads_a_device
        redrawn = isinstance(task, TokenTask) and task.redraws
        self._keeps_frozen = self._frozen and settings.pack and not redrawn
        shown = [e.in_windows(task)[0] for key, e in data.splits.items() if key != "test"]
        self._longest = max(int(each.lengths.max()) for each in (self._examples, *shown))
        self.state = state = TrainState(
            architecture,
            data.task.num_outputs,
            settings,
            self._examples,
            mesh,
            scale,
            data.splits.values(),
        )
        devices, own = group.devices(mesh.size)
        self.batches = Batches(
            task, self._examples, schedule, architecture, state.word_rows, devices, own
        )
        self.frozen_outputs: FrozenOutputs | None = None

        ops = make_ops(self._form, settings.precision, self._threads)
        self._factor = 1.0 if settings.scale_loss else 1 / devices
        update: Update
        self._bind = None
        if isinstance(ops, NativeOps):
            self._bind = partial(bind_devices, ops.library, cores)
            update = NativeUpdate(ops, mesh, settings, self._factor)
        else:
            state.build()
            lazy, (weights, slots) = settings.optimizer == "lazy_adam", map(list, state.variables)
            update = KerasUpdate(state.model.optimizer, weights, slots, self._factor, lazy)
        encoder = self._encoder(settings.precision, self.batches.capacity.longest)
        scoring = self._encoder("float32", self._longest)
        self._scorer = Scorer(task, scoring, mesh, self._longest, eval_batch_size)
        recipe = Recipe(mesh, encoder, task.losses, update, self._threads, task.digest)
        shared = partial(SharedStep, group) if group.size > 1 else Step
        self.step = shared(recipe, state.values)
        self.compile = self.step.compile(state.values, state.frozen, self._first_batch())

    def load(self, initial: Weights, saved: dict[str, np.ndarray] | None = None) -> None:
        """See `TrainState.load`."""
        state, settings = self.state, self.schedule.settings
        loading = background(lambda: state.load(initial, saved))
        if state.model is None:
            state.build()
        loading.result()
        state.synchronize()
        if self._keeps_frozen:
            # In float32, since validation shares them.
            ops, room = make_ops(self._form, "float32", self._threads), self.batches.capacity
            make = partial(PackedEncoder, self._architecture, ops, frozen=self._frozen)
            encoder = encoder_for(self.data.task, self._longest, make)
            capacity = Capacity(room.tokens + self._longest, room.examples, self._longest)
            weights = {
                n: place(a, self._mesh, WHOLE, False) for n, a in state.frozen_weights.items()
            }
            features = Forward(encoder.features, self._mesh, capacity)
            self.frozen_outputs = FrozenOutputs(
                features, weights, int(settings.frozen_cache_gb * 1e9)
            )

    def outcomes(
        self, weights: Weights, own: slice = _ALL, check: Callable[[], None] = lambda: None
    ) -> dict[str, np.ndarray]:
        """Each validation set's, for its `own` examples. `check` may raise to stop."""
        placed = self._placed(weights)
        return {
            name: self._scorer.results(
                placed, split, own, self._completer(name, split, check), judged=True
            )
            for name, split in self.data.evals.items()
        }

    def logits(self, weights: Weights, examples: Examples) -> np.ndarray:
        """For some of the job's examples."""
        complete = self._completer(None, examples, lambda: None)
        return self._scorer.results(self._placed(weights), examples, _ALL, complete)

    def summaries(self, weights: Weights, examples: Examples, pooled: bool) -> np.ndarray:
        """`PackedEncoder.summaries`, for some of the job's examples."""
        ops = make_ops(self._form, threads=self._threads)
        make = partial(PackedEncoder, self._architecture, ops, frozen=self._frozen)
        encoder = encoder_for(self.data.task, self._longest, make)
        capacity = packed_capacity(self._longest)
        forward = Forward(partial(encoder.summaries, pooled=pooled), self._mesh, capacity)
        found = np.zeros((len(examples), self._architecture.hidden_size), np.float32)
        keyed = partial(with_keys, seed=self.schedule.settings.seed, step=0)
        placed, every = self._placed(weights), np.arange(len(found))
        for share, _, rows in forward(
            placed, examples, every, lambda tile, places: keyed(self._renumbered(tile), places)
        ):
            found[share] = rows[: len(share)]
        return found

    def train(self, drawn: Drawn, learning_rate: float) -> StepRecord:
        """Take a step. With several processes, all finish it or none does."""
        started, state, settings = time.perf_counter(), self.state, self.schedule.settings
        (step, counted, tokens), batch, places = map(int, drawn.totals), drawn.batch, drawn.places
        if self.frozen_outputs:
            epoch = self.schedule.steps_per_epoch
            recurs = -(-step // epoch) * epoch < self.schedule.total
            tiles = self.frozen_outputs.add_to("train", self._examples, recurs, batch.tiles, places)
            batch = batch._replace(tiles=tiles)
        real = drawn.owners >= 0
        state.values.slots["learning_rate"] = np.array(learning_rate, np.float32)
        state.values, outcome = self.step(state.values, state.frozen, batch)
        if self._bind:  # once, when the state has its final place
            self._bind(state.values)
            self._bind = None

        loss = float(np.asarray(outcome.losses).sum(dtype=float)) * self._factor
        real &= math.isfinite(loss)
        digest = np.asarray(outcome.logits)[real]
        losses, metrics = self.data.task.digested(batch.labels[real], digest)
        seen, owners = np.unique(drawn.owners[real], return_inverse=True)
        own = [float(metrics.sum(dtype=float)), seen.tolist(), np.bincount(owners, losses).tolist()]
        sums, indices, each = zip(*self._group.exchange(own), strict=True)
        if not (math.isfinite(loss) and np.isfinite(outcome.norm)):
            raise DivergedError(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step "
                f"{step}, so training stopped. Lower --learning_rate (now "
                f"{settings.learning_rate:g}), and check the labels and the initial weights."
            )
        for seen, values in zip(indices, each, strict=True):
            state.example_losses[seen, 0] += np.array(values, np.float32)
            state.example_losses[seen, 1] += 1
        metric = sum(sums) / counted
        if settings.optimizer != "lazy_adam":
            state.idle_word_factor *= 1 - learning_rate * settings.weight_decay
        state.step += 1
        return StepRecord(step, loss, learning_rate, tokens, time.perf_counter() - started, metric)

    def log_placement(self) -> None:
        tiles, slots = self.batches.make(1).batch.tiles, self.state.values.slots.values()
        parts = [
            NamedSharding(self._mesh, slot_spec(s.shape, self._mesh)).shard_shape(s.shape)
            for s in slots
        ]
        held = sum(map(math.prod, parts))
        for device, (examples, tokens) in enumerate(zip(tiles.examples, tiles.tokens, strict=True)):
            log.info(
                "Device %d: %d examples of the first batch, in tiles of %s tokens. It holds a "
                "replica of the weights, and %.1f MB of the optimizer's state.",
                *(
                    device,
                    examples.sum(),
                    ", ".join(map(str, tokens[tokens > 0])) or 0,
                    held * 4e-6,
                ),
            )

    def _encoder(self, precision: str, longest: int) -> Encoder:
        if not self.schedule.settings.pack:
            return encoder_for(self.data.task, longest, partial(StockEncoder, self.state.model))
        ops = make_ops(self._form, precision, self._threads)
        make = partial(PackedEncoder, self._architecture, ops, frozen=self._frozen)
        return encoder_for(self.data.task, longest, make)

    def _placed(self, weights: Weights) -> Named:
        """With only the word rows that the job's examples use. Tiles must be `_renumbered`."""
        return self._scorer.placed(self.state.completed(weights, for_scoring=True))

    def _renumbered(self, tile: Tile) -> Tile:
        return tile._replace(token_ids=self.state.scored_rows[tile.token_ids])

    def _completer(
        self, kept_as: str | None, examples: Examples, check: Callable[[], None]
    ) -> Callable[[Tile, np.ndarray], Tile]:
        """Adds the frozen layers' output to tiles, if there is any."""
        examples, _ = inference_windows(self.data.task, examples)

        def complete(tile: Tile, places: np.ndarray) -> Tile:
            check()
            if self.frozen_outputs is None:
                return self._renumbered(tile)
            return self.frozen_outputs.add_to(kept_as or "", examples, bool(kept_as), tile, places)

        return complete

    def _first_batch(self) -> Batch:
        batch = self.batches.make(1).batch
        if not self._keeps_frozen:
            return batch
        shape = (*batch.tiles.token_ids.shape, self._architecture.hidden_size)
        features = jax.ShapeDtypeStruct(shape, np.float32)
        return batch._replace(tiles=batch.tiles._replace(features=features))
