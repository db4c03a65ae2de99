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
from kjbert.kernels.choice import choose_library
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import Architecture, TrainedModel, Weights
from kjbert.runtime.planning.plan import CorePlan
from kjbert.training.state import TrainState

_MOST_KEPT_LOGITS = 1 << 22


@dataclasses.dataclass(eq=False)
class SnapshotScorer:
    """Runs the forward pass with a `TrainState.snapshot`, or with all of a model's weights.

    Only the word rows that the job's examples use take part, so a large vocabulary costs nothing.
    """

    state: TrainState
    architecture: Architecture
    data: JobData
    settings: TrainingSettings
    cores: CorePlan
    batch_size: int
    _compiled: CompiledModel | None = None

    def model_of(self, weights: Weights, precision: str) -> NativeModel | CompiledModel:
        """Return a model with exactly these weights. Under XLA it ignores `precision`."""
        model = TrainedModel(self.architecture, weights, self.data.task, None)
        if library := choose_library(self.settings.kernels, self.settings.pack):
            return NativeModel(model, library, precision, self.cores.threads)
        if self._compiled is None:
            longest = max(int(split.lengths.max()) for split in self.data.all_examples)
            empty, pack = dataclasses.replace(model, weights={}), self.settings.pack
            self._compiled = CompiledModel(
                empty, pack, self.cores.devices, self.batch_size, longest
            )
        return self._compiled.with_weights(weights)

    def outcomes(
        self,
        snapshot: Weights,
        part: slice = slice(None),
        check: Callable[[], None] = lambda: None,
        precision: str = "float32",
        logits: dict[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """Return each validation set's outcomes [examples, columns], computed for `part` of it.

        `check` is called between batches, and may raise to cancel the work. The dict `logits` gets
        those of each set, if they are a classifier's and small enough to keep.
        """
        run = self._renumbering(self._model(snapshot, precision).runner(None), check)
        task, splits = self.data.task, self.data.evals.items()
        outcomes = {}
        for name, split in splits:
            is_small = task.linear_task and len(split) * task.num_outputs <= _MOST_KEPT_LOGITS
            if logits is not None and is_small:
                logits[name] = gather(task, run, split)
                outcomes[name] = task.outcomes_in_parts(split.truth, logits[name].__getitem__)
            else:
                outcomes[name] = gather(task, run, split, part, as_outcomes=True)
        return outcomes

    def logits(self, snapshot: Weights, examples: Examples) -> np.ndarray:
        """Return the logits of some of the job's examples, computed in float32."""
        run = self._renumbering(self._model(snapshot, "float32").runner(None))
        return gather(self.data.task, run, examples)

    def features(self, snapshot: Weights, examples: Examples, pooled: bool) -> np.ndarray:
        """Return the pooler's input [examples, hidden] with dropout, or if `pooled` its output."""
        settings, model = self.settings, self._model(snapshot, self.settings.precision)
        frozen = settings.frozen_blocks(self.architecture)
        pooling = "pooled" if pooled else self.architecture.pooling
        run = model.runner_of(partial(ForwardPass.vectors, pooling=pooling), settings.seed, frozen)
        features = np.zeros((len(examples), self.architecture.hidden_size), np.float32)
        run = self._renumbering(over_windows(run, self.data.task.window))
        for indices, rows in run(examples, np.arange(len(examples))):
            features[indices] = rows
        return features

    def _model(self, snapshot: Weights, precision: str) -> NativeModel | CompiledModel:
        return self.model_of(self.state.full_weights(snapshot, for_scoring=True), precision)

    def _renumbering(self, run: Runner, check: Callable[[], None] = lambda: None) -> Runner:
        """Wrap `run` so that it gets rows of the reduced word table in place of token ids."""

        def renumbered(examples: Examples, indices: np.ndarray) -> Parts:
            rows = self.state.vocabulary.scored_rows[examples.token_ids]
            for result in run(dataclasses.replace(examples, token_ids=rows), indices):
                check()
                yield result

        return renumbered
