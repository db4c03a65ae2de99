"""Tokenizes rows for any task. A token-level task builds its own windows and targets."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.splitter import ID_BYTES, Splitter
from kjbert.data.tokenizers.tokenizer import Encoded, Tokenizer
from kjbert.tasks import Task, TokenTask
from kjbert.tasks.tokens import object_array


def encode_rows(
    task: Task, tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], passages: Any = None
) -> Encoded:
    """Tokenize `texts`. A token-level task also takes their `passages`, and truncates nothing."""
    if not isinstance(task, TokenTask):
        return tokenizer.encode(texts)
    pieces, encoded_passages = _Pieces(tokenizer.splitter), []
    ids, segments, targets, offsets = bytearray(), bytearray(), bytearray(), [0]
    for row, passage in zip(texts, itertools.repeat(None) if passages is None else passages):  # noqa: B905
        windows, passage, second = task.to_windows(pieces, row, passage)
        for window_ids, window_targets in windows:
            ids += window_ids.astype(np.int32).tobytes()
            targets += window_targets.astype(np.int32).tobytes()
            first_length = second or len(window_ids)
            segments += bytes(first_length) + bytes([pieces.second_segment]) * (
                len(window_ids) - first_length
            )
        encoded_passages.append(passage)
        offsets.append(len(segments))
    examples = Examples(
        *(np.frombuffer(ids, np.int32), np.frombuffer(segments, np.int8), np.array(offsets)),
        labels=object_array(encoded_passages),
        targets=np.frombuffer(targets, np.int32),
    )
    return Encoded(examples, (), 0)


def inference_windows(task: Task, examples: Examples) -> tuple[Examples, np.ndarray]:
    """Return the inputs from which the examples are predicted, each as an example of its own.

    The array has the index of each example's first input, and ends in the number of inputs. They
    are those of `Examples.in_windows`, unless a passage has `inference_windows` of its own.
    """
    training, first_windows = examples.in_windows(task)
    passages = () if examples.targets is None or examples.labels is None else examples.labels
    if not any(passage.inference_windows for passage in passages):
        return training, first_windows
    assert training.targets is not None
    ids, targets = (
        np.split(a, training.offsets[1:-1]) for a in (training.token_ids, training.targets)
    )
    by_example = [
        passage.inference_windows or list(zip(ids[first:stop], targets[first:stop], strict=True))
        for passage, (first, stop) in zip(passages, itertools.pairwise(first_windows), strict=True)
    ]
    ids, targets = map(list, zip(*itertools.chain.from_iterable(by_example), strict=True))
    offsets = np.cumsum([0, *map(len, ids)])
    windows = Examples(
        token_ids=np.concatenate(ids, dtype=np.int32),
        segment_ids=np.zeros(offsets[-1], np.int8),  # only a tagger has such windows, of one text
        offsets=offsets,
        targets=np.concatenate(targets, dtype=np.int32),
    )
    return windows, np.cumsum([0, *map(len, by_example)])


class _Pieces:
    """Implements the `Pieces` interface, through which a token-level task tokenizes."""

    def __init__(self, splitter: Splitter) -> None:
        self.start, self.between, self.end = map(_ids, splitter.marks[:3])
        self._splitter, self.second_segment = splitter, splitter.marks.second_segment
        self._unknown = np.int32(max(splitter.unknown, 0)).tobytes()
        self._cached_spans = functools.lru_cache(1)(
            self._with_spans
        )  # questions often share a context

    def of_text(self, text: str) -> np.ndarray:
        return _ids(*self._splitter.split([text]))

    def of_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # A byte-pair tokenizer treats the leading space as part of a word.
        each = [ids or self._unknown for ids in self._splitter.split(f" {w}" for w in words)]
        sizes = np.fromiter(map(len, each), int, len(each)) // ID_BYTES
        return _ids(b"".join(each)), np.cumsum(sizes) - sizes

    def with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self._cached_spans(text)

    def _with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        ids, spans = self._splitter.with_spans(text)
        return _ids(ids), np.array(spans, np.int32).reshape(-1, 2)


def _ids(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int32)
