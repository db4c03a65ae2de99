"""The base of the tasks that rank documents for a query.

A validation example is a query, and its label is a `Query`. In place of logits it has `Results`.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kjbert.task_flags import SearchFlags
from kjbert.tasks.regression import correlations
from kjbert.tasks.review import MISTAKES_SHOWN, Review, top_indices
from kjbert.tasks.search.corpus import Query
from kjbert.tasks.search.metrics import DEPTH, METRICS, grades_of, retrieval_metrics
from kjbert.tasks.task import LOSS, Task, finite
from kjbert.wording import count, elide

# The columns of outcomes after the loss and the confidence. `_RANK` is that of the first relevant
# result, or 0 if there is none. `_TOP` is the first result, and `_PAIR` the scored pair's value.
_HAS_RELEVANT, _RANK, _TOP, _PAIR, _METRICS = range(2, 7)
_SHORTENED = _METRICS + len(METRICS)  # one column follows for each of `SearchTask.shorter_widths`
_SHOWN_CHARACTERS = 240


class Results(NamedTuple):
    """What a model finds for one query."""

    documents: np.ndarray  # their indices in the corpus, the best first
    scores: np.ndarray  # of those documents
    pair: float = 0.0  # the score of `Query.paired`
    shortened: tuple["Results", ...] = ()  # with the vectors cut to each of `shorter_widths`


@dataclass(frozen=True)
class SearchTask(SearchFlags, Task):
    """Scores a model by the documents that it finds, and by correlation where pairs have scores."""

    searches, fewest_labels, fits_length, supports_teacher = True, 0, False, False
    baseline, lexical_baseline, batch_metric = "a random order", "BM25", "loss"

    scored_pairs: bool = False  # whether the validation rows are pairs with a score each

    @property
    def shorter_widths(self) -> tuple[int, ...]:
        """The numbers of leading dimensions at which a model's vectors are scored too."""
        return ()

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("loss", *self._plain_metrics, *self._width_metrics)

    @property
    def headline(self) -> tuple[str, ...]:
        return self._plain_metrics[: 2 if self.scored_pairs else None]

    @property
    def _plain_metrics(self) -> tuple[str, ...]:
        return ("spearman", "pearson", *METRICS) if self.scored_pairs else METRICS

    @property
    def _width_metrics(self) -> tuple[str, ...]:
        return tuple(f"{self.headline[0]}_width_{width}" for width in self.shorter_widths)

    def describe_labels(self, labels: np.ndarray) -> str:
        documents = count(len(labels[0].corpus), "document")
        if labels[0].score is not None:
            return f"{count(len(labels), 'pair')} with scores, over {documents}"
        if all(query.candidates for query in labels):
            documents = count(sum(len(query.candidates) for query in labels), "candidate")
        relevant = count(sum(len(query.relevant) for query in labels), "relevant pair")
        return f"{count(len(labels), 'query', 'queries')} with {relevant}, over {documents}"

    # Scores

    @abstractmethod
    def query_loss(self, query: Query, results: Results) -> float:
        """Return the validation loss of one query."""

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        outcomes = self._outcomes(labels, logits)
        for row, query, results in zip(outcomes, labels, logits, strict=True):
            is_finite = np.isfinite(results.scores).all() and np.isfinite(results.pair)
            row[LOSS] = self.query_loss(query, results) if is_finite else np.nan
        return outcomes

    def _outcomes(self, labels: np.ndarray, found: Iterable[Results]) -> np.ndarray:
        """Return the outcomes without their losses."""
        outcomes = np.zeros((len(labels), _SHORTENED + len(self.shorter_widths)))
        for row, query, results in zip(outcomes, labels, found, strict=True):
            hits = np.flatnonzero(grades_of(results.documents, query.relevant))
            row[_HAS_RELEVANT], row[_PAIR] = bool(query.relevant), results.pair
            row[_RANK] = hits[0] + 1 if len(hits) else 0
            row[_TOP] = results.documents[0] if len(results.documents) else -1
            row[_METRICS:_SHORTENED] = retrieval_metrics(results.documents, query.relevant)
            for column, short in enumerate(results.shortened, _SHORTENED):
                ndcg = retrieval_metrics(short.documents, query.relevant)[0]
                row[column] = short.pair if self.scored_pairs else ndcg
        return outcomes

    def score(
        self, outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        judged = outcomes[outcomes[:, _HAS_RELEVANT] > 0, _METRICS:]
        means = judged.sum(0) / max(len(judged), 1)
        scores = dict(zip((*METRICS, *self._width_metrics), means, strict=True))
        if self.scored_pairs:
            given = np.array([query.score for query in labels])
            scores |= correlations(outcomes[:, _PAIR], given)
            for column, name in enumerate(self._width_metrics, _SHORTENED):
                scores[name] = correlations(outcomes[:, column], given)["spearman"]
        scores["loss"] = finite(outcomes[:, LOSS]).mean()
        return {"examples": len(labels), **{n: float(scores[n]) for n in self.metric_names}}

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        rng = np.random.default_rng(0)

        def shuffled(query: Query) -> Results:
            if query.candidates is None:
                documents = rng.choice(len(query.corpus), min(len(query.corpus), DEPTH), False)
            else:
                documents = rng.permutation(np.array(query.candidates, int))
            return Results(documents, np.zeros(len(documents)))

        return self._scores_without_loss(labels, map(shuffled, labels))

    def bm25_scores(self, labels: np.ndarray) -> dict[str, float]:
        """Return the metrics of BM25 on these queries, and on their candidates if they have any."""

        def results(query: Query) -> Results:
            scores = query.corpus.bm25(query.text)
            best = query.best_of(scores, DEPTH)
            return Results(best, scores[best], 0 if query.paired is None else scores[query.paired])

        return self._scores_without_loss(labels, map(results, labels))

    def _scores_without_loss(
        self, labels: np.ndarray, found: Iterable[Results]
    ) -> dict[str, float]:
        scores = self.score(self._outcomes(labels, found), labels)
        return {name: scores[name] for name in ("examples", *self._plain_metrics)}

    def signs_of_no_learning(
        self, outcomes: np.ndarray, labels: np.ndarray, baseline: dict[str, float]
    ) -> list[str]:
        name = self.headline[0]
        score, chance = self.score(outcomes, labels)[name], baseline[name]
        if score > chance or score == 1:  # A query's candidates may all be relevant.
            return []
        return [f"The model is no better than chance: {name} {score:.4f} against {chance:.4f}."]

    # Mistakes

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        if self.scored_pairs:
            return self._review_pairs(labels, outcomes)
        ranks = np.where(outcomes[:, _RANK] > 0, outcomes[:, _RANK], np.inf)
        worst = top_indices(ranks, int(np.count_nonzero(ranks > 1)))
        shown = worst[:MISTAKES_SHOWN]
        texts = list(self._relevant_and_first(labels[shown], outcomes[shown]))
        columns: dict[str, list[Any]] = {
            "Rank": [_rank_text(row) for row in outcomes[shown]],
            "Relevant document": [_excerpt(relevant) for relevant, _ in texts],
            "First result": [_excerpt(first) for _, first in texts],
        }
        return Review(worst, columns, title="Missed queries")

    def _review_pairs(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        """List the pairs whose place in the model's order is furthest from that of their score."""
        given, found = np.array([query.score for query in labels]), outcomes[:, _PAIR]
        places = [np.searchsorted(np.sort(each), each, "left") for each in (given, found)]
        last = np.searchsorted(np.sort(given), given, "right") - 1  # Equal scores share places.
        errors = np.maximum(places[0] - places[1], places[1] - last).clip(0)
        worst = top_indices(errors, int(np.count_nonzero(errors)))
        shown = worst[:MISTAKES_SHOWN]
        columns = {
            "Score, from 0 to 1": given[shown].tolist(),
            "The model's": found[shown].tolist(),
        }
        return Review(worst, columns, title="Pairs that are furthest out of order")

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        """Yield a relevant document and the first result, or a pair's given and found scores."""
        if self.scored_pairs:
            pairs = zip(labels, outcomes[:, _PAIR], strict=True)
            return ((f"{query.score:.4g}", f"{value:.4g}") for query, value in pairs)
        return self._relevant_and_first(labels, outcomes)

    def errors(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes[:, LOSS] if self.scored_pairs else 1 - outcomes[:, _METRICS]

    def mistake_columns(self, outcomes: np.ndarray) -> dict[str, list[str]]:
        return {} if self.scored_pairs else {"rank": list(map(_rank_text, outcomes))}

    def _relevant_and_first(
        self, labels: np.ndarray, outcomes: np.ndarray
    ) -> Iterable[tuple[str, str]]:
        for query, top in zip(labels, outcomes[:, _TOP].astype(int).tolist(), strict=True):
            best = (
                top
                if top in query.relevant
                else max(query.relevant, key=query.relevant.__getitem__)
            )
            yield query.corpus.texts[best], query.corpus.texts[top] if top >= 0 else ""


def _rank_text(outcome: np.ndarray) -> str:
    return f"{outcome[_RANK]:.0f}" if outcome[_RANK] else "not found"


def _excerpt(text: str) -> str:
    return elide(" ".join(text.split()), _SHOWN_CHARACTERS)
