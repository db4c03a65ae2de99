"""Runs the model on the native kernels, which need no compilation, no fixed shapes and no JAX."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import even_cuts, lay_out
from kjbert.inference.runners.gathering import Parts, Runner, over_windows
from kjbert.kernels.program import Buffer
from kjbert.kernels.recording import InferenceOps, recorded_inputs
from kjbert.model.families import family_of
from kjbert.model.forward import ForwardPass, output_named
from kjbert.model.spec import TrainedModel

# A smaller tile reads the weights too often, and a larger one does not fit the caches.
TILE_TOKENS = 384
_WEIGHTS_PER_THREAD = 1 << 17  # With less of a layer, a thread costs more than it saves.


class NativeModel:
    """A model with packed weights. No result depends on other examples or on the threads."""

    def __init__(self, model: TrainedModel, library: Path, precision: str, threads: int) -> None:
        arch, self._task, self._threads = model.architecture, model.task, threads
        layer = family_of(arch).layer_cost(arch).weights
        self._largest_team = -(-layer // _WEIGHTS_PER_THREAD)
        self._ops = InferenceOps(library, model.weights, precision, threads)
        names = {name: name for name in model.weights}
        self._forward = ForwardPass(arch, self._ops, names, recorded_inputs())

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """Return a runner for the vectors of a `pooling`, or else for the logits.

        With `halved` it uses half of the threads, so that two requests can run side by side.
        """
        threads = -(-self._threads // 2) if halved else self._threads
        return over_windows(
            self.runner_of(output_named(pooling), threads=threads), self._task.window
        )

    def runner_of(
        self,
        output: Callable[[ForwardPass], Buffer | tuple[Buffer, ...]],
        dropout_seed: int | None = None,
        frozen: int = 0,
        threads: int = 0,
    ) -> Runner:
        """Return a runner for any `output` of the forward pass, on examples that fit the encoder.

        With a `dropout_seed` it applies dropout, except in the first `frozen` blocks. Several
        outputs are joined side by side.
        """
        result = output(replace(self._forward, training=dropout_seed is not None, frozen=frozen))
        results = result if isinstance(result, tuple) else (result,)
        program = self._ops.program(*results)

        def run_tile(examples: Examples, threads: int, batch: np.ndarray) -> tuple[np.ndarray, ...]:
            tile, _ = lay_out(examples, batch, seed=dropout_seed)
            memory, slots = program.run(tile._asdict(), threads), program.plan.slots
            return batch, np.hstack([memory[slots[r]].reshape(-1, r.width) for r in results])

        return partial(self._run, run_tile, threads or self._threads)

    def _run(
        self, run_tile: Callable, threads: int, examples: Examples, indices: np.ndarray
    ) -> Parts:
        """Run tiles in parallel. Threads share a tile only if there are too few tiles."""
        if not len(indices):
            return
        lengths = examples.offsets[indices + 1] - examples.offsets[indices]
        total = int(lengths.sum())
        tiles = min(-(-total // TILE_TOKENS), len(indices))
        balanced = min(tiles, total // int(lengths.max()))  # workers that can get equal loads
        workers = threads // min(-(-threads // balanced), self._largest_team)
        workers, team = min(tiles, workers), min(threads // workers, self._largest_team)
        cuts = even_cuts(lengths, tiles + -tiles % workers)[1:-1]
        batches = [batch for batch in np.split(indices, cuts) if len(batch)]
        run = partial(run_tile, examples, team)
        if workers == 1:
            yield from map(run, batches)
            return
        pool = ThreadPoolExecutor(workers)
        try:
            yield from pool.map(run, batches)
        finally:
            pool.shutdown(cancel_futures=True)
