"""Infers whether a label column holds classes, several labels in a row, or scores."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from kjbert.data.tables.labels import cells as label_cells
from kjbert.data.tables.labels.cells import is_number, number_readings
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


def infer_problem(
    name: str, counts: Mapping[Cell, int], stated: type[Task] | None, separator: str | None
) -> tuple[type[Task], str | None]:
    """Return the task class and the separator between labels for the table `name`.

    `counts` has the number of rows for each label cell. `stated` and `separator` come from flags.
    """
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
    loosely = label_cells.are_loose_lists(counts)
    has_lists = any(label_cells.as_list(cell, loosely) is not None for cell in counts)
    if separator or (has_lists and stated):
        return MultiLabel, separator
    cells: Counter[str] = Counter()
    for cell, rows in counts.items():
        items = label_cells.split_cell(cell, None, loosely)
        if len(items) > 1:
            return MultiLabel, None
        if items:
            cells[clean(items[0])] += rows
    if stated:
        return stated, _multi_label_separator(name, cells)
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
            "yet, set --problem_type=single_label."
        )
    return _classes_or_scores(name, cells), None


def _classes_or_scores(name: str, cells: Counter[str]) -> type[Task]:
    values = {cell: [v for v in number_readings(cell) if v is not None] for cell in cells}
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


def _multi_label_separator(name: str, cells: Collection[str]) -> str | None:
    used = [s for s in _SEPARATORS if any(s in cell for cell in cells)]
    if len(used) > 1:
        raise InputError(
            f"The labels of {name} hold {listing(used)}. Set --label_separator to the one "
            "that stands between labels."
        )
    rare = (
        s
        for s in _RARE_SEPARATORS
        if _vector_length(cells, s) or _SeparatorEvidence(cells, s).is_likely
    )
    return used[0] if used else next(rare, None)


def _vector_length(cells: Collection[str], separator: str) -> int:
    """Return the length of the vectors that `separator` splits all `cells` into, or else 0."""
    vectors = (tuple(cell.split(separator) if separator else cell) for cell in cells)
    widths = set()
    for vector in vectors:
        if not label_cells.is_vector(vector):
            return 0
        widths.add(len(vector))
    return max(widths, default=0)


def _separator_of_marks(name: str, cells: Collection[str]) -> str | None:
    if _vector_length(cells, "") > 2 and min(cells).startswith("0") and max(cells).isdecimal():
        raise _ambiguous_labels_error(
            name, max(cells), "--problem_type=multi_label", "single_label"
        )
    separator = next((s for s in (*_SEPARATORS, " ") if _vector_length(cells, s)), None)
    if separator == "," and all(map(is_number, cells)):  # it may be a decimal comma
        if doubtful := {"0,1", "1,1"}.intersection(cells):
            raise _ambiguous_labels_error(
                name, min(doubtful), "--label_separator=','", "regression"
            )
        return None
    return separator


def _separator_of_names(name: str, cells: Collection[str]) -> str | None:
    for separator in (*_SEPARATORS, *_RARE_SEPARATORS):
        joined = _SeparatorEvidence(cells, separator)
        if joined.is_certain:
            return separator
        if joined.is_likely:
            other = "regression" if all(map(is_number, cells)) else "single_label"
            example = next(iter(joined.cells))
            raise _ambiguous_labels_error(name, example, f"--label_separator='{separator}'", other)
    return None


def _ambiguous_labels_error(name: str, example: str, flag: str, other: str) -> InputError:
    return InputError(
        f"{name} has labels such as {shorten(example)!r}, which look like several in one cell. "
        f"If they are, set {flag}; if not, set --problem_type={other}."
    )


class _SeparatorEvidence:
    """Weighs whether a separator stands between labels or within the names of classes.

    A label also occurs alone, or first in one cell and later in another. A part of a class's name,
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
        positions = defaultdict(list)
        for parts in split.values():
            for position, part in enumerate(parts):
                positions[part].append(position > 0)
        alone = sum(part in cells for part in positions)
        bound = [
            is_later
            for part, is_later in positions.items()
            if part not in cells and len(set(is_later)) == 1
        ]
        free, has_modifier = (
            len(positions) - len(bound),
            any(len(is_later) > 1 for is_later in bound),
        )
        is_clear = free >= max(2, 0.8 * len(positions)) and not has_modifier
        self.is_likely = is_clear or (
            separator in _SEPARATORS and free >= max(2, len(positions) / 2)
        )
        tenths = all(re.fullmatch(r"\d+,\d", cell) for cell in split)
        self.is_certain = (
            is_clear and len(split) > 2 and alone >= 0.8 * len(positions) and not tenths
        )


def _are_decimals(numbers: Collection[list[str]], cells: Collection[str]) -> bool:
    """Return whether cells like 4,5 are scores. Labels would not repeat, and would occur alone."""
    parts = {part for number in numbers for part in number}
    return (
        any(number[0] == number[1] for number in numbers)
        or {number[-1] for number in numbers} <= _USUAL_FRACTIONS
        or sum(part in cells for part in parts) < 0.8 * len(parts)
    )
