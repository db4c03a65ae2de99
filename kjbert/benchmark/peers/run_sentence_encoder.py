"""Find the fastest setting of sentence-transformers, and then embed the same rows over and over."""

import itertools
import os
import time
from typing import Any

import numpy as np
import torch
from peer_job import ProgressFile, read_job, read_rows
from sentence_transformers import SentenceTransformer

_BATCH_SIZES = (8, 16, 32, 64, 128)
# A trial has about this many characters, and a round twice as many. `encode` sorts the rows of each
# by length, so they need enough rows for its batches to have little padding.
_TRIAL_CHARACTERS, _FEWEST_ROWS = 55_000, 256


def _main() -> None:
    job = read_job()
    threads, ([texts], _) = job["threads"], read_rows(job["rows"])
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes of a pool, which has one for each core
    models = {
        name: SentenceTransformer(job["model"], device="cpu").to(getattr(torch, name))
        for name in job["precisions"]
    }
    pools = {
        name: model.start_multi_process_pool(["cpu"] * threads) if threads > 1 else None
        for name, model in models.items()
    }

    def encode(rows: list[str], precision: str, processes: int, batch_size: int) -> Any:
        pooled = {"pool": pools[precision], "chunk_size": -(-len(rows) // processes)}
        options = pooled if processes > 1 else {}
        return models[precision].encode(rows, batch_size=batch_size, **options)

    trial = texts[: max(_FEWEST_ROWS, _TRIAL_CHARACTERS * len(texts) // len("".join(texts)))]
    spent = dict.fromkeys(itertools.product(models, {1, threads}, _BATCH_SIZES), 0.0)
    for setting in spent:
        encode(texts[:16], *setting)  # This also waits for a pool to start.
    while len(spent) > 1:  # Each round drops the slower half.
        for setting in spent:
            start = time.perf_counter()
            encode(trial, *setting)
            spent[setting] += time.perf_counter() - start
        spent = dict(sorted(spent.items(), key=lambda item: item[1])[: len(spent) // 2])
    (best,) = spent
    np.save(job["vectors"], encode(trial, *best))

    progress, rows = ProgressFile(job["progress"]), itertools.cycle(texts)
    names, size = ("precision", "processes", "batch_size"), min(2 * len(trial), len(texts))
    progress.write(step=0, tokens=0, setting=dict(zip(names, best, strict=True)))
    for step in itertools.count(1):
        encode(list(itertools.islice(rows, size)), *best)
        progress.write(step=step, tokens=size)


if __name__ == "__main__":
    _main()
