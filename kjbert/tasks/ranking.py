"""A reranker, which reads a query together with a document and scores how well they match."""

from dataclasses import dataclass

import numpy as np

from kjbert.task_flags import RankingFlags
from kjbert.tasks.regression import Regression
from kjbert.tasks.search.corpus import Query
from kjbert.tasks.search.metrics import grades_of
from kjbert.tasks.search.task import Results, SearchTask
from kjbert.tasks.task import Array, Task


@dataclass(frozen=True)
class Ranking(RankingFlags, SearchTask, Regression):  # type: ignore[misc]
    """Trains on pairs with a relevance from 0 to 1, by binary cross-entropy.

    It predicts as a regression on pairs does, and is scored by the order that it gives candidates.
    """

    problem_type, description = "ranking", "how well a document matches a query"
    flag_names, usual_length = ("hard_negatives", "rerank_depth"), 512

    num_texts: int | None = 2
    activation: str = "sigmoid"

    @property
    def linear_task(self) -> None:  # type: ignore[override]
        return None

    def shares_head_with(self, other: Task) -> bool:
        return other.score_activation is not None and other.num_texts != 1

    def target_scale(self, labels: np.ndarray) -> tuple[float, float]:
        return 0.0, 1.0

    def losses(self, labels: Array, logits: Array) -> Array:
        return logits.__array_namespace__().logaddexp(0.0, logits[:, 0]) - labels * logits[:, 0]

    position_metrics = losses

    def query_loss(self, query: Query, results: Results) -> float:
        if query.score is not None:
            return self.losses(query.score, np.array([[results.pair]]))[0]
        is_relevant = grades_of(results.documents, query.relevant) > 0
        return self.losses(is_relevant, results.scores[:, None]).sum() / max(len(is_relevant), 1)
