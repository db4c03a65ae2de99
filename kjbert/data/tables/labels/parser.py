"""From the cells of a label column to classes and numbers."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from kjbert.data.tables import limits
from kjbert.data.tables.labels import lists as label_lists
from kjbert.data.tables.labels.numbers import readings
from kjbert.data.tables.table import Cell, JsonLiteral
from kjbert.errors import InputError
from kjbert.tasks import PooledTask, Task
from kjbert.wording import listing, shorten

log = logging.getLogger(__name__)

Label = str | tuple[str, ...] | float  # a class, the classes of a multi-label row, or a score
_SHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_WHOLE = re.compile(r"^(-?\d+)\.0+$")
_MISSING = "the label is missing. Fill it in"
_LARGEST_SCORE = 1e18  # its square still fits a float32


class BadLabel(Exception):
    """Why a cell is no label, and the remedy."""


def clean(name: str) -> str:
    """Spaces around a label, and the way its accents are stored, make no other class."""
    return unicodedata.normalize("NFC", str(name).strip())


def plain(name: str) -> str:
    """A whole number without the decimals that pandas gives it, or a truth value in lower case."""
    return name.lower() if name.lower() in ("true", "false") else re.sub(_WHOLE, r"\1", name)


class LabelParser:
    """Reads the label cells of one file. `seen` are those that show how it writes them."""

    def __init__(self, task: Task, seen: Iterable[Cell]) -> None:
        assert isinstance(task, PooledTask)
        self._task = task
        self._known = set(task.labels)
        self._by_value = {plain(name): name for name in task.labels}
        self._seen = list(seen)
        self.respelt = False  # whether it has taken 1 for 1.0, or the like

    def parse(self, cell: Cell) -> Label:
        return self._task.read_label(self, cell)

    def fits(self) -> bool:
        """Whether every cell seen is a label of the task, or empty."""
        try:
            for cell in filter(None, self._seen):
                self.parse(cell)
        except BadLabel:
            return False
        return True

    def name(self, cell: Cell) -> str:
        if isinstance(cell, str) and clean(cell) in self._known:
            return clean(cell)
        return self._class(self._single(cell))

    def names(self, cell: Cell) -> tuple[str, ...]:
        return tuple(sorted(set(map(self._class, self._items(cell)))))

    def _split(self, cell: Cell) -> tuple[str, ...]:
        if isinstance(cell, str) and clean(cell) in self._known:
            return (cell,)
        return label_lists.split_cell(cell, self._task.label_separator, self._loosely)

    def _items(self, cell: Cell) -> tuple[str, ...]:
        items = self._split(cell)
        if not (items and self._width):
            return items
        marks = list(map(label_lists.marked, label_lists.as_marks(items)))
        if len(marks) != self._width or None in marks:
            raise BadLabel(
                f"the labels are {shorten(', '.join(items))!r}, and other rows have {self._width} "
                "marks. Write 0 or 1 for each"
            )
        return tuple(str(i) for i, is_set in enumerate(marks) if is_set)

    def _single(self, cell: Cell) -> str:
        if isinstance(cell, tuple) or self._has_one_each:
            if len(items := self._items(cell)) > 1:
                raise BadLabel("the row has several labels. Keep one")
            cell = items[0] if items else None
        if cell is None or not cell.strip():
            raise BadLabel(_MISSING)
        return cell

    @cached_property
    def _loosely(self) -> bool:
        return bool(self._known) or label_lists.are_loose_lists(self._seen)

    @cached_property
    def _width(self) -> int:
        """The marks in a cell, or 0 if cells name their labels."""
        width = label_lists.vector_width(map(self._split, self._seen))
        return width if width >= len(self._known) else 0

    @cached_property
    def _has_one_each(self) -> bool:
        """Whether labels are printed as lists of one. Longer lists may be the names of classes."""
        printed = (c for c in self._seen if label_lists.as_list(c, self._loosely) is not None)
        lists = [self._split(cell) for cell in printed]
        if lists and self._width:
            lists = [tuple(filter(label_lists.marked, marks)) for marks in lists]
        return bool(lists) and all(len(items) <= 1 for items in lists)

    @cached_property
    def _mark(self) -> int | None:
        """The file's decimal mark, as an index into `readings`."""
        found = (readings(cell) for cell in self._seen if type(cell) is str)
        marks = {pair.index(None) for pair in found if pair.count(None) == 1}
        return 1 - marks.pop() if len(marks) == 1 else None

    def _class(self, cell: str) -> str:
        name = clean(cell)
        if name in self._known:
            return name
        if plain(name) in self._by_value:
            self.respelt = True
            return self._by_value[plain(name)]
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
        cell = self._single(cell)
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


def spelt_alike(labels: list[Label]) -> list[Label]:
    """Where classes hold both 1 and 1.0, every whole number loses its decimals."""
    found = {label for label in set(labels) if isinstance(label, str)}
    if not any(_WHOLE.match(name) and plain(name) in found for name in found):
        return labels
    return [plain(label) if isinstance(label, str) else label for label in labels]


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
    return tuple(ordered)


def check_lookalikes(name: str, labels: Sequence[str], task: Task, are_confirmed: bool) -> None:
    """Stop at labels that look like one class in two spellings, unless they `are_confirmed`."""
    groups = defaultdict(list)
    for label in labels:
        folded = "".join(unicodedata.normalize("NFKC", label).casefold().split()).strip('"')
        groups[re.sub(r"(?<=\d)\.0+$|\.$", "", folded)].append(label)
    for group in [group for group in groups.values() if len(group) > 1][:10]:
        found = (
            f"{name} has the labels {listing(group)}, which differ only by case, spaces or form."
        )
        if not are_confirmed:
            raise InputError(
                f"{found} If they are one class, spell them alike; if not, set "
                f"--problem_type={task.problem_type}."
            )
        log.warning("%s They stay separate classes: if they are one, spell them alike.", found)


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
