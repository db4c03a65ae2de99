"""Small tables for jobs on a user's own rows."""

import csv
import json

import numpy as np

from tests.commands import toy_rows

COLOURS = ["blue", "green", "red"]


def without_data(toy, *also):
    """The toy's flags, without its data and those that start as `also`. They hold rows out."""
    kept = [flag for flag in toy if not flag.startswith(("--data_dir", "--task_name", *also))]
    return [*kept, "--num_folds="]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_table(path, rows):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path


def labelled_rows(problem, count, seed):
    """The toy's texts. A label tells which colours, or whether "good" or "bad", they hold."""
    rng, rows = np.random.default_rng(seed), []
    for i, (text, good) in enumerate(toy_rows(count, seed)):
        words = ["the" if word in COLOURS else word for word in text.split()]
        size = 1 if problem == "single_label" else rng.integers(1, 3)
        colours = sorted(map(str, rng.choice(COLOURS, size, replace=False)))
        if problem != "regression":  # a mention in every other place, or learning takes long
            words[::2] = np.resize(colours, len(words[::2]))
        labels = {"single_label": colours[0], "multi_label": colours, "regression": 0.5 + good}
        rows.append({"id": f"r{i}", "text": " ".join(words), "label": labels[problem]})
    return rows
