"""An ONNX export in onnxruntime, so that it can be scored and timed."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from kjbert.data.examples import Examples
from kjbert.inference.runners.gathering import Parts, over_windows
from kjbert.tasks import Task
from kjbert.tasks.tokens import UNREAD


class OnnxModel:
    """Runs batches of about `batch_tokens`, sorted by length so that little is padding."""

    def __init__(self, path: Path, task: Task, threads: int, batch_tokens: int = 512) -> None:
        self._infer = self.open(path, threads)
        self._task, self.batch_tokens = task, batch_tokens
        self.logits = over_windows(self._run, task.window)

    def open(self, path: Path, threads: int) -> Callable[[list[np.ndarray]], Sequence[np.ndarray]]:
        """A function from the token ids, the mask and the segment ids to the graph's outputs."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [given.name for given in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=False)))

    def batches(self, examples: Examples, indices: np.ndarray, lanes: int = 1) -> list[np.ndarray]:
        """About equally large, and as many for each of the `lanes` that will run them."""
        lengths = examples.offsets[indices + 1] - examples.offsets[indices]
        order = np.argsort(lengths, kind="stable")
        count = lanes * max(1, round(lengths.sum() / (lanes * self.batch_tokens)))
        numbers = (lengths[order].cumsum() - lengths[order] // 2 - 1) * count // lengths.sum()
        return np.split(indices[order], np.flatnonzero(np.diff(numbers)) + 1)

    def run_batch(self, examples: Examples, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arrays, source = padded_batch(examples, share)
        outputs, real = self._infer(arrays), arrays[1] > 0
        logits = outputs[0] if len(outputs) == 1 else np.stack(outputs, -1)
        if examples.targets is None:
            return share, logits
        picked = real & (examples.targets[source] != UNREAD)
        return share, self._task.of_exported_logits(
            examples.targets[source][picked], logits[picked]
        )

    def _run(self, examples: Examples, indices: np.ndarray) -> Parts:
        for share in self.batches(examples, indices) if len(indices) else ():
            yield self.run_batch(examples, share)


def padded_batch(examples: Examples, share: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The graph's inputs for some examples, and where in `examples` each of their tokens lies."""
    first, stop = examples.offsets[share, None], examples.offsets[share + 1, None]
    source = first + np.arange((stop - first).max())
    real, source = source < stop, np.minimum(source, stop - 1)
    arrays = examples.token_ids[source], real, examples.segment_ids[source]
    return [array.astype(np.int64) for array in arrays], source
