"""Classify the same rows over and over with the transformers pipeline, and report each batch."""

import itertools

import torch
from peer_job import ProgressFile, read_job, read_rows
from transformers import pipeline


def _main() -> None:
    job = read_job()
    torch.set_num_threads(job["threads"])
    classify = pipeline("text-classification", model=job["model"], device="cpu")
    columns, _ = read_rows(job["rows"])
    names = ("text", "text_pair")
    rows = [dict(zip(names, texts, strict=False)) for texts in zip(*columns, strict=True)]
    progress, size = ProgressFile(job["progress"]), job["batch_size"]
    results = classify(
        (row for row in itertools.cycle(rows)),
        batch_size=size,
        truncation=True,
        max_length=job["max_seq_length"],
        top_k=None,
    )
    for done, _ in enumerate(results, 1):
        if done % size == 0:
            progress.write(step=done // size, tokens=size)


if __name__ == "__main__":
    _main()
