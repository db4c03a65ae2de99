"""Turns rows of text into examples: adds the special tokens, and truncates or windows long rows."""

import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.splitter import ID_BYTES, LibrarySplitter, Splitter
from kjbert.data.tokenizers.wordpiece import WordPiece
from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from kjbert.wording import count

log = logging.getLogger(__name__)

TRUNCATIONS = ("head", "head_tail", "windows")
KEEP_END = "tail"  # a further truncation, which only a request to the server can ask for
MOST_WINDOWED_TOKENS = 16_384  # An example's activations must all fit in memory at once.

_Pair = tuple[bytes, bytes]


@dataclass(frozen=True)
class Encoded:
    """Tokenized rows, and what truncation removed from them."""

    examples: Examples  # without labels
    truncated_rows: Sequence[int]  # the indices of the rows that lost tokens
    lost_tokens: int

    @property
    def truncated(self) -> int:
        """The number of rows that lost tokens."""
        return len(self.truncated_rows)


class Tokenizer:
    """Turns rows of one or two texts into the likes of `[CLS] a [SEP] b [SEP]`."""

    def __init__(self, vocabulary: Vocabulary, max_seq_length: int, truncation: str = "head"):
        if truncation not in (*TRUNCATIONS, KEEP_END):
            raise InputError(f"--truncation={truncation} is unknown. Use one of {TRUNCATIONS}.")
        if max_seq_length < 3:
            raise InputError(f"--max_seq_length={max_seq_length} is too short. Use 3 or more.")
        self.vocabulary = vocabulary
        self.max_seq_length = max_seq_length
        self.truncation = truncation
        self.splitter: Splitter = (LibrarySplitter if vocabulary.rules else WordPiece)(vocabulary)

    def encode(self, rows: Iterable[Sequence[str]]) -> Encoded:
        """Tokenize `rows` of one or two texts as a stream, keeping nothing but their ids."""
        ids = bytearray()
        segments = bytearray()
        offsets = array("q", [0])
        truncated_rows, lost = array("q"), 0
        start, between, end, segment = self.splitter.marks
        num_special, second_segment = len(start + end) // ID_BYTES, bytes([segment])
        max_bytes = (self.max_seq_length - num_special) * ID_BYTES
        texts = self.splitter.split(_two_texts(rows))
        for first, second in zip(texts, texts, strict=True):
            if not second and len(first) <= max_bytes:  # a fast path for the common case
                ids += start + first + end
                segments += bytes(len(first) // ID_BYTES + num_special)
                offsets.append(len(segments))
                continue
            is_pair = bool(second)
            budget = self.max_seq_length - num_special - is_pair * len(between) // ID_BYTES
            parts = [(first, second)]
            if len(first) + len(second) > budget * ID_BYTES:
                parts, dropped = self._shorten(first, second, budget)
                if dropped:
                    truncated_rows.append(len(offsets) - 1)
                    lost += dropped
            for first, second in parts:
                opening = start + first + (between if is_pair else end)
                ids += opening
                segments += bytes(len(opening) // ID_BYTES)
                if is_pair:
                    ids += second + end
                    segments += second_segment * ((len(second) + len(end)) // ID_BYTES)
            offsets.append(len(segments))
        examples = Examples(
            np.frombuffer(ids, np.int32), np.frombuffer(segments, np.int8), np.array(offsets)
        )
        return Encoded(examples, truncated_rows, lost)

    def text_read(self, row: tuple[str, ...]) -> tuple[str, ...]:
        """Return the texts of `row` without the parts that truncation removes."""
        spans = [self.splitter.with_spans(text)[1] for text in row]
        # Each token's position stands in for its id.
        first, second = [*(array("i", range(len(each))).tobytes() for each in spans), b""][:2]
        start, between, end, _ = self.splitter.marks
        budget = self.max_seq_length - len(start + end + between * bool(second)) // ID_BYTES
        if len(first + second) <= budget * ID_BYTES:
            return row
        windows, texts = self._shorten(first, second, budget)[0], []
        for side, (text, places) in enumerate(zip(row, spans, strict=True)):
            kept = np.unique(np.frombuffer(b"".join(pair[side] for pair in windows), np.int32))
            runs = filter(len, np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1))
            texts.append(" ".join(text[places[run[0]][0] : places[run[-1]][1]] for run in runs))
        return tuple(texts)

    def unknown_share(self, ids: np.ndarray) -> float:
        """Return the share of [UNK] among those of `ids` that are not special tokens."""
        marks = np.frombuffer(b"".join(self.splitter.marks[:3]), np.int32)
        text_tokens = len(ids) - sum(np.count_nonzero(ids == mark) for mark in set(marks))
        return np.count_nonzero(ids == self.splitter.unknown) / max(1, text_tokens)

    def report_truncation(self, name: str, truncated: int, rows: int) -> None:
        """Log that `truncated` of the `rows` of `name` were cut, as a warning if many were."""
        if truncated:
            limit = f"{self.max_seq_length} tokens (--max_seq_length)"
            if self.truncation == "windows":
                limit = f"the {MOST_WINDOWED_TOKENS:,} tokens that windows hold"
            kept = "both ends are" if self.truncation == "head_tail" else "the start is"
            log.log(
                logging.WARNING if truncated > 0.1 * rows else logging.INFO,
                f"{name}: {truncated:,} of {count(rows, 'row')} ({truncated / rows:.1%}) are "
                f"longer than {limit}; {kept} kept (--truncation).",
            )

    def _shorten(self, first: bytes, second: bytes, budget: int) -> tuple[list[_Pair], int]:
        """Return the truncated pair or the windows of a long row, and the number of tokens lost."""
        # Google drops tokens from the longer text, and from the second on a tie.
        b = self._truncate(second, max(budget // 2, budget - len(first) // ID_BYTES))
        a = self._truncate(first, budget - len(b) // ID_BYTES)
        lost = len(first) + len(second) - len(a) - len(b)
        if self.truncation != "windows":
            return [(a, b)], lost // ID_BYTES
        # The window moves along the longer text, and the other is the same in each.
        moves_first = len(first) >= len(second)
        text, size = (first, len(a)) if moves_first else (second, len(b))
        step = max(ID_BYTES, size - ID_BYTES * overlap_of(size // ID_BYTES))
        starts = range(0, len(text) - size + step, step)
        starts = starts[: max(1, MOST_WINDOWED_TOKENS // self.max_seq_length)]
        windows = [text[start : start + size] for start in starts]
        lost -= min(starts[-1], len(text) - size)
        return [(part, b) if moves_first else (a, part) for part in windows], lost // ID_BYTES

    def _truncate(self, ids: bytes, keep: int) -> bytes:
        if len(ids) <= keep * ID_BYTES:
            return ids
        tail = {"head_tail": keep // 2, KEEP_END: keep}.get(self.truncation, 0)
        return ids[: (keep - tail) * ID_BYTES] + ids[len(ids) - tail * ID_BYTES :]


def overlap_of(size: int) -> int:
    """Return the number of tokens that neighbouring windows of `size` text tokens share."""
    return min(64, size // 4)


def _two_texts(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield two texts for each row. The second is empty if the row has only one."""
    for row in rows:
        if isinstance(row, str) or not 1 <= len(row) <= 2:
            raise ValueError("Each row must be a sequence of one or two texts.")
        yield row[0]
        yield row[1] if len(row) == 2 else ""
