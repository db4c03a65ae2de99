"""Tells whether texts are in English, which decides between an English and a multilingual model."""

import re
from collections.abc import Sequence

# Frequent English words that other languages in the Latin alphabet hardly use.
_FUNCTION_WORDS = (
    "the and you your that this with have has had what when where why how which who are were been "
    "not does did can could would should it its it's my our they their them there she his from "
    "about but if for of get just than very too is was don't i'm can't please"
)
_ENGLISH = frozenset(_FUNCTION_WORDS.split())
_WORD, _OTHER_SCRIPT = re.compile(r"[^\W\d_]+(?:'\w+)?"), re.compile(r"[^\W\d_\u0000-\u024f]")
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 1000, 1000
_FEWEST_WORDS = 8  # A shorter text may well have none of those words.
_WORD_SHARE, _ROW_SHARE = 0.1, 0.8


def is_english(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether nearly all rows are English. In doubt they are not.

    A multilingual model loses little on English, and an English model much on another language.
    """
    sample = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
    texts = [" ".join(row)[:_SAMPLED_CHARACTERS].lower().replace("’", "'") for row in sample]
    votes, all_words = [], []
    for text in texts:
        words = _WORD.findall(text)
        all_words += words
        if 2 * len(_OTHER_SCRIPT.findall(text)) > sum(map(len, words)):
            votes.append(False)
        elif len(words) >= _FEWEST_WORDS:
            votes.append(not _ENGLISH.isdisjoint(words))
    return _english_share(all_words) >= _WORD_SHARE and sum(votes) >= _ROW_SHARE * len(votes)


def _english_share(words: list[str]) -> float:
    return sum(word in _ENGLISH for word in words) / max(len(words), 1)
