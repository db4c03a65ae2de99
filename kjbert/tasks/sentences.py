"""Finds where the words, the lines and the sentences of a text begin.

These are rules of thumb. A wrong boundary only gives a tagger more or less context.
"""

import itertools
import re
from collections.abc import Iterable

# Scripts without spaces: Thai, Lao, kana and Chinese characters.
_SINGLE = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002ffff"
# \w lacks combining marks, of which most vowels of the scripts of India are.
_LETTER = rf"(?:[^\W{_SINGLE}]|[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u200c\u200d])"
_CLITIC = r"(?i:['’](?:s|re|ve|ll|d|m))\b"
WORDS = {
    # As in files that come split into words: "U.S.", "3.5" and "London-based" are one word each.
    "treebank": re.compile(
        rf"(?:[^\W\d{_SINGLE}]\.){{2,}}|{_CLITIC}"
        rf"|{_LETTER}+(?:(?:(?!{_CLITIC})[-'’&]|(?<=\d)[.,:/](?=\d)){_LETTER}+)*|\S"
    ),
    # For character spans, which may end at any punctuation mark.
    "punctuation": re.compile(rf"{_LETTER}+|\S"),
}
# Characters that take no room: soft hyphens, zero-width spaces and joiners, direction marks,
# variation selectors and tags. They are no words, and do not divide one.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff"
    "\U000e0000-\U000e01ef]"
)
_LINE_BREAK = re.compile("[\n\r\v\f\x85\u2028\u2029]")
# A final mark with its closing quotes. The group is the first letter or digit after it.
_SENTENCE_END = re.compile(r"""(?:[.!?…।؟]["'”’»)\]]{0,3}\s|[。！？][」』”）]?)(?=\W{0,4}(\w))""")
# A period after one of these ends no sentence: an initial, an ordinal number, a title and so on.
_ABBREVIATION = re.compile(
    r"\b(?:\w|\d\d|mr|mrs|ms|dr|prof|st|mt|ft|gen|gov|sen|rep|rev|lt|col|sgt|capt|jr|sr|vs|no"
    r"|inc|corp|co|ltd|bros|jan|feb|aug|sept|oct|nov|dec)\.$",
    re.IGNORECASE,
)


def visible(text: str) -> str:
    """Return `text` without its invisible characters."""
    return text if text.isascii() else _INVISIBLE.sub("", text)


def is_blank(word: str) -> bool:
    """Return whether `word` has only white space and invisible characters."""
    return not visible(word).strip()


def word_spans(text: str, split_by: str) -> list[tuple[int, int]]:
    """Return the start and end of each word that `WORDS[split_by]` finds in the visible text."""
    shown = visible(text)
    spans = [word.span() for word in WORDS[split_by].finditer(shown)]
    if len(shown) == len(text):
        return spans
    offsets = _visible_offsets(text)
    return [(offsets[start], offsets[end - 1] + 1) for start, end in spans]


def _visible_offsets(text: str) -> list[int]:
    hidden = {match.start() for match in _INVISIBLE.finditer(text)}
    return [offset for offset in range(len(text)) if offset not in hidden]


def line_starts(text: str) -> list[int]:
    """Return the offset of the first character after each line break."""
    return [match.end() for match in _LINE_BREAK.finditer(text)]


def sentence_starts(text: str) -> list[int]:
    """Return the offset after each mark that ends a sentence, where more text follows."""
    if len(shown := visible(text)) < len(text):
        offsets = _visible_offsets(text)
        return [offsets[start] for start in sentence_starts(shown)]
    has_capitals = not text.islower()
    return [
        match.end()
        for match in _SENTENCE_END.finditer(text)
        if not (has_capitals and match[1].islower())
        and not _ABBREVIATION.search(text, max(match.start() - 5, 0), match.start() + 1)
    ]


def merge_segments(starts: Iterable[int], length: int, limit: int) -> list[int]:
    """Join neighbouring segments while they have at most `limit` words together.

    `starts` has the first word of each segment but the first, in order, and `length` is the number
    of all words. The result has the first word of each joined segment, beginning with 0.
    """
    merged, bounds = [0], [*starts, length]
    for start, stop in itertools.pairwise(bounds):
        if stop - merged[-1] > limit:
            merged.append(start)
    return merged
