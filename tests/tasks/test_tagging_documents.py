"""A tagger is given inputs like those that it was trained on."""

import json
import shutil

import numpy as np
import pytest

import kjbert
from kjbert.tasks.sentences import sentence_starts
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import object_array
from tests.commands import metrics, train_here
from tests.tasks.toys import conll, jsonl, read, saved, sentences

ROWS = [([*words, "."], [*tags, "O"]) for words, tags in sentences(40, 3)]
TEXTS = [" ".join(words).capitalize() for words, _ in ROWS[:12]]


def entities(model, texts, gap):
    """Those found in each text alone, with their offsets in the joined texts."""
    found, offset = [], 0
    for text, line in zip(texts, model.predict(texts), strict=True):
        found += [e | {k: e[k] + offset for k in ("start", "end")} for e in line["entities"]]
        offset += len(text) + len(gap)
    return found


def documents(size):
    for first in range(0, len(ROWS), size):
        words, tags = (
            [x for row in part for x in row]
            for part in zip(*ROWS[first : first + size], strict=True)
        )
        yield {"tokens": words, "ner_tags": tags}


def stored_by_eb57996(model, folder):
    shutil.copytree(model, folder)
    stored = json.loads((folder / "kjbert.json").read_text())
    for name in ("context_words", "entities_cross_lines"):
        stored["task"].pop(name, None)
    (folder / "kjbert.json").write_text(json.dumps(stored | {"format_version": 2}))
    return folder


@pytest.mark.parametrize("gap", ["\n", "\r\n\r\n", " "])
def test_a_document_gets_the_entities_of_its_sentences(jobs, tmp_path, gap):
    folder = jobs.trained("tagging") / "model"
    for model in map(kjbert.load, (folder, stored_by_eb57996(folder, tmp_path / "old"))):
        expected = entities(model, TEXTS, gap)
        assert model.predict([gap.join(TEXTS)]) == [{"entities": expected}] and len(expected) > 9


def test_a_job_validates_on_documents_as_on_their_sentences(jobs, tmp_path):
    """With frozen layers, whose outputs are kept for each of the model's inputs."""
    whole = saved(tmp_path / "whole.jsonl", jsonl(documents(20)))
    flags = [f"--eval_dataset_path={whole}", "--freeze_layers=1", "--max_steps=4"]
    job = train_here(tmp_path / "job", *jobs.flags("tagging"), *flags)
    expected = kjbert.load(job).evaluate(saved(tmp_path / "sentences.conll", conll(ROWS)))
    for name in ("loss", "accuracy"):
        assert metrics(job)["eval"][name] == pytest.approx(expected[name], abs=1e-5)


def test_a_tagger_of_documents_reads_them_whole(tmp_path):
    data = read(saved(tmp_path / "documents.jsonl", jsonl(documents(10))))
    assert data.task.context_words == max(len(row["tokens"]) for row in documents(10))
    assert not any(row.inference_windows for row in data.train.labels)
    assert read(saved(tmp_path / "sentences.conll", conll(ROWS))).task.context_words == 0
    assert Tagging(max_seq_length=512).context_words == 512  # as eb57996 stored such a model
    assert Tagging.of_head(("O", "B-X"), max_seq_length=512).context_words == 0  # a published one


@pytest.mark.parametrize(("end", "found"), [(3, ["red", "blue"]), (8, ["red\nblue"])])
def test_entities_cross_a_line_break_only_if_the_training_data_did(tmp_path, end, found):
    rows = [{"text": "red\nblue film", "label": [[0, end, "X"]]}]
    task = read(saved(tmp_path / "spans.jsonl", jsonl(rows))).task
    logits = object_array([np.eye(3)[[1, 2, 0]]])  # B-X, I-X, O
    (line,) = task.predictions(logits, [Sentence.of_text(rows[0]["text"], task.split_by)])
    assert [entity["text"] for entity in line["entities"]] == found


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. J. Lee of the U.S. Navy paid 3.5 million. ", '"Why?" he asked. ', "Nobody knew."],
        ["12. Ann Lee ( Wales ) won . ", "Then she left . "],
        ["we met mr. lee. ", "he was late"],
        ["他来了。", "她走了。"],
    ],
)
def test_sentence_boundaries(expected):
    assert sentence_starts("".join(expected)) == np.cumsum([*map(len, expected[:-1])]).tolist()


def test_words_and_tags_that_look_like_formulas_stay_text():
    sentence = Sentence.of_text(Words(["=1+1", "@ann", "+x", '"=A1"', "-3", "a"]), "treebank")
    task = Tagging(("=tag", "X"), has_entities=False)
    (text,) = task.test_files(object_array([np.eye(2)[[1] * 5 + [0]]]), [sentence]).values()
    assert text == "'=1+1\tX\n'@ann\tX\n'+x\tX\n'\"=A1\"\tX\n-3\tX\na\t'=tag\n\n"
