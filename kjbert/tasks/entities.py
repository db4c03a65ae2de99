"""Converts between the tags of words and the entities that they mark."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?", re.DOTALL)
_UNNAMED = "ENTITY"  # the type of bare B and I


class Entity(NamedTuple):
    """An entity of the type `kind`, which covers the words `first` to `stop - 1`."""

    first: int
    stop: int
    kind: str


@functools.lru_cache(4096)
def parsed(tag: str) -> tuple[str, str]:
    """Split a tag into a prefix of BIOES and a type. L is E, U is S, and a bare type has an I."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if match := _PREFIXED.fullmatch(tag):
        return {"L": "E", "U": "S"}.get(match[1], match[1]), match[2] or _UNNAMED
    return "I", tag


def is_prefixed(tag: str) -> bool:
    """Return whether a tag begins with a prefix of BIOES or BILOU."""
    return _PREFIXED.fullmatch(tag) is not None


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """Return the entities that tags mark, by conlleval's rules for IOB1, BIO and BIOES alike."""
    entities: list[Entity] = []
    previous = OUTSIDE
    for word, (prefix, kind) in enumerate(map(parsed, tags)):
        if prefix in "IE" and previous in "BI" and kind == entities[-1].kind:
            entities[-1] = Entity(entities[-1].first, word + 1, kind)
        elif prefix != OUTSIDE:
            entities.append(Entity(word, word + 1, kind))
        previous = prefix
    return entities


def prefixes_of(size: int) -> str:
    """Return the BIOES prefixes of the words of an entity that is `size` words long."""
    return "S" if size == 1 else f"B{'I' * (size - 2)}E"


def scheme_of(sentences: Iterable[Sequence[str]]) -> str:
    """Guess whether sentences are tagged in BIOES, BIO or IOB1, from how their entities begin."""
    prefixes, openings = set(), [0, 0]  # entities that begin without a B, and with one
    for tags in sentences:
        previous = OUTSIDE
        for prefix, _ in map(parsed, tags):
            prefixes.add(prefix)
            if previous == OUTSIDE != prefix:
                openings[prefix == "B"] += 1
            previous = prefix
    if prefixes & {"E", "S"}:
        return "BIOES"
    return "BIO" if openings[1] >= openings[0] else "IOB1"
