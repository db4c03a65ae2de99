"""An ONNX export in onnxruntime, so that it can be scored."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from kjbert.data.examples import Examples
from kjbert.inference.runners.gathering import Parts, Runner, over_windows
from kjbert.tasks import Task
from kjbert.tasks.tokens import UNREAD

# A function from the token ids, the mask and the segment ids to the graph's outputs.
Session = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def onnx_runner(path: Path, task: Task, threads: int, batch_tokens: int = 512) -> Runner:
    """Return a runner for an ONNX export's logits, on batches of about `batch_tokens` tokens."""
    session = open_session(path, threads)

    def run(examples: Examples, indices: np.ndarray) -> Parts:
        count = max(1, round(examples.lengths[indices].sum() / batch_tokens))
        for batch in split_by_length(examples, indices, count) if len(indices) else ():
            yield batch, batch_logits(session, task, examples, batch)

    return over_windows(run, task.window)


def open_session(path: Path, threads: int) -> Session:
    """Load the graph at `path` into onnxruntime, to run on `threads` threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=False)))


def split_by_length(examples: Examples, indices: np.ndarray, count: int) -> list[np.ndarray]:
    """Sort `indices` by length, which spares padding, into `count` batches of similar tokens."""
    lengths = examples.offsets[indices + 1] - examples.offsets[indices]
    order = np.argsort(lengths, kind="stable")
    numbers = (lengths[order].cumsum() - lengths[order] // 2 - 1) * count // lengths.sum()
    return np.split(indices[order], np.flatnonzero(np.diff(numbers)) + 1)


def batch_logits(session: Session, task: Task, examples: Examples, batch: np.ndarray) -> np.ndarray:
    """Return the logits of the examples `batch`: a row for each, or for each scored token."""
    arrays, source = padded_batch(examples, batch)
    outputs, real = session(arrays), arrays[1] > 0
    logits = outputs[0] if len(outputs) == 1 else np.stack(outputs, -1)
    if examples.targets is None:
        return logits
    selected = real & (examples.targets[source] != UNREAD)
    return task.of_exported_logits(examples.targets[source][selected], logits[selected])


def padded_batch(examples: Examples, batch: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the graph's padded inputs for some examples, and each token's index in `examples`."""
    first, stop = examples.offsets[batch, None], examples.offsets[batch + 1, None]
    source = first + np.arange((stop - first).max())
    real, source = source < stop, np.minimum(source, stop - 1)
    arrays = examples.token_ids[source], real, examples.segment_ids[source]
    return [array.astype(np.int64) for array in arrays], source
