"""Toy data for the tasks that read tokens, and ways to read it without training."""

import itertools
import json

import numpy as np

from kjbert.config.parse import parse_train
from kjbert.data.cached import load_training_data
from tests.toys import toy_architecture, toy_vocabulary

PLAIN = ["the", "is", "was", "film", "zoo"]
KINDS = {"red": "COLOUR", "blue": "COLOUR", "good": "VIEW", "awful": "VIEW"}


def sentences(count, seed=0):
    """(words, tags in BIO). Neighbours of one kind are one entity."""
    rng, found = np.random.default_rng(seed), []
    for i in range(count):
        words = rng.choice([*PLAIN, *PLAIN, *KINDS], 3 + i % 9 + 30 * (i % 20 == 7)).tolist()
        kinds = [None, *map(KINDS.get, words)]
        pairs = itertools.pairwise(kinds)
        found.append((words, [f"{'BI'[a == b]}-{b}" if b else "O" for a, b in pairs]))
    return found


def conll(rows, gap=" "):
    return "".join("".join(f"{w}{gap}{t}\n" for w, t in zip(*r, strict=True)) + "\n" for r in rows)


def questions(count, seed=0, bare=False):
    """The answer is "red blue", somewhere in a context that may take several windows."""
    rng, found = np.random.default_rng(seed), []
    for i in range(count):
        before, after = (
            "".join(f"{w} " for w in rng.choice(PLAIN, rng.integers(14))) for _ in "ab"
        )
        has = not (bare and i % 3 == 0)
        context = f"{before}{'red blue' if has else 'film'} {after}was"
        answers = [{"text": "red blue", "answer_start": len(before)}] * has
        found.append(
            {"id": f"q{i}", "question": "is good?", "context": context, "answers": answers}
        )
    return found


def squad(rows, articles=2):
    paragraphs = [
        {"context": row["context"], "qas": [{k: row[k] for k in ("id", "question", "answers")}]}
        for row in rows
    ]
    parts = np.array_split(paragraphs, articles)
    return json.dumps({"version": "v2.0", "data": [{"paragraphs": list(p)} for p in parts]})


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def saved(path, text):
    path.write_text(text)
    return path


def read(path, *flags):
    """The data of a job that trains on all rows of `path`."""
    held = [] if any("eval_dataset" in flag for flag in flags) else ["--validation_fraction=0"]
    job = ["--initial_checkpoint=unused", "--job-dir=unused", f"--train_dataset_path={path}"]
    settings = parse_train([*job, *held, *flags])
    return load_training_data(
        settings.data,
        settings.stages,
        architecture=toy_architecture(),
        vocabulary=toy_vocabulary(),
        trained_task=None,
        seed=0,
    )
