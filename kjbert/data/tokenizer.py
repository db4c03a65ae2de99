"""Text to token ids, exactly as google-research/bert does it.

The ready-made tokenizers depart from Google's on unassigned and private-use characters, a final
sigma, a literal "[SEP]" and the cut of a pair, and Google's rules are defined by Python's own
Unicode tables. So the rules are applied here, once for each distinct word: after that a text costs
one dictionary look-up a word.
"""

import logging
import string
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.spec import Vocabulary
from kjbert.wording import count

log = logging.getLogger(__name__)

TRUNCATIONS = ("head", "head_tail", "windows")
MOST_WINDOWED_TOKENS = 16_384  # of an example, whose activations are in memory at once
_OVERLAP = 64  # of two windows, unless that is over a quarter of one
_LONGEST_WORD = 200  # characters; a longer word is [UNK]
_CJK = (
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)
# Ids travel as the bytes of int32 arrays, which join and slice far faster than lists.
_ID = 4
# What is remembered stays under about 30 MB, however much text goes by.
_CACHED_WORDS = 150_000
_CACHED_LENGTH = 32

_Pair = tuple[bytes, bytes]


@dataclass(frozen=True)
class Encoded:
    examples: Examples  # without labels
    truncated: int  # rows that lost tokens
    lost_tokens: int


class Tokenizer:
    """Turns rows of one or two texts into `[CLS] a [SEP]` or `[CLS] a [SEP] b [SEP]`."""

    def __init__(self, vocabulary: Vocabulary, max_seq_length: int, truncation: str = "head"):
        if truncation not in TRUNCATIONS:
            raise InputError(f"--truncation={truncation} is unknown. Use one of {TRUNCATIONS}.")
        if max_seq_length < 3:
            raise InputError(f"--max_seq_length={max_seq_length} is too short. Use 3 or more.")
        self.vocabulary = vocabulary
        self.max_seq_length = max_seq_length
        self.truncation = truncation
        self._ids = dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))
        for token in ("[CLS]", "[SEP]", "[UNK]"):
            if token not in self._ids:
                raise InputError(
                    f"The vocabulary has no {token} token. Give --vocab_file the vocab.txt of a "
                    "BERT model, which has one WordPiece token a line."
                )
        self._cls, self._sep, self._unknown = (
            array("i", [self._ids[token]]).tobytes() for token in ("[CLS]", "[SEP]", "[UNK]")
        )
        self._longest_piece = max(map(len, self._ids))
        self._spans = _Cache(self._encode_span)
        self._words = _Cache(self._encode_word)

    def encode(self, rows: Iterable[Sequence[str]]) -> Encoded:
        """Encode `rows` one at a time, keeping nothing but their ids."""
        ids = bytearray()
        segments = bytearray()
        offsets = array("q", [0])
        truncated = lost = 0
        lookup, cls, sep = self._spans.__getitem__, self._cls, self._sep
        for row in rows:
            if isinstance(row, str) or not 1 <= len(row) <= 2:
                raise ValueError("Each row must be a sequence of one or two texts.")
            first = b"".join(map(lookup, row[0].split(" ")))
            second = b"".join(map(lookup, row[1].split(" "))) if len(row) == 2 else b""
            is_pair = bool(second)
            budget = self.max_seq_length - 2 - is_pair
            parts = [(first, second)]
            if len(first) + len(second) > budget * _ID:
                parts, dropped = self._parts(first, second, budget)
                truncated, lost = truncated + bool(dropped), lost + dropped
            for first, second in parts:
                ids += cls + first + sep
                segments += bytes(len(first) // _ID + 2)
                if is_pair:
                    ids += second + sep
                    segments += b"\1" * (len(second) // _ID + 1)
            offsets.append(len(segments))
        examples = Examples(
            np.frombuffer(ids, np.int32), np.frombuffer(segments, np.int8), np.array(offsets)
        )
        return Encoded(examples, truncated, lost)

    def unknown_share(self, ids: np.ndarray) -> float:
        """Of the tokens that stand for text."""
        unknown, *marks = (
            np.count_nonzero(ids == self._ids[t]) for t in ("[UNK]", "[CLS]", "[SEP]")
        )
        return unknown / max(1, len(ids) - sum(marks))

    def report_truncation(self, name: str, truncated: int, rows: int) -> None:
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

    def _parts(self, first: bytes, second: bytes, budget: int) -> tuple[list[_Pair], int]:
        """What is read of a row that is too long, and how many tokens that leaves out."""
        # Google drops tokens from the longer text, and from the second on a tie.
        b = self._cut(second, max(budget // 2, budget - len(first) // _ID))
        a = self._cut(first, budget - len(b) // _ID)
        lost = len(first) + len(second) - len(a) - len(b)
        if self.truncation != "windows":
            return [(a, b)], lost // _ID
        # The window moves along the longer text, and the other is the same in each.
        moves_first = len(first) >= len(second)
        text, size = (first, len(a)) if moves_first else (second, len(b))
        step = max(_ID, size - _ID * min(_OVERLAP, size // _ID // 4))
        starts = range(0, len(text) - size + step, step)
        starts = starts[: max(1, MOST_WINDOWED_TOKENS // self.max_seq_length)]
        windows = [text[start : start + size] for start in starts]
        lost -= min(starts[-1], len(text) - size)
        return [(part, b) if moves_first else (a, part) for part in windows], lost // _ID

    def _cut(self, ids: bytes, keep: int) -> bytes:
        if len(ids) <= keep * _ID:
            return ids
        tail = keep // 2 if self.truncation == "head_tail" else 0
        return ids[: (keep - tail) * _ID] + ids[len(ids) - tail * _ID :]

    def _encode_span(self, span: str) -> bytes:
        """Encode what lies between two spaces. Cleaning may split it further."""
        return b"".join(map(self._words.__getitem__, span.translate(_CLEANED).split()))

    def _encode_word(self, word: str) -> bytes:
        if self.vocabulary.lower_case:
            word = unicodedata.normalize("NFD", word.lower()).translate(_UNACCENTED)
        return b"".join(map(self._word_pieces, word.translate(_PUNCTUATED).split()))

    def _word_pieces(self, word: str) -> bytes:
        """Take the longest known piece again and again. One failure makes the whole word [UNK]."""
        if len(word) > _LONGEST_WORD:
            return self._unknown
        pieces = array("i")
        start, prefix = 0, ""
        while start < len(word):
            for end in range(min(len(word), start + self._longest_piece), start, -1):
                piece = self._ids.get(prefix + word[start:end])
                if piece is not None:
                    break
            else:
                return self._unknown
            pieces.append(piece)
            start, prefix = end, "##"
        return pieces.tobytes()


class _Cache(dict[str, bytes]):
    """Unlike `functools.lru_cache`, it passes over long keys, such as a text without spaces."""

    def __init__(self, compute: Callable[[str], bytes]):
        self._compute = compute

    def __missing__(self, key: str) -> bytes:
        value = self._compute(key)
        if len(key) <= _CACHED_LENGTH:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[key] = value
        return value


class _CharacterMap(dict[int, str]):
    """A table for `str.translate` that is filled as characters turn up."""

    def __init__(self, rule: Callable[[str], str]):
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]


def _clean(char: str) -> str:
    category = unicodedata.category(char)
    if char in "\t\n\r" or category == "Zs":
        return " "
    if char == "\ufffd" or category in ("Cc", "Cf"):
        return ""
    return f" {char} " if any(low <= ord(char) <= high for low, high in _CJK) else char


def _drop_accent(char: str) -> str:
    return "" if unicodedata.category(char) == "Mn" else char


def _space_punctuation(char: str) -> str:
    is_punctuation = char in string.punctuation or unicodedata.category(char).startswith("P")
    return f" {char} " if is_punctuation else char


_CLEANED = _CharacterMap(_clean)
_UNACCENTED = _CharacterMap(_drop_accent)
_PUNCTUATED = _CharacterMap(_space_punctuation)
