"""Reads SQuAD's JSON, or flat rows of a question, its context and its answers."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kjbert.data.annotations.format import AnnotationFormat, has_classes, named_column
from kjbert.data.tables.columns.choice import ColumnFlags, Columns
from kjbert.data.tables.columns.lookup import column_error, require_column
from kjbert.data.tables.formats.records import scalar_text
from kjbert.data.tables.labels.parser import BadLabel
from kjbert.data.tables.table import Cell, Row, Table, cell_text
from kjbert.tasks import Task
from kjbert.tasks.question_answering import Question, QuestionAnswering
from kjbert.wording import shorten

_QUESTION, _CONTEXT = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
_ANSWERS = ("answers", "answer", "answers.text", "answer.text", "answer_text")
_STARTS = ("answers.answer_start", "answer.answer_start", "answer_start", "answer_starts")
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", re.DOTALL)  # as pandas writes it
_UNREADABLE = 'has answers that cannot be read. Write [{"text": "Paris", "answer_start": 12}]'

Answer = tuple[str, int | None]  # with its offset, where that is given


class QuestionForm(AnnotationFormat):
    """Questions whose answers are spans of their contexts."""

    kind = QuestionAnswering

    def __init__(self, table: Table, flags: ColumnFlags, *others: Any) -> None:
        super().__init__(table, flags, *others)
        self._find = str.find if flags.legacy else _find_whole_words
        self._starts = named_column(table, None, "", _STARTS)
        # In JSON, an object of lists is in columns of its own.
        self._texts = named_column(table, None, "", ["answers.text", "answer.text"])
        self._impossible = named_column(table, None, "", ["is_impossible"])

    @classmethod
    def fits(cls, table: Table, flags: ColumnFlags) -> bool:
        """Without offsets, answers such as yes and no are classes, even if contexts have them."""
        if _is_squad(table):
            return True
        question, context, column = (
            named_column(table, None, "", usual) for usual in (_QUESTION, _CONTEXT, _ANSWERS)
        )
        if question is None or context is None or column is None:
            return False
        if named_column(table, None, "", [flags.label_column or table.columns[column]]) != column:
            return False
        found = []
        for row in table.sample:
            with contextlib.suppress(BadLabel):
                found.append((row[context], _answers(row[column], None)))
        starts = named_column(table, None, "", _STARTS)
        if starts is not None or any(s is not None for _, own in found for _, s in own):
            return bool(flags.label_column) or not has_classes(table, [column])
        texts = [(cell_text(cell), own[0][0]) for cell, own in found if own]
        quoted = {text for cell, text in texts if text in cell}
        return len(quoted) > max(len(texts) / 2, 3) and not has_classes(table, [column])

    @classmethod
    def choose_columns(
        cls, table: Table, flags: ColumnFlags, task: Task | None, labelled: bool
    ) -> Columns:
        if _is_squad(table):
            _spread(table)
        own = task.text_columns if task else ()
        question = named_column(table, None, "", [*own[:1], *_QUESTION])
        context = named_column(table, None, "", [*own[1:], *_CONTEXT])
        given = [require_column(table, name, "text_columns") for name in flags.text_columns]
        texts = given or [index for index in (question, context) if index is not None]
        if len(set(texts)) != 2:
            raise column_error(table, "must give a question and then its context", "text_columns")
        usual = [task.label_column, *_ANSWERS] if task and task.label_column else _ANSWERS
        answers = named_column(table, flags.label_column, "label_column", usual)
        if labelled and answers is None:
            raise column_error(table, "has no column of answers", "label_column")
        id_ = named_column(table, flags.id_column, "id_column", ["id", "qid", "question_id"])
        starts = named_column(table, None, "", _STARTS)
        return Columns(tuple(texts), answers, id_, marks=() if starts is None else (starts,))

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
            answers = _placed(context, _answers(cell, starts), self._find)
        except BadLabel as problem:
            named = f"{shorten(id_)} {shorten(question)!r}".lstrip()
            raise BadLabel(f"the question {named} {problem}") from None
        start = answers[0][1] if answers else 0
        return Question(question, context, id_, tuple(text for text, _ in answers), start)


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
        value, offsets = value.get("text", ()), value.get("answer_start")
    texts, offsets = (v if isinstance(v, list) else [v] for v in (value, offsets))
    try:
        found = []
        for text, start in itertools.zip_longest(texts, offsets[: len(texts)]):
            if isinstance(text, dict):
                text, start = text["text"], text.get("answer_start")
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
