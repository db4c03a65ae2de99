"""An ONNX export in onnxruntime, so that it can be scored and timed."""

from pathlib import Path

import numpy as np
import onnxruntime

from kjbert.data.examples import Examples
from kjbert.inference.gathering import Parts, over_windows
from kjbert.tasks import Task
from kjbert.tasks.tokens import UNREAD


class OnnxModel:
    """Runs batches of about `batch_tokens`, sorted by length so that little is padding."""

    def __init__(self, path: Path, task: Task, threads: int, batch_tokens: int = 512) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._names = [given.name for given in self._session.get_inputs()]
        self._task, self.batch_tokens = task, batch_tokens
        self.logits = over_windows(self._run, task.window)

    def batches(self, examples: Examples, indices: np.ndarray, lanes: int = 1) -> list[np.ndarray]:
        """About equally large, and as many for each of the `lanes` that will run them."""
        lengths = examples.offsets[indices + 1] - examples.offsets[indices]
        order = np.argsort(lengths, kind="stable")
        count = lanes * max(1, round(lengths.sum() / (lanes * self.batch_tokens)))
        numbers = (lengths[order].cumsum() - lengths[order] // 2 - 1) * count // lengths.sum()
        return np.split(indices[order], np.flatnonzero(np.diff(numbers)) + 1)

    def run_batch(self, examples: Examples, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, stop = examples.offsets[share, None], examples.offsets[share + 1, None]
        source = first + np.arange((stop - first).max())
        real, source = source < stop, np.minimum(source, stop - 1)
        arrays = examples.token_ids[source], real, examples.segment_ids[source]
        feed = {name: a.astype(np.int64) for name, a in zip(self._names, arrays, strict=False)}
        outputs = self._session.run(None, feed)
        logits = outputs[0] if len(outputs) == 1 else np.stack(outputs, -1)
        if examples.targets is None:
            return share, logits
        picked = real & (examples.targets[source] != UNREAD)
        return share, self._task.digest(examples.targets[source][picked], logits[picked])

    def _run(self, examples: Examples, indices: np.ndarray) -> Parts:
        for share in self.batches(examples, indices) if len(indices) else ():
            yield self.run_batch(examples, share)
