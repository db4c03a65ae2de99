"""Chooses the unlabelled rows from which the model would learn most, and writes to_label.csv."""

import logging

import numpy as np

from kjbert.data.examples import JobData
from kjbert.data.to_label import table_to_fill
from kjbert.inference.files.writers import delimited
from kjbert.inference.predictor import Predictor
from kjbert.model.familiarity import unit_length
from kjbert.model.heads.output_layer import BIAS, KERNEL
from kjbert.wording import count

log = logging.getLogger(__name__)

_LISTED_ROWS, _SHORTLIST = 1000, 2000


def to_label_csv(data: JobData, predictor: Predictor) -> tuple[bytes, int]:
    """Return the file's content and its number of rows. `predictor` must still be unused.

    The best rows come first, so that a user may stop anywhere.
    """
    task, rows = predictor.task.linear_task, data.rows["to_label"]
    assert task is not None
    log.info("Choosing which of %s to label next.", count(len(rows.texts), "unlabelled row"))
    kernel, bias = (predictor.model.weights[name].astype(float) for name in (KERNEL, BIAS))
    vectors = predictor.embeddings(predictor.encode(rows.texts).examples, "pooled")
    doubts, answers = np.ones(len(vectors)), []  # A regression does not say how sure it is.
    for start in range(0, len(vectors), _LISTED_ROWS):
        logits = vectors[start : start + _LISTED_ROWS] @ kernel + bias
        probabilities = task.probabilities(logits)
        if task.labels:
            second, first = np.sort(probabilities)[:, -2:].T
            doubts[start : start + len(logits)] = 1 - (first - second)
            answers += [task.labels[k] for k in logits.argmax(1)]
        else:
            answers += [f"{score:.4g}" for score in probabilities[:, 0]]
    shuffled = np.random.default_rng(0).permutation(len(doubts))
    shortlist = shuffled[np.argsort(-doubts[shuffled], kind="stable")[:_SHORTLIST]]
    centred = vectors[shortlist] - vectors.mean(0, np.float64)
    best = shortlist[_covering(centred, doubts[shortlist])]
    table = table_to_fill(task, rows.take(best), [answers[i] for i in best.tolist()])
    # Without the byte-order mark, Excel would read the file in the system's code page.
    return delimited(table, ",").encode("utf-8-sig", "replace"), len(best)


def _covering(vectors: np.ndarray, doubts: np.ndarray) -> list[int]:
    """Pick rows in turn, each the one that is most like the doubtful rows unlike earlier picks.

    This is the greedy solution of facility location. It avoids both outliers and near copies.
    """
    unit = unit_length(vectors)
    likeness = (unit @ unit.T).clip(0) ** 2
    covered, gains, picks = np.zeros(len(unit)), likeness @ doubts, []
    for _ in range(min(_LISTED_ROWS, len(unit))):
        picks.append(pick := int(gains.round(9).argmax()))
        nearer = np.flatnonzero(likeness[pick] > covered)
        before, after = covered[nearer, None], likeness[pick, nearer, None]
        gains -= doubts[nearer] @ (likeness[nearer].clip(before, after) - before)
        covered[nearer], gains[pick] = after[:, 0], -np.inf
    return picks
