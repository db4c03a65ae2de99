"""Reads CoNLL and CoNLL-U files, which have a word on each line and a blank line after a sentence.

A sentence becomes one row. Each of its cells lists one column's values for the sentence's words.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.text_stream import UNDECODED, UNDECODED_PROBLEM
from kjbert.data.tables.table import Row, Table

LINES = "line_numbers"  # an added last column, with each word's line in the file
_UNIVERSAL = "number tokens lemma upos xpos feats head deprel deps misc".split()  # noqa: SIM905
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, a range or an empty node
_COMMENT = re.compile(r"#\s*[\w. ]+ = |# (newdoc|newpar)\b")
_HEADER = re.compile(r"(words?|tokens?|form)\s(.*\s)?\w*(tags?|labels?|ner)", re.IGNORECASE)
_SAMPLE_LINES = 3000


def read_conll(name: str, head: str, lines: Iterable[str], expected: bool) -> Table | None:
    """Return the table, or None unless `head` looks like CoNLL. Less is needed if `expected`."""
    sample = head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    has_tabs = sum("\t" in line for line in sample) > sum(map(bool, map(str.strip, sample))) / 2
    sentences = [[cells for _, cells in found] for found in _sentences(sample, has_tabs)]
    words = [cells for sentence in sentences for cells in sentence]
    if not words:
        return None
    width, times = Counter(map(len, words)).most_common(1)[0]
    if len(sentences) == 1 and expected:  # with no empty line, it may be a table of texts
        expected = len({cells[-1] for cells in words}) < len(words) and not names.KNOWN & {
            *words[0]
        }
    is_numbered = width > 2 and all(sentence[0][0] in ("0", "1") for sentence in sentences)
    single = sum(" " not in "".join(cells[: 1 + is_numbered]) for cells in words)
    is_grid = min(times, single) > 0.9 * len(words)
    has_sentences = len(sentences) > 1 and len(words) > 1.5 * len(sentences)
    is_universal = is_numbered and width == len(_UNIVERSAL)
    if not (is_grid and (is_universal or has_sentences + expected + (width > 1) > 1)):
        return None
    columns = [str(i + 1) for i in range(width)]
    columns[-1], columns[is_numbered] = "tags", "tokens"
    rows = (_row(found, width) for found in _sentences(lines, has_tabs))
    return Table(name, (*(_UNIVERSAL if is_universal else columns), LINES), True, rows)


def _sentences(lines: Iterable[str], has_tabs: bool) -> Iterator[list[tuple[int, list[str]]]]:
    """Yield each sentence as a list of its words' line numbers and cells."""
    words: list[tuple[int, list[str]]] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        line = line.strip(" \t").lstrip("\ufeff")
        if not line.strip() or line.startswith("-DOCSTART-"):
            if words:
                yield words
            words = []
            continue
        cells = re.split(" *\t *" if has_tabs and "\t" in line else "[ \t]+", line)
        is_comment = _COMMENT.match(line) or (
            has_tabs and line[0] == "#" and "\t" not in line and not words
        )
        is_other = len(cells) == len(_UNIVERSAL) and _NO_WORD.fullmatch(cells[0])
        if not (is_comment or is_other or (number == 1 and _HEADER.fullmatch(line))):
            words.append((number, cells))


def _row(words: list[tuple[int, list[str]]], width: int) -> Row:
    for number, cells in words:
        if UNDECODED.search("".join(cells)):
            return Row(number, (), UNDECODED_PROBLEM)
        if len(cells) != width:
            problem = f"the other lines have {width} columns, and this has {len(cells)}"
            return Row(number, (), f"{problem}. Give each word one line with all its columns")
    numbers, lines = zip(*words, strict=True)
    return Row(numbers[0], [*zip(*lines, strict=True), tuple(map(str, numbers))])
