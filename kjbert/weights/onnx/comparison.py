"""Runs a model's ONNX graphs on rows of random words, for quantizing and checking without data."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.model.spec import TrainedModel
from kjbert.weights.onnx.graph import OnnxOps, write_graph

_ROWS, _LONGEST = 64, 64
_MAX_VALUES = 100_000  # of one output for one row: a masked language model has millions

Row = tuple[np.ndarray, np.ndarray]  # token ids and segment ids


def random_rows(model: TrainedModel, count: int, seed: int) -> list[Row]:
    """Return `count` rows of random words, with special tokens if the model has a vocabulary."""
    rng, vocabulary = np.random.default_rng(seed), model.vocabulary
    lengths = rng.integers(5, max(5, min(_LONGEST, model.task.max_seq_length)) + 1, count)
    if vocabulary is None:
        return [(rng.integers(model.architecture.vocab_size, size=n), np.zeros(n)) for n in lengths]
    words = np.array([token for token in vocabulary.tokens if token.isalpha()] or ["a"])
    texts = model.task.num_texts or 1
    rows = ([" ".join(rng.choice(words, n // texts)) + "." for _ in range(texts)] for n in lengths)
    examples = Tokenizer(vocabulary, int(lengths.max())).encode(rows).examples
    cuts = examples.offsets[1:-1]
    ids, segments = np.split(examples.token_ids, cuts), np.split(examples.segment_ids, cuts)
    return list(zip(ids, segments, strict=True))


def float_outputs(
    model: TrainedModel, rows: list[Row], folder: Path, threads: int, ops: OnnxOps | None = None
) -> dict[str, list[np.ndarray]]:
    """Return each output of the float32 graph, flat, for each row. `folder` is scratch space."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # /tmp is often small
        write_graph(model, path := Path(scratch, "model.onnx"), ops)
        return _outputs(path, rows, threads)


def relative_error(model: TrainedModel, path: Path, threads: int) -> float:
    """Return the mean error of the logits of the graph at `path`, on random rows.

    It is a share of the standard deviation of float32's logits, or of 1 if that is less.
    """
    rows = random_rows(model, _ROWS, seed=0)
    runs = float_outputs(model, rows, path.parent, threads), _outputs(path, rows, threads)
    exact, actual = (np.concatenate([*itertools.chain(*run.values())]) for run in runs)
    return float(np.abs(actual - exact).mean() / max(1, exact.std()))


def _outputs(path: Path, rows: list[Row], threads: int) -> dict[str, list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = [each.name for each in session.get_inputs()]
    results: dict[str, list[np.ndarray]] = {output.name: [] for output in session.get_outputs()}
    for ids, segments in rows:
        arrays = (array[None].astype(np.int64) for array in (ids, np.ones_like(ids), segments))
        values = session.run(None, dict(zip(inputs, arrays, strict=False)))
        for name, value in zip(results, values, strict=True):
            results[name].append(value.ravel()[:_MAX_VALUES].copy())
    return results
