"""The model and the rows that peers get, and the data sets that suites generate from GLUE's."""

import csv
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kjbert.config.settings import DataSettings, ModelSettings
from kjbert.data.glue.tasks import GlueTask, lookup_task
from kjbert.data.glue.tsv import Row, find_file, read_tsv
from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.storage import paths
from kjbert.weights.hubs import fetch
from kjbert.weights.source import open_source

# English news text has about 1.3 tokens a word, so these span the lengths up to 512.
_LONG_TEXT_WORDS = (10, 400)
_SHORT_TEXT_WORDS = (5, 15)


def model_for_peers(settings: ModelSettings, peers: Sequence[str]) -> dict[str, Any]:
    """Find the job's model in Hugging Face's layout, which is the one that all peers read."""
    source, name = open_source(settings), settings.initial_checkpoint or ""
    folder = None
    if source.kind == "huggingface":
        folder = paths.local(name) if paths.is_dir(name) else fetch(name)
    if not (folder and source.vocabulary and (folder / "model.safetensors").is_file()):
        raise InputError(
            "The peers need a Hugging Face model with its tokenizer and model.safetensors, and "
            f"--initial_checkpoint={name} is not one. Give such a model, or add --programs=kjbert."
        )
    family = family_of(source.architecture)
    has_words = (folder / "vocab.txt").is_file() and not source.vocabulary.rules
    reads_text = has_words == (family.tokenizer_kind == "WordPiece")
    if "keras_nlp" in peers and not (
        family.keras_nlp and family.keras_nlp.has_classifier and reads_text
    ):
        raise InputError(
            f"Stock KerasNLP has no classifier that reads text for {name}. Leave it out, with "
            "--programs=kjbert,hf_grouped."
        )
    # So that no contestant is the one who waits for the disk.
    with (folder / "model.safetensors").open("rb") as file:
        while file.read(1 << 20):
            pass
    return {
        "model": str(folder),
        "class_prefix": family.class_prefix,
        "lower_case": source.vocabulary.lower_case,
        "max_seq_length": min(128, source.architecture.max_position_embeddings),
    }


def glue_task(data: DataSettings) -> GlueTask:
    task = lookup_task(data.task_name)
    if task is None or not data.data_dir:
        raise InputError(
            "The peers and the generated data sets need a GLUE task in a folder. Give --task_name, "
            "and --data_dir or $GLUE_DIR. For tagging or question answering add "
            "--programs=kjbert,hf_grouped; to train on any other data, add --programs=kjbert."
        )
    return task


def glue_rows(data: DataSettings, key: str) -> list[Row]:
    """The rows of one split, from the file that kjbert reads."""
    task = glue_task(data)
    split = task.splits[key]
    path = getattr(data, f"{key}_dataset_path", None)
    path = path or find_file(task, data.data_dir or "", split.file)
    rows = list(read_tsv(path, task, split.layout, data.skip_bad_rows))
    if not rows:
        raise InputError(f"{path} has no examples. Check --data_dir and the file.")
    return rows


def write_for_peers(path: Path, rows: Iterable[Row]) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"texts": texts, "label": y}) + "\n" for texts, y in rows)
    return str(path)


def write_glue(path: Path, task: GlueTask, key: str, rows: Iterable[Row]) -> str:
    """Write a TSV with the names of the split's columns."""
    layout = task.splits[key].layout
    header = [*layout.texts, *(layout.label or ())[:1]]
    first = [layout.language] if layout.language else []
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("\t".join(["language"] * len(first) + [str(name) for name in header]) + "\n")
        for texts, label in rows:
            cells = [*first, *texts]
            if label is not None:
                cells.append(task.labels[int(label)] if task.labels else str(label))
            file.write("\t".join(cells) + "\n")
    return str(path)


def repeated(rows: Sequence[Row], count: int) -> Iterator[Row]:
    return itertools.islice(itertools.cycle(rows), count)


def long_texts(rows: Sequence[Row]) -> Iterator[Row]:
    """Give each row a first text whose length is uniform up to about 512 tokens."""
    for (texts, label), passage in zip(rows, _passages(rows, *_LONG_TEXT_WORDS), strict=False):
        yield (passage, *texts[1:]), label


def write_short_tables(files: Sequence[Path], rows: Sequence[Row], count: int) -> None:
    """Write `count` labelled short texts to each CSV file."""
    passages = _passages(rows, *_SHORT_TEXT_WORDS)
    for path in files:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label"])
            writer.writerows((next(passages), ("no", "yes")[i % 2]) for i in range(count))


def _passages(rows: Sequence[Row], fewest: int, most: int) -> Iterator[str]:
    """Seeded stretches of the rows' running text, without end."""
    words = [word for texts, _ in rows for word in texts[0].split()] or ["text"]
    words *= most // len(words) + 1
    chance = random.Random(0)
    while True:
        length = chance.randint(fewest, most)
        start = chance.randint(0, len(words) - length)
        yield " ".join(words[start : start + length])
