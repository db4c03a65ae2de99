"""The model as a program of native kernels: nothing to compile, no fixed shapes, and no JAX."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from kjbert.data.examples import Examples
from kjbert.inference.gathering import Parts, Runner, over_windows
from kjbert.kernels.ops import Rows
from kjbert.kernels.program import Program
from kjbert.kernels.recorded import RecordedOps
from kjbert.model.encoder import ForwardPass, Inputs
from kjbert.spec import TrainedModel
from kjbert.tasks.tokens import UNREAD

# Of a tile. With fewer the weights are read too often, and with more its rows leave the caches.
TILE_TOKENS = 384
_WEIGHTS_A_THREAD = 1 << 17  # of a layer: with less, handing work over costs more than it saves


class NativeModel:
    """No bit of a result depends on the other examples or on the number of threads."""

    def __init__(self, model: TrainedModel, library: Path, precision: str, threads: int) -> None:
        arch, self._task, self._threads = model.architecture, model.task, threads
        layer = arch.hidden_size * (4 * arch.hidden_size + 2 * arch.intermediate_size)
        self._largest_team = -(-layer // _WEIGHTS_A_THREAD)
        self._ops = RecordedOps(library, model.weights, precision, threads)
        rows = Rows("tokens", "positions", "examples", "starts")  # any array will do for the keys
        firsts = Rows("picked", "positions", "examples", "pick_starts")
        inputs = Inputs("token_ids", "positions", "segments", rows, firsts, picks="picks")
        self._forward = ForwardPass(arch, self._ops, {name: name for name in model.weights}, inputs)

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """For the `vectors` of a pooling, or the logits. All runners share the packed weights."""
        result = self._forward.vectors(pooling) if pooling else self._forward.logits()
        threads = -(-self._threads // 2) if halved else self._threads
        run = partial(self._run, self._ops.program(result), threads)
        return over_windows(run, self._task.window)

    def _run(
        self, program: Program, threads: int, examples: Examples, indices: np.ndarray
    ) -> Parts:
        """Tiles run side by side, in lanes. Only where they are too few do threads share one."""
        if not len(indices):
            return
        lengths = examples.offsets[indices + 1] - examples.offsets[indices]
        ends = lengths.cumsum()
        total = int(ends[-1])
        tiles = min(-(-total // TILE_TOKENS), len(indices))
        even = min(tiles, total // int(lengths.max()))  # lanes that would have as much to do
        lanes = threads // min(-(-threads // even), self._largest_team)
        lanes, team = min(tiles, lanes), min(threads // lanes, self._largest_team)
        tiles += -tiles % lanes
        cuts = np.searchsorted(ends - lengths // 2, np.arange(1, tiles) * total // tiles)
        shares = [share for share in np.split(indices, cuts) if len(share)]

        def run_tile(share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return share, program(_tile(examples, share), team)

        if lanes == 1:
            yield from map(run_tile, shares)
            return
        with ThreadPoolExecutor(lanes) as pool:
            yield from pool.map(run_tile, shares)


def _tile(examples: Examples, share: np.ndarray) -> dict[str, np.ndarray]:
    """A program's inputs."""
    first = examples.offsets[share]
    lengths = examples.offsets[share + 1] - first
    starts = np.concatenate([[0], lengths.cumsum()])
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    source = first.repeat(lengths) + positions
    tile = {
        "tokens": starts[-1],
        "examples": len(share),
        "starts": starts,
        "token_ids": examples.token_ids[source],
        "positions": positions,
        "segments": examples.segment_ids[source],
        "picked": len(share),
        "pick_starts": np.arange(len(starts)),
    }
    if examples.targets is not None:
        picks = np.flatnonzero(examples.targets[source] != UNREAD)
        tile |= {"picked": len(picks), "pick_starts": picks.searchsorted(starts), "picks": picks}
    return {name: np.asarray(value, np.int32) for name, value in tile.items()}
