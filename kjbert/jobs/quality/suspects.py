"""Finds the rows of the training file whose labels look wrong, for suspects.csv."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kjbert.data.examples import Examples, JobData
from kjbert.findings import Finding
from kjbert.jobs.files.directory import SUSPECTS
from kjbert.model.familiarity import unit_length
from kjbert.tasks import PooledTask, Task
from kjbert.tasks.review import top_indices
from kjbert.tasks.task import CONFIDENCE, LOSS
from kjbert.wording import count

# A row is suspect if another label is so many times as likely as its own. A row that no high loss
# has singled out must also reach half the number of classes, since each class could be that label.
_ODDS = 10.0
_FIRST_ROWS, _SMALLEST_YIELD = 64, 0.1  # The search ends where fewer of a batch are suspect.
_COSINE_SCALE = 10.0  # a first guess of the inverse temperature of cosines
# Other tasks have no one rival answer. They list this share of the rows, by their loss.
_SHARE, _FEWEST, _MOST = 0.05, 10, 200
_NOTABLE_SHARE = 0.05  # Below this, many of the suspects are merely hard rows.


class Suspects(NamedTuple):
    """Some rows of one split. Each array has an entry for each of them."""

    split: str
    indices: np.ndarray
    outcomes: np.ndarray
    losses: np.ndarray  # the mean over the training, or the loss of a model that did not see it


def mean_losses(data: JobData, losses: np.ndarray) -> np.ndarray:
    """Return each training row's mean loss, given each example's sum and count of its losses."""
    assert data.train is not None
    _, first_windows = data.train.in_windows(data.task)
    by_window = losses[:, 0] / np.maximum(losses[:, 1], 1)
    return np.add.reduceat(by_window[: first_windows[-1]], first_windows[:-1])


def with_highest_loss(
    train: Examples, means: np.ndarray, outcomes_of: Callable[[Examples], np.ndarray]
) -> Suspects:
    """Return a fixed share of the training rows of any task. `outcomes_of` runs the final model."""
    size = int(np.clip(_SHARE * len(means), _FEWEST, _MOST))
    worst = top_indices(means, min(size, max(1, int(np.count_nonzero(means)))))
    return Suspects("train", worst, outcomes_of(train.take(worst)), means[worst])


def among_unseen(task: Task, split: str, outcomes: np.ndarray) -> Suspects:
    """Return a single-label split's suspects, given the outcomes of a model that never saw it."""
    rows = np.flatnonzero(_odds_exceed(outcomes, max(_ODDS, len(task.labels) / 2)))
    return Suspects(split, rows, outcomes[rows], outcomes[rows, LOSS])


def among_trained(
    task: PooledTask,
    train: Examples,
    means: np.ndarray,
    vectors_of: Callable[[Examples], np.ndarray],
    sample: np.ndarray,
    sample_vectors: np.ndarray,
) -> Suspects:
    """Return the suspects among a single-label model's own training rows.

    A model learns a wrong label late, so rows are tried in the order of their mean loss, while
    suspects turn up. Its head may have memorized such a label by the end. But the row's vector
    still lies nearer to the mean of its true class. The means are those of the rows `sample`.
    """
    from kjbert.training.linear.calibration import calibrate  # SciPy is slow to import

    centre = unit_length(sample_vectors).mean(0)
    sums = np.zeros((task.num_outputs, len(centre)))
    np.add.at(sums, train.truth[sample], unit_length(unit_length(sample_vectors) - centre))
    sizes = task.label_counts(train.truth[sample])

    def logits(rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        unit = unit_length(unit_length(vectors) - centre)
        labels, is_sampled = train.truth[rows], np.isin(rows, sample)
        cosines = unit @ unit_length(sums).T
        others = unit_length(sums[labels] - unit * is_sampled[:, None])  # its class without it
        own = (unit * others).sum(1)
        has_peers = sizes[labels] > is_sampled  # Nothing speaks against a class's only row.
        cosines[np.arange(len(rows)), labels] = np.where(has_peers, own, cosines.max(1))
        return _COSINE_SCALE * cosines

    calibration = calibrate(task, train.truth[sample], logits(sample, sample_vectors))
    order, start, parts = top_indices(means), 0, []
    while start < len(order):
        rows = order[start : start + max(_FIRST_ROWS, start // 4)]
        outcomes = calibration.outcomes(
            train.truth[rows], logits(rows, vectors_of(train.take(rows)))
        )
        is_suspect = _odds_exceed(outcomes, _ODDS)
        parts.append((rows[is_suspect], outcomes[is_suspect]))
        start += len(rows)
        if is_suspect.mean() < _SMALLEST_YIELD:
            break
    rows, outcomes = map(np.concatenate, zip(*parts, strict=True))
    return Suspects("train", rows, outcomes, means[rows])


def suspect_findings(suspects: int, rows: int) -> list[Finding]:
    """Return a finding if a notable share of the `rows` that were looked at are `suspects`."""
    if suspects < _NOTABLE_SHARE * rows:
        return []
    message = (
        f"The labels of {count(suspects, 'row')} ({suspects / rows:.0%}) may be wrong: another is "
        f"far likelier. Check them in {SUSPECTS}, correct your file, and train again."
    )
    return [Finding("wrong_labels", message)]


def _odds_exceed(outcomes: np.ndarray, odds: float) -> np.ndarray:
    """Return a mask of the rows whose predicted label is over `odds` times as likely as theirs."""
    return np.log(outcomes[:, CONFIDENCE]) + outcomes[:, LOSS] > np.log(odds)
