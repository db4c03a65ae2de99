"""From the cells of a label column to a problem, its classes and numbers."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from kjbert.data.tables import limits
from kjbert.data.tables.numbers import readings
from kjbert.data.tables.table import Cell, JsonLiteral, cell_text
from kjbert.errors import InputError
from kjbert.tasks import MultiLabel, Regression, SingleLabel, Task
from kjbert.wording import listing, shorten

log = logging.getLogger(__name__)

Label = str | tuple[str, ...] | float  # a class, the classes of a multi-label row, or a score
_SEPARATORS = (";", "|", ",")
_SHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_QUOTED = r""""[^"\\]*"|'[^'\\]*'|\d+"""
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})(?:[\s,]+(?:{_QUOTED}))*)?\s*\]")
_MISSING = "the label is missing. Fill it in"
_LARGEST_SCORE = 1e18  # its square still fits a float32


class BadLabel(Exception):
    """Why a cell is no label, and the remedy."""


def clean(name: str) -> str:
    """Spaces around a label, and the way its accents are stored, make no other class."""
    return unicodedata.normalize("NFC", str(name).strip())


def _as_list(cell: Cell) -> tuple[str, ...] | None:
    """A real list, or one that pandas or a JSON writer put into a cell as text."""
    if isinstance(cell, str):
        if not cell.startswith("[") or not _WRITTEN_LIST.fullmatch(cell.strip()):
            return None
        return tuple(i if i.isdecimal() else i[1:-1] for i in re.findall(_QUOTED, cell))
    return cell


def infer_problem(
    name: str, counts: Mapping[Cell, int], stated: type[Task] | None, separator: str | None
) -> tuple[type[Task], str | None]:
    """The problem and the separator of its labels, from the flags or else from the cells."""
    if stated and not stated.several_labels:
        if separator:
            raise InputError(
                "--label_separator is for multi-label data, not "
                f"--problem_type={stated.problem_type}. Leave one of them out."
            )
        return stated, None
    if separator or any(_as_list(cell) is not None for cell in counts):
        return MultiLabel, separator
    cells = {clean(cell): n for cell, n in counts.items() if isinstance(cell, str) and cell.strip()}
    if stated:
        used = [s for s in _SEPARATORS if any(s in cell for cell in cells)]
        if len(used) > 1:
            raise InputError(
                f"The labels of {name} hold {listing(used)}. Set --label_separator to the one "
                "that stands between labels."
            )
        return stated, used[0] if used else None

    values = {cell: [v for v in readings(cell) if v is not None] for cell in cells}
    numeric = sum(n for cell, n in cells.items() if values[cell]) > sum(cells.values()) / 2
    for mark in _SEPARATORS:
        joined = [cell for cell in cells if mark in cell and not (numeric and values[cell])]
        parts = Counter(clean(part) for cell in joined for part in cell.split(mark))
        if joined and sum(part in cells for part in parts) >= max(2, len(parts) / 2):
            raise InputError(
                f"{name} has labels such as {shorten(joined[0])!r}, which look like several in "
                f"one cell. If they are, set --label_separator='{mark}'; if not, set "
                "--problem_type=single_label."
            )
    if numeric and any(not v.is_integer() for found in values.values() for v in found):
        log.info(
            "The labels have decimals, so they are read as scores. For classes, set "
            "--problem_type=single_label."
        )
        return Regression, None
    if len(cells) > max(20, sum(cells.values()) / 2):
        raise InputError(
            f"{name} has {len(cells):,} different labels in {sum(cells.values()):,} rows, such as "
            f"{listing(list(cells)[:3])}. Check --label_column, or set --problem_type to "
            "regression (for scores) or single_label (for classes)."
        )
    return SingleLabel, None


class LabelParser:
    """Reads the label cells of one file. `seen` are those that show its decimal mark."""

    def __init__(self, task: Task, seen: Iterable[Cell]) -> None:
        self._task = task
        self._known = set(task.labels)
        self._seen = seen

    def parse(self, cell: Cell) -> Label:
        return self._task.read_label(self, cell)

    def name(self, cell: Cell) -> str:
        return self._class(_single(cell))

    def names(self, cell: Cell) -> tuple[str, ...]:
        items = _as_list(cell)
        if items is None:
            if cell is None:
                raise BadLabel(_MISSING)
            text, separator = cell_text(cell), self._task.label_separator
            items = tuple(text.split(separator)) if separator else (text,)
        elif len(items) > 2 and set(items) <= {"0", "1"}:  # a mark for each class
            items = tuple(str(i) for i, mark in enumerate(items) if mark == "1")
        return tuple(sorted({self._class(item) for item in items if item.strip()}))

    @cached_property
    def _mark(self) -> int | None:
        """The file's decimal mark, as an index into `readings`."""
        found = (readings(cell) for cell in self._seen if isinstance(cell, str))
        marks = {pair.index(None) for pair in found if pair.count(None) == 1}
        return 1 - marks.pop() if len(marks) == 1 else None

    def _class(self, cell: str) -> str:
        name = clean(cell)
        if name in self._known:
            return name
        if self._known:
            raise BadLabel(
                f"the label {shorten(name)!r} is not among those of training "
                f"({listing(self._task.labels)}). Correct it"
            )
        if name in _SHEET_ERRORS:
            raise BadLabel(f"the label is the spreadsheet error {name}. Correct it")
        if len(name) > limits.LABEL_CHARACTERS:
            raise BadLabel(
                f"the label has more than {limits.LABEL_CHARACTERS:,} characters, the limit. "
                "Check --label_column"
            )
        return name

    def score(self, cell: Cell) -> float:
        cell = _single(cell)
        point, comma = pair = readings(cell)
        value = comma if point is None else point
        if point is not None and comma is not None and not isinstance(cell, JsonLiteral):
            if self._mark is not None:
                value = pair[self._mark]
            elif point != comma and "," in cell:
                raise BadLabel(
                    f"the score {cell!r} may be {comma:g} or {point:g}. Write it with a decimal "
                    "point and no thousands mark"
                )
        if value is None or not abs(value) < _LARGEST_SCORE:
            raise BadLabel(f"the score {shorten(cell)!r} is not a usable number. Correct it")
        return value


def _single(cell: Cell) -> str:
    if isinstance(cell, tuple):
        if len(cell) != 1:
            raise BadLabel("the label is a list. Give one, or use --problem_type=multi_label")
        cell = cell[0]
    if cell is None or not cell.strip():
        raise BadLabel(_MISSING)
    return cell


def class_names(name: str, labels: Iterable[Label], task: Task) -> tuple[str, ...]:
    """The classes in the order of the logits: numbers by value, other names by code point."""
    if not task.fewest_labels:
        return ()
    found = {n for label in labels for n in (label if isinstance(label, tuple) else (str(label),))}
    if len(found) > limits.CLASSES:
        raise InputError(
            f"{name} has {len(found):,} different labels, and the limit is {limits.CLASSES:,}. "
            "Check --label_column, or set --problem_type=regression for scores."
        )
    if len(found) < task.fewest_labels:
        held = f"only the label {listing(found)}" if found else "no labels"
        raise InputError(f"{name} has {held}. Add rows of other classes, or check --label_column.")
    ordered = sorted(found)
    if all(re.fullmatch(r"-?\d{1,18}(\.\d+)?", label) for label in ordered):
        ordered.sort(key=float)
    _report_lookalikes(name, ordered)
    return tuple(ordered)


def _report_lookalikes(name: str, labels: Sequence[str]) -> None:
    groups = defaultdict(list)
    for label in labels:
        folded = "".join(unicodedata.normalize("NFKC", label).casefold().split()).strip('"')
        groups[re.sub(r"(?<=\d)\.0+$|\.$", "", folded)].append(label)
    for group in [group for group in groups.values() if len(group) > 1][:10]:
        log.warning(
            "%s has the labels %s, which differ only by case, spaces or form. They stay separate "
            "classes: if they are one, spell them alike.",
            name,
            listing(group),
        )


def report_trimmed(name: str, cells: Iterable[Cell]) -> None:
    spellings = defaultdict(list)
    for cell in cells:
        if isinstance(cell, str) and cell.strip():
            spellings[cell.strip()].append(cell)
    for group in [group for group in spellings.values() if len(group) > 1][:10]:
        log.warning(
            "%s has the labels %s, which differ only by the spaces around them and are read as "
            "one.",
            name,
            listing(group),
        )


def check_matrix_size(name: str, rows: int, task: Task) -> None:
    if task.several_labels and rows * len(task.labels) > limits.MULTI_LABEL_CELLS:
        raise InputError(
            f"{name} has {rows:,} rows and {len(task.labels):,} labels, and the limit on their "
            f"product is {limits.MULTI_LABEL_CELLS:,}. Use fewer rows or labels."
        )
