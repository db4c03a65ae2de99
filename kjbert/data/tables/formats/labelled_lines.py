"""Files with a label and a text on each line, and no usual separator between them."""

import re
from collections.abc import Callable, Iterator, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.header import known_names
from kjbert.data.tables.hints import Hints
from kjbert.data.tables.labels.numbers import is_number
from kjbert.data.tables.table import Cell, Row, Table

# A task that records this column came from such a file, so its input may be one too. To any other
# a line is all text, even if it starts with the name of a label.
LINE_LABEL = "label in the line"

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)")
# A longer one comes before its parts, and a colon after the space, as TREC's labels hold one.
_SEPARATORS = ("@", ":::", "::", "=>", "->", " - ", ": ", "#", "~", "^", "=", " ", ":")
_USUAL_LABEL = re.compile(
    r"[A-Z][A-Z\d]+|\w+_\w+|(?i:pos(itive)?|neg(ative)?|neutral|spam|ham|good|bad|true|false)"
)

Cut = Callable[[str], tuple[str, Cell] | None]  # gives a line's text and its label


def fasttext_cut(lines: Sequence[str]) -> Cut | None:
    """Labels with a tab or a comma beside them are cells of a table, and are left to it."""
    marked = [line for line in lines if "__label__" in line]
    spaced = (re.search(r"^__label__[^\s,;|]+ | __label__\S+$", line) for line in marked)
    if len(marked) <= len(lines) / 2 or not any(spaced):
        return None
    return lambda line: (
        _FASTTEXT.sub("", line).strip().removeprefix(", "),
        tuple(_FASTTEXT.findall(line)),
    )


def plain_cut(lines: Sequence[str], hints: Hints) -> Cut | None:
    """The one way to cut nearly every line into a text and one of a few labels, if there is one."""
    if not (hints.needs_label or names.name_key(LINE_LABEL) in hints.keys):
        return None
    for separator in _SEPARATORS:
        cuts = [_cut_at(separator, first) for first in (True, False)]
        fitting = [cut for cut in cuts if _fits(cut, lines, separator, cut is cuts[0], hints)]
        if fitting:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _cut_at(separator: str, label_first: bool) -> Cut:
    def cut(line: str) -> tuple[str, Cell] | None:
        line = line.strip()
        parts = line.partition(separator) if label_first else line.rpartition(separator)[::-1]
        label, found, text = (part.strip(" ") if part != separator else part for part in parts)
        return (text, label) if found and re.fullmatch(r"[\w.:/+-]{1,60}", label) else None

    return cut


def _fits(cut: Cut, lines: Sequence[str], separator: str, first: bool, hints: Hints) -> bool:
    pairs = [(pair[0], str(pair[1])) for pair in map(cut, lines) if pair]
    if hints.labels:
        return sum(label in hints.labels for _, label in pairs) > 0.7 * len(lines)
    if separator == " ":  # every sentence has a first and a last word, so a label needs a sign
        pairs = [
            (text, label)
            for text, label in pairs
            if is_number(label) or _USUAL_LABEL.fullmatch(label) or (first and text[0].isupper())
        ]
    distinct = len({label for _, label in pairs})
    return len(pairs) >= max(2, 0.9 * len(lines)) and distinct <= max(2, len(pairs) / 3)


def table_from_lines(name: str, lines: Iterator[Row], cut: Cut) -> Table:
    def rows() -> Iterator[Row]:
        for index, row in enumerate(lines):
            cells = cut(" ".join(map(str, row.cells)))
            if cells is None:
                yield row._replace(problem=row.problem or "the line has no label. Add one")
            elif index or known_names(list(map(str, cells)), ()) < 2:  # or it is a header
                yield row._replace(cells=cells)

    return Table(name, ("text", LINE_LABEL), True, rows())
