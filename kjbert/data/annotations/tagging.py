"""Reads lists of words and tags, or texts with the character spans of their entities."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.data.annotations.format import AnnotationFormat, BadPart, has_classes, named_column
from kjbert.data.tables import limits, reshape
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, Columns, choose_columns
from kjbert.data.tables.columns.lookup import column_error
from kjbert.data.tables.formats import conll
from kjbert.data.tables.labels.parser import BadLabel, clean
from kjbert.data.tables.table import Cell, Row, Table
from kjbert.tasks import Task
from kjbert.tasks.entities import OUTSIDE
from kjbert.tasks.tagging import Sentence, Tagging, Words
from kjbert.wording import count, listing, shorten

log = logging.getLogger(__name__)

_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "ner", "labels", "label", "upos", "pos_tags")
_SPANS = ("spans", "entities", "label", "labels")  # Prodigy's, and then doccano's
_SPAN_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "type", "entity"))

Span = tuple[int, int, str]


class TaggedForm(AnnotationFormat):
    """Sentences with a tag for each word, or with spans that are converted to such tags."""

    kind, line_is = Tagging, "word"
    task: Tagging | None
    _widened = _first_widened = 0

    @classmethod
    def fits(cls, table: Table, flags: ColumnFlags) -> bool:
        if table.columns[-1:] == (conll.LINES,):
            return True
        if (spans := _span_column(table, flags)) is not None:
            return bool(flags.label_column) or not has_classes(table, [spans])
        words, tags = _word_columns(table, flags)
        if words is None or tags is None or (has_classes(table, [tags]) and not flags.label_column):
            return False
        pairs = ((cells[words], cells[tags]) for cells in table.sample)
        equal = sum(isinstance(b, tuple) and len(a or ()) == len(b) for a, b in pairs)
        return equal > 0 and (equal >= len(table.sample) / 2 or "text" not in table.columns)

    @classmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        own = task and task.label_column
        if own and not flags.label_column and own in table.columns:
            flags = dataclasses.replace(flags, label_column=own)
        spans = _span_column(table, flags)
        words, tags = _word_columns(table, flags) if spans is None else (None, None)
        if words is not None:
            if tags is not None and table.columns[tags] in table.classes:
                reshape.name_classes(table, tags, task.labels if task else ())
            found = Columns(
                (words,), tags, named_column(table, flags.id_column, "id_column", ["id"])
            )
        else:
            if spans is None:  # no row of the sample has an entity
                spans = named_column(table, flags.label_column, "label_column", _SPANS * labelled)
            bare = dataclasses.replace(flags, label_column=None)
            found = choose_columns(table, bare, Tagging(num_texts=1), needs_label=False)
            is_judged = spans is not None and "answer" in table.columns
            verdict = table.columns.index("answer") if is_judged else None
            found = Columns(found.texts, spans, found.id, verdict=verdict)
        if labelled and found.label is None:
            raise column_error(table, "has neither a list of tags nor one of spans", "label_column")
        return found

    def texts(self, row: Row) -> tuple[str, ...] | None:
        words = None if row.problem else row.cells[self.columns.texts[0]]
        return (Words(words),) if isinstance(words, tuple) else super().texts(row)

    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> Sentence:
        sentence = Sentence.of_text(texts[0], self.task.split_by if self.task else "punctuation")
        if not labelled or self.columns.label is None:
            return sentence
        cell = row.cells[self.columns.label]
        if isinstance(texts[0], Words):
            tags = _tags(cell, len(sentence.spans))
        else:
            tags = self._tags_of_spans(row, sentence, _spans(cell))
        for tag in dict.fromkeys(tags):
            if problem := self._problem_of(tag):
                lines = row.cells[-1] if self._table.columns[-1] == conll.LINES else None
                raise BadPart(problem, int(lines[tags.index(tag)]) if lines else row.number)
        return dataclasses.replace(sentence, tags=tags)

    def report(self) -> None:
        super().report()
        if self._widened:
            log.warning(
                "%s: %s inside a word, the first at %s. Such a span is widened to whole words.",
                *(self._table.name, f"{count(self._widened, 'span')} began or ended"),
                self._table.place(self._first_widened),
            )

    def _problem_of(self, tag: str) -> str | None:
        if not tag:
            return "a word has no tag. Give it one, such as O"
        if len(tag) > limits.LABEL_CHARACTERS:
            return f"a tag has more than {limits.LABEL_CHARACTERS:,} characters. Shorten it"
        if self.task and not self.task.knows(tag):
            known = listing(self.task.labels, most=12)
            return f"training never saw the tag {shorten(tag)!r}, only {known}. Correct it"
        return None

    def _tags_of_spans(self, row: Row, sentence: Sentence, spans: list[Span]) -> tuple[str, ...]:
        text, tags, before = sentence.text, [OUTSIDE] * len(sentence.spans), (0, 0, "")
        for span in sorted(set(spans)):
            start, end, label = span
            if not 0 <= start < end <= len(text) or text[start:end].isspace():
                raise BadLabel(
                    f"the span {start} to {end} holds none of the text's {len(text):,} characters "
                    "or reaches past them. Correct its offsets"
                )
            first = int(np.searchsorted(sentence.spans[:, 1], start, "right"))
            stop = int(np.searchsorted(sentence.spans[:, 0], end))
            first += tags[first] != OUTSIDE  # the word is the span's before
            if start < before[1] or first >= stop:
                both = (
                    f"{shorten(text[a:b])!r} ({name}, {a} to {b})" for a, b, name in (before, span)
                )
                how = "overlap" if start < before[1] else "share a word"
                raise BadLabel(f"the spans {' and '.join(both)} {how}. Keep one")
            tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
            if sentence.spans[first, 0] < start or sentence.spans[stop - 1, 1] > end:
                self._widened += 1
                self._first_widened = self._first_widened or row.number
            before = span
        return tuple(tags)


def _word_columns(table: Table, flags: ColumnFlags) -> tuple[int | None, int | None]:
    words = named_column(table, next(iter(flags.text_columns), None), "text_columns", _WORDS)
    if (
        words is None
        or not _is_list(table, words)
        or f"{table.columns[words]}.text" in table.columns
    ):
        return None, None
    usual = (name for name in _TAGS if _is_list(table, named_column(table, None, "", [name])))
    return words, named_column(table, flags.label_column, "label_column", usual)


def _is_list(table: Table, column: int | None) -> bool:
    return column is not None and any(isinstance(cells[column], tuple) for cells in table.sample)


def _span_column(table: Table, flags: ColumnFlags) -> int | None:
    """Return the first column in which a row has spans."""
    keys = [names.name_key(name) for name in table.columns]
    for key in map(names.name_key, [flags.label_column] if flags.label_column else _SPANS):
        for cells in table.sample if key in keys else ():
            try:
                if _spans(cells[keys.index(key)]):
                    return keys.index(key)
            except BadLabel:
                continue
    return None


def _tags(cell: Cell, words: int) -> tuple[str, ...]:
    if not isinstance(cell, tuple):
        raise BadLabel("the tags are not a list. Give a list with a tag for each token")
    if len(cell) != words:
        raise BadLabel(
            f"there are {count(words, 'token')} and {count(len(cell), 'tag')}. Give each token one"
        )
    spelt = {tag: clean(tag) for tag in set(cell)}
    return tuple(map(spelt.__getitem__, cell))


def _spans(cell: Cell) -> list[Span]:
    """Parse a list cell whose items are JSON, or a CSV cell that is a JSON list."""
    try:
        items = map(json.loads, cell) if isinstance(cell, tuple) else json.loads(cell or "[]")
        return [_span(item) for item in items]
    except (ValueError, TypeError, StopIteration, RecursionError):
        raise BadLabel(
            'the spans cannot be read. Write each as [0, 5, "NAME"] or as '
            '{"start": 0, "end": 5, "label": "NAME"}'
        ) from None


def _span(item: Sequence[Any] | dict[str, Any]) -> Span:
    if isinstance(item, dict):
        item = [next(item[key] for key in keys if key in item) for keys in _SPAN_KEYS]
    if not isinstance(item, list) or not isinstance(item[2:3] and item[2], str):
        raise ValueError(item)
    start, end, label = item
    if not clean(label):
        raise ValueError(item)
    return int(str(start)), int(str(end)), clean(label)


FORM = TaggedForm
