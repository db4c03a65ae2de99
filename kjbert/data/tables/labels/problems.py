"""Whether a column of labels holds classes, several labels a row, or scores."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from kjbert.data.tables.labels import lists as label_lists
from kjbert.data.tables.labels.numbers import is_number, readings
from kjbert.data.tables.labels.parser import clean
from kjbert.data.tables.table import Cell, cell_text
from kjbert.errors import InputError
from kjbert.tasks import MultiLabel, Regression, SingleLabel, Task
from kjbert.wording import count, listing, shorten

log = logging.getLogger(__name__)

_SEPARATORS = (";", "|", ",")
_RARE_SEPARATORS = ("\n", "#", "/", "+", "&", "；", "，", "、", " ")  # class names hold these too
_NESTED = re.compile(r"\[\s*(?:\"?\{|\"?\[\s*(?:\d|\\?['\"]))")
_USUAL_FRACTIONS = {"0", "5", "00", "25", "50", "75"}

Problem = tuple[type[Task], str | None]  # with the separator of its labels


def infer_problem(
    name: str, counts: Mapping[Cell, int], stated: type[Task] | None, separator: str | None
) -> Problem:
    """From the flags, or else from the cells."""
    if nested := next((c for c in map(cell_text, counts) if _NESTED.match(c)), None):
        raise InputError(
            f"The labels of {name} are lists of lists or of objects, such as {shorten(nested)!r}. "
            "Give each row a label or a list of labels, or set --label_column to another column."
        )
    if stated and not stated.several_labels:
        if separator:
            raise InputError(
                "--label_separator is for multi-label data, not "
                f"--problem_type={stated.problem_type}. Leave one of them out."
            )
        return stated, None
    loosely = label_lists.are_loose_lists(counts)
    has_lists = any(label_lists.as_list(cell, loosely) is not None for cell in counts)
    if separator or (has_lists and stated):
        return MultiLabel, separator
    cells: Counter[str] = Counter()
    for cell, rows in counts.items():
        items = label_lists.split_cell(cell, None, loosely)
        if len(items) > 1:
            return MultiLabel, None
        if items:
            cells[clean(items[0])] += rows
    if stated:
        return stated, _stated_separator(name, cells)
    if not has_lists:
        if separator := _separator_of_marks(name, cells) or _separator_of_names(name, cells):
            log.info("A row has several labels, with %r between them.", separator)
            return MultiLabel, separator
    elif len(cells) < 2:
        return MultiLabel, None
    elif empty := sum(counts.values()) - cells.total():
        raise InputError(
            f"{name} has {count(empty, 'row')} with no label, and none with several. If having "
            "none is an answer, set --problem_type=multi_label; if those rows are not labelled "
            "yet, set --problem_type=single_label --skip_bad_rows."
        )
    return _classes_or_scores(name, cells), None


def _classes_or_scores(name: str, cells: Counter[str]) -> type[Task]:
    values = {cell: [v for v in readings(cell) if v is not None] for cell in cells}
    numeric = sum(n for cell, n in cells.items() if values[cell]) > cells.total() / 2
    if numeric and any(not v.is_integer() for found in values.values() for v in found):
        log.info(
            "The labels have decimals, so they are read as scores. For classes, set "
            "--problem_type=single_label."
        )
        return Regression
    if len(cells) > max(20, cells.total() / 2):
        scores = "--problem_type=regression for scores, or " if numeric else ""
        raise InputError(
            f"{name} has {len(cells):,} different labels in {cells.total():,} rows, such as "
            f"{listing(list(cells)[:3])}. Check --label_column, or set {scores}"
            "--problem_type=single_label for classes."
        )
    return SingleLabel


def _stated_separator(name: str, cells: Collection[str]) -> str | None:
    used = [s for s in _SEPARATORS if any(s in cell for cell in cells)]
    if len(used) > 1:
        raise InputError(
            f"The labels of {name} hold {listing(used)}. Set --label_separator to the one "
            "that stands between labels."
        )
    rare = (s for s in _RARE_SEPARATORS if _marks_in(cells, s) or _Joined(cells, s).is_likely)
    return used[0] if used else next(rare, None)


def _marks_in(cells: Collection[str], separator: str) -> int:
    """How many marks a cell has between its separators, or 0 unless every cell has marks."""
    vectors = (tuple(cell.split(separator) if separator else cell) for cell in cells)
    widths = set()
    for vector in vectors:
        if not label_lists.is_vector(vector):
            return 0
        widths.add(len(vector))
    return max(widths, default=0)


def _separator_of_marks(name: str, cells: Collection[str]) -> str | None:
    if _marks_in(cells, "") > 2 and min(cells).startswith("0") and max(cells).isdecimal():
        raise _several_or(name, max(cells), "--problem_type=multi_label", "single_label")
    separator = next((s for s in (*_SEPARATORS, " ") if _marks_in(cells, s)), None)
    if separator == "," and all(map(is_number, cells)):  # it may be a decimal comma
        if doubtful := {"0,1", "1,1"}.intersection(cells):
            raise _several_or(name, min(doubtful), "--label_separator=','", "regression")
        return None
    return separator


def _separator_of_names(name: str, cells: Collection[str]) -> str | None:
    for separator in (*_SEPARATORS, *_RARE_SEPARATORS):
        joined = _Joined(cells, separator)
        if joined.is_certain:
            return separator
        if joined.is_likely:
            other = "regression" if all(map(is_number, cells)) else "single_label"
            example = next(iter(joined.cells))
            raise _several_or(name, example, f"--label_separator='{separator}'", other)
    return None


def _several_or(name: str, example: str, flag: str, other: str) -> InputError:
    return InputError(
        f"{name} has labels such as {shorten(example)!r}, which look like several in one cell. "
        f"If they are, set {flag}; if not, set --problem_type={other}."
    )


class _Joined:
    """The signs that a separator stands between labels.

    A label also comes alone, or first in one cell and later in another. A part of a class's name,
    such as "very", does neither.
    """

    def __init__(self, cells: Collection[str], separator: str) -> None:
        split = {c: c.split(separator) for c in cells if separator in c}
        split = {c: [clean(part) for part in parts if part.strip()] for c, parts in split.items()}
        split = {cell: parts for cell, parts in split.items() if len(parts) > 1}
        numbers = [parts for cell, parts in split.items() if is_number(cell)]
        if _are_decimals(numbers, cells):
            split = {cell: parts for cell, parts in split.items() if not is_number(cell)}
        self.cells = split
        places = defaultdict(list)
        for parts in split.values():
            for place, part in enumerate(parts):
                places[part].append(place > 0)
        alone = sum(part in cells for part in places)
        bound = [at for part, at in places.items() if part not in cells and len(set(at)) == 1]
        free, has_modifier = len(places) - len(bound), any(len(at) > 1 for at in bound)
        clear = free >= max(2, 0.8 * len(places)) and not has_modifier
        self.is_likely = clear or (separator in _SEPARATORS and free >= max(2, len(places) / 2))
        tenths = all(re.fullmatch(r"\d+,\d", cell) for cell in split)
        self.is_certain = clear and len(split) > 2 and alone >= 0.8 * len(places) and not tenths


def _are_decimals(numbers: Collection[list[str]], cells: Collection[str]) -> bool:
    """Whether cells such as 4,5 are scores. Among labels none comes twice, and most come alone."""
    parts = {part for number in numbers for part in number}
    return (
        any(number[0] == number[1] for number in numbers)
        or {number[-1] for number in numbers} <= _USUAL_FRACTIONS
        or sum(part in cells for part in parts) < 0.8 * len(parts)
    )
