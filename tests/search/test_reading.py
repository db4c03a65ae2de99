"""Search data in the forms that people have, the queries that are held out, and bad input."""

import json

import numpy as np
import pytest

from kjbert.errors import InputError
from kjbert.training.schedule import Schedule
from tests.search.steps import EncoderRun
from tests.search.toys import load, pairs, write_beir, write_csv, write_jsonl
from tests.steps import DROPPING

ROWS = pairs(12)
WHOLE = "--validation_fraction=0"


def judged(queries):
    """Each query's text, with the texts of its relevant documents and of its negatives."""
    return {
        (
            q.text,
            *(frozenset(q.corpus.texts[i] for i in each) for each in (q.relevant, q.negatives)),
        )
        for q in queries
    }


def objects(*texts):
    return [{"docid": "7", "title": text[0], "text": text[2:]} for text in texts]


FORMS = {
    "anchor": lambda path: write_csv(path / "a.csv", ["Anchor", "Positive", "negative_1"], ROWS),
    "lists": lambda path: write_jsonl(
        path / "a.jsonl.gz", [{"query": q, "pos": [p], "neg": [n]} for q, p, n in ROWS]
    ),
    "printed lists": lambda path: write_csv(
        path / "a.csv",
        ["question", "positives", "hard_negatives"],
        [(q, [p], [n]) for q, p, n in ROWS],
    ),
}
STATED_FORMS = {
    "no header": lambda path: write_csv(path / "a.tsv", None, ROWS),
    "labelled rows": lambda path: write_csv(
        path / "a.csv",
        ["qid", "passage", "query", "relevant"],
        [
            (i, d, q, label)
            for i, (q, p, n) in enumerate(ROWS)
            for d, label in ((p, "yes"), (n, "no"))
        ],
    ),
    "positions": lambda path: write_jsonl(
        path / "a.jsonl",
        [{"question": q, "candidates": [n, p], "answers": [1]} for q, p, n in ROWS],
    ),
    "a label for each": lambda path: write_jsonl(
        path / "a.jsonl",
        [
            {"query": q, "passages": {"passage_text": [n, p], "is_selected": [0, 1]}}
            for q, p, n in ROWS
        ],
    ),
}


@pytest.mark.parametrize("form", [*FORMS, *STATED_FORMS])
def test_every_form_of_a_table_gives_the_same_rows(form, tmp_path):
    flags = ["--problem_type=embedding"] if form in STATED_FORMS else []
    data = load((FORMS | STATED_FORMS)[form](tmp_path), WHOLE, *flags)
    assert data.task.problem_type == "embedding" and data.task.hard_negatives == 0
    assert judged(data.train.truth) == {(q, frozenset([p]), frozenset([n])) for q, p, n in ROWS}


def test_documents_that_are_objects_have_their_titles(tmp_path):
    rows = [
        {
            "query": "q",
            "positive_passages": objects("a b", "c d"),
            "negative_passages": objects("e f"),
        }
    ]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows * 2), WHOLE)
    assert judged(data.train.truth) == {("q", frozenset(["a b", "c d"]), frozenset(["e f"]))}
    assert len(data.train) == 2


def test_a_table_with_classes_stays_a_classification(tmp_path):
    rows = [(q, "1", "ab"[i % 2]) for i, (q, _, _) in enumerate(ROWS)]
    path = write_csv(tmp_path / "a.csv", ["question", "positive", "label"], rows)
    assert load(path, WHOLE).task.problem_type == "single_label"


def test_pairs_with_scores_are_scaled_and_have_no_negatives(tmp_path):
    rows = [(q, p, f"{1 + i / 2}".replace(".", ",")) for i, (q, p, _) in enumerate(ROWS[:5])]
    path = write_csv(tmp_path / "a.tsv", ["sentence1", "sentence2", "sim"], rows)
    data = load(path, WHOLE, "--problem_type=embedding")
    assert [query.score for query in data.train.truth] == [0, 0.25, 0.5, 0.75, 1]
    assert data.task.headline[0] == "spearman" and data.task.hard_negatives == 0
    np.testing.assert_equal(
        load(path, WHOLE, "--problem_type=ranking").train.truth, np.arange(5) / 4
    )


def test_known_positives_and_copies_are_never_negatives(tmp_path):
    rows = [("a", "b"), ("A ", "c"), ("d", "B"), ("b", "e"), ("f", "a"), ("g", "h")]
    path = write_csv(tmp_path / "a.csv", ["query", "positive"], rows)
    data = load(path, WHOLE, "--hard_negatives=0", arch=DROPPING)
    batch, queries = EncoderRun(data, 1).batches.pairs(1), data.train.truth
    documents = np.array(queries[0].corpus.texts)[data.training_documents]
    negatives = {}
    for row, positive, masked in zip(batch.queries, batch.positives, batch.masked, strict=True):
        others = np.delete(documents, [positive, *masked])
        negatives[queries[row].text + documents[positive]] = "".join(sorted(others))
    assert negatives == {
        "ab": "eh",
        "ac": "eh",
        "db": "aceh",
        "be": "ch",
        "fa": "bceh",
        "gh": "abce",
    }
    assert Schedule(EncoderRun(data, 1).schedule.settings, data.epoch_size).steps_per_epoch == 1


@pytest.mark.parametrize("seed", range(3))
def test_held_out_queries_share_no_text_with_training(tmp_path, seed):
    rows = pairs(60)
    rows += [(q.upper(), rows[i + 1][1], rows[i - 7][1]) for i, (q, _, _) in enumerate(rows[:30:2])]
    rows += [(rows[40 + i][1], rows[50 + i][0], rows[i][0]) for i in range(10)]
    data = load(write_csv(tmp_path / "a.csv", ["query", "pos", "neg"], rows), f"--seed={seed}")
    held = {t.lower() for q, found, _ in judged(data.evals["eval"].truth) for t in (q, *found)}
    trained = {
        t.lower() for q, found, others in judged(data.train.truth) for t in (q, *found, *others)
    }
    assert 7 <= len(data.evals["eval"]) <= 14 and held.isdisjoint(trained) and not data.findings
    corpus = data.train.truth[0].corpus
    mined = data.train.truth[0].usable_negatives(np.arange(len(corpus)), len(corpus))
    assert len(mined) > 50 and held.isdisjoint(corpus.texts[i] for i in mined)


def test_queries_of_few_documents_are_held_out_alone_with_a_finding(tmp_path):
    rows = [(q, "ab"[i % 2] + " text") for i, (q, _, _) in enumerate(pairs(40))]
    data = load(write_csv(tmp_path / "a.csv", ["query", "positive"], rows))
    assert len(data.evals["eval"]) == 4 and [finding.kind for finding in data.findings] == ["leak"]


def test_a_beir_folder_validates_on_dev_and_leaves_test_alone(tmp_path):
    folder = write_beir(tmp_path, (("train", 20), ("dev", 7), ("test", 3)))
    (folder / "qrels" / "test.tsv").write_text("damaged")
    data = load(folder)
    assert (len(data.train), len(data.evals["eval"])) == (20, 7)
    assert data.task.hard_negatives == 1  # since most of a corpus is no query's positive
    assert data.train.documents is data.evals["eval"].documents
    assert data.train.truth[0].corpus.texts[0].startswith("f ")  # the title of the greatest id
    assert len(load(folder / "qrels" / "dev.tsv", WHOLE).train) == 7


def test_a_reranker_gets_bm25s_results_as_negatives_and_as_candidates(tmp_path):
    folder = write_beir(tmp_path, (("train", 20), ("dev", 7)))
    data = load(folder, "--problem_type=ranking", "--rerank_depth=5", "--hard_negatives=2")
    assert data.train.truth.tolist() == [0, 0, 1] * 20
    assert len(data.evals["eval"].documents) == 35
    for query in data.evals["eval"].truth:
        scores = query.corpus.bm25(query.text)
        assert scores[list(query.candidates)].min() == np.sort(scores)[-5]


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        (
            "qrels/train.tsv",
            "0\tnone\t1",
            "line 22: corpus.jsonl has no document with the id 'none'",
        ),
        ("qrels/train.tsv", "99\tda0\t1", "line 22: queries.jsonl has no query with the id '99'"),
        ("qrels/train.tsv", "0\tda0\thigh", "line 22: the score 'high' is not a whole number"),
        (
            "queries.jsonl",
            json.dumps({"_id": 3, "text": "a"}),
            "line 21: line 4 has the id '3' too",
        ),
        ("queries.jsonl", '{"_id": "x"}', "line 21: 'text' is missing"),
    ],
)
def test_a_bad_row_of_a_beir_folder_is_named_or_skipped(tmp_path, file, line, message):
    folder = write_beir(tmp_path, (("train", 20),))
    with (folder / file).open("a") as stream:
        stream.write(line + "\n")
    with pytest.raises(InputError, match=f"{file}, {message}.*--skip_bad_rows"):
        load(folder)
    assert len(load(folder, WHOLE, "--skip_bad_rows").train) == 20


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"query": "a b", "pos": ["c d"]}, {"query": "e", "pos": []}], [], "line 2: the positive"),
        ([{"query": "a b", "pos": "c d"}, {"query": " ", "pos": "e"}], [], "line 2: the query"),
        (
            [{"query": "a", "docs": ["b", "c"], "answers": [2]}] * 2,
            [],
            "line 1: the label '2' is not",
        ),
        ([{"query": "a", "docs": ["b", "c"], "labels": [1]}] * 2, [], "2 documents and 1 label"),
        (
            [{"query": "a", "doc": "b", "label": "neutral"}] * 2,
            [],
            "'neutral' is not a usable number",
        ),
        ([{"query": "a", "doc": "b", "label": 0}] * 2, [], "no relevant document"),
        ([{"a": "x y", "b": "y z", "c": "z x"}] * 2, [], "several columns of text"),
        ([{"query": "", "pos": "a b", "neg": "c d"}] * 2, [], "needs a column of queries"),
        ([{"query": "a b", "pos": "", "neg": "c d"}] * 2, [], "needs a column of queries"),
        (
            [{"query": "a", "docs": ["b"], "answers": [i]} for i in (0, None)],
            [],
            "line 2: the label",
        ),
        ([{"text": "x y"}] * 2, [], "needs a column of queries and one of documents"),
        ([{"query": "a b", "pos": "c d"}] * 2, [], "too few different queries"),
        ([{"query": "a b", "pos": "c d"}] * 2, ["--embedding_sizes=99"], "have 16 dimensions"),
        ([{"query": "a b", "pos": "c d"}] * 2, ["--embedding_sizes=half"], "whole numbers"),
        ([{"query": "a b", "pos": "c d"}] * 2, ["--rerank_depth=9"], "no effect on embedding"),
        (
            [{"query": "a b", "pos": "c d"}] * 2,
            ["--teacher=other"],
            "no effect on embedding",
        ),
    ],
)
def test_bad_tables_and_flags_are_refused(tmp_path, rows, flags, message):
    with pytest.raises(InputError, match=message):
        load(write_jsonl(tmp_path / "a.jsonl", rows), "--problem_type=embedding", *flags)
