"""Puts together each example's result, from a forward pass that takes them in any groups."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.passages import inference_windows
from kjbert.tasks import Task
from kjbert.tasks.tokens import UNREAD, object_array

# Some examples' indices, and their results: a row for each example, pick or token.
Parts = Iterator[tuple[np.ndarray, np.ndarray]]
Runner = Callable[[Examples, np.ndarray], Parts]  # on the examples of these indices

_AT_A_TIME = 1024  # long examples whose windows' rows are held


def gather(
    task: Task, run: Runner, examples: Examples, own: slice = slice(None), judged: bool = False
) -> np.ndarray:
    """The logits, or if `judged` the outcomes, made part by part. Rows but the `own` are 0."""

    def kept(share: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return task.outcomes(examples.truth[share], logits) if judged else logits

    indices = np.arange(len(examples))
    parts: Parts
    if examples.targets is None:
        none = np.zeros((0, task.num_outputs), np.float32)
        parts = run(examples, indices[own])
    else:
        none, parts = object_array(()), _of_picks(task, run, examples, own)
    none = kept(indices[:0], none)
    result = np.zeros((len(examples), *none.shape[1:]), none.dtype)
    for share, logits in parts:
        result[share] = kept(share, logits)
    return result


def _of_picks(task: Task, run: Runner, examples: Examples, own: slice) -> Parts:
    """Some examples and their logits, as soon as all their windows are through."""
    windows, firsts = inference_windows(task, examples)
    counts, wanted = np.diff(firsts), np.zeros(len(examples), bool)
    owners, wanted[own] = np.repeat(np.arange(len(examples)), counts), True
    assert windows.targets is not None
    picks = np.add.reduceat(windows.targets != UNREAD, windows.offsets[:-1], dtype=int)
    held: dict[int, np.ndarray] = {}
    for share, logits in run(windows, np.flatnonzero(wanted[owners])):
        held.update(zip(share.tolist(), np.split(logits, picks[share].cumsum()), strict=False))
        np.subtract.at(counts, owners[share], 1)
        done = np.unique(owners[share][counts[owners[share]] == 0])
        whole = (np.concatenate([held.pop(w) for w in range(*firsts[i : i + 2])]) for i in done)
        yield done, object_array(whole)


def over_windows(run: Runner, window: int | None) -> Runner:
    """Gives an example that is longer than `window` the mean of its windows' rows."""
    if not window:
        return run

    def averaged(examples: Examples, indices: np.ndarray) -> Parts:
        for start in range(0, len(indices), _AT_A_TIME):
            share = indices[start : start + _AT_A_TIME]
            windows, firsts = replace(examples.take(share), weights=None).split(window)
            parts = run(windows, np.arange(len(windows)))
            order, rows = map(np.concatenate, zip(*parts, strict=True))
            sums = np.add.reduceat(rows[np.argsort(order)], firsts[:-1])
            yield share, sums / np.diff(firsts)[:, None].astype(np.float32)

    return averaged
