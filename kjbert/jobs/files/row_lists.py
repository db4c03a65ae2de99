"""mistakes.csv and suspects.csv: single rows that are worth a look."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kjbert.data.examples import Examples, JobData
from kjbert.data.rows import TextRows
from kjbert.inference.files.writers import delimited
from kjbert.tasks import Task
from kjbert.tasks.review import top_indices
from kjbert.tasks.task import CONFIDENCE

_SUSPECTED_SHARE, _FEWEST_SUSPECTS, _MOST_SUSPECTS = 0.05, 10, 200


def mistakes_csv(data: JobData, outcomes: np.ndarray) -> str:
    """Every wrong validation row, the gravest mistake first."""
    labels = data.evals["eval"].truth
    worst = data.task.review(labels, outcomes).worst
    return _csv(
        data.task, data.rows.get("eval", TextRows()), worst, labels[worst], outcomes[worst], {}
    )


def suspects_csv(data: JobData, losses: np.ndarray, logits_of: Callable[[Examples], Any]) -> str:
    """The training rows with the highest mean loss. `losses` has each lesson's sum and count.

    A model learns a wrong label late, if at all, since the rows like it speak against it.
    """
    assert data.train is not None
    _, firsts = data.train.in_windows(data.task)
    means = np.add.reduceat((losses[:, 0] / np.maximum(losses[:, 1], 1))[: firsts[-1]], firsts[:-1])
    size = int(np.clip(_SUSPECTED_SHARE * len(means), _FEWEST_SUSPECTS, _MOST_SUSPECTS))
    worst = top_indices(means, min(size, max(1, int(np.count_nonzero(means)))))
    examples = data.train.take(worst)
    outcomes = data.task.outcomes(examples.truth, logits_of(examples))
    more = {"mean_loss": means[worst]}
    return _csv(data.task, data.rows["train"], worst, examples.truth, outcomes, more)


def _csv(
    task: Task,
    rows: TextRows,
    indices: np.ndarray,
    labels: np.ndarray,
    outcomes: np.ndarray,
    numbers: dict[str, np.ndarray],
) -> str:
    """All arrays have a row for each of `indices`."""
    if task.labels:
        numbers = {"confidence": outcomes[:, CONFIDENCE], **numbers}
    texts = ("text", "second_text")[: len(rows.texts[0]) if rows.texts else 0]
    lines = [["row", "id", "file", "line", *texts, "label", "predicted", *numbers]]
    answers = task.answer_texts(labels, outcomes)
    for i, both, *values in zip(indices.tolist(), answers, *numbers.values(), strict=True):
        cells = [i + 1, *rows.origin(i), *(rows.texts[i] if texts else ())]
        lines.append([*map(str, cells), *both, *(f"{v:.4f}" for v in values)])
    return delimited(lines, ",")
