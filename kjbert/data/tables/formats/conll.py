"""Reads CoNLL and CoNLL-U files, which have a word on each line and a blank line after a sentence.

This only splits the lines. `kjbert.data.annotations.words` chooses the columns of words and tags.
"""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats import sentences
from kjbert.data.tables.formats.text_stream import UNDECODED, UNDECODED_PROBLEM
from kjbert.data.tables.labels.tags import BIO, OUTSIDE, TagScheme, detect_scheme, is_mostly_outside
from kjbert.data.tables.table import Hints, Table
from kjbert.wording import shorten

log = logging.getLogger(__name__)

UNIVERSAL = "number tokens lemma upos xpos feats head deprel deps misc".split()  # noqa: SIM905
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, a range or an empty node
_COMMENT = re.compile(r"#\s*[\w. ]+ = |# (newdoc|newpar)\b")
_DECLARED_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")  # in CoNLL-U Plus
_DELIMITED, _QUOTED = re.compile("[,;|]"), re.compile('".+"')
_SPACES = re.compile("[ \t]+")
_SAMPLE_LINES, _TITLE_LINES = 3000, 5


def read_conll(
    name: str, head: str, lines: Iterable[str], ending: str, hints: Hints
) -> Table | None:
    """Return the table of sentences, or None unless the file's `head` looks like CoNLL."""
    sample = head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    start = list(itertools.islice((line for line in sample if line[:1] != "#"), 100))
    # Tables of texts are far more common, and their first lines rule them out at little cost.
    if (hints.legacy and ending == ".csv") or not _Parser(start, hints.legacy).is_grid:
        return None
    parser = _Parser(sample, hints.legacy)
    if not parser.is_grid:
        return None
    blocks = list(parser.blocks(sample))
    words = [cells for block in blocks for _, cells, problem in block if not problem]
    if not words or not _is_conll(parser, blocks, words, ending, expected=bool(hints.line_is)):
        return None
    for number in parser.title:
        shown = shorten(sample[number - 1])
        log.warning("%s, line %d is above the table and is left out: %r", name, number, shown)
    columns = [str(i + 1) for i in range(parser.width)]
    if parser.is_universal:
        columns = UNIVERSAL
    elif hints.legacy:
        columns[-1], columns[parser.is_numbered] = "tags", "tokens"
    if len(parser.header) == parser.width and not (hints.legacy or parser.is_universal):
        columns = parser.header
    marker, every = None, parser.blocks(lines)
    if not hints.legacy and parser.width > 1:
        marker = sentences.find_marker(columns, blocks, parser.schemes)
        every = every if marker else sentences.divide_lone_block(every)
    return Table(name, (*columns, sentences.LINES), True, sentences.sentence_rows(every, marker))


def _is_conll(
    parser: "_Parser",
    blocks: Sequence[sentences.Block],
    words: Sequence[Sequence[str]],
    ending: str,
    expected: bool,
) -> bool:
    """Weigh the signs of the layout. Fewer are needed if the task is `expected` to be tagging."""
    width = parser.width
    # A table with other separators, or with quoted cells, has its own reader.
    marked = sum(
        bool(_DELIMITED.search(cells[0]) or _QUOTED.fullmatch(cells[-1])) for cells in words
    )
    if marked > len(words) / 2:
        return False
    if parser.is_universal or parser.schemes:
        return True
    if ending == ".csv":
        has_types = any(map(is_mostly_outside, zip(*words, strict=True)))
        return width > 1 and len(blocks) > 1 and has_types
    if len(blocks) == 1 and expected:  # with no blank line, it may be a table of texts
        repeats = len({cells[-1] for cells in words}) < len(words)
        expected = repeats and names.KNOWN.isdisjoint(words[0])
    has_sentences = len(blocks) > 1 and len(words) > 1.5 * len(blocks)
    return has_sentences + expected + (width > 1) > 1


class _Parser:
    """Splits lines into cells, by what the `sample` of lines shows about the file."""

    def __init__(self, sample: Sequence[str], legacy: bool) -> None:
        filled = [(n, line) for n, line in enumerate(sample, 1) if line.strip()]
        self._has_tabs = sum("\t" in line for _, line in filled) > len(filled) / 2
        self._legacy, self._blank_lines, self.width = legacy, 1, 0
        self.schemes: dict[int, TagScheme] = {}  # by column
        self.header: list[str] = []
        self.title: list[int] = []  # the numbers of the lines above the header
        self._first_line = 1
        others = ("#", "-DOCSTART-", "```")
        grid = {n: self._split(line) for n, line in filled if not line.startswith(others)}
        widths = Counter(map(len, grid.values()))
        # A type may hold spaces, so the lines outside entities show the number of columns best.
        outside = Counter(len(cells) for cells in grid.values() if cells[-1] == OUTSIDE)
        usual = outside if outside.total() > len(grid) / 4 else widths
        self.width = width = max(usual, key=usual.__getitem__, default=0)
        whole = [cells for cells in grid.values() if len(cells) == width]
        self.is_grid = len(whole) >= len(grid) / 2 and bool(grid)
        if not self.is_grid:
            return
        firsts = [cells[0] for n, cells in grid.items() if n - 1 not in grid]
        from_one = sum(cell in ("0", "1") or cell.startswith("1-") for cell in firsts)
        self.is_numbered = width > 2 and from_one > 0.8 * len(firsts)
        self.is_universal = self.is_numbered and width == len(UNIVERSAL)
        single = sum(" " not in "".join(cells[: 1 + self.is_numbered]) for cells in whole)
        if width > 1 and not legacy:
            # A long first stretch may have no entity.
            found = (
                BIO if {*c} == {OUTSIDE} else detect_scheme(c) for c in zip(*whole, strict=True)
            )
            self.schemes = {column: scheme for column, scheme in enumerate(found) if scheme}
        if self.schemes:  # but a table of whole sentences may have tags too
            columns = (c for c in zip(*whole, strict=True) if sum(" " in v for v in c) > len(c) / 2)
            self.is_grid = all(len(set(column)) < len(column) / 2 for column in columns)
        else:
            self.is_grid = single > 0.9 * len(grid)
        self._last_cells = {cells[-1] for cells in whole}
        self._find_top(filled, grid)
        gaps = [after - before - 1 for (before, _), (after, _) in itertools.pairwise(filled)]
        if self.schemes and len(gaps) > 10 and 0 not in gaps:  # a blank line follows every line
            self._blank_lines = min(gaps) + 1

    def _find_top(self, filled: Sequence[tuple[int, str]], grid: dict[int, list[str]]) -> None:
        """Find the header, and any title. With a scheme, those are the lines without a tag."""
        top = list(itertools.islice(grid.items(), _TITLE_LINES if self.schemes else 1))
        top = list(itertools.takewhile(lambda line: not any(map(self._is_tag, line[1])), top))
        for i, (number, cells) in enumerate(top):
            keys = set(map(names.name_key, cells))
            is_header = bool(keys & names.WORD) and any(map(names.is_tag_name, keys))
            if self.schemes and len(cells) == self.width:  # a name never recurs, unlike a tag
                below = [
                    row for row in grid.values() if len(row) == self.width and row is not cells
                ]
                plain = [c for c, scheme in self.schemes.items() if not scheme.key]
                is_header |= any(all(row[c] != cells[c] for row in below) for c in plain)
            if is_header or (self.schemes and len(cells) != self.width and number + 1 not in grid):
                self.header, self._first_line = cells if is_header else [], number + 1
                self.title = [n for n, _ in top[: i if is_header else i + 1]]
        for _, line in filled[:_TITLE_LINES]:
            if declared := _DECLARED_COLUMNS.match(line):
                self.header = declared[1].split()
                self.is_universal &= self.header[3:4] == ["UPOS"] and self.header[-1] == "MISC"

    def _is_tag(self, cell: str) -> bool:
        return any(not s.key and cell and s.respell(cell) for s in self.schemes.values())

    def _split(self, line: str) -> list[str]:
        if self._has_tabs and "\t" in line:
            cells = line.rstrip(" \t").lstrip("\ufeff").split("\t")
            cells = [cell.strip(" ") for cell in cells] if " " in line else cells
            return cells[1:] if len(cells) > self.width > 0 and not cells[0] else cells
        return line.split() if line.isascii() else _SPACES.split(line.strip(" \t\ufeff"))

    def blocks(self, lines: Iterable[str]) -> Iterator[sentences.Block]:
        """Yield the words between blank lines."""
        block: sentences.Block = []
        blanks, split, width = 0, self._split, self.width
        has_ranges = self.is_universal or (self.is_numbered and self.header)
        for number, line in itertools.islice(enumerate(lines, 1), self._first_line - 1, None):
            is_mark = "-DOCSTART-" in line or line == "\ufeff" or line.startswith("```")
            if not line or line.isspace() or is_mark:
                blanks += self._blank_lines if line.strip() else 1
                if block and blanks >= self._blank_lines:
                    yield block
                    block = []
                continue
            blanks, cells, problem = 0, split(line), None
            if cells[0][:1] == "#" and self._is_comment(line.strip(), cells, bool(block)):
                continue
            if has_ranges and _NO_WORD.fullmatch(cells[0]):
                continue
            if len(cells) != width and len(cells := self._mended(line, cells)) != width:
                problem = (
                    f"the other lines have {width} columns, and this has {len(cells)}. "
                    "Give each word one line with all its columns"
                )
            if not line.isascii() and UNDECODED.search(line):
                problem = UNDECODED_PROBLEM
            block.append((number, cells, problem))
        if block:
            yield block

    def _is_comment(self, line: str, cells: Sequence[str], in_sentence: bool) -> bool:
        """Tell a comment from the word "#" or a hashtag, which have all columns and a tag."""
        if _COMMENT.match(line) or (self._has_tabs and "\t" not in line and not in_sentence):
            return True
        if self._legacy or (cells[0].strip("#") and in_sentence):
            return False
        if len(self._mended(line, list(cells))) != self.width:
            return len(cells) > self.width or not in_sentence
        if self.is_numbered or in_sentence:
            return self.is_numbered
        if self.schemes:
            return not all(scheme.respell(cells[i]) for i, scheme in self.schemes.items())
        is_bare = self.width > 1 and not cells[0].strip("#")
        return is_bare and cells[-1] not in self._last_cells and cells[-1] != cells[-1].upper()

    def _mended(self, line: str, cells: list[str]) -> list[str]:
        """Restore a word that is only white space, or join the parts of a type that has spaces."""
        extra = len(cells) - self.width
        if self._legacy or not extra:
            return cells
        if extra == -1 and line[0].isspace():
            return ["", *cells]
        if extra == -1 and line[-1].isspace() and 0 in self.schemes:
            return [*cells, ""]
        for i, scheme in self.schemes.items() if extra > 0 and "\t" not in line else ():
            parts = cells[i : i + extra + 1]
            is_one_tag = scheme.respell(" ".join(parts)) and scheme.respell(parts[0]) != OUTSIDE
            others = parts[1:] if scheme.respell(parts[0]) else parts[:-1]
            if is_one_tag and i == max(self.schemes) and not any(map(scheme.respell, others)):
                return [*cells[:i], " ".join(parts), *cells[i + extra + 1 :]]
        return cells
