"""How SQuAD compares an answer with the true ones."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def match(answer: str, true: Sequence[str], version_2: bool) -> tuple[float, float]:
    """The best exact match and the best F1. Only version 2 credits an answer without words."""
    own, wanted = _words(answer), list(map(_words, true))
    if version_2:
        wanted = list(filter(None, wanted)) or [[]]
    f1 = (_f1(own, words) if own or words else float(version_2) for words in wanted)
    return float(own in wanted), max(f1, default=0.0)


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(own: list[str], true: list[str]) -> float:
    return 2 * (Counter(own) & Counter(true)).total() / (len(own) + len(true))
