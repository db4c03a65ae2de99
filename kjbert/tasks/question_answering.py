"""Extractive question answering: where in its context a question's answer starts and ends.

Every token is a pick. A window without the whole answer points at its first token instead.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kjbert.errors import InputError
from kjbert.tasks.answers import match
from kjbert.tasks.review import MOST_MISTAKES, Marked, Review, largest
from kjbert.tasks.task import CONFIDENCE, Array, finite, log_softmax, rounded
from kjbert.tasks.tokens import (
    COUNTED,
    Laid,
    Passage,
    Pieces,
    TokenTask,
    best_windows,
    window_starts,
)
from kjbert.wording import count, elide

log = logging.getLogger(__name__)

_START, _END, _FIRST = 1, 2, 4  # bits of a target. An empty place has all, so its loss is 0
_EXACT, _F1, _LISTED = range(COUNTED + 1, COUNTED + 4)  # outcomes end in that many `Candidate`
_AROUND = 120  # characters that a report shows before and after an answer


class Candidate(NamedTuple):
    """Characters of the context. None of them is no answer."""

    start: int
    end: int
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True, eq=False)
class Question(Passage):
    text: str
    context: str
    id: str = ""
    answers: tuple[str, ...] | None = None  # empty: the context has none
    answer_start: int = 0  # of the first, which is the one that is learnt
    # What `lay` adds:
    spans: Any = None  # [pieces, 2]: the characters of the context's pieces
    lead: int = 0  # a window's tokens before the context
    room: int = 0  # for the context's pieces in a window
    targets: Any = None  # of all windows, end to end
    truncated: bool = False  # whether the question was cut. The context never is

    @property
    def truth(self) -> Any:
        return self.answers


@dataclass(frozen=True)
class QuestionAnswering(TokenTask):
    problem_type, prediction_key, baseline = "question_answering", "answer", "no answer"
    transformers_class, transformers_head = "ForQuestionAnswering", "qa_outputs"
    description, metric_names = "answers in a context", ("loss", "f1", "exact_match")
    num_outputs, output_names, usual_length = 2, ("start_logits", "end_logits"), 384
    batch_metric = "exact_match"
    prediction_fields = ("answer", "start", "end", "confidence")
    own_files = ("predictions.json", "nbest_predictions.json", "null_odds.json")
    own_flags = (
        *("doc_stride", "max_query_length", "max_answer_length", "n_best_size"),
        *("version_2_with_negative", "null_score_diff_threshold"),
    )

    doc_stride: int = 128
    max_query_length: int = 64
    max_answer_length: int = 30
    n_best_size: int = 20
    version_2_with_negative: bool = False
    null_score_diff_threshold: float = 0.0

    @classmethod
    def of_head(cls, labels: tuple[str, ...], **fields: Any) -> Self:
        return replace(cls(**fields), num_texts=2, text_columns=("question", "context"))

    def fitted(self, name: str, passages: Sequence[Question], flags: Mapping[str, Any]) -> Self:
        task = replace(self, **flags)
        bare = next((question for question in passages if not question.answers), None)
        if bare and not task.version_2_with_negative:
            found = f"{name} has questions without an answer, such as {elide(bare.text, 80)!r}"
            if "version_2_with_negative" in flags:
                raise InputError(f"{found}. Set --version_2_with_negative, or remove them.")
            log.info("%s, so the model may give none: --version_2_with_negative is set.", found)
            task = replace(task, version_2_with_negative=True)
        if flags.get("null_score_diff_threshold") and not task.version_2_with_negative:
            raise InputError(
                "--null_score_diff_threshold has no effect while every question gets an answer. "
                "Set --version_2_with_negative, or leave it out."
            )
        return task

    def describe_labels(self, labels: np.ndarray) -> str:
        contexts = count(len({question.context for question in labels}), "context")
        bare = sum(not question.answers for question in labels)
        return f"{count(len(labels), 'question')} on {contexts}; {bare:,} without an answer."

    def lay(self, pieces: Pieces, texts: tuple[str, ...], passage: Question | None) -> Laid:
        question = passage or Question(texts[0], texts[1])
        asked = pieces.of_text(question.text)
        kept = min(self.max_query_length, self.max_seq_length // 2)
        lead = np.concatenate([pieces.start, asked[:kept], pieces.between])
        (ids, spans), room = pieces.with_spans(question.context), self._room(lead, pieces.end)
        begin = question.answer_start
        end = begin + len(question.answers[0]) if question.answers else 0
        answer, windows = np.flatnonzero((spans[:, 1] > begin) & (spans[:, 0] < end)), []
        for start in window_starts(len(ids), room, self.doc_stride):
            shown = np.concatenate([lead, ids[start : start + room], pieces.end])
            holds = len(answer) and start <= answer[0] and answer[-1] < start + room
            ends = answer[[0, -1]] - start + len(lead) if holds else (0, 0)
            targets = np.zeros(len(shown), np.int8)
            np.add.at(targets, [0, *ends], [_FIRST, _START, _END])
            windows.append((shown, targets))
        every = np.concatenate([targets for _, targets in windows])
        laid = replace(question, spans=spans, lead=len(lead), room=room, targets=every)
        return Laid(windows, replace(laid, truncated=len(asked) > kept), len(lead))

    def counted(self, targets: np.ndarray) -> np.ndarray:
        return targets & _FIRST > 0

    def losses(self, labels: Array, logits: Array) -> Array:
        """A window's is the mean of its start's and its end's, which stand at those picks."""
        return -(_log_shares(self.counted(labels), logits) * wanted_ends(labels)).sum(-1) / 2

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """At a window's first pick, whether both its start and its end are right."""
        firsts = self.counted(labels)
        right = wanted_ends(labels) & (logits >= _of_window(np.maximum, firsts, logits))
        return firsts & _of_window(np.logical_or, firsts, right).all(-1)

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
        worst = wrong[largest(outcomes[wrong, CONFIDENCE])]
        questions, rows = labels[worst[:MOST_MISTAKES]], outcomes[worst[:MOST_MISTAKES]]
        true = ((q.answer_start, q.answer_start + len("".join(q.answers[:1]))) for q in questions)
        own = (self._chosen(_listed(row))[0][:2] for row in rows)
        columns: dict[str, list[Any]] = {
            "Question": [elide(question.text, 2 * _AROUND) for question in questions],
            "True": list(map(_marked, questions, true)),
            "Predicted": list(map(_marked, questions, own)),
            "Confidence": rows[:, CONFIDENCE].tolist(),
        }
        return Review(worst, columns, right=right)

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        for question, row in zip(labels, outcomes, strict=True):
            own = self._line(question, _listed(row))["answer"]
            yield " | ".join(dict.fromkeys(question.answers)), own

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        pairs = zip(labels, map(finite, logits), strict=True)
        return [self._line(question, self._candidates(question, own)) for question, own in pairs]

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        return self._files(labels, map(self._candidates, labels, map(finite, logits)))

    def validation_files(self, outcomes: np.ndarray, labels: np.ndarray) -> dict[str, str]:
        return self._files(labels, map(_listed, outcomes))

    def _candidates(self, question: Question, logits: np.ndarray) -> list[Candidate]:
        """The best, in order. An answer starts in the window that shows most around its start."""
        pieces, room = len(question.spans), question.room
        starts = window_starts(pieces, room, self.doc_stride)
        firsts = np.flatnonzero(self.counted(question.targets))
        windows = best_windows(pieces, room, starts)
        places = np.arange(pieces) - np.asarray(starts)[windows]  # in the window's context
        picks = firsts[windows] + question.lead + places
        longest = min(self.max_answer_length, room)
        ends = sliding_window_view(np.pad(logits[:, 1], (0, longest)), longest)[picks]
        left = np.minimum(room - places, pieces - np.arange(pieces))
        scores = np.where(np.arange(longest) < left[:, None], logits[picks, :1] + ends, -np.inf)
        most = min(2 * self.n_best_size, np.isfinite(scores).sum())  # some have the same text
        best = np.sort(np.argpartition(-scores, max(most - 1, 0), axis=None)[:most])
        found: dict[str, Candidate] = {}
        for first, more in zip(*np.divmod(best[largest(scores.flat[best])], longest), strict=True):
            start, end = int(question.spans[first, 0]), int(question.spans[first + more, 1])
            candidate = Candidate(start, end, logits[picks[first], 0], ends[first, more])
            found.setdefault(question.context[start:end], candidate)
        kept = [candidate for text, candidate in found.items() if text][: self.n_best_size]
        if self.version_2_with_negative or not kept:
            kept.append(Candidate(0, 0, *logits[firsts[logits[firsts].sum(-1).argmin()]]))
        return sorted(kept, key=lambda candidate: -candidate.score)

    def _chosen(self, candidates: list[Candidate]) -> tuple[Candidate, float]:
        """With its probability among them."""
        gives_none = _null_odds(candidates) > self.null_score_diff_threshold
        pairs = list(_with_probabilities(candidates))
        return next((pair for pair in pairs if (not pair[0].end) == gives_none), pairs[0])

    def _line(self, question: Question, candidates: list[Candidate]) -> dict[str, Any]:
        (start, end, *_), confidence = self._chosen(candidates)
        values = question.context[start:end], start, end, rounded(confidence)
        line = dict(zip(self.prediction_fields, values, strict=True))
        return line | {"truncated": True} if question.truncated else line

    def _files(self, questions: Any, found: Iterable[list[Candidate]]) -> dict[str, str]:
        """Those of run_squad.py. Unless all ids differ, the questions are numbered from 1."""
        ids = [question.id for question in questions]
        if len(set(ids) - {""}) < len(ids):
            ids = [str(number + 1) for number in range(len(ids))]
        answers, best, odds = {}, {}, {}
        for id_, question, candidates in zip(ids, questions, found, strict=True):
            answers[id_] = self._line(question, candidates)["answer"]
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
        contents = [answers, best, odds][: 2 + self.version_2_with_negative]
        return {n: json.dumps(c) + "\n" for n, c in zip(self.own_files, contents, strict=False)}

    @property
    def _columns(self) -> int:
        return _LISTED + 1 + len(Candidate._fields) * (self.n_best_size + 1)

    def _outcome(self, passage: Question, logits: np.ndarray) -> Sequence[float]:
        candidates = self._candidates(passage, logits)
        (start, end, *_), confidence = self._chosen(candidates)
        true = passage.answers or ()
        scores = match(passage.context[start:end], true, self.version_2_with_negative)
        loss, windows = self.losses(passage.targets, logits), self.counted(passage.targets)
        listed = [value for candidate in candidates for value in candidate]
        return [loss.sum(), confidence, windows.sum(), *scores, len(candidates), *listed]

    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        return {"f1": sums[_F1] / examples, "exact_match": sums[_EXACT] / examples}


def wanted_ends(targets: Array) -> Array:
    """[picks, 2]: whether the answer starts there, and whether it ends there."""
    return targets[:, None] & np.array([_START, _END]) > 0


def _log_shares(firsts: Array, logits: Array) -> Array:
    """The log of a softmax over each window. `firsts` is true where one begins."""
    if isinstance(logits, np.ndarray):
        return logits - _of_window(np.logaddexp, firsts, logits)
    xp, windows = logits.__array_namespace__(), firsts.cumsum() - 1
    whole = logits.astype(np.int32)  # so that the shift has no gradient
    shifted = logits - xp.full_like(whole, -(2**30)).at[windows].max(whole)[windows]
    return shifted - xp.log(xp.zeros_like(logits).at[windows].add(xp.exp(shifted))[windows])


def _of_window(reduction: np.ufunc, firsts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each pick, the `reduction` of its window's values."""
    return reduction.reduceat(values, np.flatnonzero(firsts))[firsts.cumsum() - 1]


def _listed(outcome: np.ndarray) -> list[Candidate]:
    rows = outcome[_LISTED + 1 :].reshape(-1, len(Candidate._fields))[: int(outcome[_LISTED])]
    return [Candidate(int(start), int(end), *logits) for start, end, *logits in rows.tolist()]


def _with_probabilities(candidates: list[Candidate]) -> Iterator[tuple[Candidate, float]]:
    shares = np.exp(log_softmax(np.array([candidate.score for candidate in candidates])))
    return zip(candidates, shares.tolist(), strict=True)


def _null_odds(candidates: list[Candidate]) -> float:
    """By how much no answer leads the best one."""
    none = next((c.score for c in candidates if not c.end), -np.inf)
    return none - next((c.score for c in candidates if c.end), -np.inf)


def _marked(question: Question, span: Sequence[int]) -> Marked:
    (start, end), context = span, question.context
    if start == end:
        return Marked([("(no answer)", "")])
    before = "… " * (start > _AROUND) + context[max(start - _AROUND, 0) : start]
    after = context[end : end + _AROUND] + " …" * (end + _AROUND < len(context))
    return Marked([(before, ""), (context[start:end], "answer"), (after, "")])
