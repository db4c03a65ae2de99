"""Sets training rows aside: for validation, for tuning, and in folds."""

import logging
from dataclasses import replace

import numpy as np

from kjbert.data.readers.reader import Split
from kjbert.data.rows import RowHistory, TextRows
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)

# For a multi-label task's thresholds. Below the minimum, they would be tuned to noise.
_TUNING_SHARE, _FEWEST_TUNING, _MAX_TUNING_ROWS = 0.1, 30, 4000
# For choosing the model to export alone. On less data, training on these rows is worth as much.
_SELECTION_SHARE, _FEWEST_SELECTION = 0.05, 750
# For the temperature alone, which is a single number.
_CALIBRATION_SHARE, FEWEST_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS = 0.05, 50, 200
# With fewer rows, a tenth would be under 100 rows, or under two for each class.
_FEW_ROWS, _FEW_ROWS_A_CLASS, _MOST_FEW_ROWS = 1000, 20, 2000
_MOST_ROWS_FOR_5_FOLDS = 500


def are_few(rows: int, task: Task) -> bool:
    """Return whether a held-out part of so many labelled rows would be too small to score on."""
    limit = np.clip(_FEW_ROWS_A_CLASS * len(task.labels), _FEW_ROWS, _MOST_FEW_ROWS)
    return task.linear_task is not None and bool(rows < limit)


def folds_for(rows: TextRows) -> int:
    """Return the number of folds in which to cross-validate few rows, or 0 if they are too few."""
    distinct = len(np.unique(rows.keys))
    return 0 if distinct < 5 else 5 if distinct <= _MOST_ROWS_FOR_5_FOLDS else 3


def hold_out(
    split: Split, task: Task, fraction: float, seed: int, keep_copies: bool
) -> dict[str, Split]:
    """Split labelled rows into "train" and "eval". With `keep_copies`, duplicates stay together."""
    assert split.labels is not None
    mask = _mask_keeping_copies(split, task, fraction, seed) if keep_copies else np.zeros(1, bool)
    if not mask.any():
        mask = _stratified_mask(task, split.labels, fraction, seed)
    if not mask.any():
        raise InputError(
            f"{split.name} has too few rows to hold any out for validation. Add rows, give "
            "--eval_dataset_path, or set --validation_fraction=0."
        )
    return _divided(split, mask, "eval", "validation (--validation_fraction)")


def hold_out_by_history(
    split: Split, task: Task, fraction: float, seed: int, history: RowHistory
) -> dict[str, Split]:
    """Split rows that a model has seen before, so that it is not validated on its training rows.

    Each such row keeps its side, and `fraction` of the others is held out. The result is empty if
    the model has seen none of the rows, or if either side would be empty.
    """
    assert split.labels is not None
    mask = np.isin(split.rows.keys, history.validated)
    new = np.flatnonzero(~(mask | np.isin(split.rows.keys, history.trained)))
    if len(new) == len(mask):
        return {}
    if len(new):
        others = replace(split, labels=split.labels[new], rows=split.rows.take(new))
        mask[new] = _mask_keeping_copies(others, task, fraction, seed)
    if mask.all() or not mask.any():
        return {}
    return _divided(split, mask, "eval", "validation, none of which the model was trained on")


def hold_out_for_thresholds(split: Split, task: Task) -> dict[str, Split]:
    """Split into "train" and "tuning". Tuning on the validation rows would inflate their score."""
    rows = len(split.rows.texts)
    mask = _mask_keeping_copies(split, task, min(_TUNING_SHARE, _MAX_TUNING_ROWS / rows), 0)
    if mask.sum() < _FEWEST_TUNING:
        return {}
    return _divided(split, mask, "tuning", "the labels' thresholds")


def hold_out_for_selection(split: Split, task: Task) -> dict[str, Split]:
    """Divide a large set into "train" and "tuning", on which the best model is chosen."""
    rows = len(split.rows.texts)
    if rows * _SELECTION_SHARE < _FEWEST_SELECTION:
        return {}
    mask = _mask_keeping_copies(split, task, min(_SELECTION_SHARE, _MAX_TUNING_ROWS / rows), 0)
    return _divided(split, mask, "tuning", "choosing the model") if mask.any() else {}


def hold_out_for_calibration(split: Split, task: Task) -> dict[str, Split]:
    """Divide a classifier's rows into "train" and "tuning", on which its temperature is fitted."""
    rows = len(split.rows.texts)
    if not task.labels or rows * _CALIBRATION_SHARE < FEWEST_CALIBRATION_ROWS:
        return {}
    share = min(_CALIBRATION_SHARE, _MAX_CALIBRATION_ROWS / rows)
    mask = _mask_keeping_copies(split, task, share, 0)
    if mask.sum() < FEWEST_CALIBRATION_ROWS:
        return {}
    return _divided(split, mask, "tuning", "calibrating the probabilities")


def only_calibrates(tuning: Split | None, task: Task) -> bool:
    """Return whether there are tuning rows, but too few for choosing the model to export."""
    is_small = tuning is not None and 2 * len(tuning.rows.texts) < _FEWEST_SELECTION
    return is_small and not task.several_labels


def deal_folds(task: Task, labels: np.ndarray, rows: TextRows, folds: int, seed: int) -> np.ndarray:
    """Return each row's fold. Folds are stratified by label, and duplicates share a fold."""
    originals = rows.originals() if rows.texts else np.arange(len(labels))
    distinct = np.unique(originals)
    if len(distinct) < folds:
        raise InputError(
            f"--num_folds={folds}, but there are only {len(distinct)} different rows. Lower it."
        )
    fold = np.zeros(len(labels), int)
    order = _shuffled_by_label(task, labels[distinct], np.random.default_rng(seed))
    fold[distinct[order]] = np.arange(len(distinct)) % folds
    return fold[originals]


def _mask_keeping_copies(split: Split, task: Task, fraction: float, seed: int) -> np.ndarray:
    """Like `_stratified_mask`, but with all copies of a row on the same side."""
    assert split.labels is not None
    originals = split.rows.originals()
    distinct = np.flatnonzero(originals == np.arange(len(originals)))
    mask = np.zeros(len(originals), bool)
    mask[distinct] = _stratified_mask(task, split.labels[distinct], fraction, seed)
    return mask[originals]


def _divided(split: Split, mask: np.ndarray, key: str, purpose: str) -> dict[str, Split]:
    assert split.labels is not None
    kept, held = np.flatnonzero(~mask), np.flatnonzero(mask)
    size = count(len(held), "row")
    log.info("Held out %s for %s, which leaves %s to train on.", size, purpose, f"{len(kept):,}")
    return {
        "train": replace(split, labels=split.labels[kept], rows=split.rows.take(kept)),
        key: Split(f"{split.name} (held out)", split.labels[held], split.rows.take(held)),
    }


def _shuffled_by_label(task: Task, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.lexsort((rng.permutation(len(labels)), task.strata(labels)))


def _stratified_mask(task: Task, labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about `fraction` of the rows, with the same mix of labels as the whole.

    The rows are ordered by label, at random within one, and taken at even steps. That gives each
    class, set of labels or range of scores its share. Every class keeps a training row.
    """
    rows = len(labels)
    rng = np.random.default_rng(seed % 2**64)
    order = _shuffled_by_label(task, labels, rng)
    size = min(max(round(rows * fraction), 1), rows - 1)
    mask = np.zeros(rows, bool)
    if size:
        mask[order[((np.arange(size) + rng.random()) * rows / size).astype(int)]] = True

    counts = task.label_counts(labels)
    for label in np.flatnonzero((counts > 0) & (task.label_counts(labels[~mask]) == 0)):
        mask[task.has_label(labels, int(label)).argmax()] = False
    # A row can always be spared from a class that has two, unless it stands for other labels too.
    if not mask.any() and counts.max(initial=0) > 1 and not task.several_labels:
        mask[order[task.has_label(labels, int(counts.argmax()))[order]][0]] = True
    return mask
