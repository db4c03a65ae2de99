"""Decides whether a stored head serves a task, and draws the weights that a checkpoint lacks."""

import zlib

import numpy as np

from kjbert.tasks import Task


def head_columns(outputs: int | None, stored: Task | None, task: Task) -> list[int] | None:
    """Return the stored head's column for each output of `task`, or None if it does not fit.

    That head has `outputs` columns, and was trained for the task `stored`, if that is known.
    """
    if outputs != task.num_outputs:
        return None
    in_order = list(range(task.num_outputs))
    if stored is None:
        return in_order
    if not task.shares_head_with(stored):
        return None
    if stored.name and task.name and stored.name != task.name:
        return None  # CoLA's 0 and 1 are not MRPC's
    for normalize in (str, str.casefold):
        old, new = ([normalize(label) for label in t.labels] for t in (stored, task))
        if task.labels and len(set(old)) == len(old) and set(old) == set(new):
            return [old.index(label) for label in new]
    return in_order if is_unnamed(stored) or is_unnamed(task) else None


def known_columns(stored: Task | None, task: Task) -> dict[int, int]:
    """Map the index of each label of `task` that the `stored` task has too to its column there."""
    if stored is None or stored.problem_type != task.problem_type:
        return {}
    if stored.name not in (None, task.name):
        return {}
    columns = {label: column for column, label in enumerate(stored.labels)}
    return {k: columns[label] for k, label in enumerate(task.labels) if label in columns}


def is_unnamed(task: Task | None) -> bool:
    """Return whether a task's labels are only the numbers 0, 1, 2…, as in TFRecords."""
    return task is None or all(label == str(i) for i, label in enumerate(task.labels))


def draw(name: str, shape: tuple[int, ...], stddev: float, seed: int) -> np.ndarray:
    """Initialize one weight as BERT does. The values depend only on the seed and the name."""
    if name.endswith(("/bias", "/beta", "/gamma")):
        return np.full(shape, name.endswith("/gamma"), np.float32)
    rng = np.random.default_rng([seed % 2**64, zlib.crc32(name.encode())])
    values = rng.standard_normal(shape, np.float32)
    flat = values.reshape(-1)
    outside = np.flatnonzero(np.abs(flat) > 2)
    while outside.size:  # a normal truncated at two standard deviations
        flat[outside] = rng.standard_normal(outside.size, np.float32)
        outside = outside[np.abs(flat[outside]) > 2]
    values *= np.float32(stddev)
    return values
