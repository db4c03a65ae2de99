"""Runs snapshots of a job's weights on the job's own examples, beside the steps or after them."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import Examples, JobData
from kjbert.inference.runners.gathering import Parts, Runner, gather, over_windows
from kjbert.inference.runners.native import NativeModel
from kjbert.inference.runners.xla import CompiledModel
from kjbert.kernels.build import library_path
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture, TrainedModel, Weights
from kjbert.runtime.planning.plan import CorePlan
from kjbert.training.state import TrainState


class SnapshotScorer:
    """A snapshot is `TrainState.changes`, or all of a model's weights.

    Only the word rows that the job's examples use take part, so a large vocabulary costs nothing.
    """

    def __init__(
        self,
        state: TrainState,
        architecture: Architecture,
        data: JobData,
        settings: TrainingSettings,
        cores: CorePlan,
        batch_size: int,
    ) -> None:
        self._state, self._architecture, self._data = state, architecture, data
        self._settings, self._cores, self._batch_size = settings, cores, batch_size
        self._instruction_set = choose_instruction_set(settings.kernels, settings.pack)
        self._compiled: CompiledModel | None = None

    def model_of(self, weights: Weights, precision: str) -> NativeModel | CompiledModel:
        """A model with just these weights. Only the native kernels lower its `precision`."""
        model = TrainedModel(self._architecture, weights, self._data.task, None)
        if self._instruction_set:
            return NativeModel(
                model, library_path(self._instruction_set), precision, self._cores.threads
            )
        if self._compiled is None:
            longest = max(int(split.lengths.max()) for split in self._data.splits.values())
            self._compiled = CompiledModel(
                dataclasses.replace(model, weights={}),
                *(self._settings.pack, self._cores.devices, self._batch_size, longest),
            )
        return self._compiled.with_weights(weights)

    def outcomes(
        self,
        snapshot: Weights,
        own: slice = slice(None),
        check: Callable[[], None] = lambda: None,
        precision: str = "float32",
    ) -> dict[str, np.ndarray]:
        """Each validation set's, for its `own` examples. `check` is called often, and may raise."""
        run = self._renumbering(self._model(snapshot, precision).runner(None), check)
        task, splits = self._data.task, self._data.evals.items()
        return {name: gather(task, run, split, own, judged=True) for name, split in splits}

    def logits(self, snapshot: Weights, examples: Examples) -> np.ndarray:
        """For some of the job's examples, in float32."""
        run = self._renumbering(self._model(snapshot, "float32").runner(None))
        return gather(self._data.task, run, examples)

    def features(self, snapshot: Weights, examples: Examples, pooled: bool) -> np.ndarray:
        """What the pooler reads in training, with dropout; or if `pooled`, what the head reads."""
        settings, model = self._settings, self._model(snapshot, self._settings.precision)
        frozen = settings.frozen_blocks(self._architecture)
        pooling = "pooled" if pooled else self._architecture.pooling
        run = model.runner_of(partial(ForwardPass.vectors, pooling=pooling), settings.seed, frozen)
        found = np.zeros((len(examples), self._architecture.hidden_size), np.float32)
        run = self._renumbering(over_windows(run, self._data.task.window))
        for share, rows in run(examples, np.arange(len(examples))):
            found[share] = rows
        return found

    def _model(self, snapshot: Weights, precision: str) -> NativeModel | CompiledModel:
        return self.model_of(self._state.full_weights(snapshot, for_scoring=True), precision)

    def _renumbering(self, run: Runner, check: Callable[[], None] = lambda: None) -> Runner:
        def renumbered(examples: Examples, indices: np.ndarray) -> Parts:
            rows = self._state.scored_rows[examples.token_ids]
            for part in run(dataclasses.replace(examples, token_ids=rows), indices):
                check()
                yield part

        return renumbered
