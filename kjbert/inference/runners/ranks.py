"""Lets other ranks run the model for rank 0, which alone reads the input and writes the output."""

import queue
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import xxhash

from kjbert.data.examples import Examples
from kjbert.distributed.group import ProcessGroup
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import Parts, Runner

_FIELDS = ("token_ids", "segment_ids", "offsets", "targets", "prompt_lengths")


def on_all_ranks(
    group: ProcessGroup, predictor: Predictor, pooling: str | None, work: Callable[[], object]
) -> None:
    """Do `work` on rank 0, and let whichever rank is free compute each call of `predictor`.

    The calls are for the vectors of `pooling`, or without one for logits. To keep all ranks busy,
    `work` must make them from as many threads as there are ranks.
    """
    if group.size == 1:
        work()
        return
    checksum, weights = xxhash.xxh3_128(), predictor.model.weights
    for name in sorted(weights):
        checksum.update(np.ascontiguousarray(weights[name]).data)
    del weights  # so that packing can free them
    encoder = predictor.architecture.encoder
    options = {"--precision": predictor.precision, "--pooling": pooling or str(encoder or "")}
    group.check_same(options | {"--max_seq_length": str(predictor.task.max_seq_length)})
    group.check_same({"the model": checksum.hexdigest()}, quote=False)
    local = predictor.runner(pooling)
    if not group.leads:
        while request := group.receive(0):
            indices = request.pop("indices")
            order, rows = zip(*local(Examples(**cast(Any, request)), indices), strict=True)
            group.send(0, {"indices": np.concatenate(order), "rows": np.concatenate(rows)})
        return
    free = queue.SimpleQueue[int]()
    for rank in reversed(range(group.size)):
        free.put(rank)
    predictor.replace_runner(pooling, partial(_run_on_free_rank, group, free, local))
    work()
    for rank in range(1, group.size):
        group.send(rank, {})


def _run_on_free_rank(
    group: ProcessGroup,
    free: queue.SimpleQueue[int],
    local: Runner,
    examples: Examples,
    indices: np.ndarray,
) -> Parts:
    rank = free.get()
    try:
        if rank == 0 or not len(indices):
            yield from local(examples, indices)
        else:
            fields = {name: a for name in _FIELDS if (a := getattr(examples, name)) is not None}
            group.send(rank, fields | {"indices": indices})
            answer = group.receive(rank)
            yield answer["indices"], answer["rows"]
    finally:
        free.put(rank)
