"""Toy search data: a query and its documents share one letter, among words that mean nothing."""

import csv
import gzip
import json
import string

import numpy as np

from kjbert.config.parse import parse_train
from kjbert.data.load import load_job_data
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.sentence_encoder import SentenceEncoder
from tests.commands import FILLERS
from tests.toys import toy_architecture, toy_vocabulary

TOPICS = [a + b for a in string.ascii_lowercase[:6] for b in string.digits[:6]]


def text(topic, rng, words):
    """Both characters of `topic` as words, among so many others."""
    return " ".join(rng.permutation([*topic, *rng.choice(FILLERS, words)]))


def pairs(count, seed=0):
    """(query, positive, negative), of which no text comes twice."""
    rng, rows, seen = np.random.default_rng(seed), [], set()
    while len(rows) < count:
        own, other = (TOPICS[i] for i in rng.permutation(len(TOPICS))[:2])
        row = text(own, rng, 2), text(own, rng, 3 + len(rows) % 5), text(other, rng, 4)
        if seen.isdisjoint(row):
            seen.update(row)
            rows.append(row)
    return rows


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        delimiter = "\t" if path.suffix == ".tsv" else ","
        csv.writer(file, delimiter=delimiter).writerows([header, *rows] if header else rows)
    return path


def write_jsonl(path, rows):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_beir(folder, splits=(("train", 120), ("test", 30))):
    """A document for each topic, and queries that are each about one."""
    rng, queries = np.random.default_rng(0), []
    (folder / "qrels").mkdir(parents=True)
    corpus = [{"_id": f"d{t}", "title": t[0], "text": text(t[1], rng, 4)} for t in TOPICS]
    write_jsonl(folder / "corpus.jsonl.gz", corpus)
    for split, count in splits:
        rows = []
        for topic in rng.choice(TOPICS, count):
            rows.append((len(queries), f"d{topic}", 1))
            queries.append({"_id": str(len(queries)), "text": text(topic, rng, 4)})
        write_csv(folder / "qrels" / f"{split}.tsv", ["query-id", "corpus-id", "score"], rows)
    write_jsonl(folder / "queries.jsonl", queries)
    return folder


def load(path, *flags, arch=None, **modules):
    """The data of a training job on `path`, for a toy model with these `SentenceEncoder` fields."""
    arch = arch or toy_architecture()
    settings = parse_train(
        [
            f"--train_dataset_path={path}",
            "--initial_checkpoint=unused",
            "--job-dir=unused",
            *map(str, flags),
        ]
    )
    return load_job_data(
        settings.data,
        settings.stages,
        architecture=arch,
        vocabulary=toy_vocabulary(),
        trained_task=None,
        seed=settings.training.seed,
        encoder=lambda: Embedding(
            encoder=SentenceEncoder(arch.hidden_size, **modules), max_seq_length=40
        ),
    )
