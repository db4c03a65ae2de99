"""Finds what the offsets of annotations count, and converts them to Unicode characters."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kjbert.data.tables.columns.profiles import UNSPACED
from kjbert.errors import InputError
from kjbert.wording import shorten

_NEAR = 10  # characters by which an offset may miss its own text
_ENCODINGS = {"characters": "characters", "utf16": "UTF-16 units", "utf8": "bytes of UTF-8"}
_LINE_ENDS = {"": "", "lf": "a CRLF line end as one", "crlf": "each line end as two"}
_SHIFTS = {"": (0, 0), "inclusive": (0, 1), "from1+inclusive": (-1, 0), "from1": (-1, -1)}
ASTRAL = re.compile("[\U00010000-\U0010ffff]")  # characters that take two UTF-16 units


class Span(NamedTuple):
    """An entity's place in a text. `quote` is its own text, if the file gives that."""

    start: int
    end: int
    label: str
    quote: str | None = None


Annotated = tuple[str, Sequence[Span]]


class OffsetUnit(NamedTuple):
    """One way to count offsets. The default is Python's: characters from 0, without the end."""

    encoding: str = "characters"
    line_ends: str = ""
    shift: str = ""

    @property
    def name(self) -> str:
        """The unit as a value of --offset_unit."""
        return "+".join(filter(None, self))

    @property
    def description(self) -> str:
        """The unit in words, to follow "counted in"."""
        start, end = _SHIFTS[self.shift]
        parts = [_ENCODINGS[self.encoding], _LINE_ENDS[self.line_ends]]
        parts += ["from 1" if start else "", "with the end included" if end > start else ""]
        return ", ".join(filter(None, parts))

    def convert(self, text: str, span: Span) -> Span:
        """Return `span` with Python's offsets. One that is outside `text` stays outside."""
        if self == PLAIN:
            return span
        start, end = span.start + _SHIFTS[self.shift][0], span.end + _SHIFTS[self.shift][1]
        offsets = _character_offsets(text, self.encoding, self.line_ends)
        if offsets is not None and start >= 0:
            start, end = offsets.searchsorted((start, end)).tolist()
        return Span(start, end, span.label, span.quote)


PLAIN = OffsetUnit()
# The simplest come first, and win a tie.
UNITS = sorted(
    itertools.starmap(OffsetUnit, itertools.product(_ENCODINGS, _LINE_ENDS, _SHIFTS)),
    key=lambda unit: sum(part != usual for part, usual in zip(unit, PLAIN, strict=True)),
)


@functools.lru_cache(16)
def _character_offsets(text: str, encoding: str, line_ends: str) -> np.ndarray | None:
    """Return the offset of each character and of the end, or None if they are 0, 1, 2, ..."""
    if (encoding == "characters" or text.isascii()) and not (line_ends and "\n" in text):
        return None
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    limits = {"characters": [], "utf16": [0x10000], "utf8": [0x80, 0x800, 0x10000]}[encoding]
    widths = 1 + np.searchsorted(limits, codes, "right")
    if line_ends:
        widths[:-1][(codes[:-1] == 13) & (codes[1:] == 10)] = 0
        widths[codes == 10] = 2 if line_ends == "crlf" else 1
    return np.concatenate([[0], widths.cumsum()])


def unit_named(name: str) -> OffsetUnit:
    """Return the unit that a value of --offset_unit means."""
    parts = set(name.lower().replace("-", "").split("+")) - {"characters"}
    for unit in UNITS:
        if parts == set(unit.name.split("+")) - {"characters"}:
            return unit
    raise InputError(
        f"--offset_unit={name} is unknown. Give characters, utf16 or utf8, and add any of +lf or "
        "+crlf, +from1 and +inclusive."
    )


def choose_unit(name: str, rows: Sequence[Annotated]) -> OffsetUnit:
    """Return the unit in which the spans of the table `name` fit their texts best.

    A span fits if it holds its own text or, where the file does not give that, whole words.

    Raises:
        InputError: if the spans show that they are not plain, but do not settle what they are.
    """
    texts = [text for text, spans in rows for _ in spans]

    @functools.cache
    def read_as(unit: OffsetUnit) -> tuple[list[Span], list[bool]]:
        spans = [unit.convert(text, span) for text, given in rows for span in given]
        return spans, list(map(fits, texts, spans))

    plain, plain_fits = read_as(PLAIN)
    best = PLAIN if all(plain_fits) else max(UNITS, key=lambda unit: sum(read_as(unit)[1]))
    # Where each character is a word, a wrong unit fits too. UTF-16 is the common wrong one.
    rival = PLAIN._replace(encoding="utf16") if best == PLAIN else best
    spans, rival_fits = read_as(rival)
    moved = [i for i, span in enumerate(spans) if span != plain[i]]
    before, after = (sum(fit[i] for i in moved) for fit in (plain_fits, rival_fits))
    if after > before and after >= 0.9 * len(moved):
        return rival
    if moved and after == before == len(moved):
        # Names recur, so the right unit is the one that gives more of the file's other names.
        known = {
            _held(t, span)
            for t, span, same in zip(texts, plain, spans, strict=True)
            if span == same
        }
        before, after = (sum(_held(texts[i], s[i]) in known for i in moved) for s in (plain, spans))
        if before != after:
            return rival if after > before else PLAIN
    elif not (after >= before + 3 and after >= len(moved) / 2):
        _check_starts(name, texts, plain)
        return PLAIN
    i = next((i for i in moved if rival_fits[i] and not plain_fits[i]), moved[0])
    if plain[i].quote is not None:  # each span is checked against its own text anyway
        return rival
    one, other = (shorten(_held(texts[i], each[i])) for each in (plain, spans))
    raise InputError(
        f"The offsets of {name} may be counted in {rival.description}: one span is {other!r} that "
        f"way, and {one!r} in characters. Set --offset_unit={rival.name} or "
        "--offset_unit=characters."
    )


def _check_starts(name: str, texts: Sequence[str], spans: Sequence[Span]) -> None:
    """Stop if most spans begin inside a word. In some languages, many rightly end inside one."""
    bad = [i for i, s in enumerate(spans) if s.quote is None and _cuts_word(texts[i], s.start)]
    if len(bad) > max(len(spans) / 2, 5):
        example = shorten(_held(texts[bad[0]], spans[bad[0]]))
        raise InputError(
            f"Most spans of {name} begin inside a word, such as {example!r}, so their offsets do "
            "not seem to count characters. Correct them, or set --offset_unit=characters."
        )


def fits(text: str, span: Span) -> bool:
    """Return whether `span` holds its own text or, if that is not given, whole words."""
    if not 0 <= span.start < span.end <= len(text):
        return False
    held = text[span.start : span.end]
    if span.quote is not None:
        return held == span.quote or held.split() == span.quote.split()
    return held == held.strip() and not (_cuts_word(text, span.start) or _cuts_word(text, span.end))


def locate(text: str, quote: str, start: int) -> int | None:
    """Return the offset of `quote` that a slightly wrong `start` means, or None if it is unclear.

    That is the place which `start` gives in another unit, or else the one nearest to it.
    """
    in_units = (unit.convert(text, Span(start, start, "")).start for unit in UNITS)
    exact = {at for at in in_units if at >= 0 and text.startswith(quote, at)}
    if len(exact) == 1:
        return exact.pop()
    nearby = range(max(start - _NEAR, 0), start + _NEAR + 1)
    places = sorted((abs(at - start), at) for at in nearby if text.startswith(quote, at))
    return places[0][1] if places and (len(places) == 1 or places[0][0] < places[1][0]) else None


def _held(text: str, span: Span) -> str:
    return text[max(span.start, 0) : span.end]


def _cuts_word(text: str, offset: int) -> bool:
    pair = text[max(offset - 1, 0) : offset + 1]
    return len(pair) == 2 and pair.isalnum() and not UNSPACED.search(pair)
