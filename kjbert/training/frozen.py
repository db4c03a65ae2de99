"""The output of the frozen layers: computed once for an example, and kept while the budget lasts.

An example's output does not depend on its neighbours, so whether it was kept changes no bit.
"""

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity
from kjbert.inference.runners.gathering import Runner
from kjbert.training.batches import HostBatch
from kjbert.training.steps.common import Batch


class FrozenOutputs:
    """`run` gives the frozen layers' output for each token, and `budget` is in bytes."""

    def __init__(
        self, run: Runner, examples: Examples, window: int | None, width: int, budget: int
    ) -> None:
        self._run, self._width, self._room = run, width, budget
        self._windows, self._firsts = examples.split(window or int(examples.lengths.max()))
        self._kept: dict[int, np.ndarray] = {}  # by window

    def add_to(self, host_batch: HostBatch, capacity: Capacity, keep: bool) -> Batch:
        """The batch with its `features`. `keep` says whether its examples will come again."""
        fields, firsts = capacity.tile_of(host_batch.batch.tiles), self._firsts
        tiles: dict[tuple[int, int], list[int]] = {}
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
        outputs = {window: self._kept[window] for window in wanted if window in self._kept}
        missing, offsets = (
            np.array([w for w in wanted if w not in outputs], int),
            self._windows.offsets,
        )
        for share, rows in self._run(self._windows, missing):
            ends = (offsets[share + 1] - offsets[share]).cumsum()
            for window, own in zip(share.tolist(), np.split(rows, ends), strict=False):
                outputs[window] = own
                if keep and own.nbytes <= self._room:
                    self._kept[window], self._room = own.copy(), self._room - own.nbytes
        return outputs
