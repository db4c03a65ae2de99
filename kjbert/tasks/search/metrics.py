"""The retrieval metrics of one query, as trec_eval defines them."""

from collections.abc import Mapping

import numpy as np

METRICS = ("ndcg_at_10", "mrr_at_10", "recall_at_10", "map")
DEPTH = 1000  # how many results of a corpus are scored, as in TREC
_CUT = 10
_DISCOUNTS = 1 / np.log2(np.arange(_CUT) + 2)


def grades_of(results: np.ndarray, relevant: Mapping[int, int]) -> np.ndarray:
    """Return the grade of each document in `results`. One that is not `relevant` has 0."""
    grades = np.zeros(len(results))
    for rank in np.flatnonzero(np.isin(results, list(relevant))):
        grades[rank] = relevant[int(results[rank])]
    return grades


def retrieval_metrics(results: np.ndarray, relevant: Mapping[int, int]) -> list[float]:
    """Return the `METRICS` of `results`, best first, given the grades of the relevant documents."""
    grades = grades_of(results, relevant)
    ranks = np.flatnonzero(grades) + 1
    if not len(ranks):
        return [0.0] * len(METRICS)
    ideal = np.array(sorted(relevant.values(), reverse=True))
    gained, possible = (each[:_CUT] @ _DISCOUNTS[: len(each)] for each in (grades, ideal))
    return [
        gained / possible,
        1 / ranks[0] if ranks[0] <= _CUT else 0.0,
        np.count_nonzero(ranks <= _CUT) / len(relevant),
        (np.arange(1, len(ranks) + 1) / ranks).sum() / len(relevant),
    ]
