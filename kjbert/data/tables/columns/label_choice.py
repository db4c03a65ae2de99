"""Infers which columns hold the labels when no flag names them."""

from collections.abc import Collection, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.lookup import column_error, find_labels, suggest_flags
from kjbert.data.tables.columns.profiles import ColumnProfile, profile_columns
from kjbert.data.tables.labels.parser import LabelParser
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing

# The label columns, as `find_labels` returns them, and a warning if the choice may be wrong.
Choice = tuple[dict[int, str], list[str]]

_UNCLEAR = "does not show which column holds the labels"


def guess_labels(
    table: Table, taken: Collection[int | None], task: Task | None, needed: bool, legacy: bool
) -> Choice:
    """Choose the label columns among those not `taken`. Raise if the choice is ambiguous."""
    free = profile_columns(table, taken)
    if declared := _declared(table, free):
        return declared, []
    if task:
        may_differ = needed or not task.label_column
        matches = [p for p in free if may_differ and p.key in names.LABEL and p.values]
        if not matches and task.labels and not table.has_header:
            matches = [p for p in free if p.values and LabelParser(task, p.cells).fits()]
        if len(matches) == 1:
            return _by_index(matches), []
    if not needed:
        return {}, []
    if not any(p.key in names.LABEL - names.SUBJECT and p.values for p in free):
        table.widen_sample(set(range(len(table.columns))) - set(taken))
        free = profile_columns(table, taken)
    choice = _guess_by_content(table, free)
    if len(choice[0]) == 1 and not legacy:
        chosen = next(p for p in free if p.index in choice[0])
        if rivals := _rivals(chosen, free):
            raise column_error(table, _UNCLEAR, "label_column", _single_choices([chosen, *rivals]))
    return choice


def _by_index(profiles: Sequence[ColumnProfile]) -> dict[int, str]:
    return {p.index: p.name for p in profiles}


def _declared(table: Table, free: Sequence[ColumnProfile]) -> dict[int, str]:
    """Return the label columns that an unambiguous name or the file's format declares, if any."""
    by_key = {p.key: p for p in free}
    if (answer := by_key.get("answer")) and set(answer.values) <= names.VERDICTS:  # Prodigy's
        if "accept" in by_key:
            return _by_index([by_key["accept"]])
        if label := by_key.get("label"):
            table.widen_sample([label.index])
            if (
                ColumnProfile(table, label.index).distinct == 1
            ):  # every row was asked the same question
                return _by_index([answer])
    outer = dict.fromkeys(p.name.partition(".")[0] for p in free if "." in p.name)
    groups = (
        [p.name for p in free if p.key in names.PLAIN_LABEL],
        [p.name for p in free if p.name in table.classes],
        [name for name in outer if names.name_key(name) in names.OUTER_LABEL],
    )
    matches = next((group for group in groups if group), [])
    return find_labels(table, matches[0]) if len(matches) == 1 else {}


def _guess_by_content(table: Table, free: Sequence[ColumnProfile]) -> Choice:
    others = [p for p in free if p.values and not names.is_id_name(p.name)]
    others = others or [p for p in free if p.values and names.is_label_id(p.name)]
    fitting = [p for p in others if _could_be_labels(p)]
    marks = [p for p in fitting if p.is_binary]
    named = [p for p in others if p.key in names.PLAIN_LABEL]
    named = named or [p for p in others if p.key in names.LABEL]
    if len(named) == 1 and not _is_doubtful(named[0], fitting, marks):
        return _by_index(named), []
    candidates = named + [p for p in fitting if p not in named] or others
    if len(others) == 1 or len(fitting) == len(candidates) == 1:
        return _by_index(candidates), _guess_warning(
            table, candidates, []
        ) if table.has_header else []
    if len(marks) == len(candidates) > 2 and not named:
        return _by_index(marks), _guess_warning(table, marks, marks)
    if not candidates and table.index:
        raise InputError(f"{table.name} has no column of labels. Add one.")
    if not candidates:
        raise InputError(
            f"{table.name} has no column of labels. Add one: if a line holds its label, put a tab "
            "between the two, and if a second file holds them, join the files into one table "
            "(paste texts.txt labels.txt > table.tsv). Or give a folder with a file or a folder "
            "for each class."
        )
    together = [[p.index for p in marks]] if len(marks) > 1 else []
    raise column_error(table, _UNCLEAR, "label_column", together + _single_choices(candidates))


def _rivals(chosen: ColumnProfile, free: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    """Return the other columns that could be the label, because they repeat a few values."""
    has_usual_name = chosen.key in names.LABEL

    def is_rival(p: ColumnProfile) -> bool:
        repeats = 1 < p.distinct <= len(p.values) / 2 and not p.is_date
        # Beside `category`, a `user_id` or a few stock sentences are no labels.
        fits = not has_usual_name or names.is_label_id(p.name) or _could_be_labels(p)
        # `category` and `category_id` are the same labels in two spellings.
        pairs = set(zip(chosen.cells, p.cells, strict=True))
        is_respelling = has_usual_name and len(pairs) == len(set(chosen.cells)) == len(set(p.cells))
        return repeats and fits and not is_respelling

    return [p for p in free if p is not chosen and is_rival(p)]


def _single_choices(profiles: Sequence[ColumnProfile]) -> list[list[int]]:
    """Offer each column as a choice, except one that would give a single class."""
    return [[p.index] for p in profiles if p.distinct > 1]


def _could_be_labels(p: ColumnProfile) -> bool:
    varies = p.distinct > 1 or (p.is_binary and len(p.values) < len(p.cells))  # "x" or nothing
    repeats = not p.unique or p.is_numeric
    return varies and repeats and not (p.is_id or p.is_prose or p.is_date)


def _is_doubtful(
    named: ColumnProfile, fitting: Sequence[ColumnProfile], marks: Sequence[ColumnProfile]
) -> bool:
    """Return whether a label-like name may here mean a text's subject, or one label of many."""
    if named.key in names.SUBJECT and not named.is_numeric:
        return any(p is not named for p in fitting)
    return named in marks and len(marks) > 2 and named.key not in ("target", "y", "class")


def _guess_warning(
    table: Table, chosen: Sequence[ColumnProfile], rivals: Sequence[ColumnProfile]
) -> list[str]:
    confirming = suggest_flags(table, "label_column", [[p.index for p in chosen]])
    other = suggest_flags(table, "label_column", _single_choices(rivals)[:4])
    return [
        f"The labels of {table.name} are taken from {listing(p.name for p in chosen)}, which is a "
        f"guess. Set {confirming} to confirm it{f', or {other} to change it' if other else ''}."
    ]
