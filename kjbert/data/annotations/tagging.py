"""Reads words with their tags, or texts with the character spans of their entities."""

import bisect
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from kjbert.data.annotations import offsets, spans, words
from kjbert.data.annotations.format import AnnotationFormat, BadPart, has_classes, named_column
from kjbert.data.annotations.offsets import Span
from kjbert.data.tables import limits, reshape
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, Columns, choose_columns
from kjbert.data.tables.columns.lookup import column_error, find_column, flag_value
from kjbert.data.tables.formats.sentences import LINES
from kjbert.data.tables.labels.parser import BadLabel, check_lookalikes, clean
from kjbert.data.tables.labels.tags import OUTSIDE, TagScheme, detect_scheme
from kjbert.data.tables.table import Cell, Row, Table
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.entities import entities_of
from kjbert.tasks.sentences import is_blank
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.wording import count, listing, shorten

log = logging.getLogger(__name__)

_ROWS_OF_A_KIND = 100  # from which the unit of the offsets is inferred


class TaggedForm(AnnotationFormat):
    """Sentences with a tag for each word, or with spans that are converted to such tags."""

    kind, line_is = Tagging, "word"
    task: Tagging | None

    def __init__(
        self, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool, *others: Any
    ) -> None:
        super().__init__(table, flags, task, labelled, *others)
        self._legacy, self._unit = flags.legacy, offsets.PLAIN
        self._usual_tags: dict[str, str] = {}
        self._scheme: TagScheme | None = None
        text, label = self.columns.texts[0], self.columns.label
        if label is None or flags.legacy:
            return
        if any(isinstance(cells[text], tuple) for cells in table.sample):
            self._scheme = self._find_scheme(words.list_values(table, label))
            return
        self.has_offsets = True
        if flags.offset_unit:
            self._unit = offsets.unit_named(flags.offset_unit)
            return
        try:
            self._unit = offsets.choose_unit(table.name, self._offset_evidence(labelled))
        except InputError:
            if labelled:
                raise
            log.warning("The offsets of %s are unclear, so its spans are not scored.", table.name)
            self.columns = dataclasses.replace(self.columns, label=None)
        if self._unit != offsets.PLAIN:
            log.info("The offsets of %s are counted in %s.", table.name, self._unit.description)

    @classmethod
    def fits(cls, table: Table, flags: ColumnFlags) -> bool:
        if LINES in table.columns:
            return True
        if (column := spans.find_span_column(table, flags.label_column)) is not None:
            is_new = names.name_key(table.columns[column]) not in spans.SPAN_NAMES[:4]
            is_tagging = bool(flags.label_column) or not has_classes(table, [column])
            return is_tagging and not (flags.legacy and is_new)
        splits = {}
        if not flags.legacy:
            if words.has_word_rows(table, flags, expected=False):
                return True
            if not flags.label_column and _has_span_parts(table):
                return True
            splits = words.find_joined_columns(table, flags, expected=False)
        if splits:
            return bool(flags.label_column) or not has_classes(table, splits)
        # Lists with the usual names count even if many rows are faulty, which are then named.
        tokens = words.choose_words(table, flags, has_tags=False)
        tags = None if tokens is None else words.choose_tags(table, flags, tokens, False)
        if (
            tokens is None
            or tags is None
            or (has_classes(table, [tags]) and not flags.label_column)
        ):
            return False
        pairs = ((cells[tokens], cells[tags]) for cells in table.sample)
        equal = sum(isinstance(b, tuple) and len(a or ()) == len(b) for a, b in pairs)
        is_named = flags.label_column or names.is_tag_name(names.name_key(table.columns[tags]))
        is_most = equal >= len(table.sample) / 2 or "text" not in table.columns
        return bool(is_named) and equal > 0 and is_most

    @classmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        trained = task and task.label_column
        if trained and not flags.label_column and trained in table.columns:
            flags = dataclasses.replace(flags, label_column=trained)
        column = spans.find_span_column(table, flags.label_column)
        may_have_parts = labelled and column is None and LINES not in table.columns
        if may_have_parts and (parts := spans.find_span_parts(table)):
            spans.gather_spans(table, parts)
            return Columns((0,), 1, None)
        columns = _word_columns(table, flags, task, labelled) if column is None else None
        columns = columns or _span_columns(table, flags, task, column, labelled)
        if labelled and columns.label is None:
            raise column_error(table, "has neither a list of tags nor one of spans", "label_column")
        return columns

    @classmethod
    def check_task(cls, name: str, task: Task, is_confirmed: bool) -> None:
        assert isinstance(task, Tagging)
        kinds = [kind for kind in task.kinds if any(map(str.isalnum, kind))]
        check_lookalikes(name, kinds, task, is_confirmed)

    @classmethod
    def preview(cls, passages: Sequence[Any], task: Task) -> Iterator[str]:
        assert isinstance(task, Tagging)
        for sentence in passages:
            if not task.has_entities:
                pairs = zip(sentence.words, sentence.tags, strict=True)
                yield from (f"{shorten(word)!r} ({shorten(tag)})" for word, tag in pairs)
            for entity in entities_of(sentence.tags) if task.has_entities else ():
                text = sentence.text[slice(*sentence.characters(entity))]
                yield f"{shorten(text)!r} ({shorten(entity.kind)})"

    def texts(self, row: Row) -> tuple[str, ...] | None:
        cell = None if row.problem else row.cells[self.columns.texts[0]]
        return (Words(cell),) if isinstance(cell, tuple) else super().texts(row)

    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> Sentence:
        text, split_by = texts[0], self.task.split_by if self.task else "punctuation"
        sentence = Sentence.of_text(text, split_by, keep_invisible=self._legacy)
        if not labelled or self.columns.label is None:
            return sentence
        cell = row.cells[self.columns.label]
        kept: Sequence[int] = range(len(sentence.spans))  # the words that are not blank
        if isinstance(text, Words):
            tags = self._tags_of_cell(cell, len(text.words))
            if len(kept) < len(tags):
                kept = [i for i, word in enumerate(text.words) if not is_blank(word)]
                tags = _kept_tags(tags, kept)
        else:
            tags = self._tags_of_spans(row, sentence, self._placed_spans(row, text, cell))
        for tag in dict.fromkeys(tags):
            if problem := self._problem_of(tag):
                lines = row.cells[-1] if self._table.columns[-1] == LINES else None
                raise BadPart(problem, int(lines[kept[tags.index(tag)]]) if lines else row.number)
        return dataclasses.replace(sentence, tags=tags)

    def _find_scheme(self, cells: Sequence[str]) -> TagScheme | None:
        scheme = detect_scheme(cells)
        if scheme and self.task:  # a model may have the file's own spelling among its labels
            knows_as_is = all(map(self.task.knows, set(cells)))
            if knows_as_is and not all(map(self.task.knows, scheme.respell_all([*set(cells)]))):
                return None
        return scheme

    def _offset_evidence(self, labelled: bool) -> list[offsets.Annotated]:
        """Return the first rows with spans, and the first whose texts tell the units apart."""
        table, (text_column, *_), label = self._table, self.columns.texts, self.columns.label or 0
        rows = table.first_rows
        if labelled:  # training holds all rows anyway, and the first emoji may come late
            table.rows = iter(rows := list(table.rows))
        pairs = [(row.cells[text_column], row.cells[label]) for row in rows if not row.problem]
        filled = [(text, cell) for text, cell in pairs if isinstance(text, str) and cell]
        kinds = (
            iter(filled),
            (pair for pair in filled if not pair[0].isascii()),
            (pair for pair in filled if not pair[0].isascii() and offsets.ASTRAL.search(pair[0])),
            (pair for pair in filled if "\n" in pair[0]),
        )
        evidence: list[offsets.Annotated] = []
        chosen = (pair for kind in kinds for pair in itertools.islice(kind, _ROWS_OF_A_KIND))
        for text, cell in dict.fromkeys(chosen):
            with contextlib.suppress(BadLabel):
                evidence.append((text, spans.parse_spans(cell, text)[:20]))
        return evidence

    def _problem_of(self, tag: str) -> str | None:
        if not tag:
            return "a word has no tag. Give it one, such as O"
        if len(tag) > limits.LABEL_CHARACTERS:
            return f"a tag has more than {limits.LABEL_CHARACTERS:,} characters. Shorten it"
        if self.task and not self.task.knows(tag):
            known = listing(self.task.labels, most=12)
            return f"training never saw the tag {shorten(tag)!r}, only {known}. Correct it"
        return None

    def _tags_of_cell(self, cell: Cell, length: int) -> tuple[str, ...]:
        if not isinstance(cell, tuple):
            raise BadLabel("the tags are not a list. Give a list with a tag for each token")
        if len(cell) != length:
            sizes = f"{count(length, 'token')} and {count(len(cell), 'tag')}"
            raise BadLabel(f"there are {sizes}. Give each token one")
        usual, scheme = self._usual_tags, self._scheme
        for tag in set(cell).difference(usual):
            usual[tag] = clean((scheme and scheme.respell(tag)) or tag)
        tags = tuple(map(usual.__getitem__, cell))
        return scheme.with_types(tags) if scheme else tags

    def _placed_spans(self, row: Row, text: str, cell: Cell) -> Iterator[Span]:
        """Yield the row's spans with Python's offsets, checked against their own texts."""
        for given in spans.parse_spans(cell, text):
            span = self._unit.convert(text, given)
            if span.quote is not None and not (self._legacy or offsets.fits(text, span)):
                start = offsets.locate(text, span.quote, given.start)
                if start is None:
                    held = shorten(text[max(span.start, 0) : span.end])
                    raise BadLabel(
                        f"the span {given.start} to {given.end} is given as "
                        f"{shorten(span.quote)!r}, but the text has {held!r} there. Correct the "
                        "offsets or the text"
                    )
                self.note("span", "had to be moved a little, to the text given for it", row)
                span = span._replace(start=start, end=start + len(span.quote))
            yield span._replace(quote=None)

    def _tags_of_spans(
        self, row: Row, sentence: Sentence, given: Iterator[Span]
    ) -> tuple[str, ...]:
        text, tags, before = sentence.text, [OUTSIDE] * len(sentence.spans), Span(0, 0, "")
        starts, ends = sentence.spans.T.tolist()
        for span in sorted(set(given)):
            start, end, label, _ = span
            first, stop = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            if not 0 <= start < end <= len(text) or first >= stop:
                raise BadLabel(
                    f"the span {start} to {end} holds none of the text's {len(text):,} characters "
                    "or reaches past them. Correct its offsets"
                )
            first += tags[first] != OUTSIDE  # the word belongs to the span before
            if start < before.end or first >= stop:
                both = (
                    f"{shorten(text[a:b])!r} ({name}, {a} to {b})"
                    for a, b, name, _ in (before, span)
                )
                how = "overlap" if start < before.end else "share a word"
                raise BadLabel(f"the spans {' and '.join(both)} {how}. Keep one")
            tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
            if starts[first] < start or ends[stop - 1] > end:
                self.note(
                    "span",
                    "began or ended inside a word. Such a span is widened to whole words",
                    row,
                )
            before = span
        return tuple(tags)


def _kept_tags(tags: Sequence[str], kept: Sequence[int]) -> tuple[str, ...]:
    """Drop the tags of blank words. If one began an entity, the next word begins it instead."""
    result = [tags[i] for i in kept]
    for n, (before, i) in enumerate(itertools.pairwise([-1, *kept])):
        if tags[i].startswith("I-") and f"B{tags[i][1:]}" in tags[before + 1 : i]:
            result[n] = f"B{tags[i][1:]}"
    return tuple(result)


def _has_span_parts(table: Table) -> bool:
    """Return whether lists of starts, ends and labels are spans. With one in a row, ask."""
    parts = spans.find_span_parts(table)
    if parts and not any(isinstance(cells[parts["start"]], tuple) for cells in table.sample):
        raise InputError(
            f"Each row of {table.name} marks a span of its text. To find such spans, set "
            "--problem_type=tagging; to classify the rows, set --problem_type=single_label."
        )
    return parts is not None and not has_classes(table, parts.values())


def _word_columns(
    table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
) -> Columns | None:
    """Reshape the table into lists of words and of tags, and choose those. None if it has none."""
    splits = {}
    if not flags.legacy and LINES not in table.columns:
        if words.has_word_rows(table, flags, expected=True):
            words.group_word_rows(table)
        else:
            words.split_columns(table, splits := words.find_joined_columns(table, flags, True))
    by_word = LINES in table.columns
    tokens = words.choose_words(table, flags, has_tags=by_word or bool(splits))
    if tokens is None:
        return None
    tags = words.choose_tags(table, flags, tokens, must_choose=labelled)
    if tags is not None and table.columns[tags] in table.classes:
        reshape.name_classes(table, tags, task.labels if task else ())
    if by_word:
        # The task stores these names. Another file may have the columns at other positions.
        roles = (
            {tokens: "tokens"}
            if flags.label_column in table.columns
            else {tokens: "tokens", tags: "tags"}
        )
        table.columns = tuple(
            roles.get(i, c) if c.isdecimal() else c for i, c in enumerate(table.columns)
        )
    id_ = named_column(table, flags.id_column, "id_column", [] if by_word else ["id"])
    return Columns((tokens,), tags, id_)


def _span_columns(
    table: Table, flags: ColumnFlags, task: Task | None, column: int | None, labelled: bool
) -> Columns:
    """Choose the text that the spans in `column` are about."""
    texts = [] if column is None else spans.text_columns_of(table, column)
    if column is None:  # no row of the sample has an entity
        usual = spans.SPAN_NAMES if labelled else ()
        column = named_column(table, flags.label_column, "label_column", usual)
        trained = (name for name in (task.text_columns if task else ()) if not name.isdecimal())
        texts = [i for name in trained if (i := find_column(table, name)) is not None]
    flags = dataclasses.replace(flags, label_column=None)
    if len(texts) == 1 and not flags.text_columns and "text" not in table.columns:
        flags = dataclasses.replace(flags, text_columns=(flag_value(table, texts),))
    chosen = choose_columns(table, flags, Tagging(num_texts=1), needs_label=False)
    is_judged = column is not None and "answer" in table.columns
    verdict = table.columns.index("answer") if is_judged else None
    return Columns(chosen.texts, column, chosen.id, verdict=verdict)


FORM = TaggedForm
