"""Reads files with a label and a text on each line, and no usual separator between them."""

import re
from collections.abc import Callable, Iterator, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.formats.header import known_names
from kjbert.data.tables.labels.cells import is_number
from kjbert.data.tables.table import Cell, Hints, Row, Table

# The name of the label column. Only a model that was trained on such a file looks for labels in the
# lines that it predicts on. To any other, a line is all text, even if it starts with a label.
LINE_LABEL = "label in the line"

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)")
# A longer one comes before its parts, and a colon after the space, as TREC's labels hold one.
_SEPARATORS = ("@", ":::", "::", "=>", "->", " - ", ": ", "#", "~", "^", "=", " ", ":")
_USUAL_LABEL = re.compile(
    r"[A-Z][A-Z\d]+|\w+_\w+|(?i:pos(itive)?|neg(ative)?|neutral|spam|ham|good|bad|true|false)"
)

LineSplitter = Callable[[str], tuple[str, Cell] | None]  # returns a line's text and label


def fasttext_splitter(lines: Sequence[str]) -> LineSplitter | None:
    """Return a splitter if the lines have fastText's `__label__`, other than in a table's cells."""
    labelled = [line for line in lines if "__label__" in line]
    spaced = (re.search(r"^__label__[^\s,;|]+ | __label__\S+$", line) for line in labelled)
    if len(labelled) <= len(lines) / 2 or not any(spaced):
        return None
    return lambda line: (
        _FASTTEXT.sub("", line).strip().removeprefix(", "),
        tuple(_FASTTEXT.findall(line)),
    )


def plain_splitter(lines: Sequence[str], hints: Hints) -> LineSplitter | None:
    """Return the only splitter that finds one of a few labels in nearly every line, if any."""
    if not (hints.needs_label or names.name_key(LINE_LABEL) in hints.keys):
        return None
    for separator in _SEPARATORS:
        splitters = [_splitter_at(separator, first) for first in (True, False)]
        fitting = [
            split_line
            for split_line in splitters
            if _fits(split_line, lines, separator, split_line is splitters[0], hints)
        ]
        if fitting:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _splitter_at(separator: str, label_first: bool) -> LineSplitter:
    def split_line(line: str) -> tuple[str, Cell] | None:
        line = line.strip()
        parts = line.partition(separator) if label_first else line.rpartition(separator)[::-1]
        label, found, text = (part.strip(" ") if part != separator else part for part in parts)
        return (text, label) if found and re.fullmatch(r"[\w.:/+-]{1,60}", label) else None

    return split_line


def _fits(
    split_line: LineSplitter, lines: Sequence[str], separator: str, first: bool, hints: Hints
) -> bool:
    pairs = [(pair[0], str(pair[1])) for pair in map(split_line, lines) if pair]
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


def table_from_lines(name: str, lines: Iterator[Row], split_line: LineSplitter) -> Table:
    """Return the table of texts and labels that `split_line` makes of `lines`."""

    def rows() -> Iterator[Row]:
        for index, row in enumerate(lines):
            cells = split_line(" ".join(map(str, row.cells)))
            if cells is None:
                yield row._replace(problem=row.problem or "the line has no label. Add one")
            elif index or known_names(list(map(str, cells)), ()) < 2:  # or it is a header
                yield row._replace(cells=cells)

    return Table(name, ("text", LINE_LABEL), True, rows())
