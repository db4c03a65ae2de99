"""Reads SQuAD's JSON, or flat rows of a question, its context and its answers."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kjbert.data.annotations.format import AnnotationFormat, has_classes, named_column
from kjbert.data.annotations.offsets import locate
from kjbert.data.tables.columns import names
from kjbert.data.tables.columns.choice import ColumnFlags, Columns
from kjbert.data.tables.columns.lookup import column_error, find_column, require_column
from kjbert.data.tables.columns.profiles import ColumnProfile, profile_columns
from kjbert.data.tables.formats.records import scalar_text
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.table import Cell, Row, Table, cell_text
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.question_answering import Question, QuestionAnswering
from kjbert.wording import shorten

_QUESTION, _CONTEXT = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
_ANSWERS = ("answers", "answer", "answers.text", "answer.text", "answer_text")
_STARTS = ("answers.answer_start", "answer.answer_start", "answer_start", "answer_starts")
_START_KEYS = ("answer_start", "start", "start_char", "start_offset", "offset")  # in an object
_SAMPLE = 50  # rows in which the columns are compared with each other
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)  # as pandas writes it
_UNREADABLE = 'has answers that cannot be read. Write [{"text": "Paris", "answer_start": 12}]'

Answer = tuple[str, int | None]  # with its offset, where that is given


class QuestionForm(AnnotationFormat):
    """Questions whose answers are spans of their contexts."""

    kind = QuestionAnswering

    def __init__(self, table: Table, flags: ColumnFlags, *others: Any) -> None:
        super().__init__(table, flags, *others)
        self._legacy = flags.legacy
        self._starts = next(iter(self.columns.marks), None)
        # In JSON, an object of lists is in columns of its own.
        self._texts = named_column(table, None, "", ["answers.text", "answer.text"])
        self._impossible = named_column(table, None, "", ["is_impossible"])

    @classmethod
    def fits(cls, table: Table, flags: ColumnFlags) -> bool:
        if _is_squad(table):
            return True
        if len(table.columns) < 3 or (flags.text_columns and len(flags.text_columns) != 2):
            return False
        question, context, column, starts = _find_columns(table, flags, None)
        if question is None or context is None or column is None:
            return False
        rows = _sampled_answers(table.sample, context, column)
        is_usual = table.columns[column].casefold() in _ANSWERS
        if starts is not None or any(s is not None for _, answers in rows for _, s in answers):
            return bool(flags.label_column) or not has_classes(table, [column])
        if has_classes(table, [column]) or (flags.label_column and not is_usual):
            return False
        pairs = [(text, answers[0][0]) for text, answers in rows if answers]
        quoted = [answer for text, answer in pairs if answer.strip() in text]
        is_varied = len(set(quoted)) > max(len(pairs) / 2, 3)
        if flags.legacy or (is_usual and is_varied):
            return is_varied
        if len(quoted) < 0.6 * len(pairs) or not _asks(ColumnProfile(table, question)):
            return False
        # Classes such as yes and no may be in every context. An answer is in its own above all.
        others = [
            a in text for (_, a), (text, b) in itertools.permutations(pairs[:_SAMPLE], 2) if a != b
        ]
        is_specific = sum(others) < len(others) / 2
        if not (is_specific or len(set(quoted)) > 3):
            return False
        used = (question, context, column)
        has_rival = any(_could_be_classes(p) for p in profile_columns(table, used))
        if (
            (is_specific or is_varied)
            and (is_usual or not has_rival)
            and names.name_key(table.columns[column]) not in names.LABEL
        ):
            return True
        raise InputError(
            f"In {table.name}, {table.columns[column]!r} quotes {table.columns[context]!r}, as "
            "answers to questions do. To find such answers, set --problem_type=question_answering; "
            "to classify the rows, set --problem_type=single_label."
        )

    @classmethod
    def preview(cls, passages: Sequence[Any], task: Task) -> Iterator[str]:
        for question in passages:
            answer = "no answer"
            if question.answers:
                answer = f"{shorten(question.answers[0])!r} at {question.answer_start}"
            yield f"{shorten(question.text)!r}: {answer}"

    @classmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        if _is_squad(table):
            _spread(table)
        for name in flags.text_columns:
            require_column(table, name, "text_columns")
        named_column(table, flags.label_column, "label_column", ())
        question, context, answers, starts = _find_columns(table, flags, task, labelled)
        if question is None or context in (None, question) or len(flags.text_columns) not in (0, 2):
            raise column_error(table, "must give a question and then its context", "text_columns")
        if labelled and answers is None:
            raise column_error(table, "has no column of answers", "label_column")
        assert context is not None
        id_ = named_column(table, flags.id_column, "id_column", ["id", "qid", "question_id"])
        return Columns((question, context), answers, id_, marks=() if starts is None else (starts,))

    def passage(self, row: Row, texts: tuple[str, ...], labelled: bool) -> Question:
        used = self.columns.id, self.columns.label, self._texts, self._starts, self._impossible
        id_, cell, inner, starts, impossible = (None if i is None else row.cells[i] for i in used)
        cell = inner if cell is None else cell
        (question, context), id_ = texts, cell_text(id_)
        if not labelled:
            return Question(question, context, id_)
        try:
            if cell_text(impossible).lower() in ("true", "1"):
                return Question(question, context, id_, ())
            if cell is None:
                raise BadLabel("lacks its answers. Give them, or an empty list if it has none")
            given = _answers(cell, starts)
            moved = given if self._legacy else [_moved(context, *answer) for answer in given]
            answers = _placed(context, moved, str.find if self._legacy else _find_whole_words)
        except BadLabel as problem:
            named = f"{shorten(id_)} {shorten(question)!r}".lstrip()
            raise BadLabel(f"the question {named} {problem}") from None
        for (_, before), (_, after) in zip(given, moved, strict=True):
            if before != after:
                self.note("answer", "had to be moved from a slightly wrong answer_start", row)
        start = answers[0][1] if answers else 0
        return Question(question, context, id_, tuple(text for text, _ in answers), start)


def _find_columns(
    table: Table, flags: ColumnFlags, task: Task | None, labelled: bool = True
) -> tuple[int | None, int | None, int | None, int | None]:
    """Return the columns of the question, the context, the answers and their offsets.

    Flags come first, then names. The rest is found by content: answers quote their contexts.
    """

    def named(*usual: str | None) -> int | None:
        return named_column(table, None, "", filter(None, usual))

    trained, trained_label = (task.text_columns, task.label_column) if task else ((), None)
    question, context = named(*trained[:1], *_QUESTION), named(*trained[1:], *_CONTEXT)
    if len(flags.text_columns) == 2:
        question, context = (find_column(table, name) for name in flags.text_columns)
    elif not table.has_header and len(trained) == 2:
        question, context = (find_column(table, name) for name in trained)
    answers, starts = named(trained_label, *_ANSWERS), named(*_STARTS)
    if flags.label_column:
        is_usual = find_column(table, flags.label_column) == answers
        answers, starts = find_column(table, flags.label_column), starts if is_usual else None
    if flags.legacy:
        return question, context, answers, starts

    sample = table.sample[:_SAMPLE]
    sizes = [
        sum(len(c) for c in column if isinstance(c, str)) for column in zip(*sample, strict=True)
    ]
    free = sorted(
        set(range(len(sizes))) - {question, context, answers, starts}, key=lambda i: -sizes[i]
    )
    if context is None or (answers is None and labelled):
        pairs = itertools.product(
            free[:2] if context is None else [context], free if answers is None else [answers]
        )
        shares = {
            (c, a): _quoted_share(sample, c, a)
            for c, a in pairs
            if sizes and (sizes[a] < sizes[c] / 2 or a == answers)
        }
        quoting = [pair for pair, share in shares.items() if share > 0.7]
        # A title may be quoted too, but it is the same for each question about a context.
        context, answers = max(
            quoting,
            key=lambda pair: len({cells[pair[1]] for cells in sample}),
            default=(context, answers),
        )
    if context is None or (answers is None and labelled and task is None):
        return question, context, answers, starts
    others = profile_columns(table, (question, context, answers, starts))
    if question is None:
        wordy = [p for p in others if p.is_prose or (p.is_wordy and _asks(p))]
        likely = [p for p in wordy if _asks(p)] or wordy
        question = likely[0].index if len(likely) == 1 else None
    if starts is None and answers is not None:
        hits = {p.index: _offset_hits(sample, context, answers, p.index) for p in others}
        starts = max(
            (i for i in hits if hits[i] > len(sample) / 2), key=hits.__getitem__, default=None
        )
    return question, context, answers, starts


def _asks(profile: ColumnProfile) -> bool:
    """Return whether a column's name or its question marks show that it holds questions."""
    marked = sum(value.endswith(("?", "？", "؟")) for value in profile.values)
    return marked > len(profile.values) / 3 or bool(re.search("question|query", profile.key))


def _could_be_classes(profile: ColumnProfile) -> bool:
    return 1 < profile.distinct <= len(profile.values) / 4 and not (
        profile.is_id or profile.is_prose
    )


def _sampled_answers(
    sample: Sequence[Sequence[Cell]], context: int, column: int
) -> list[tuple[str, list[Answer]]]:
    rows = []
    for cells in sample:
        with contextlib.suppress(BadLabel):
            rows.append((cell_text(cells[context]), _answers(cells[column], None)))
    return rows


def _quoted_share(sample: Sequence[Sequence[Cell]], context: int, column: int) -> float:
    """Return the share of the answers in `column` that occur in their contexts."""
    rows = _sampled_answers(sample, context, column)
    quoted = [answers[0][0] in text for text, answers in rows if answers]
    return sum(quoted) / len(quoted) if len(quoted) > len(sample) / 4 else 0.0


def _offset_hits(
    sample: Sequence[Sequence[Cell]], context: int, answers: int, column: int
) -> float:
    """Count the rows in which `column` is the answer's offset. A near miss counts for less."""
    hits = 0.0
    for cells in sample:
        text = cell_text(cells[context])
        with contextlib.suppress(BadLabel):
            for answer, start in _answers(cells[answers], cells[column])[:1] or [("", 0)]:
                if (
                    start is not None
                    and (at := text.find(answer, max(start - 2, 0), start + len(answer) + 2)) >= 0
                ):
                    hits += 1 - abs(at - start) / 10
    return hits


def _start_of(answer: dict[str, Any]) -> Any:
    return next((answer[key] for key in _START_KEYS if key in answer), None)


def _moved(context: str, text: str, start: int | None) -> Answer:
    """Correct an offset that nearly points at its answer."""
    if start is None:
        return text.strip(), None
    if start >= 0 and context.startswith(text, start):
        return text, start
    at = locate(context, text.strip(), start)
    return (text, start) if at is None else (text.strip(), at)


def _is_squad(table: Table) -> bool:
    return "paragraphs.qas" in table.columns or {"qas", "context"} <= {*table.columns}


def _spread(table: Table) -> None:
    """Reshape a table with a row for each article or paragraph into one for each question."""
    columns = table.columns

    def questions(row: Row) -> Iterator[Row]:
        cells: dict[str, Any] = dict(zip(columns, row.cells, strict=True))
        if "paragraphs" in cells:
            paragraphs = [(p["context"], p["qas"]) for p in map(json.loads, cells["paragraphs"])]
        else:
            paragraphs = [(cells["context"], map(json.loads, cells["qas"]))]
        for context, items in paragraphs:
            for each in items:
                is_impossible = str(each.get("is_impossible")).lower() == "true"
                answers = [] if is_impossible else each.get("answers")
                fields = map(scalar_text, (each.get("id"), each["question"], context))
                yield Row(row.number, [*fields, None if answers is None else json.dumps(answers)])

    def checked(row: Row) -> list[Row]:
        try:
            return [row] if row.problem else list(questions(row))
        except (KeyError, TypeError, ValueError, AttributeError):
            problem = (
                'a paragraph lacks "context", "qas" or a "question" in it. Add what is missing'
            )
            return [Row(row.number, (), problem)]

    table.columns = ("id", "question", "context", "answers")
    table.rows = itertools.chain.from_iterable(map(checked, table.rows))
    table.take_sample()


def _answers(cell: Cell, starts: Cell) -> list[Answer]:
    """Parse a text, a list of texts or of objects, or an object of lists."""
    value, offsets = _value(cell), _value(starts)
    if isinstance(value, dict):
        value, offsets = value.get("text", ()), _start_of(value)
    texts, offsets = (v if isinstance(v, list) else [v] for v in (value, offsets))
    try:
        found = []
        for text, start in itertools.zip_longest(texts, offsets[: len(texts)]):
            if isinstance(text, dict):
                text, start = text["text"], _start_of(text)
            if not isinstance(text, str | int | float | None):
                raise TypeError(text)
            start = None if start in (None, "") else int(float(start))
            found.append((scalar_text(text), None if start == -1 else start))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadLabel(_UNREADABLE) from None
    return [answer for answer in found if answer[0].strip()]


def _value(cell: Cell) -> Any:
    """Parse a list or an object that a cell spells as in JSON or Python."""
    if isinstance(cell, tuple):
        return [_value(item) if item.startswith('{"') else item for item in cell]
    if cell and re.fullmatch(r"""\s*(\[\s*(\]|['"{]|[\d, ]+\]).*|\{\s*['"].*)""", cell, re.DOTALL):
        for parse in (json.loads, lambda text: ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text))):
            try:
                return parse(cell.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return cell


def _find_whole_words(context: str, answer: str) -> int:
    """Return the answer's first offset that cuts no word, else its first at all, else -1."""
    whole = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", context)
    return whole.start() if whole else context.find(answer)


def _placed(
    context: str, answers: list[Answer], find: Callable[[str, str], int]
) -> list[tuple[str, int]]:
    """Give each answer its offset. Those that the context lacks come last, and are only scored."""
    placed = []
    for text, start in answers:
        if start is not None and (start < 0 or not context.startswith(text, start)):
            places = [found.start() for found in re.finditer(re.escape(text), context)]
            nearest = min(places, key=lambda place: abs(place - start), default=None)
            remedy = "Copy it from the context" if nearest is None else f"Write {nearest}"
            there = shorten(context[max(start, 0) : start + len(text)])
            raise BadLabel(
                f"has the answer {shorten(text)!r} at {start}, where its context has {there!r}. "
                + remedy
            )
        placed.append((text, find(context, text) if start is None else start))
    placed.sort(key=lambda answer: answer[1] < 0)
    if placed and placed[0][1] < 0:
        raise BadLabel(
            f"has the answer {shorten(placed[0][0])!r}, which is not in its context. "
            "Copy it from there"
        )
    return placed


FORM = QuestionForm
