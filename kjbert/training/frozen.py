"""Caches the frozen layers' output for each example, since it is the same in every epoch.

An example's output does not depend on the others in its batch, so the cache changes no bit.
"""

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity
from kjbert.inference.runners.gathering import Runner
from kjbert.training.batches import HostBatch
from kjbert.training.steps.common import Batch


class FrozenOutputs:
    """A cache of at most `budget` bytes for `run`, which gives the output [tokens, width]."""

    def __init__(
        self, run: Runner, examples: Examples, window: int | None, width: int, budget: int
    ) -> None:
        self._run, self._width, self._free_bytes = run, width, budget
        self._windows, self._first_windows = examples.split(window or int(examples.lengths.max()))
        self._cache: dict[int, np.ndarray] = {}  # by window

    def add_to(self, host_batch: HostBatch, capacity: Capacity, keep: bool) -> Batch:
        """Return the batch with its `features`. `keep` says whether to cache those that are new."""
        fields, firsts = capacity.tile_of(host_batch.batch.tiles), self._first_windows
        tiles: dict[tuple[int, int], list[int]] = {}  # each tile's windows
        for number, owners in enumerate(host_batch.owners):
            examples = dict.fromkeys(owners[owners >= 0].tolist())
            windows = [w for i in examples for w in range(firsts[i], firsts[i + 1])]
            for device, (start, stop) in enumerate(fields.extents[:, number, 1, :2]):
                tiles[device, number] = windows[start:stop]
        outputs = self._outputs([w for windows in tiles.values() for w in windows], keep)
        features = np.empty((*fields.token_ids.shape, self._width), np.float32)
        for place, windows in tiles.items():
            for window, start in zip(windows, fields.starts[place].tolist(), strict=False):
                features[place][start : start + len(outputs[window])] = outputs[window]
        return host_batch.batch._replace(features=features)

    def _outputs(self, wanted: list[int], keep: bool) -> dict[int, np.ndarray]:
        outputs = {window: self._cache[window] for window in wanted if window in self._cache}
        missing = np.array([window for window in wanted if window not in outputs], int)
        offsets = self._windows.offsets
        for windows, rows in self._run(self._windows, missing):
            ends = (offsets[windows + 1] - offsets[windows]).cumsum()
            for window, output in zip(windows.tolist(), np.split(rows, ends), strict=False):
                outputs[window] = output
                if keep and output.nbytes <= self._free_bytes:
                    self._cache[window] = output.copy()
                    self._free_bytes -= output.nbytes
        return outputs
