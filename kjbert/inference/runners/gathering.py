"""Collects each example's result from a forward pass that finishes them in any order."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.passages import inference_windows
from kjbert.inference.runners.retrieval import Outputs, retrieve
from kjbert.tasks import Task
from kjbert.tasks.tokens import UNREAD, object_array

# Batches of results: the examples' indices, and a row for each example, position or token.
Parts = Iterator[tuple[np.ndarray, np.ndarray]]
Runner = Callable[[Examples, np.ndarray], Parts]  # runs the examples with these indices

_AT_A_TIME = 1024  # how many long examples are split into windows at once


def gather(
    task: Task, run: Runner, examples: Examples, own: slice = slice(None), as_outcomes: bool = False
) -> np.ndarray:
    """Return the examples' logits, or else their outcomes. Rows outside the slice `own` are 0."""

    def converted(batch: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return task.outcomes(examples.truth[batch], logits) if as_outcomes else logits

    indices = np.arange(len(examples))
    parts: Parts
    if examples.documents is not None:
        empty = object_array(())
        parts = retrieve(task, outputs_of(task, run), examples, indices[own])
    elif examples.targets is None:
        empty = np.zeros((0, task.num_outputs), np.float32)
        parts = run(examples, indices[own])
    else:
        empty, parts = object_array(()), _join_windows(task, run, examples, own)
    empty = converted(indices[:0], empty)
    result = np.zeros((len(examples), *empty.shape[1:]), empty.dtype)
    for batch, logits in parts:
        result[batch] = converted(batch, logits)
    return result


def outputs_of(task: Task, run: Runner) -> Outputs:
    """Return a function that gives the logits of the examples at some indices."""

    def outputs(examples: Examples, indices: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(indices, return_inverse=True)
        result = np.zeros((len(wanted), task.num_outputs), np.float32)
        for batch, logits in run(examples, wanted):
            result[wanted.searchsorted(batch)] = logits
        return result[places]

    return outputs


def _join_windows(task: Task, run: Runner, examples: Examples, subset: slice) -> Parts:
    """Yield examples of a per-token task with their logits, once all their windows have run."""
    windows, first_windows = inference_windows(task, examples)
    counts = np.diff(first_windows)  # of each example's windows that have still to run
    owners = np.repeat(np.arange(len(examples)), counts)  # each window's example
    is_wanted = np.isin(owners, np.arange(len(examples))[subset])
    assert windows.targets is not None
    positions = np.add.reduceat(windows.targets != UNREAD, windows.offsets[:-1], dtype=int)
    pending: dict[int, np.ndarray] = {}
    for batch, logits in run(windows, np.flatnonzero(is_wanted)):
        by_window = np.split(logits, positions[batch].cumsum())[:-1]
        pending.update(zip(batch.tolist(), by_window, strict=True))
        np.subtract.at(counts, owners[batch], 1)
        done = np.unique(owners[batch][counts[owners[batch]] == 0])
        joined = (
            np.concatenate([pending.pop(w) for w in range(*first_windows[i : i + 2])]) for i in done
        )
        yield done, object_array(joined)


def over_windows(run: Runner, window: int | None) -> Runner:
    """Wrap `run`, so that an example longer than `window` gets the mean of its windows' rows."""
    if not window:
        return run

    def averaged(examples: Examples, indices: np.ndarray) -> Parts:
        for start in range(0, len(indices), _AT_A_TIME):
            batch = indices[start : start + _AT_A_TIME]
            windows, first_windows = replace(examples.take(batch), weights=None).split(window)
            parts = run(windows, np.arange(len(windows)))
            order, rows = map(np.concatenate, zip(*parts, strict=True))
            sums = np.add.reduceat(rows[np.argsort(order)], first_windows[:-1])
            yield batch, sums / np.diff(first_windows)[:, None].astype(np.float32)

    return averaged
