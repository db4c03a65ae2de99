"""Finds the words and the tags of a table by its content, and reshapes both into list cells.

A table may have a word in each row, or a sentence in each row. A sentence's words and tags may be
lists, lists printed into cells, or joined by a separator.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.columns.lookup import column_error, find_column, require_column
from kjbert.data.tables.formats import sentences
from kjbert.data.tables.labels.cells import as_list, parse_mark
from kjbert.data.tables.labels.tags import OUTSIDE, detect_scheme, is_mostly_outside
from kjbert.data.tables.table import Cell, Row, Table, cell_text
from kjbert.errors import InputError

_SAMPLE = 100  # sentences, which is enough to tell columns apart
_TAG_NAMES = ("ner_tags", "tags", "ner", "labels", "label")

Split = Callable[[str], Sequence[str]]


def _printed(cell: str) -> Sequence[str]:
    return as_list(cell.strip(), loosely=False) or ()


def _split_at(separator: str, cell: str) -> Sequence[str]:
    return [item.strip() for item in cell.split(separator)] if cell else ()


_TAG_SPLITS: list[Split] = [_printed, *(functools.partial(_split_at, s) for s in ",|;"), str.split]
# Words may also be blank, or be the characters of a text without spaces.
_WORD_SPLITS: list[Split] = [*_TAG_SPLITS, functools.partial(_split_at, " "), tuple]


def _looks_like_tags(values: Sequence[str]) -> bool:
    return bool(detect_scheme(values)) or is_mostly_outside(values)


def has_word_rows(table: Table, flags: ColumnFlags, expected: bool) -> bool:
    """Return whether each row is one word of a sentence. `expected` means the task is tagging."""
    if sentences.LINES in table.columns or not table.sample:
        return False
    if any(isinstance(cell, tuple) for cells in table.sample for cell in cells):
        return False
    # In a long first stretch without entities, the tags show no scheme yet.
    table.widen_sample(i for i, cell in enumerate(table.sample[0]) if cell == OUTSIDE)
    columns = [[cell_text(cell) for cell in column] for column in zip(*table.sample, strict=True)]
    single = [i for i, c in enumerate(columns) if sum(" " in v.strip() for v in c) < 0.3 * len(c)]
    worded = [i for i in single if _has_letters(columns[i])]
    keys = list(map(names.name_key, table.columns))
    named = [i for i in worded if keys[i] in names.WORD - {"text"}]
    if len(worded) < 2 and not named:
        return False
    label = find_column(table, flags.label_column or "")
    candidates = range(len(columns)) if label is None else [label]
    short = [i for i in candidates if _are_single_tags(columns[i])]
    tags = [i for i in short if _looks_like_tags(columns[i])]
    words = [i for i in worded if i not in tags]
    is_divided = len(blocks := _sample_blocks(table)) > 2 and len(table.sample) > 3 * len(blocks)
    if not (words and (tags or named)):
        return False
    if any(detect_scheme(columns[i]) for i in tags):
        return True
    # Without a scheme, only sentences tell tags from the classes of a list of words.
    others = [i for i in short if i == label or (i not in named and names.is_tag_name(keys[i]))]
    if is_divided or sentences.find_marker(table.columns, blocks, [*tags, *others, *named]):
        repeats = any(len(set(columns[i])) < 0.9 * len(columns[i]) for i in named or words)
        return expected or (repeats and bool(tags or others))
    is_running_text = bool(named) and "." in columns[named[0]]
    if is_running_text and (tags or others) and not (expected or flags.label_column):
        raise InputError(
            f"{table.name} has a word in each row, and no blank rows or sentence ids. If the rows "
            "are running text, set --problem_type=tagging; if each word is an example, set "
            "--problem_type=single_label."
        )
    return expected and bool(tags or others)


def _are_single_tags(values: Sequence[str]) -> bool:
    """Tell one tag in a cell, whose type may have spaces, from several tags or a sentence."""
    parts = (re.split(r"[\s|;,]+", value.strip()) for value in values)
    return sum(len(p) > 4 or (len(p) > 1 and OUTSIDE in p) for p in parts) < len(values) / 4


def _blocks(rows: Iterable[Row], step: int) -> Iterator[sentences.Block]:
    """Divide rows at blank ones, which show as more than the usual `step` in the row numbers."""
    block: sentences.Block = []
    last_line = 0
    for number, cells, problem in rows:
        if block and number > last_line + step:
            yield block
            block = []
        texts = list(map(cell_text, cells))
        block.append((number, [text.strip() for text in texts], problem))
        last_line = number + "".join(texts).count("\n")
    if block:
        yield block


def _step(rows: Sequence[Row]) -> int:
    steps = sorted(after.number - before.number for before, after in itertools.pairwise(rows))
    return steps[len(steps) // 2] if steps else 1


def _sample_blocks(table: Table) -> list[sentences.Block]:
    return list(_blocks(table.first_rows, _step(table.first_rows)))


def group_word_rows(table: Table) -> None:
    """Reshape a table with a word in each row into one with a sentence in each row."""
    columns = (map(cell_text, column) for column in zip(*table.sample, strict=True))
    tags = [i for i, column in enumerate(columns) if _looks_like_tags(list(column))]
    marker = sentences.find_marker(table.columns, _sample_blocks(table), tags)
    blocks = _blocks(table.rows, _step(table.first_rows))
    table.rows = sentences.sentence_rows(
        blocks if marker else sentences.divide_lone_block(blocks), marker
    )
    table.columns = (*table.columns, sentences.LINES)
    table.take_sample()


def find_joined_columns(table: Table, flags: ColumnFlags, expected: bool) -> dict[int, Split]:
    """Return how to split the cells that hold a sentence's words or tags, by column.

    The evidence is that two columns split into equally many items, row after row.
    """
    columns = list(zip(*table.sample[:_SAMPLE], strict=True))
    keys = [names.name_key(name) for name in table.columns]
    label = find_column(table, flags.label_column or "")
    splits: dict[int, Split] = {}
    for tags, cells in enumerate(columns):
        if label not in (None, tags):
            continue
        for split in _TAG_SPLITS[:1] if _is_list(table, tags) else _TAG_SPLITS:
            # The start of the first cells is enough to rule out a column of long texts.
            starts = _items(cells[:25], split, None if split is _printed else 100)
            if sum(len(items) > 1 for items in starts) < len(starts) / 2:
                continue
            is_evident = _looks_like_tags([tag[:50] for items in starts for tag in items[:30]])
            lengths = (
                list(map(len, _items(cells, split)))
                if is_evident or tags == label or names.is_tag_name(keys[tags])
                else []
            )
            if not (is_evident or (lengths and expected) or len(set(lengths)) > 2):
                continue
            share = 0.5 if is_evident else 0.9
            others = (
                (i, _aligning_split(c, lengths, share)) for i, c in enumerate(columns) if i != tags
            )
            if aligned := {i: way for i, way in others if way}:
                splits = aligned | {tags: split} | splits
                break
    for i, cells in enumerate(columns):  # words to predict on have no tags to align with
        if expected and keys[i] in names.WORD and all(_items(cells, _printed)):
            splits.setdefault(i, _printed)
    return splits


def _items(cells: Sequence[Cell], split: Split, limit: int | None = None) -> list[Sequence[str]]:
    return [c if isinstance(c, tuple) else split((c or "")[:limit]) for c in cells]


def _aligning_split(cells: Sequence[Cell], lengths: Sequence[int], share: float) -> Split | None:
    """Return the split that gives most `cells` their `lengths`, if it does so for that `share`."""

    def matches(split: Split) -> int:
        return sum(len(a) == n for a, n in zip(_items(cells, split), lengths, strict=True))

    best = max(_WORD_SPLITS, key=matches)
    return best if matches(best) >= share * len(cells) else None


def split_columns(table: Table, splits: dict[int, Split]) -> None:
    """Turn the text cells of some columns into list cells."""
    splits = {i: split for i, split in splits.items() if not _is_list(table, i)}

    def with_lists(row: Row) -> Row:
        cells = list(row.cells)
        for i, split in () if row.problem else splits.items():
            cells[i] = tuple(split(cell)) if isinstance(cell := cells[i], str) else cell
        return Row(row.number, cells, row.problem)

    if splits:
        table.rows = map(with_lists, table.rows)
        table.take_sample()


def list_values(table: Table, column: int) -> list[str]:
    """Return the items of a column's list cells in the table's sample."""
    cells = (row[column] for row in table.sample)
    return [item for cell in cells if isinstance(cell, tuple) for item in cell]


def _is_list(table: Table, column: int) -> bool:
    return any(isinstance(cells[column], tuple) for cells in table.sample)


def _has_letters(values: Sequence[str]) -> bool:
    return sum(any(map(str.isalpha, value)) for value in values[:500]) > len(values[:500]) / 2


def _varies_in_sentences(table: Table, column: int) -> bool:
    return any(len(set(cells[column] or ()) - {""}) > 1 for cells in table.sample)


def _list_columns(table: Table) -> dict[int, list[str]]:
    """Return the sampled items of each column of lists, except lists of objects."""
    lists = (
        i for i, name in enumerate(table.columns) if name != sentences.LINES and _is_list(table, i)
    )
    values = {i: list_values(table, i) for i in lists}
    return {i: items for i, items in values.items() if not "".join(items[:1]).startswith('{"')}


def _flagged(table: Table, name: str, flag: str) -> int | None:
    """In a file of words, "tokens" and "tags" stand for whichever columns hold those."""
    is_role = name in ("tokens", "tags") and sentences.LINES in table.columns
    return find_column(table, name) if is_role else require_column(table, name, flag)


def choose_words(table: Table, flags: ColumnFlags, has_tags: bool) -> int | None:
    """Return the list column of the words. It needs a usual name, unless the table `has_tags`."""
    lists = _list_columns(table)
    if (
        flags.text_columns
        and (named := _flagged(table, flags.text_columns[0], "text_columns")) is not None
    ):
        return named if named in lists else None
    lists.pop(find_column(table, flags.label_column or ""), None)  # type: ignore[arg-type]
    keys = {names.name_key(table.columns[i]): i for i in lists}
    if usual := next(
        (key for key in ("tokens", "words", "word", "token", "form") if key in keys), None
    ):
        return keys[usual]
    if not has_tags:
        return None
    others = [i for i, values in lists.items() if not _looks_like_tags(values)] or [*lists]
    others = [i for i in others if _varies_in_sentences(table, i)] or others
    others = [i for i in others if _has_letters(lists[i])] or others
    # The words come before their lemmas, and vary far more than parts of speech.
    distinct = {i: len(set(lists[i])) for i in others}
    return next((i for i in others if distinct[i] > max(distinct.values()) / 2), None)


def choose_tags(table: Table, flags: ColumnFlags, words: int, must_choose: bool) -> int | None:
    """Return the list column of the tags. If several could be, stop only if it `must_choose`."""
    if (
        flags.label_column
        and (named := _flagged(table, flags.label_column, "label_column")) is not None
    ):
        return named
    lists = {i: values for i, values in _list_columns(table).items() if i != words}
    keys = {names.name_key(table.columns[i]): i for i in lists}
    is_universal = {"upos", "deprel"} <= keys.keys() and _has_letters(lists[keys["upos"]])
    for name in map(names.name_key, (*_TAG_NAMES, *(["upos"] if is_universal else []))):
        if name in keys:
            return keys[name]
    pairs = [(cells[words], cells) for cells in table.sample if cells[words]]
    lists = {
        i: values
        for i, values in lists.items()
        if sum(len(cells[i] or ()) == len(own or ()) for own, cells in pairs) >= len(pairs) / 2
    }
    candidates = _entity_columns(lists) or _word_class_columns(table, lists, words)
    if must_choose and not candidates:  # later rows may vary, and else the task's check says so
        candidates = [*lists][-1:]
    named_tags = [i for i in candidates if names.is_tag_name(names.name_key(table.columns[i]))]
    candidates = named_tags or candidates
    if len(candidates) > 1 and must_choose:
        choices = [[i] for i in candidates]
        raise column_error(
            table, "has several columns that could hold the tags", "label_column", choices
        )
    return candidates[0] if len(candidates) == 1 else None


def _entity_columns(lists: dict[int, list[str]]) -> list[int]:
    """Return the columns of entity tags, without nested layers, copies and syntactic chunks."""
    types = {}  # of each word, or "" outside an entity
    for i, values in lists.items():
        if scheme := detect_scheme(values):
            types[i] = [tag[2:] or tag.strip(OUTSIDE) for tag in scheme.respell_all(values)]
        elif is_mostly_outside(values):
            types[i] = ["" if value == OUTSIDE else value for value in values]

    def is_within(inner: int, outer: int) -> bool:
        if types[inner] == types[outer]:
            return inner > outer
        inside = [(a, b) for a, b in zip(types[inner], types[outer], strict=False) if a]
        is_smaller = len(inside) < sum(map(bool, types[outer]))
        shares_types = not inside or any(a in kinds[outer] for a, _ in inside)
        return is_smaller and shares_types and sum(bool(b) for _, b in inside) >= 0.9 * len(inside)

    kinds = {i: set(values) for i, values in types.items()}
    outer = [i for i in types if not any(is_within(i, other) for other in types if other != i)]
    return [i for i in outer if "NP" not in kinds[i]] or outer


def _word_class_columns(table: Table, lists: dict[int, list[str]], words: int) -> list[int]:
    """Return the columns that could hold tags such as parts of speech."""
    vocabulary = len(set(list_values(table, words)))
    varied = [i for i in lists if _varies_in_sentences(table, i)]
    few = [i for i in varied if len(set(lists[i])) <= vocabulary / 2] or varied
    # Flags, such as whether a space follows, and numbers count only if there is nothing else.
    named = [i for i in few if _has_letters(lists[i]) and "SpaceAfter=No" not in lists[i]]
    named = [i for i in named if any(parse_mark(v) is None for v in set(lists[i]) - {"Y", "N"})]
    return named or few
