"""Compares a quantized ONNX graph with float32 on made-up rows, where no real ones are at hand."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from kjbert.data.tokenizer import Tokenizer
from kjbert.spec import TrainedModel
from kjbert.weights.onnx_graph import write_graph

_ROWS, _LONGEST = 64, 64
_MOST_LOGITS = 100_000  # of a row: a masked language model has millions


def relative_error(model: TrainedModel, path: Path, threads: int) -> float:
    """Return the mean error of the logits of the graph at `path`, on rows of random tokens.

    It is a share of the standard deviation of float32's logits, or of 1 if that is less.
    """
    rows = _random_rows(model)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # /tmp is often small
        write_graph(model, Path(scratch, path.name))
        exact = _logits(Path(scratch, path.name), rows, threads)
    return float(np.abs(_logits(path, rows, threads) - exact).mean() / max(1, exact.std()))


def _random_rows(model: TrainedModel) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each row's token ids and segment ids, with the model's marks if they are known."""
    rng, vocabulary = np.random.default_rng(0), model.vocabulary
    lengths = rng.integers(5, max(5, min(_LONGEST, model.task.max_seq_length)) + 1, _ROWS)
    if vocabulary is None:
        return [(rng.integers(model.architecture.vocab_size, size=n), np.zeros(n)) for n in lengths]
    words = np.array([token for token in vocabulary.tokens if token.isalpha()] or ["a"])
    texts = model.task.num_texts or 1
    rows = ([" ".join(rng.choice(words, n // texts)) + "." for _ in range(texts)] for n in lengths)
    examples = Tokenizer(vocabulary, int(lengths.max())).encode(rows).examples
    ids, segments = (
        np.split(array, examples.offsets[1:-1])
        for array in (examples.token_ids, examples.segment_ids)
    )
    return list(zip(ids, segments, strict=True))


def _logits(path: Path, rows: list[tuple[np.ndarray, np.ndarray]], threads: int) -> np.ndarray:
    """Return all the outputs for `rows` in one flat array."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names, found = [given.name for given in session.get_inputs()], []
    for ids, segments in rows:
        arrays = (array[None].astype(np.int64) for array in (ids, np.ones_like(ids), segments))
        outputs = session.run(None, dict(zip(names, arrays, strict=False)))
        found += [output.ravel()[:_MOST_LOGITS].copy() for output in outputs]
    return np.concatenate(found)
