"""Converts the cells of a label column to classes or scores, and checks the set of classes."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from kjbert.data.tables import limits
from kjbert.data.tables.labels import cells as label_cells
from kjbert.data.tables.labels.cells import number_readings
from kjbert.data.tables.table import Cell, JsonLiteral
from kjbert.errors import InputError
from kjbert.tasks import PooledTask, Task
from kjbert.wording import listing, shorten

log = logging.getLogger(__name__)

Label = str | tuple[str, ...] | float  # a class, the classes of a multi-label row, or a score
_SHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_WHOLE = re.compile(r"^(-?\d+)\.0+$")
_LARGEST_SCORE = 1e18  # its square still fits a float32


class BadLabel(Exception):
    """A cell is not a valid label. The message gives the reason and the remedy."""


def clean(name: str) -> str:
    """Strip a label and normalize its accents, so that neither makes a separate class."""
    return unicodedata.normalize("NFC", str(name).strip())


def plain(name: str) -> str:
    """Turn "1.0" into "1" and "True" into "true". Other labels are returned unchanged."""
    return name.lower() if name.lower() in ("true", "false") else re.sub(_WHOLE, r"\1", name)


class LabelParser:
    """Parses the label cells of one file. The cells `seen` show how the file writes them."""

    def __init__(self, task: Task, seen: Iterable[Cell]) -> None:
        assert isinstance(task, PooledTask)
        self._task = task
        self._known = set(task.labels)
        self._by_value = {plain(name): name for name in task.labels}
        self._seen = list(seen)
        self.unified_numbers = False  # whether it has matched 1 with 1.0, or the like

    def parse(self, cell: Cell) -> Label:
        """Return the label in `cell` in the form that the task needs, or raise `BadLabel`."""
        return self._task.read_label(self, cell)

    def fits(self) -> bool:
        """Return whether every non-empty cell seen is a label of the task."""
        try:
            for cell in filter(None, self._seen):
                self.parse(cell)
        except BadLabel:
            return False
        return True

    def name(self, cell: Cell) -> str:
        """Return the one class in `cell`."""
        if isinstance(cell, str) and clean(cell) in self._known:
            return clean(cell)
        return self._class(self._single(cell))

    def names(self, cell: Cell) -> tuple[str, ...]:
        """Return the sorted classes in a multi-label `cell`."""
        return tuple(sorted(set(map(self._class, self._items(cell)))))

    def _split(self, cell: Cell) -> tuple[str, ...]:
        if isinstance(cell, str) and clean(cell) in self._known:
            return (cell,)
        return label_cells.split_cell(cell, self._task.label_separator, self._accepts_loose_lists)

    def _items(self, cell: Cell) -> tuple[str, ...]:
        items = self._split(cell)
        if not (items and self._vector_width):
            return items
        marks = list(map(label_cells.parse_mark, label_cells.as_marks(items)))
        if len(marks) != self._vector_width or None in marks:
            raise BadLabel(
                f"the labels are {shorten(', '.join(items))!r}, and other rows have "
                f"{self._vector_width} marks. Write 0 or 1 for each"
            )
        return tuple(str(i) for i, is_set in enumerate(marks) if is_set)

    def _single(self, cell: Cell) -> str:
        if isinstance(cell, tuple) or self._has_singleton_lists:
            if len(items := self._items(cell)) > 1:
                raise BadLabel("the row has several labels. Keep one")
            cell = items[0] if items else None
        if cell is None or not cell.strip():
            raise BadLabel("the label is missing. Fill it in")
        return cell

    @cached_property
    def _accepts_loose_lists(self) -> bool:
        return bool(self._known) or label_cells.are_loose_lists(self._seen)

    @cached_property
    def _vector_width(self) -> int:
        """The length of the multi-hot vectors, or 0 if the cells name their labels."""
        width = label_cells.vector_width(map(self._split, self._seen))
        return width if width >= len(self._known) else 0

    @cached_property
    def _has_singleton_lists(self) -> bool:
        """Whether labels are printed as lists of one. Longer lists may be the names of classes."""
        printed = (
            c for c in self._seen if label_cells.as_list(c, self._accepts_loose_lists) is not None
        )
        lists = [self._split(cell) for cell in printed]
        if lists and self._vector_width:
            lists = [tuple(filter(label_cells.parse_mark, marks)) for marks in lists]
        return bool(lists) and all(len(items) <= 1 for items in lists)

    @cached_property
    def _decimal_mark(self) -> int | None:
        """The file's decimal mark, as an index into `number_readings`."""
        found = (number_readings(cell) for cell in self._seen if type(cell) is str)
        marks = {pair.index(None) for pair in found if pair.count(None) == 1}
        return 1 - marks.pop() if len(marks) == 1 else None

    def _class(self, cell: str) -> str:
        name = clean(cell)
        if name in self._known:
            return name
        if plain(name) in self._by_value:
            self.unified_numbers = True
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
        """Return the number in `cell`, using the file's decimal mark if it is ambiguous."""
        cell = self._single(cell)
        point, comma = pair = number_readings(cell)
        value = comma if point is None else point
        if point is not None and comma is not None and not isinstance(cell, JsonLiteral):
            if self._decimal_mark is not None:
                value = pair[self._decimal_mark]
            elif point != comma and "," in cell:
                raise BadLabel(
                    f"the score {cell!r} may be {comma:g} or {point:g}. Write it with a decimal "
                    "point and no thousands mark"
                )
        if value is None or not abs(value) < _LARGEST_SCORE:
            raise BadLabel(f"the score {shorten(cell)!r} is not a usable number. Correct it")
        return value


def unify_numbers(labels: list[Label]) -> list[Label]:
    """If the classes include both 1 and 1.0, drop the decimals from every whole number."""
    found = {label for label in set(labels) if isinstance(label, str)}
    if not any(_WHOLE.match(name) and plain(name) in found for name in found):
        return labels
    return [plain(label) if isinstance(label, str) else label for label in labels]


def class_names(name: str, labels: Iterable[Label], task: Task) -> tuple[str, ...]:
    """Return the classes in the order of the logits: numbers by value, names by code point."""
    if not task.fewest_labels:
        return ()
    classes = {
        n for label in labels for n in (label if isinstance(label, tuple) else (str(label),))
    }
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"{name} has {len(classes):,} different labels, and the limit is {limits.CLASSES:,}. "
            "Check --label_column, or set --problem_type=regression for scores."
        )
    if len(classes) < task.fewest_labels:
        contents = f"only the label {listing(classes)}" if classes else "no labels"
        raise InputError(
            f"{name} has {contents}. Add rows of other classes, or check --label_column."
        )
    ordered = sorted(classes)
    if all(re.fullmatch(r"-?\d{1,18}(\.\d+)?", label) for label in ordered):
        ordered.sort(key=float)
    return tuple(ordered)


def check_lookalikes(name: str, labels: Sequence[str], task: Task, are_confirmed: bool) -> None:
    """Stop at labels that look like one class in two spellings, unless they `are_confirmed`."""
    groups = defaultdict(list)
    for label in labels:
        folded = "".join(unicodedata.normalize("NFKC", label).casefold().split()).strip('"')
        groups[re.sub(r"(?<=\d)\.0+$|(?<=.)[.,;:。]$", "", folded)].append(label)
    for group in [group for group in groups.values() if len(group) > 1][:10]:
        message = (
            f"{name} has the labels {listing(group)}, which differ only by case, spaces or form."
        )
        if not are_confirmed:
            raise InputError(
                f"{message} If they are one class, spell them alike; if not, set "
                f"--problem_type={task.problem_type}."
            )
        log.warning("%s They stay separate classes: if they are one, spell them alike.", message)


def report_trimmed(name: str, cells: Iterable[Cell]) -> None:
    """Warn of labels that are merged because they differ only by surrounding spaces."""
    spellings = defaultdict(list)
    for cell in cells:
        if isinstance(cell, str) and cell.strip():
            spellings[cell.strip()].append(cell)
    for group in [group for group in spellings.values() if len(group) > 1][:10]:
        reason = "which differ only by the spaces around them and are read as one"
        log.warning("%s has the labels %s, %s.", name, listing(group), reason)


def check_matrix_size(name: str, rows: int, task: Task) -> None:
    """Refuse multi-label data whose [rows, labels] matrix would be too large."""
    if task.several_labels and rows * len(task.labels) > limits.MULTI_LABEL_CELLS:
        raise InputError(
            f"{name} has {rows:,} rows and {len(task.labels):,} labels, and the limit on their "
            f"product is {limits.MULTI_LABEL_CELLS:,}. Use fewer rows or labels."
        )
