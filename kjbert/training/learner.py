"""A job's state, batches and compiled step: training without files or validation."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kjbert.data.examples import JobData
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import DivergedError
from kjbert.keras_bridge.stock import StockEncoder
from kjbert.kernels.build import library_path
from kjbert.kernels.choice import choose_instruction_set, sampling_for
from kjbert.kernels.library import Team
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture, Weights
from kjbert.runtime.background import background
from kjbert.runtime.mesh import local_mesh
from kjbert.runtime.planning.machine import read_machine
from kjbert.runtime.planning.numa import bind_to_nodes
from kjbert.runtime.planning.plan import CorePlan
from kjbert.training.batches import Batches, HostBatch
from kjbert.training.frozen import FrozenOutputs
from kjbert.training.hooks.history import StepRecord
from kjbert.training.schedule import Schedule
from kjbert.training.snapshots import SnapshotScorer
from kjbert.training.state import TrainState
from kjbert.training.steps.common import Batch, Objective, Step
from kjbert.training.steps.native import MultiProcessStep, NativeStep
from kjbert.training.steps.native_gradient import NativeGradient, NativeModelSpec
from kjbert.training.steps.optimizers import KerasUpdate
from kjbert.training.steps.xla import PackedEncoder, XlaStep, autodiff_gradient

log = logging.getLogger(__name__)

_ALONE = ProcessGroup()


class Learner:
    """Making one traces the step. `compile` may then run in a thread, beside `load`.

    The `schedule`'s settings must name the precision and the gradients, and not leave them to
    `auto`.
    """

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
        settings, task = schedule.settings, data.task
        architecture = architecture.for_task(task)
        self.schedule, self.data, self._cores, self._group = schedule, data, cores, group
        self._examples, self.scale = data.training_examples, (0.0, 1.0)
        if data.recipe == "auto" and (scale := task.target_scale(data.train.truth)) != (0, 1):
            scaled = (self._examples.truth - scale[0]) / scale[1]
            self._examples, self.scale = dataclasses.replace(self._examples, labels=scaled), scale
        self._mesh = local_mesh(cores.devices)
        self._frozen = settings.frozen_blocks(architecture)
        instruction_set = choose_instruction_set(settings.kernels, settings.pack)
        self._library = instruction_set and library_path(instruction_set)
        self._keeps_frozen = bool(self._frozen) and settings.pack and not task.redraws
        self.frozen_outputs: FrozenOutputs | None = None

        self.state = state = TrainState(
            *(architecture, task.num_outputs, settings, self._examples, self._mesh),
            *(bool(instruction_set), self.scale, data.splits.values()),
        )
        self.scorer = SnapshotScorer(state, architecture, data, settings, cores, eval_batch_size)
        engine = "native" if instruction_set else "xla" if settings.pack else "stock"
        self.batches = Batches(
            *(task, self._examples, schedule, architecture, engine, state.word_rows),
            *group.devices(cores.devices),
        )
        objective = Objective(task.losses, bool(self.batches.layout.window))
        self.step: Step | None = (
            self._native_step(objective) if instruction_set else self._xla_step(objective)
        )
        self.compile = self.step.compile(state.values, state.frozen, self._first_batch())

    def load(self, initial: Weights, saved: dict[str, np.ndarray] | None = None) -> None:
        """See `TrainState.load`."""
        state, settings = self.state, self.schedule.settings
        # Importing Keras takes seconds. The native step needs only the variables' memory, and so
        # starts meanwhile.
        building = background(state.build)
        state.load(initial, saved)
        if isinstance(self.step, NativeStep):
            self.step.pack(state.host_weights())

        def assign_variables() -> None:
            building.result()
            state.synchronize()

        self._building = background(assign_variables)
        if self._keeps_frozen:
            model = self.scorer.model_of(state.frozen_weights, settings.precision)
            self.frozen_outputs = FrozenOutputs(
                model.runner_of(ForwardPass.frozen_features, frozen=self._frozen),
                *(self._examples, self.batches.layout.window, state.architecture.hidden_size),
                int(settings.frozen_cache_gb * 1e9),
            )

    def keras_model(self) -> Any:
        """The model whose variables the steps train, with their present values."""
        self._building.result()
        self.state.synchronize()
        return self.state.model

    def train(self, host_batch: HostBatch, learning_rate: float) -> StepRecord:
        """Take a step. With several processes, all finish it or none does."""
        started, state, settings = time.perf_counter(), self.state, self.schedule.settings
        (step, counted, tokens), batch = map(int, host_batch.totals), host_batch.batch
        if self.frozen_outputs:
            epoch = self.schedule.steps_per_epoch
            recurs = -(-step // epoch) * epoch < self.schedule.total
            batch = self.frozen_outputs.add_to(host_batch, self.batches.layout.tile, keep=recurs)
        state.values.slots["learning_rate"] = np.array(learning_rate, np.float32)
        assert self.step
        state.values, result = self.step(state.values, state.frozen, batch)

        real, task = host_batch.owners >= 0, self.data.task
        logits = np.asarray(result.logits)
        labels, logits = batch.targets.labels[real], logits[real[: len(logits)]]
        with np.errstate(all="ignore"):
            losses = task.losses(labels, logits)
            loss = float((losses * batch.targets.weights[real]).sum(dtype=float))
        if not (math.isfinite(loss) and np.isfinite(result.norm)):
            raise DivergedError(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step "
                f"{step}, so training stopped. Lower --learning_rate (now "
                f"{settings.learning_rate:g}), and check the labels and the initial weights."
            )
        seen, owners = np.unique(host_batch.owners[real], return_inverse=True)
        state.example_losses[seen, 0] += np.bincount(owners, losses).astype(np.float32)
        state.example_losses[seen, 1] += 1
        if settings.gradients == "sampled":
            assert isinstance(self.step, NativeStep)
            counts = self.step.gradient.ops.kept_counts
            state.kept_counts += self._group.sum(counts)
            counts[:] = 0
        if settings.optimizer != "lazy_adam":
            state.idle_word_factor *= 1 - learning_rate * settings.weight_decay
        state.step += 1
        metric = float(task.position_metrics(labels, logits).sum(dtype=float)) / counted
        return StepRecord(step, loss, learning_rate, tokens, time.perf_counter() - started, metric)

    def end_training(self) -> None:
        """Free the memory that only steps need: the activations, the gradient and the packed
        weights."""
        self._building.result()
        self.step = self.frozen_outputs = None
        self.compile = lambda: None

    def log_placement(self) -> None:
        """Log each device's share of the first batch."""
        extents = self.batches.layout.tile.tile_of(self.batches.make(1).batch.tiles).extents
        holds = "shares the one copy" if self._library else "holds a replica"
        for device, (tokens, examples, _) in enumerate((extents[..., 1] - extents[..., 0]).sum(1)):
            log.info(
                "Device %d: %d examples of the first batch, with %d tokens. It %s of the weights.",
                *(device, examples, tokens, holds),
            )

    def _native_step(self, objective: Objective) -> NativeStep:
        assert self._library
        settings, state = self.schedule.settings, self.state
        spec = NativeModelSpec(
            *(self._library, state.architecture, state.shapes, list(state.values.weights)),
            settings.precision,
            sampling_for(settings.gradients),
            *(self._frozen, self._keeps_frozen),
        )
        team = Team(self._library, self._cores.devices, self._cores.threads_per_device)
        bind_to_nodes(team.bind, read_machine(), self._cores)
        gradient = NativeGradient(spec, objective, self.batches.layout, team)
        if self._group.size > 1:
            return MultiProcessStep(gradient, settings, self._mesh, self._group)
        return NativeStep(gradient, settings, self._mesh)

    def _xla_step(self, objective: Objective) -> XlaStep:
        settings, state, longest = self.schedule.settings, self.state, self.batches.layout.longest
        state.build()
        encoder = (
            PackedEncoder(state.architecture, settings.precision, longest, self._frozen)
            if settings.pack
            else StockEncoder(state.model, longest)
        )
        outputs = self.data.task.num_outputs or 2  # A head of words gives a loss and a hit.
        gradient: Callable = partial(
            autodiff_gradient, encoder, objective, self.batches.layout.tile, outputs
        )
        weights, slots = map(list, state.variables)
        update = KerasUpdate(
            state.model.optimizer, weights, slots, settings.optimizer == "lazy_adam"
        )
        return XlaStep(gradient, update, self._mesh, state.values, self._group)

    def _first_batch(self) -> Batch:
        batch = self.batches.make(1).batch
        if not self._keeps_frozen:
            return batch
        shape = (
            *batch.tiles.shape[:2],
            self.batches.layout.tile.tokens,
            self.state.architecture.hidden_size,
        )
        features = jax.ShapeDtypeStruct(shape, np.float32)
        return batch._replace(features=features)
