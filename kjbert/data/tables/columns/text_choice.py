"""Infers which columns hold the texts when no flag names them."""

import logging
from collections.abc import Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.lookup import column_error, find_column, suggest_flags
from kjbert.data.tables.columns.profiles import ColumnProfile
from kjbert.data.tables.table import Table
from kjbert.tasks import Task
from kjbert.wording import listing

log = logging.getLogger(__name__)


def trained_texts(table: Table, task: Task) -> tuple[int, ...]:
    """Return the text columns that `task` was trained on, or () if the table lacks them."""
    indexes = [find_column(table, name) for name in task.text_columns]
    texts = tuple(index for index in indexes if index is not None)
    if len(texts) < len(indexes):
        return ()
    # Positions move when a file comes without its labels.
    positional = all(name.isdecimal() for name in task.text_columns)
    return () if positional and not all(ColumnProfile(table, i).is_prose for i in texts) else texts


def guess_texts(
    table: Table, free: Sequence[ColumnProfile], task: Task | None, legacy: bool
) -> tuple[int, ...]:
    """Return the one or two text columns among the `free` ones. Raise if that is ambiguous."""
    count, trained = (task.num_texts, task.text_columns) if task else (None, ())
    # Where the trained columns have names, only a usual name may stand in for them.
    strict = table.has_header and not all(name.isdecimal() for name in trained)
    wordy = [p for p in free if p.key not in names.LABEL and p.is_wordy]
    prose = [p for p in wordy if p.is_prose]
    texts = _by_name(table, free, prose, count)
    has_head = task is None or task.has_head
    if count != 1 and len(texts) < 2 and has_head and not legacy:
        texts = _with_query(table, free, prose, count) or texts
    if not texts and not strict:
        varied = [p for p in wordy if p.distinct > 0.8 * len(p.values)]
        groups = (g for g in ([prose] if prose else [wordy, varied]) if len(g) == (count or 1))
        texts = tuple(p.index for p in next(groups, []))
    if not texts:
        problem = f"lacks the text columns of training ({listing(trained)})"
        candidates = [p.index for p in prose or wordy]
        choices = [] if count == 2 else [[index] for index in candidates]
        if len(candidates) > 1 and count in (None, 2 if len(candidates) == 2 else 1):
            choices.insert(0, candidates)
        problem = problem if strict else "does not show which text to read"
        raise column_error(table, problem, "text_columns", choices)
    if strict:
        instead = listing(table.columns[i] for i in texts)
        log.warning("%s has no %s, so %s is read.", table.name, listing(trained), instead)
    return texts


def _with_query(
    table: Table, free: Sequence[ColumnProfile], prose: Sequence[ColumnProfile], count: int | None
) -> tuple[int, ...]:
    """Return a column of queries and the column of the texts that they are judged with, if any."""
    query = next((p for p in free if p.key in names.QUERY and p.is_wordy), None)
    # Tables of scraped posts often repeat the one word that was searched for.
    if query is None or (count is None and query.distinct == 1 and query.words < 2):
        return ()
    free, prose = ([p for p in group if p is not query] for group in (free, prose))
    other = _by_name(table, free, prose, 1)
    if not other and len(prose) == 1 and count == 2:
        other = (prose[0].index,)
    return (query.index, *other) if other else ()


def _by_name(
    table: Table, free: Sequence[ColumnProfile], prose: Sequence[ColumnProfile], count: int | None
) -> tuple[int, ...]:
    by_key = {p.key: p.index for p in free}
    if len(by_key) < len(free):
        for profile in free:
            if profile.key in names.KNOWN:
                find_column(table, profile.name)  # refuses a name that two columns have
    pair = next((pair for pair in names.PAIRS if all(key in by_key for key in pair)), None)
    if pair and count != 1:
        return tuple(by_key[key] for key in pair)
    if count != 2 and "text" in by_key:
        return (by_key["text"],)
    named = [p for p in free if p.inner_key in names.TEXT and not p.is_list]
    named = [p for p in named if p.key in names.TEXT] or named
    named = [p for p in named if p.is_prose] or named
    if count != 2 and len(named) == 1:
        # People's names and places have words too, but fewer.
        rivals = (p for p in prose if p.has_sentences or p.words >= named[0].words)
        if all(p is named[0] for p in rivals):
            return (named[0].index,)
    return (0,) if len(table.columns) == 1 and free and not names.is_id_name(free[0].name) else ()


def unused_sentences(
    table: Table, texts: Sequence[int], free: Sequence[ColumnProfile]
) -> list[str]:
    """Return a warning if a column of sentences is not among the chosen `texts`."""
    unused = [p.index for p in free if p.has_sentences and p.key not in names.LABEL]
    if not unused:
        return []
    both, alone = (suggest_flags(table, "text_columns", [r]) for r in ([*texts, *unused], texts))
    return [
        f"{table.name} also has sentences in {listing(table.columns[i] for i in unused)}, which "
        f"are not used. Set {both} to read them too, or {alone} to confirm the guess."
    ]
