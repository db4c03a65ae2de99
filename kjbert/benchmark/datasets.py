"""Reads a GLUE task's rows, and generates the suites' data sets from them."""

import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kjbert.config.settings import DataSettings
from kjbert.data.glue.tasks import GlueTask, lookup_task
from kjbert.data.glue.tsv import Row, find_file, read_tsv
from kjbert.errors import InputError


def glue_task(data: DataSettings) -> GlueTask:
    """Return the job's GLUE task, and refuse a job that has none in a folder."""
    task = lookup_task(data.task_name)
    if task is None or not data.data_dir:
        raise InputError(
            "The peers and the generated data sets need a GLUE task in a folder. Give --task_name, "
            "and --data_dir or $GLUE_DIR. For tagging or question answering add "
            "--programs=kjbert,hf_grouped; to train on any other data, add --programs=kjbert."
        )
    return task


def glue_rows(data: DataSettings, split: str, count: int | None = None) -> list[Row]:
    """Return the rows of one split of the job's GLUE task, cut or repeated to `count` if given."""
    task = glue_task(data)
    path = getattr(data, f"{split}_dataset_path", None)
    path = path or find_file(task, data.data_dir or "", task.splits[split].file)
    rows = list(read_tsv(path, task, task.splits[split].layout, data.skip_bad_rows))
    if not rows:
        raise InputError(f"{path} has no examples. Check --data_dir and the file.")
    return list(itertools.islice(itertools.cycle(rows), count or len(rows)))


def write_for_peers(path: Path, rows: Iterable[Row]) -> str:
    """Write `rows` as the JSON Lines that the peers' scripts read, and return the path."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"texts": texts, "label": y}) + "\n" for texts, y in rows)
    return str(path)


def write_glue(path: Path, data: DataSettings, split: str, rows: Iterable[Row]) -> str:
    """Write `rows` as a TSV file with the columns of the task's `split`, and return the path."""
    task = glue_task(data)
    layout = task.splits[split].layout
    header = [*layout.texts, *(layout.label or ())[:1]]
    language = [layout.language] if layout.language else []
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("\t".join(["language"] * len(language) + [str(name) for name in header]) + "\n")
        for texts, label in rows:
            cells = [*language, *texts]
            if label is not None:
                cells.append(task.labels[int(label)] if task.labels else str(label))
            file.write("\t".join(cells) + "\n")
    return str(path)


def random_texts(rows: Sequence[Row], shortest: int, longest: int) -> Iterator[str]:
    """Yield stretches of `shortest` to `longest` words from the rows, endlessly and repeatably."""
    words = [word for texts, _ in rows for word in texts[0].split()] or ["text"]
    words *= longest // len(words) + 1
    generator = random.Random(0)
    while True:
        length = generator.randint(shortest, longest)
        start = generator.randint(0, len(words) - length)
        yield " ".join(words[start : start + length])
