"""Puts a job's state, batches and compiled step together: training without files or hooks."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from kjbert.data.examples import JobData
from kjbert.distributed.group import ProcessGroup
from kjbert.errors import DivergedError
from kjbert.keras_bridge.stock import StockEncoder
from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.choice import choose_library, sampling_for
from kjbert.kernels.library import Team
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture, Weights
from kjbert.runtime.background import background
from kjbert.runtime.mesh import local_mesh
from kjbert.runtime.planning.machine import bind_to_nodes, read_machine
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search.losses import batch_loss
from kjbert.training.batches import Batches, HostBatch
from kjbert.training.frozen import FrozenOutputs
from kjbert.training.hooks.history import StepRecord
from kjbert.training.schedule import Schedule
from kjbert.training.snapshots import SnapshotScorer
from kjbert.training.state import TrainState
from kjbert.training.steps.common import GIVEN_GRADIENT, Batch, Objective, TrainStep
from kjbert.training.steps.native import NativeStep
from kjbert.training.steps.native_gradient import NativeGradient
from kjbert.training.steps.optimizers import KerasUpdate
from kjbert.training.steps.ranks import MultiRankStep, ops_for_ranks
from kjbert.training.steps.xla import AutodiffGradient, PackedEncoder, XlaStep
from kjbert.training.text_batches import TextBatches

if TYPE_CHECKING:
    from kjbert.distributed.mpi import MpiGroup

log = logging.getLogger(__name__)

_ALONE = ProcessGroup()


class Learner:
    """Takes training steps. Making one traces the step, and `compile` may then run beside `load`.

    The `schedule`'s settings must name the precision and the gradients: see `choose_arithmetic`.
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
        self._examples = data.training_examples
        # A regression's labels are standardized by this centre and unit.
        self.scale = task.target_scale(data.train.truth) if data.recipe == "auto" else (0.0, 1.0)
        if self.scale != (0, 1):
            scaled = (self._examples.truth - self.scale[0]) / self.scale[1]
            self._examples = dataclasses.replace(self._examples, labels=scaled)
        self._mesh = local_mesh(cores.devices)
        self._frozen = settings.frozen_blocks(architecture)
        self._library = choose_library(settings.kernels, settings.pack)
        self._caches_frozen = bool(self._frozen) and settings.pack and not task.masks_each_epoch
        self.frozen_outputs: FrozenOutputs | None = None
        self._shared_memory: Callable[[], dict[str, np.ndarray]] | None = None

        native = self._library is not None
        state = TrainState(architecture, data, settings, self._mesh, self.scale)
        self.state = state
        self.scorer = SnapshotScorer(state, architecture, data, settings, cores, eval_batch_size)
        engine = "native" if native else "xla" if settings.pack else "stock"
        word_rows, (devices, local) = state.vocabulary.trained_rows, group.devices(cores.devices)
        plan = task, self._examples, schedule, architecture, engine, word_rows, devices, local
        self.batches = TextBatches(data, *plan) if task.couples_examples else Batches(*plan)
        objective = Objective(task.losses, bool(self.batches.layout.window))
        objective = GIVEN_GRADIENT if task.couples_examples else objective
        make_step = self._native_step if native else self._xla_step
        self.step: TrainStep | None = make_step(objective)
        self.compile = self.step.compile(state.values, state.frozen, self._first_batch())

    def load(self, initial: Weights, saved: dict[str, np.ndarray] | None = None) -> None:
        """Load the `initial` weights, or a checkpoint's `saved` arrays, and prepare the step."""
        state, settings = self.state, self.schedule.settings
        # Importing Keras takes seconds. The native step needs only the variables' memory, and so
        # starts meanwhile.
        building = background(state.build)
        state.load(initial, saved, self._shared_memory() if self._shared_memory else None)
        if isinstance(self.step, NativeStep):
            self.step.pack(state.host_weights())

        def assign_variables() -> None:
            building.result()
            state.synchronize()

        self._building = background(assign_variables)
        if self._caches_frozen:
            model = self.scorer.model_of(state.frozen_weights, settings.precision)
            run = model.runner_of(ForwardPass.frozen_features, frozen=self._frozen)
            window, width = self.batches.layout.window, state.architecture.hidden_size
            budget = int(settings.frozen_cache_gb * 1e9)
            self.frozen_outputs = FrozenOutputs(run, self._examples, window, width, budget)

    def keras_model(self) -> Any:
        """Return the Keras model whose variables the steps train, with their present values."""
        self._building.result()
        self.state.synchronize()
        return self.state.model

    def train(self, host_batch: HostBatch, learning_rate: float) -> StepRecord:
        """Take one step and return its record. With several processes, all finish it or none."""
        started, state, settings = time.perf_counter(), self.state, self.schedule.settings
        (step, _, tokens), batch = map(int, host_batch.counts), host_batch.batch
        if self.frozen_outputs:
            epoch = self.schedule.steps_per_epoch
            needed_again = math.ceil(step / epoch) * epoch < self.schedule.total  # in a later epoch
            batch = self.frozen_outputs.add_to(host_batch, self.batches.layout.tile, needed_again)
        state.values.slots["learning_rate"] = np.array(learning_rate, np.float32)
        take_step = self._coupled_step if self.data.task.couples_examples else self._separable_step
        loss, metric = take_step(host_batch._replace(batch=batch))
        if settings.gradients == "sampled":
            assert isinstance(self.step, NativeStep)
            counts = self.step.gradient.ops.kept_counts
            state.kept_counts += self._group.sum(counts)
            counts[:] = 0
        if settings.optimizer != "lazy_adam":
            state.idle_word_factor *= 1 - learning_rate * settings.weight_decay
        state.step += 1
        return StepRecord(step, loss, learning_rate, tokens, time.perf_counter() - started, metric)

    def end_training(self) -> None:
        """Free what only steps need: the activations, the gradient and the packed weights."""
        self._building.result()
        self.step = self.frozen_outputs = self._shared_memory = None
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

    def _separable_step(self, host_batch: HostBatch) -> tuple[float, float]:
        """Run a step whose loss is a sum over examples. Return it, and the task's batch metric."""
        state, batch, task = self.state, host_batch.batch, self.data.task
        assert self.step
        state.values, result = self.step(state.values, state.frozen, batch)
        real, logits = host_batch.owners >= 0, np.asarray(result.logits)
        labels, logits = batch.targets.labels[real], logits[real[: len(logits)]]
        with np.errstate(all="ignore"):
            losses = task.losses(labels, logits)
            loss = float((losses * batch.targets.weights[real]).sum(dtype=float))
        self._check_finite(loss, result.norm, host_batch)
        seen, owners = np.unique(host_batch.owners[real], return_inverse=True)
        state.example_losses[seen, 0] += np.bincount(owners, losses).astype(np.float32)
        state.example_losses[seen, 1] += 1
        metric = float(task.position_metrics(labels, logits).sum(dtype=float))
        return loss, metric / int(host_batch.counts[1])

    def _coupled_step(self, host_batch: HostBatch) -> tuple[float, float]:
        """Run a step whose loss needs the vectors of the whole batch: see `GIVEN_GRADIENT`."""
        state, task, owners = self.state, self.data.task, host_batch.owners
        assert self.step and isinstance(self.batches, TextBatches) and isinstance(task, Embedding)
        batch = self._with_room_for_gradient(host_batch.batch)
        # In the order of their indices, the vectors are the same however the batch was divided.
        places = tuple(np.argwhere(owners >= 0)[np.argsort(owners[owners >= 0])].T)
        vectors = self.step.logits(state.values, state.frozen, batch)[places]
        pairs = self.batches.pairs(int(host_batch.counts[0]))
        with np.errstate(all="ignore"):
            loss, batch.targets.labels[places] = batch_loss(vectors, pairs, task.trained_widths)
        batch.targets.weights[places] = 1
        state.values, result = self.step(state.values, state.frozen, batch)
        self._check_finite(loss, result.norm, host_batch)
        return loss, loss

    def _with_room_for_gradient(self, batch: Batch) -> Batch:
        """Return the batch with zeros for its weights, and for labels as wide as the logits."""
        weights = np.zeros_like(batch.targets.weights)
        labels = np.zeros((*weights.shape, self.data.task.num_outputs), np.float32)
        return batch._replace(targets=batch.targets._replace(labels=labels, weights=weights))

    def _check_finite(self, loss: float, norm: Any, host_batch: HostBatch) -> None:
        if not (math.isfinite(loss) and np.isfinite(norm)):
            rate = self.schedule.settings.learning_rate
            raise DivergedError(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step "
                f"{int(host_batch.counts[0])}, so training stopped. Lower --learning_rate (now "
                f"{rate:g}), and check the labels and the initial weights."
            )

    def _native_step(self, objective: Objective) -> NativeStep:
        assert self._library
        settings, state = self.schedule.settings, self.state
        team = Team(self._library, self._cores.devices, self._cores.threads_per_device)
        bind_to_nodes(team.bind, read_machine(), self._cores)
        layout, shapes, trained = self.batches.layout, state.shapes, list(state.values.weights)
        capacity = layout.whole._asdict()
        sampling = sampling_for(settings.gradients, state.architecture)
        arguments = self._library, settings.precision, shapes, trained, capacity, sampling
        model = layout, state.architecture, objective, self._frozen, self._caches_frozen
        if self._group.size == 1:
            # Clearing BERT-base's memory takes a second, in which the step is recorded and traced.
            self._shared_memory = background(state.allocate).result
            ops = TrainingOps(*arguments, team.all_threads)
            return NativeStep(NativeGradient(ops, team, *model), settings, self._mesh)
        group = cast("MpiGroup", self._group)
        # A weight has two moments and two packed forms, none larger than itself.
        host = group.host(20 * sum(map(math.prod, shapes.values())))
        self._shared_memory = partial(state.allocate, host.allocate)
        ops = ops_for_ranks(layout, settings.gradients, group, host, *arguments, team.all_threads)
        gradient = NativeGradient(ops, team, *model)
        return MultiRankStep(gradient, settings, self._mesh, layout, group, host)

    def _xla_step(self, objective: Objective) -> XlaStep:
        settings, state, longest = self.schedule.settings, self.state, self.batches.layout.longest
        state.build()
        encoder = (
            PackedEncoder(state.architecture, settings.precision, longest, self._frozen)
            if settings.pack
            else StockEncoder(state.model, longest)
        )
        outputs = self.data.task.num_outputs or 2  # A masked-LM head gives a loss and a hit.
        gradient = AutodiffGradient(encoder, objective, self.batches.layout.tile, outputs)
        weights, slots = map(list, state.variables)
        lazy = settings.optimizer == "lazy_adam"
        update = KerasUpdate(state.model.optimizer, weights, slots, lazy)
        forward = gradient.forward if objective.is_given else None
        return XlaStep(gradient, update, self._mesh, state.values, self._group, forward)

    def _first_batch(self) -> Batch:
        """Return a batch with the shapes that the step is compiled for."""
        batch = self.batches.make(1).batch
        if self.data.task.couples_examples:
            batch = self._with_room_for_gradient(batch)
        if not self._caches_frozen:
            return batch
        tokens, width = self.batches.layout.tile.tokens, self.state.architecture.hidden_size
        features = jax.ShapeDtypeStruct((*batch.tiles.shape[:2], tokens, width), np.float32)
        return batch._replace(features=features)
