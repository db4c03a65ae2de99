"""From tags to entities and back, and from a text to its words."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?", re.DOTALL)
_UNNAMED = "ENTITY"  # the type of bare B and I

# Scripts without spaces: Thai, Lao, kana and Chinese characters.
_SINGLE = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002ffff"
# \w lacks combining marks, of which most vowels of the scripts of India are.
_LETTER = rf"(?:[^\W{_SINGLE}]|[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u200c\u200d])"
_CLITIC = r"(?i:['’](?:s|re|ve|ll|d|m))\b"
WORDS = {
    # As people's files of words have them: "U.S.", "3.5" and "London-based" are one word each.
    "treebank": re.compile(
        rf"(?:[^\W\d{_SINGLE}]\.){{2,}}|{_CLITIC}"
        rf"|{_LETTER}+(?:(?:(?!{_CLITIC})[-'’&]|(?<=\d)[.,:/](?=\d)){_LETTER}+)*|\S"
    ),
    # For character spans, which may end at any punctuation mark.
    "punctuation": re.compile(rf"{_LETTER}+|\S"),
}


class Entity(NamedTuple):
    first: int  # word
    stop: int
    kind: str


@functools.lru_cache(4096)
def parsed(tag: str) -> tuple[str, str]:
    """One of B, I, E, S and O, and the type. BILOU is BIOES, and a bare type is inside."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if match := _PREFIXED.fullmatch(tag):
        return {"L": "E", "U": "S"}.get(match[1], match[1]), match[2] or _UNNAMED
    return "I", tag


def is_prefixed(tag: str) -> bool:
    return _PREFIXED.fullmatch(tag) is not None


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """By conlleval's rules, which read IOB1, BIO and BIOES alike."""
    found: list[Entity] = []
    before = OUTSIDE
    for word, (prefix, kind) in enumerate(map(parsed, tags)):
        if prefix in "IE" and before in "BI" and kind == found[-1].kind:
            found[-1] = Entity(found[-1].first, word + 1, kind)
        elif prefix != OUTSIDE:
            found.append(Entity(word, word + 1, kind))
        before = prefix
    return found


def prefixes_of(size: int) -> str:
    """Of an entity's words, in BIOES."""
    return "S" if size == 1 else f"B{'I' * (size - 2)}E"


def scheme_of(sentences: Iterable[Sequence[str]]) -> str:
    """By how the entities that follow an outside word begin."""
    prefixes, openings = set(), [0, 0]
    for tags in sentences:
        before = OUTSIDE
        for prefix, _ in map(parsed, tags):
            prefixes.add(prefix)
            if before == OUTSIDE != prefix:
                openings[prefix == "B"] += 1
            before = prefix
    if prefixes & {"E", "S"}:
        return "BIOES"
    return "BIO" if openings[1] >= openings[0] else "IOB1"
