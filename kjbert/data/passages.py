"""Rows to examples, for any task. One that reads tokens lays its own windows."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.splitter import ID_BYTES, Splitter
from kjbert.data.tokenizer import Encoded, Tokenizer
from kjbert.tasks import Task, TokenTask
from kjbert.tasks.tokens import object_array


def encode_rows(
    task: Task, tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], passages: Any = None
) -> Encoded:
    """A `TokenTask` takes the rows' `passages`, where they have any, and loses no token."""
    if not isinstance(task, TokenTask):
        return tokenizer.encode(texts)
    pieces, laid = _Pieces(tokenizer.splitter), []
    ids, segments, targets, offsets = bytearray(), bytearray(), bytearray(), [0]
    for row, passage in zip(texts, itertools.repeat(None) if passages is None else passages):  # noqa: B905
        windows, passage, second = task.lay(pieces, row, passage)
        for shown, wanted in windows:
            ids += shown.astype(np.int32).tobytes()
            targets += wanted.astype(np.int32).tobytes()
            first = second or len(shown)
            segments += bytes(first) + bytes([pieces.second_segment]) * (len(shown) - first)
        laid.append(passage)
        offsets.append(len(segments))
    examples = Examples(
        *(np.frombuffer(ids, np.int32), np.frombuffer(segments, np.int8), np.array(offsets)),
        labels=object_array(laid),
        targets=np.frombuffer(targets, np.int32),
    )
    return Encoded(examples, 0, 0)


class _Pieces:
    """See `Pieces`."""

    def __init__(self, splitter: Splitter) -> None:
        self.start, self.between, self.end = map(_ids, splitter.marks[:3])
        self._splitter, self.second_segment = splitter, splitter.marks.second_segment
        self._unknown = np.int32(max(splitter.unknown, 0)).tobytes()
        self._spanned = functools.lru_cache(1)(self._with_spans)  # rows in turn share a text

    def of_text(self, text: str) -> np.ndarray:
        return _ids(*self._splitter.split([text]))

    def of_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        # To byte pairs, the space is part of a word.
        each = [ids or self._unknown for ids in self._splitter.split(f" {w}" for w in words)]
        sizes = np.fromiter(map(len, each), int, len(each)) // ID_BYTES
        return _ids(b"".join(each)), np.cumsum(sizes) - sizes

    def with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        return self._spanned(text)

    def _with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        ids, spans = self._splitter.with_spans(text)
        return _ids(ids), np.array(spans, np.int32).reshape(-1, 2)


def _ids(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int32)
