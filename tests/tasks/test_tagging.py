"""A tagger's files and scores."""

import re

import numpy as np
import pandas as pd
import pytest
from seqeval import metrics as seqeval

from kjbert.errors import InputError
from kjbert.tasks.entities import entities_of, prefixes_of
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import UNREAD, object_array
from tests.tasks.toys import conll, jsonl, read, saved, sentences

ROWS = sentences(24)


def rewritten(prefixes):
    for words, tags in ROWS:
        new = ["O"] * len(tags)
        for first, stop, kind in entities_of(tags):
            new[first:stop] = (f"{prefix}-{kind}" for prefix in prefixes(stop - first))
        yield words, new


def spans(as_span, key):
    for words, tags in ROWS:
        sentence = Sentence.of_text(Words(words), "treebank")
        found = [as_span(*sentence.characters(each), each.kind) for each in entities_of(tags)]
        yield {"text": " ".join(words), key: found}


def conllu():
    for words, tags in ROWS:
        yield f"# text = {' '.join(words)}\n1-2\tboth" + "\t_" * 8 + "\n"
        for number, (word, tag) in enumerate(zip(words, tags, strict=True), 1):
            yield f"{number}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n"
        yield "\n"


LISTS = [{"tokens": words, "ner_tags": tags} for words, tags in ROWS]
FILES = {
    "tabs.tsv": conll(ROWS, "\t").replace("\n", "\r\n"),
    "columns.txt": "-DOCSTART- -X- O\n\n" + conll(ROWS, " NN "),
    "iob1.conll": conll(rewritten(lambda size: "I" * size)),
    "bioes.conll": conll(rewritten(prefixes_of)),
    "universal.conllu": "".join(conllu()),
    "lists.jsonl": jsonl(LISTS),
    "lists.parquet": None,
    "doccano.jsonl": jsonl(spans(lambda *span: span, "label")),
    "prodigy.jsonl": jsonl(spans(lambda a, b, c: {"start": a, "end": b, "label": c}, "spans")),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_examples(name, tmp_path):
    if FILES[name] is None:
        pd.DataFrame(LISTS).to_parquet(tmp_path / name)
    else:
        saved(tmp_path / name, FILES[name])
    found, clean = read(tmp_path / name), read(saved(tmp_path / "clean.conll", conll(ROWS)))
    assert found.task.labels == ("O", "B-COLOUR", "I-COLOUR", "B-VIEW", "I-VIEW")
    np.testing.assert_array_equal(found.train.token_ids, clean.train.token_ids)
    np.testing.assert_array_equal(found.train.targets, clean.train.targets)


@pytest.mark.parametrize("length", [5, 8, 24, 128])
def test_each_word_is_read_once_whatever_the_windows(length, tmp_path):
    data = read(saved(tmp_path / "a.conll", conll(ROWS)), f"--max_seq_length={length}")
    read_tags = [data.task.labels[k] for k in data.train.targets if k != UNREAD]
    assert read_tags == [tag for _, tags in ROWS for tag in tags]
    assert data.training_examples.lengths.max() <= length


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(10))
def test_scores_equal_seqevals(prefixes, seed):
    rng = np.random.default_rng(seed)
    names = ("O", *(f"{prefix}-{kind}" for kind in ("A", "B-C") for prefix in prefixes))
    true = [rng.integers(len(names), size=rng.integers(1, 12)) for _ in range(30)]
    own = [np.where(rng.random(len(k)) < 0.7, k, rng.permutation(k)) for k in true]
    true_tags, own_tags = ([[names[k] for k in row] for row in rows] for rows in (true, own))
    labels = object_array(Sentence("", np.zeros((len(t), 2), int), tuple(t)) for t in true_tags)
    task, logits = Tagging(names), object_array(np.eye(len(names))[k] for k in own)
    found = task.score(task.outcomes(labels, logits), labels)
    for name in ("precision", "recall", "f1"):
        assert found[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true_tags, own_tags))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.jsonl",
            jsonl([LISTS[0], {"tokens": ["a", "b"], "ner_tags": ["O"]}]),
            "a.jsonl, line 2: there are 2 tokens and 1 tag",
        ),
        (
            "a.jsonl",
            jsonl([{"text": "red blue film", "label": [[0, 8, "COLOUR"], [4, 13, "VIEW"]]}]),
            "a.jsonl, line 1: the spans 'red blue' (COLOUR, 0 to 8) and 'blue film'",
        ),
        ("a.conll", "the O\nis O\n\nis O\nzoo B-PLACE\n", "a.conll, line 5: training never saw"),
    ],
)
def test_bad_rows_are_named(name, text, message, tmp_path):
    bad = f"--eval_dataset_path={saved(tmp_path / name, text)}"
    with pytest.raises(InputError, match=re.escape(message)):
        read(saved(tmp_path / "clean.conll", conll(ROWS)), bad)
