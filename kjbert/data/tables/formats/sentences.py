"""Groups words, each on a line or in a row of its own, into one row for each sentence.

Each cell of such a row lists one column's values for the sentence's words.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kjbert.data.tables.labels.tags import OUTSIDE
from kjbert.data.tables.table import Row

LINES = "line_numbers"  # an added last column, with each word's line in the file
_SENTENCE_NAME = re.compile(r"sent|satz|phrase|doc|utt|seq|^s?id$", re.IGNORECASE)
_LONGEST_UNDIVIDED = 100  # words of a file that shows no sentence boundary

Word = tuple[int, Sequence[Any], str | None]  # the fields of a `Row`
Block = list[Word]


class SentenceMarker(NamedTuple):
    """A column that shows where sentences begin."""

    column: int
    counts_words: bool  # it numbers each sentence's words anew; otherwise it names the sentence

    def split(self, words: Iterable[Word]) -> Iterator[Block]:
        """Yield the sentences. A word with a blank marker belongs to the sentence before it."""
        sentence: Block = []
        last = ""
        for word in words:
            value = "" if word[2] else (word[1][self.column] or "").strip()
            if self.counts_words:
                begins = value.isdecimal() and last.isdecimal() and int(value) <= int(last)
            else:
                begins = value not in ("", last)
            if begins and sentence:
                yield sentence
                sentence = []
            sentence.append(word)
            last = value or last
        if sentence:
            yield sentence


def find_marker(
    columns: Sequence[str], sample: Sequence[Block], taken: Collection[int]
) -> SentenceMarker | None:
    """Return the column, if any, that divides the `sample` better than its blank lines do."""
    words = [word for block in sample for word in block if not word[2]]
    markers = []
    for column, name in enumerate(columns):
        values = [(cells[column] or "").strip() for _, cells, _ in words]
        runs = [value for value, _ in itertools.groupby(filter(None, values))]
        is_named = _SENTENCE_NAME.search(name)
        if column in taken or not runs:
            continue
        if _numbers_words(values):
            markers.append(SentenceMarker(column, True))
        elif len(runs) <= len(words) / 2 and (is_named or 2 < len(runs) == len(set(runs))):
            markers.append(SentenceMarker(column, False))
    sizes = {marker: len(list(marker.split(words))) for marker in markers}
    best = max(sizes, key=sizes.__getitem__, default=None)
    if best is None or len(sample) == 1:
        return best
    marks_documents = 1.5 * sizes[best] <= len(sample) <= len(words) / 3
    return None if marks_documents or sizes[best] == len(sample) else best


def _numbers_words(values: Sequence[str]) -> bool:
    if not all(value.isdecimal() and len(value) < 9 for value in values):
        return False
    steps = list(itertools.pairwise(map(int, values)))
    rises = sum(after == before + 1 for before, after in steps)
    restarts = sum(after <= min(before, 1) for before, after in steps)
    return 0 < restarts < rises and rises + restarts > 0.95 * len(steps)


def sentence_rows(blocks: Iterator[Block], marker: SentenceMarker | None) -> Iterator[Row]:
    """Yield a row for each sentence. A bad word makes its whole sentence a bad row."""
    if marker:
        blocks = marker.split(itertools.chain.from_iterable(blocks))
    for block in blocks:
        numbers, cells, problems = zip(*block, strict=True)
        if any(problems):
            yield next(Row(number, (), problem) for number, _, problem in block if problem)
        else:
            yield Row(numbers[0], [*zip(*cells, strict=True), tuple(map(str, numbers))])


def divide_lone_block(blocks: Iterator[Block]) -> Iterator[Block]:
    """Pass `blocks` on. If a long one is the whole file, cut it where sentences end."""
    first = list(itertools.islice(blocks, 2))
    if len(first) != 1 or len(first[0]) <= _LONGEST_UNDIVIDED:
        yield from itertools.chain(first, blocks)
        return
    words, start = first[0], 0
    has_entities = any(OUTSIDE in cells for _, cells, _ in words)
    for stop, (_, cells, _) in enumerate(words, 1):
        is_end = not {".", "!", "?", "。", "！", "？"}.isdisjoint(cells)
        if stop == len(words) or (is_end and (OUTSIDE in cells or not has_entities)):
            yield words[start:stop]
            start = stop
