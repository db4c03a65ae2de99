"""The rows that are held out for validation when no file gives them."""

import logging

import numpy as np

from kjbert.data.readers.reader import Split
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)


def hold_out(split: Split, task: Task, fraction: float, seed: int) -> dict[str, Split]:
    """Divide labelled texts into "train" and "eval"."""
    labels = split.labels
    assert labels is not None
    mask = held_out(task, labels, fraction, seed)
    if not mask.any():
        raise InputError(
            f"{split.name} has too few rows to hold any out for validation. Add rows, give "
            "--eval_dataset_path, or set --validation_fraction=0."
        )
    kept, held = (split.rows.take(np.flatnonzero(rows)) for rows in (~mask, mask))
    log.info(
        "Held out %s for validation (--validation_fraction), which leaves %s to train on.",
        *(count(len(held.texts), "row"), f"{len(kept.texts):,}"),
    )
    return {
        "train": Split(split.name, labels[~mask], kept),
        "eval": Split(f"{split.name} (held out)", labels[mask], held),
    }


def held_out(task: Task, labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of the rows, alike in its labels to the whole.

    The rows are ordered by label, at random within one, and taken at even steps. That gives each
    class, set of labels or range of scores its share. No class leaves training altogether.
    """
    rows = len(labels)
    rng = np.random.default_rng(seed % 2**64)
    order = np.lexsort((rng.permutation(rows), task.strata(labels)))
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
