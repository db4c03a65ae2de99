"""`kjbert search` and its Python API, against the vectors and the scores of the same models."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import kjbert
from kjbert import search
from kjbert.errors import InputError
from kjbert.weights.export import write_own_format
from tests.commands import toy_rows
from tests.toys import toy_encoder, toy_reranker

TEXTS = [*dict.fromkeys(text for text, _ in toy_rows(40)), "=1+1"]
QUERIES = ["a good film", "red"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    write_own_format(
        toy_encoder(prompts=[("query", "is "), ("document", "the ")]), folder / "model"
    )
    write_own_format(toy_reranker(), folder / "reranker")
    frame = pd.DataFrame({"id": [f"d{i}" for i in range(len(TEXTS))], "text": TEXTS})
    frame.assign(score=range(len(TEXTS))).to_csv(folder / "corpus.csv", index=False)
    (folder / "queries.csv").write_text("query\n" + "\n".join(QUERIES))
    return folder


def run(folder, output, *flags):
    models = f"--model={folder}/model", f"--corpus={folder}/corpus.csv"
    search.main([*models, f"--output={output}", *flags])
    if output.suffix == ".parquet":
        return pq.read_table(output).to_pylist()
    with output.open() as lines:
        return list(csv.DictReader(lines) if output.suffix == ".csv" else map(json.loads, lines))


def cosines(folder):
    model = kjbert.load(folder / "model")
    queries = model.embed([f"is {query}" for query in QUERIES], normalize=True)
    return queries @ model.embed([f"the {text}" for text in TEXTS], normalize=True).T


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_each_query_gets_its_nearest_rows(folder, tmp_path, ending):
    flags = f"--input={folder}/queries.csv", "--top_k=3", "--keep_columns=score"
    rows, scores = run(folder, tmp_path / f"out.{ending}", *flags), cosines(folder)
    expected = [
        (number + 1, query, rank, f"d{index}", index)
        for number, query in enumerate(QUERIES)
        for rank, index in enumerate(np.argsort(-scores[number])[:3], 1)
    ]
    assert [
        (int(row["query_id"]), row["query"], int(row["rank"]), row["id"], int(row["input_score"]))
        for row in rows
    ] == expected
    found = [float(row["score"]) for row in rows]
    np.testing.assert_allclose(found, -np.sort(-scores)[:, :3].ravel(), atol=1e-6)


def test_a_reranker_orders_the_first_results_again(folder, tmp_path):
    flags = f"--query={QUERIES[0]}", f"--reranker={folder}/reranker", "--rerank_depth=8"
    rows = run(folder, tmp_path / "out.jsonl", *flags, "--top_k=4")
    first = [TEXTS[index] for index in np.argsort(-cosines(folder)[0])[:8]]
    reranker = kjbert.load(folder / "reranker")
    scores = [line["score"] for line in reranker.predict([(QUERIES[0], text) for text in first])]
    best = [first[index] for index in np.argsort(scores)[::-1][:4]]
    assert [row["text"] for row in rows] == best != first[:4]
    np.testing.assert_allclose([row["score"] for row in rows], sorted(scores)[::-1][:4], atol=1e-6)

    model, options = kjbert.load(folder / "model"), {"top_k": 4, "rerank_depth": 8}
    [hits] = model.search(QUERIES[:1], folder / "corpus.csv", reranker=reranker, **options)
    assert [{"query_id": 1, "query": QUERIES[0], **hit} for hit in hits] == rows


def test_a_corpus_may_be_a_list_a_frame_or_a_beir_folder(folder, tmp_path):
    model, ids = kjbert.load(folder / "model"), np.argsort(-cosines(folder)[1], kind="stable")
    assert [hit["id"] for hit in model.index(TEXTS).search(QUERIES, top_k=99)[1]] == list(ids)
    titles, _, bodies = zip(*(text.partition(" ") for text in TEXTS), strict=True)
    frame = pd.DataFrame({"title": titles, "text": bodies}, index=range(100, 100 + len(TEXTS)))
    assert [hit["id"] - 100 for hit in model.search(QUERIES, frame)[1]] == list(ids[:10])

    (tmp_path / "qrels").mkdir()
    frame["_id"] = [f"d{i}" for i in range(len(TEXTS))]
    frame.to_json(tmp_path / "corpus.jsonl", orient="records", lines=True)
    for corpus in (tmp_path, tmp_path / "corpus.jsonl"):
        [hit] = model.search(QUERIES, corpus, top_k=1)[1]
        assert (hit["id"], hit["text"]) == (f"d{ids[0]}", TEXTS[ids[0]])


def test_a_formula_stays_text_in_csv(folder, tmp_path):
    rows = run(folder, tmp_path / "out.csv", "--query=a", "--top_k=99")
    assert len(rows) == len(TEXTS) and not any(row["text"].startswith("=") for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give either --query"),
        (["--query= "], "--query is empty"),
        (["--query=a", "--corpus={}/none.csv"], "none.csv does not exist"),
        (["--query=a", "--rerank_depth=20"], "no use without a reranker"),
        (["--query=a", "--reranker={}/reranker", "--rerank_depth=5"], r"at least top_k \(10\)"),
        (["--query=a", "--reranker={}/model"], "--reranker: .* is no reranker"),
        (["--query=a", "--model={}/reranker"], "give this model as --reranker"),
        (["--input={}/queries.csv", "--query_column=q"], "Set --query_column"),
        (["--query=a", "--output={}/corpus.csv", "--overwrite"], "is the input file"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(folder, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run(folder, tmp_path / "out.jsonl", *(flag.format(folder) for flag in flags))
    assert not list(tmp_path.iterdir())
