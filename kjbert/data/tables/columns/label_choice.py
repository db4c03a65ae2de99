"""Which columns hold the labels, where no flag says."""

from collections.abc import Collection, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.lookup import as_flags, find_labels, unclear
from kjbert.data.tables.columns.profiles import Profile, free_columns
from kjbert.data.tables.labels.parser import LabelParser
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing

# The columns as `find_labels` gives them, and a message if the choice may be wrong.
Choice = tuple[dict[int, str], list[str]]

_WHICH = "does not show which column holds the labels"


def guess_labels(
    table: Table, taken: Collection[int | None], task: Task | None, needed: bool, legacy: bool
) -> Choice:
    """Choose among the columns that are not `taken`, and stop where two of them could be meant.

    See `ColumnFlags` for `legacy`.
    """
    free = free_columns(table, taken)
    if declared := _declared(table, free):
        return declared, []
    if task:
        may_differ = needed or not task.label_column
        found = [p for p in free if may_differ and p.key in names.LABEL and p.values]
        if not found and task.labels and not table.has_header:
            found = [p for p in free if p.values and LabelParser(task, p.cells).fits()]
        if len(found) == 1:
            return _of(found), []
    if not needed:
        return {}, []
    if not any(p.key in names.LABEL - names.SUBJECT and p.values for p in free):
        table.widen_sample(set(range(len(table.columns))) - set(taken))
        free = free_columns(table, taken)
    choice = _among(table, free)
    if len(choice[0]) == 1 and not legacy:
        chosen = next(p for p in free if p.index in choice[0])
        if rivals := _rivals(chosen, free):
            raise unclear(table, _WHICH, "label_column", _alone([chosen, *rivals]))
    return choice


def _of(profiles: Sequence[Profile]) -> dict[int, str]:
    return {p.index: p.name for p in profiles}


def _declared(table: Table, free: Sequence[Profile]) -> dict[int, str]:
    """By a name that means nothing else, or by the file's format."""
    by_key = {p.key: p for p in free}
    if (answer := by_key.get("answer")) and set(answer.values) <= names.VERDICTS:  # Prodigy's
        if "accept" in by_key:
            return _of([by_key["accept"]])
        if label := by_key.get("label"):
            table.widen_sample([label.index])
            if Profile(table, label.index).distinct == 1:  # every row was asked the same question
                return _of([answer])
    outer = dict.fromkeys(p.name.partition(".")[0] for p in free if "." in p.name)
    groups = (
        [p.name for p in free if p.key in names.PLAIN_LABEL],
        [p.name for p in free if p.name in table.classes],
        [name for name in outer if names.name_key(name) in names.OUTER_LABEL],
    )
    found = next((group for group in groups if group), [])
    return find_labels(table, found[0]) if len(found) == 1 else {}


def _among(table: Table, free: Sequence[Profile]) -> Choice:
    others = [p for p in free if p.values and not names.is_id_name(p.name)]
    others = others or [p for p in free if p.values and names.is_label_id(p.name)]
    fitting = [p for p in others if _could_be_labels(p)]
    marks = [p for p in fitting if p.is_marks]
    named = [p for p in others if p.key in names.PLAIN_LABEL]
    named = named or [p for p in others if p.key in names.LABEL]
    if len(named) == 1 and not _is_doubtful(named[0], fitting, marks):
        return _of(named), []
    candidates = named + [p for p in fitting if p not in named] or others
    if len(others) == 1 or len(fitting) == len(candidates) == 1:
        return _of(candidates), _guessed(table, candidates, []) if table.has_header else []
    if len(marks) == len(candidates) > 2 and not named:
        return _of(marks), _guessed(table, marks, marks)
    if not candidates and table.index:
        raise InputError(f"{table.name} has no column of labels. Add one.")
    if not candidates:
        raise InputError(
            f"{table.name} has no column of labels. Add one: if a line holds its label, put a tab "
            "between the two, and if a second file holds them, join the files into one table "
            "(paste texts.txt labels.txt > table.tsv). Or give a folder with a file or a folder "
            "for each class."
        )
    readings = [[p.index for p in marks]] * (len(marks) > 1) + _alone(candidates)
    raise unclear(table, _WHICH, "label_column", readings)


def _rivals(chosen: Profile, free: Sequence[Profile]) -> list[Profile]:
    """Return the other columns that could be the label: those of a few values that come again."""
    has_usual_name = chosen.key in names.LABEL

    def is_rival(p: Profile) -> bool:
        repeats = 1 < p.distinct <= len(p.values) / 2 and not p.is_date
        # Beside `category`, a `user_id` or a few stock sentences are no labels.
        fits = not has_usual_name or names.is_label_id(p.name) or _could_be_labels(p)
        # `category` and `category_id` are the same labels in two spellings.
        pairs = set(zip(chosen.cells, p.cells, strict=True))
        is_respelling = has_usual_name and len(pairs) == len(set(chosen.cells)) == len(set(p.cells))
        return repeats and fits and not is_respelling

    return [p for p in free if p is not chosen and is_rival(p)]


def _alone(profiles: Sequence[Profile]) -> list[list[int]]:
    """Each column as a reading. One of "x" or nothing would have a single class."""
    return [[p.index] for p in profiles if p.distinct > 1]


def _could_be_labels(p: Profile) -> bool:
    varies = p.distinct > 1 or (p.is_marks and len(p.values) < len(p.cells))  # "x" or nothing
    repeats = not p.unique or p.is_numeric
    return varies and repeats and not (p.is_id or p.is_prose or p.is_date)


def _is_doubtful(named: Profile, fitting: Sequence[Profile], marks: Sequence[Profile]) -> bool:
    """Whether a usual name may mean something else here: a text's subject, or one label of many."""
    if named.key in names.SUBJECT and not named.is_numeric:
        return any(p is not named for p in fitting)
    return named in marks and len(marks) > 2 and named.key not in ("target", "y", "class")


def _guessed(table: Table, chosen: Sequence[Profile], rivals: Sequence[Profile]) -> list[str]:
    confirming = as_flags(table, "label_column", [[p.index for p in chosen]])
    other = as_flags(table, "label_column", _alone(rivals)[:4])
    return [
        f"The labels of {table.name} are taken from {listing(p.name for p in chosen)}, which is a "
        f"guess. Set {confirming} to confirm it{f', or {other} to change it' if other else ''}."
    ]
