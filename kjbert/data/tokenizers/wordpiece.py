"""Text to token ids, exactly as google-research/bert does it.

The ready-made tokenizers depart from Google's on unassigned and private-use characters and a final
sigma, and Google's rules are defined by Python's own Unicode tables. So the rules are applied here,
once for each distinct word: after that a text costs one dictionary look-up a word.
"""

import itertools
import re
import string
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator

from kjbert.data.tokenizers.splitter import ID_BYTES, SpecialTokens
from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary

_LONGEST_WORD = 200  # characters; a longer word is [UNK]
_CJK = (
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)
# The caches stay under about 30 MB, however much text goes by.
_CACHED_WORDS = 150_000
_CACHED_LENGTH = 32


class WordPiece:
    """A `Splitter` for a vocab.txt, with Google's cleaning and longest-match-first rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._lower_case, self._tokens = vocabulary.lower_case, vocabulary.tokens
        self._ids = dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))
        for token in ("[CLS]", "[SEP]", "[UNK]"):
            if token not in self._ids:
                raise InputError(
                    f"The vocabulary has no {token} token. Give --vocab_file the vocab.txt of a "
                    "BERT model, which has one WordPiece token a line."
                )
        cls, sep, self._unknown = (
            array("i", [self._ids[token]]).tobytes() for token in ("[CLS]", "[SEP]", "[UNK]")
        )
        self.marks, self.unknown = SpecialTokens(cls, sep, sep, 1), self._ids["[UNK]"]
        self._longest_piece = max(map(len, self._ids))
        self._spans = _Cache(self._encode_span)
        self._words = _Cache(self._encode_word)

    def split(self, texts: Iterable[str]) -> Iterator[bytes]:
        lookup = self._spans.__getitem__
        return (b"".join(map(lookup, text.split(" "))) if text else b"" for text in texts)

    def with_spans(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        ids, spans = bytearray(), []
        for word in _WORD.finditer(text.translate(_KINDS)):
            start, end = word.span()
            word_ids = self._spans[text[start:end]]
            ids += word_ids
            if len(word_ids) == ID_BYTES:
                spans.append((start, end))
                continue
            sizes = [len(self._tokens[i].removeprefix("##")) for i in array("i", word_ids)]
            if sum(sizes) == end - start:
                spans += itertools.pairwise(itertools.accumulate(sizes, initial=start))
            else:  # cleaning changed its length, so each piece stands for the whole word
                spans += [(start, end)] * len(sizes)
        return bytes(ids), spans

    def _encode_span(self, span: str) -> bytes:
        """Encode what lies between two spaces. Cleaning may split it further."""
        return b"".join(map(self._words.__getitem__, span.translate(_CLEANED).split()))

    def _encode_word(self, word: str) -> bytes:
        if self._lower_case:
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
    """A bounded cache. Unlike `lru_cache` it skips long keys, such as a text without spaces."""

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


def _kind(char: str) -> str:
    """Classify a character: " " space, "p" a word by itself, "x" dropped, "w" part of a word."""
    cleaned = _clean(char)
    if not cleaned.strip():
        return " " if cleaned else "x"
    return "p" if len(cleaned) > 1 or len(_space_punctuation(char)) > 1 else "w"


_KINDS, _WORD = _CharacterMap(_kind), re.compile("w(?:x*w)*|p")
_CLEANED = _CharacterMap(_clean)
_UNACCENTED = _CharacterMap(_drop_accent)
_PUNCTUATED = _CharacterMap(_space_punctuation)
