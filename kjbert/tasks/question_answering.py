"""Extractive question answering: where in its context a question's answer starts and ends.

Every token gets a start logit and an end logit. In a window that lacks the whole answer, the target
of both is the first token.
"""

import json
import logging
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kjbert.errors import InputError
from kjbert.flag import flags_of
from kjbert.task_flags import QuestionAnsweringFlags
from kjbert.tasks.review import MISTAKES_SHOWN, HighlightedText, Review, top_indices
from kjbert.tasks.task import CONFIDENCE, Array, finite, log_softmax, rounded
from kjbert.tasks.tokens import (
    COUNTED,
    Passage,
    TaskTokenizer,
    TokenTask,
    WindowedExample,
    best_windows,
    window_starts,
)
from kjbert.wording import count, elide

log = logging.getLogger(__name__)

_START, _END, _FIRST = 1, 2, 4  # bits of a target. Padding has all of them, so its loss is 0.
_EXACT, _F1, _LISTED = range(COUNTED + 1, COUNTED + 4)  # columns. The candidates follow these.
_AROUND = 120  # characters that a report shows before and after an answer
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


class AnswerSpan(NamedTuple):
    """A candidate answer, as a range of the context's characters. An `end` of 0 is no answer."""

    start: int
    end: int
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True, eq=False)
class Question(Passage):
    """One question with its context, and with its true answers if they are known."""

    text: str
    context: str
    id: str = ""
    answers: tuple[str, ...] | None = None  # empty if the context has no answer
    answer_start: int = 0  # of the first answer, which is the one that training uses
    # What `to_windows` adds:
    spans: Any = None  # [tokens, 2]: the range of characters of each token of the context
    lead: int = 0  # how many tokens of a window come before the context
    room: int = 0  # how many tokens of the context fit in a window
    targets: Any = None  # of all windows, end to end
    truncated: bool = False  # whether the question was cut. The context never is

    @property
    def truth(self) -> Any:
        return self.answers


@dataclass(frozen=True)
class QuestionAnswering(QuestionAnsweringFlags, TokenTask):
    """Reads a context in overlapping windows, with the flags of Google's run_squad.py."""

    problem_type, prediction_key, baseline = "question_answering", "answer", "no answer"
    transformers_class, transformers_head = "ForQuestionAnswering", "qa_outputs"
    description, metric_names = "answers in a context", ("loss", "f1", "exact_match")
    num_outputs, output_names, usual_length = 2, ("start_logits", "end_logits"), 384
    batch_metric = "exact_match"
    prediction_fields = ("answer", "start", "end", "confidence")
    answer_files = ("predictions.json", "nbest_predictions.json", "null_odds.json")
    predictions_file = answer_files[0]
    flag_names = tuple(flag.name for flag in flags_of(QuestionAnsweringFlags()))

    @classmethod
    def of_head(cls, labels: tuple[str, ...], **fields: Any) -> Self:
        return replace(cls(**fields), num_texts=2, text_columns=("question", "context"))

    def with_flags(self, name: str, passages: Sequence[Question], flags: Mapping[str, Any]) -> Self:
        task = replace(self, **flags)
        unanswered = next((question for question in passages if not question.answers), None)
        if unanswered and not task.version_2_with_negative:
            example = elide(unanswered.text, 80)
            problem = f"{name} has questions without an answer, such as {example!r}"
            if "version_2_with_negative" in flags:
                raise InputError(f"{problem}. Set --version_2_with_negative, or remove them.")
            log.info("%s, so the model may give none: --version_2_with_negative is set.", problem)
            task = replace(task, version_2_with_negative=True)
        if flags.get("null_score_diff_threshold") and not task.version_2_with_negative:
            raise InputError(
                "--null_score_diff_threshold has no effect while every question gets an answer. "
                "Set --version_2_with_negative, or leave it out."
            )
        return task

    def describe_labels(self, labels: np.ndarray) -> str:
        contexts = count(len({question.context for question in labels}), "context")
        unanswered = sum(not question.answers for question in labels)
        return f"{count(len(labels), 'question')} on {contexts}; {unanswered:,} without an answer."

    def to_windows(
        self, tokenizer: TaskTokenizer, texts: tuple[str, ...], passage: Question | None
    ) -> WindowedExample:
        question = passage or Question(texts[0], texts[1])
        question_ids = tokenizer.of_text(question.text)
        limit = min(self.max_query_length, self.max_seq_length // 2)
        lead = np.concatenate([tokenizer.start, question_ids[:limit], tokenizer.between])
        (ids, spans), room = tokenizer.with_spans(question.context), self._room(lead, tokenizer.end)
        begin = question.answer_start
        end = begin + len(question.answers[0]) if question.answers else 0
        answer, windows = np.flatnonzero((spans[:, 1] > begin) & (spans[:, 0] < end)), []
        for start in window_starts(len(ids), room, self.doc_stride):
            inputs = np.concatenate([lead, ids[start : start + room], tokenizer.end])
            has_answer = len(answer) and start <= answer[0] and answer[-1] < start + room
            ends = answer[[0, -1]] - start + len(lead) if has_answer else (0, 0)
            targets = np.zeros(len(inputs), np.int8)
            np.add.at(targets, [0, *ends], [_FIRST, _START, _END])
            windows.append((inputs, targets))
        all_targets = np.concatenate([targets for _, targets in windows])
        located = replace(question, spans=spans, lead=len(lead), room=room, targets=all_targets)
        located = replace(located, truncated=len(question_ids) > limit)
        return WindowedExample(windows, located, len(lead))

    def counted(self, targets: np.ndarray) -> np.ndarray:
        return targets & _FIRST > 0

    def losses(self, labels: Array, logits: Array) -> Array:
        """Put half of a window's start loss at its true start, and likewise for its end."""
        log_probabilities = _window_log_softmax(self.counted(labels), logits)
        return -(log_probabilities * answer_ends(labels)).sum(-1) / 2

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Mark a window's first position if both its start and its end are predicted rightly."""
        is_first = self.counted(labels)
        right = answer_ends(labels) & (logits >= _reduce_windows(np.maximum, is_first, logits))
        return is_first & _reduce_windows(np.logical_or, is_first, right).all(-1)

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        targets = np.concatenate([question.targets for question in labels])
        lengths = np.diff(np.flatnonzero(self.counted(targets)), append=len(targets))
        right = sum(not question.answers for question in labels) / len(labels)
        loss = float(np.log(lengths).mean())
        return {"examples": len(labels), "loss": loss, "f1": right, "exact_match": right}

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        right = outcomes[:, _EXACT] > 0
        wrong = np.flatnonzero(~right)
        worst = wrong[top_indices(outcomes[wrong, CONFIDENCE])]
        questions, rows = labels[worst[:MISTAKES_SHOWN]], outcomes[worst[:MISTAKES_SHOWN]]
        true = ((q.answer_start, q.answer_start + len("".join(q.answers[:1]))) for q in questions)
        predicted = (self._best_candidate(_stored_candidates(row))[0][:2] for row in rows)
        columns: dict[str, list[Any]] = {
            "Question": [elide(question.text, 2 * _AROUND) for question in questions],
            "True": list(map(_highlighted, questions, true)),
            "Predicted": list(map(_highlighted, questions, predicted)),
            "Confidence": rows[:, CONFIDENCE].tolist(),
        }
        return Review(worst, columns, right=right)

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        for question, row in zip(labels, outcomes, strict=True):
            predicted = self._prediction(question, _stored_candidates(row))["answer"]
            yield " | ".join(dict.fromkeys(question.answers)), predicted

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        candidates = map(self._candidates, labels, map(finite, logits))
        return list(map(self._prediction, labels, candidates))

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        return self._files(labels, map(self._candidates, labels, map(finite, logits)))

    def validation_files(self, outcomes: np.ndarray, labels: np.ndarray) -> dict[str, str]:
        return self._files(labels, map(_stored_candidates, outcomes))

    def _candidates(self, question: Question, logits: np.ndarray) -> list[AnswerSpan]:
        """Return the best answers in order. Each starts in the window with most context there."""
        length, room = len(question.spans), question.room
        starts = window_starts(length, room, self.doc_stride)
        window_offsets = np.flatnonzero(self.counted(question.targets))
        windows = best_windows(length, room, starts)
        places = np.arange(length) - np.asarray(starts)[windows]  # in the window's context
        positions = window_offsets[windows] + question.lead + places
        longest = min(self.max_answer_length, room)
        ends = sliding_window_view(np.pad(logits[:, 1], (0, longest)), longest)[positions]
        remaining = np.minimum(room - places, length - np.arange(length))
        fits = np.arange(longest) < remaining[:, None]
        scores = np.where(fits, logits[positions, :1] + ends, -np.inf)
        limit = min(2 * self.n_best_size, np.isfinite(scores).sum())  # some have the same text
        best = np.sort(np.argpartition(-scores, max(limit - 1, 0), axis=None)[:limit])
        by_text: dict[str, AnswerSpan] = {}
        for index in best[top_indices(scores.flat[best])]:
            first, extra = divmod(index, longest)
            start, end = int(question.spans[first, 0]), int(question.spans[first + extra, 1])
            candidate = AnswerSpan(start, end, logits[positions[first], 0], ends[first, extra])
            by_text.setdefault(question.context[start:end], candidate)
        kept = [candidate for text, candidate in by_text.items() if text][: self.n_best_size]
        if self.version_2_with_negative or not kept:
            null_logits = logits[window_offsets]  # The window that is surest of an answer counts.
            kept.append(AnswerSpan(0, 0, *null_logits[null_logits.sum(-1).argmin()]))
        return sorted(kept, key=lambda candidate: -candidate.score)

    def _best_candidate(self, candidates: list[AnswerSpan]) -> tuple[AnswerSpan, float]:
        """Return the answer to give, with its probability among the candidates."""
        gives_none = _null_odds(candidates) > self.null_score_diff_threshold
        pairs = list(_with_probabilities(candidates))
        return next((pair for pair in pairs if (not pair[0].end) == gives_none), pairs[0])

    def _prediction(self, question: Question, candidates: list[AnswerSpan]) -> dict[str, Any]:
        (start, end, *_), confidence = self._best_candidate(candidates)
        values = question.context[start:end], start, end, rounded(confidence)
        line = dict(zip(self.prediction_fields, values, strict=True))
        return line | {"truncated": True} if question.truncated else line

    def _files(self, questions: Any, by_question: Iterable[list[AnswerSpan]]) -> dict[str, str]:
        """Write run_squad.py's files. Unless all ids differ, the questions are numbered from 1."""
        ids = [question.id for question in questions]
        if len(set(ids) - {""}) < len(ids):
            ids = [str(number + 1) for number in range(len(ids))]
        answers, best, odds = {}, {}, {}
        for id_, question, candidates in zip(ids, questions, by_question, strict=True):
            answers[id_] = self._prediction(question, candidates)["answer"]
            odds[id_] = rounded(np.nan_to_num(_null_odds(candidates), posinf=1e6, neginf=-1e6))
            best[id_] = [
                {
                    "text": question.context[candidate.start : candidate.end],
                    "probability": rounded(probability),
                    "start_logit": rounded(candidate.start_logit),
                    "end_logit": rounded(candidate.end_logit),
                }
                for candidate, probability in _with_probabilities(candidates)
            ]
        contents = [answers, best, odds] if self.version_2_with_negative else [answers, best]
        return {n: json.dumps(c) + "\n" for n, c in zip(self.answer_files, contents, strict=False)}

    @property
    def _columns(self) -> int:
        return _LISTED + 1 + len(AnswerSpan._fields) * (self.n_best_size + 1)

    def _outcome(self, passage: Question, logits: np.ndarray) -> Sequence[float]:
        candidates = self._candidates(passage, logits)
        (start, end, *_), confidence = self._best_candidate(candidates)
        true = passage.answers or ()
        scores = match(passage.context[start:end], true, self.version_2_with_negative)
        loss, windows = self.losses(passage.targets, logits), self.counted(passage.targets)
        listed = [value for candidate in candidates for value in candidate]
        return [loss.sum(), confidence, windows.sum(), *scores, len(candidates), *listed]

    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        return {"f1": sums[_F1] / examples, "exact_match": sums[_EXACT] / examples}


def answer_ends(targets: Array) -> Array:
    """Decode targets into [positions, 2]: whether the answer starts, and whether it ends, there."""
    return targets[:, None] & np.array([_START, _END]) > 0


def _window_log_softmax(is_first: Array, logits: Array) -> Array:
    """Return a log-softmax over each window. `is_first` is true where a window begins."""
    if isinstance(logits, np.ndarray):
        return logits - _reduce_windows(np.logaddexp, is_first, logits)
    xp, windows = logits.__array_namespace__(), is_first.cumsum() - 1
    whole = logits.astype(np.int32)  # so that the shift has no gradient
    shifted = logits - xp.full_like(whole, -(2**30)).at[windows].max(whole)[windows]
    return shifted - xp.log(xp.zeros_like(logits).at[windows].add(xp.exp(shifted))[windows])


def _reduce_windows(reduction: np.ufunc, is_first: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Reduce the values of each window, and repeat the result at all of its positions."""
    return reduction.reduceat(values, np.flatnonzero(is_first))[is_first.cumsum() - 1]


def _stored_candidates(outcome: np.ndarray) -> list[AnswerSpan]:
    rows = outcome[_LISTED + 1 :].reshape(-1, len(AnswerSpan._fields))[: int(outcome[_LISTED])]
    return [AnswerSpan(int(start), int(end), *logits) for start, end, *logits in rows.tolist()]


def _with_probabilities(candidates: list[AnswerSpan]) -> Iterator[tuple[AnswerSpan, float]]:
    probabilities = np.exp(log_softmax(np.array([candidate.score for candidate in candidates])))
    return zip(candidates, probabilities.tolist(), strict=True)


def _null_odds(candidates: list[AnswerSpan]) -> float:
    """Return by how much the score of "no answer" exceeds that of the best answer."""
    none = next((c.score for c in candidates if not c.end), -np.inf)
    return none - next((c.score for c in candidates if c.end), -np.inf)


def _highlighted(question: Question, span: Sequence[int]) -> HighlightedText:
    (start, end), context = span, question.context
    if start == end:
        return HighlightedText([("(no answer)", "")])
    before = f"… {context[start - _AROUND : start]}" if start > _AROUND else context[:start]
    after = f"{context[end : end + _AROUND]} …" if end + _AROUND < len(context) else context[end:]
    return HighlightedText([(before, ""), (context[start:end], "answer"), (after, "")])


def match(answer: str, true: Sequence[str], version_2: bool) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 of an answer, against the closest of the true ones."""
    predicted, references = _words(answer), list(map(_words, true))
    if version_2:  # Only SQuAD 2.0 gives credit for an empty answer.
        references = list(filter(None, references)) or [[]]
    f1 = (_f1(predicted, words) if predicted or words else float(version_2) for words in references)
    return float(predicted in references), max(f1, default=0.0)


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(predicted: list[str], true: list[str]) -> float:
    return 2 * (Counter(predicted) & Counter(true)).total() / (len(predicted) + len(true))
