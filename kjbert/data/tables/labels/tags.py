"""Recognizes a column of entity tags by its values, and respells them as in B-PER."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

OUTSIDE = "O"
_OUTSIDE_SPELLINGS = frozenset(("o", "0", "_", "-", "*", "", "out", "outside", "other", "none"))
# A word's position in its entity comes before the type, as in B-PER, or after it, as in PER-B.
_PREFIX = re.compile(r"(?P<position>[BIMESLUW])(?:[-_:.](?P<type>.+))?", re.IGNORECASE)
_SUFFIX = re.compile(r"(?:(?P<type>.+)[-_:.])?(?P<position>[BIMESLUW])", re.IGNORECASE)
_SAME_POSITION = {"M": "I", "W": "S"}  # BMES and BMEWO have a middle, and a whole entity


@dataclass(frozen=True)
class TagScheme:
    """How one column spells its tags."""

    pattern: re.Pattern[str]
    outside: str  # the column's spelling of O, in lower case
    has_types: bool
    key: str | None = None  # if a cell lists key=value pairs, the key that holds the tag
    _cache: dict[str, str | None] = field(default_factory=dict, compare=False)

    def respell(self, cell: str) -> str | None:
        """Return the tag in `cell` in the usual spelling, or None if it is not of this scheme."""
        if cell not in self._cache:
            tag = _value_of(self.key, cell) if self.key else cell.strip()
            usual = OUTSIDE if tag.lower() in ("o", "o.", "0", self.outside) else None
            if match := self.pattern.fullmatch(tag):
                position = _SAME_POSITION.get(match["position"].upper(), match["position"].upper())
                usual = f"{position}-{match['type'].strip()}" if match["type"] else position
            self._cache[cell] = usual
        return self._cache[cell]

    def respell_all(self, cells: Sequence[str]) -> list[str]:
        """Respell each of `cells`. One that is not of the scheme stays as it is."""
        return [self.respell(cell) or cell for cell in cells]

    def with_types(self, tags: tuple[str, ...]) -> tuple[str, ...]:
        """Complete a sentence's respelt tags, if only an entity's first word names its type."""
        if not (self.has_types and ("I" in tags or "E" in tags)):
            return tags
        typed = list(tags)
        for i in range(1, len(typed)):
            if typed[i] in ("I", "E") and typed[i - 1].startswith(("B-", "I-")):
                typed[i] += typed[i - 1][1:]
        return tuple(typed)


BIO = TagScheme(_PREFIX, "o", has_types=True)


def detect_scheme(cells: Iterable[str]) -> TagScheme | None:
    """Return the scheme that nearly all of a column's tags follow, or None if there is none."""
    counts = Counter(cells)
    if sum(cell.count(" ") > 4 for cell in itertools.islice(counts, 20)) > 10:
        return None  # sentences, which are dear to test one by one
    pairs = (pair for cell in counts if "=" in cell for pair in cell.split("|"))
    for key in dict.fromkeys(pair.partition("=")[0] for pair in pairs if _is_typed_pair(pair)):
        values: Counter[str] = Counter()
        for cell, number in counts.items():
            values[_value_of(key, cell)] += number
        if scheme := _scheme_of(values, key):
            return scheme
    return _scheme_of(counts, None)


def is_mostly_outside(cells: Iterable[str]) -> bool:
    """Return whether O is the commonest of `cells`, as it is among types without B- and I-."""
    counts = Counter(cells)
    return counts[OUTSIDE] > 0.3 * counts.total() and counts[OUTSIDE] == max(counts.values())


def _is_typed_pair(pair: str) -> bool:
    value = pair.partition("=")[2]
    return len(value) > 2 and bool(_PREFIX.fullmatch(value) or _SUFFIX.fullmatch(value))


def _value_of(key: str, cell: str) -> str:
    pairs = (pair.partition("=") for pair in cell.split("|"))
    return next((value for name, _, value in pairs if name == key), OUTSIDE)


def _scheme_of(counts: Counter[str], key: str | None) -> TagScheme | None:
    spellings = [cell for cell in counts if cell.strip().lower() in _OUTSIDE_SPELLINGS]
    commonest = max(spellings, key=counts.__getitem__, default=OUTSIDE)
    outside = commonest.strip().lower()
    inside = {c.strip(): n for c, n in counts.items() if c.strip().lower() not in ("o", outside)}
    for pattern in (_PREFIX, _SUFFIX):
        matches = [match for match in map(pattern.fullmatch, inside) if match]
        if sum(inside[match[0]] for match in matches) < 0.8 * sum(inside.values()):
            continue
        positions = {match["position"].upper() for match in matches}
        has_types = any(match["type"] for match in matches)
        # Sizes (S, M, L) and names such as e-mail match too, but they never begin and go on.
        continues = "B" in positions and not positions.isdisjoint("IE")
        has_outside = commonest in counts and (outside == "o" or "B" in positions)
        if continues or (has_types and has_outside):
            return TagScheme(pattern, outside, has_types, key)
    return None
