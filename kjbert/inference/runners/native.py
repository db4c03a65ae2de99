"""The model as a program of native kernels: nothing to compile, no fixed shapes, and no JAX."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import even_cuts, lay_out
from kjbert.inference.runners.gathering import Parts, Runner, over_windows
from kjbert.kernels.program import Buffer, Program
from kjbert.kernels.recording import InferenceOps, recorded_inputs
from kjbert.model.families import family_of
from kjbert.model.forward import ForwardPass
from kjbert.model.spec import TrainedModel

# Of a tile. With fewer the weights are read too often, and with more its rows leave the caches.
TILE_TOKENS = 384
_WEIGHTS_A_THREAD = 1 << 17  # of a layer: with less, handing work over costs more than it saves


class NativeModel:
    """No bit of a result depends on the other examples or on the number of threads."""

    def __init__(self, model: TrainedModel, library: Path, precision: str, threads: int) -> None:
        arch, self._task, self._threads = model.architecture, model.task, threads
        layer = family_of(arch).layer_cost(arch).weights
        self._largest_team = -(-layer // _WEIGHTS_A_THREAD)
        self._ops = InferenceOps(library, model.weights, precision, threads)
        names = {name: name for name in model.weights}
        self._forward = ForwardPass(arch, self._ops, names, recorded_inputs())

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """For the `vectors` of a pooling, or the logits. All runners share the packed weights."""
        output = partial(ForwardPass.vectors, pooling=pooling) if pooling else ForwardPass.logits
        threads = -(-self._threads // 2) if halved else self._threads
        return over_windows(self.runner_of(output, threads=threads), self._task.window)

    def runner_of(
        self,
        output: Callable[[ForwardPass], Buffer],
        dropout_seed: int | None = None,
        frozen: int = 0,
        threads: int = 0,
    ) -> Runner:
        """For any `output` of the forward pass, on examples that each fit the encoder.

        With a `dropout_seed` it has dropout, apart from its `frozen` blocks.
        """
        result = output(replace(self._forward, training=dropout_seed is not None, frozen=frozen))
        program = self._ops.program(result)
        return partial(self._run, program, result, dropout_seed, threads or self._threads)

    def _run(
        self,
        program: Program,
        result: Buffer,
        dropout_seed: int | None,
        threads: int,
        examples: Examples,
        indices: np.ndarray,
    ) -> Parts:
        """Tiles run side by side, in lanes. Only where they are too few do threads share one."""
        if not len(indices):
            return
        lengths = examples.offsets[indices + 1] - examples.offsets[indices]
        total = int(lengths.sum())
        tiles = min(-(-total // TILE_TOKENS), len(indices))
        even = min(tiles, total // int(lengths.max()))  # lanes that would have as much to do
        lanes = threads // min(-(-threads // even), self._largest_team)
        lanes, team = min(tiles, lanes), min(threads // lanes, self._largest_team)
        cuts = even_cuts(lengths, tiles + -tiles % lanes)[1:-1]
        shares = [share for share in np.split(indices, cuts) if len(share)]

        def run_tile(share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            tile, _ = lay_out(examples, share, seed=dropout_seed)
            rows = program.run(tile._asdict(), team)[program.plan.slots[result]]
            return share, rows.reshape(-1, result.width).copy()

        if lanes == 1:
            yield from map(run_tile, shares)
            return
        pool = ThreadPoolExecutor(lanes)
        try:
            yield from pool.map(run_tile, shares)
        finally:
            pool.shutdown(cancel_futures=True)
