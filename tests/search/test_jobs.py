"""Whole jobs that train a toy sentence encoder and a toy reranker, and what is done with them."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import pytrec_eval

import kjbert
from kjbert.data.search.beir import read_corpus
from kjbert.training.trainer import Trainer
from tests.commands import losses, metrics, run_here, said_here, train_here, weights
from tests.search.toys import pairs, write_beir, write_csv, write_jsonl

SCORES = ("ndcg_at_10", "mrr_at_10", "recall_at_10", "map")


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    return write_beir(tmp_path_factory.mktemp("beir"), (("train", 200), ("dev", 40), ("test", 30)))


@pytest.fixture(scope="module")
def flags(toy, beir):
    sizes = ["--max_steps=100", "--learning_rate=1e-2", "--embedding_sizes=8", "--num_devices=1"]
    sizes.append("--dropout_rate=0")  # which drowns the little that a random model knows
    return [
        toy[0],
        f"--train_dataset_path={beir}",
        "--query_prompt=film ",
        "--hard_negatives=1",
        *sizes,
    ]


@pytest.fixture(scope="module")
def encoder(flags, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("encoder"), *flags)


def evaluated(model, data, *flags):
    return json.loads(run_here("evaluate", f"--model={model}", f"--input={data}", *flags).stdout)


def test_an_encoder_learns_and_says_so_beside_bm25(encoder, toy, beir):
    found = metrics(encoder)
    assert found["eval"]["examples"] == found["before"]["examples"] == 40
    assert found["eval"]["ndcg_at_10"] > found["before"]["ndcg_at_10"] + 0.3
    assert found["eval"]["ndcg_at_10_width_8"] > found["before"]["ndcg_at_10_width_8"] + 0.3
    assert found["baseline"]["ndcg_at_10"] > found["majority"]["ndcg_at_10"] + 0.3
    assert "worse" not in [finding["kind"] for finding in found["findings"]]
    start = toy[0].partition("=")[2], "--problem_type=embedding", "--query_prompt=film "
    for key, (model, *flags) in {"eval": [encoder], "before": start}.items():
        again = evaluated(model, beir / "qrels" / "dev.tsv", *flags)
        assert [again[name] for name in SCORES] == [found[key][name] for name in SCORES]


def test_evaluate_scores_the_test_split_as_trec_eval_scores_the_vectors(toy, beir, tmp_path):
    encoder = toy[0].partition("=")[2]
    model, corpus = kjbert.load(encoder), read_corpus(str(beir))
    rows = list(csv.reader((beir / "qrels" / "test.tsv").read_text().splitlines(), delimiter="\t"))
    texts = [json.loads(line)["text"] for line in (beir / "queries.jsonl").read_text().splitlines()]
    queries = model.embed([texts[int(row[0])] for row in rows[1:]], prompt="query", normalize=True)
    cosines = (queries @ model.embed(list(corpus.values()), normalize=True).T).tolist()
    run = {
        row[0]: dict(zip(corpus, own, strict=True))
        for row, own in zip(rows[1:], cosines, strict=True)
    }
    qrels = {query: {document: 1} for query, document, _ in rows[1:]}
    expected = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10", "map"}).evaluate(run).values()
    scores = evaluated(encoder, beir, f"--output_dir={tmp_path}", "--problem_type=embedding")
    assert scores["ndcg_at_10"] == pytest.approx(np.mean([q["ndcg_cut_10"] for q in expected]))
    assert scores["map"] == pytest.approx(np.mean([q["map"] for q in expected]))

    missed = list(csv.DictReader((tmp_path / "mistakes.csv").read_text().splitlines()))
    ranks = sorted((round(1 / q["map"]) for q in expected if q["map"] < 1), reverse=True)
    assert ranks and [int(row["rank"]) for row in missed] == ranks
    assert missed[0]["label"] == corpus[next(iter(qrels[missed[0]["id"]]))]
    report = (tmp_path / "report.html").read_text()
    assert "Missed queries" in report and "BM25" in report and missed[0]["text"] in report


def test_two_encoders_are_compared_query_by_query(encoder, toy, beir):
    start = toy[0].partition("=")[2]
    scores = evaluated(encoder, beir, f"--against={start}")
    difference = scores.pop("difference")
    assert difference["old"] == evaluated(start, beir, "--problem_type=embedding")["ndcg_at_10"]
    assert difference["winner"] == "new" and difference["better"] > 15 > difference["worse"]
    assert kjbert.load(encoder).evaluate(beir) == scores


def test_int8_is_checked_on_a_part_of_a_large_corpus(encoder, monkeypatch, caplog):
    monkeypatch.setattr("kjbert.jobs.quality.quantization_check.MOST_TOKENS", 300)
    with caplog.at_level("INFO", "kjbert"):
        kjbert.load(encoder, precision="int8")
    assert "int8 on a sample of the 40 validation rows and their documents" in caplog.text


def test_a_stopped_job_resumes_to_the_bit_on_other_devices(encoder, flags, tmp_path, monkeypatch):
    train = Trainer.train

    def stopping(trainer, batch):
        if trainer.state.step == 30:
            raise KeyboardInterrupt
        return train(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train", stopping)
        train_here(tmp_path, *flags)
    said = said_here(tmp_path, *flags[:2], "--num_devices=3")
    assert "Resuming after step 30" in said and "Searching with the starting model" not in said
    assert losses(tmp_path) == losses(encoder)
    assert metrics(tmp_path)["before"] == metrics(encoder)["before"]
    np.testing.assert_equal(weights(tmp_path), weights(encoder))


def test_the_verdict_says_that_training_made_it_worse_and_that_bm25_is_better(
    encoder, beir, tmp_path
):
    wrong = write_csv(tmp_path / "a.csv", ["query", "positive"], [(q, n) for q, _, n in pairs(64)])
    data = f"--train_dataset_path={wrong}", f"--eval_dataset_path={beir}"
    flags = "--max_steps=30", "--learning_rate=3e-2", "--num_devices=1", "--use_keras_compile_fit"
    said = said_here(tmp_path / "job", f"--initial_checkpoint={encoder}", *data, *flags)
    assert "Training made the model worse: ndcg_at_10" in said and "BM25 does better" in said


def test_a_dataframe_of_scored_pairs_trains_by_cosent(toy, tmp_path):
    rows = [(q, text, score) for q, p, n in pairs(300) for text, score in ((p, 4.5), (n, 0.5))]
    found = kjbert.fine_tune(
        train_data=pd.DataFrame(rows, columns=["sentence1", "sentence2", "score"]),
        problem_type="embedding",
        initial_checkpoint=toy[0].partition("=")[2],
        job_dir=tmp_path,
        max_steps=150,
        learning_rate=3e-3,
        dropout_rate=0,
        embedding_sizes=[8],
        num_devices=1,
    )
    assert found["eval"]["spearman"] > max(0.6, found["before"]["spearman"] + 0.2)
    assert found["eval"]["spearman_width_8"] > 0.6 and found["baseline"]["spearman"] > 0.6


def test_a_reranker_learns_from_candidates_and_keeps_its_head_for_the_next_job(toy, tmp_path):
    def candidates(name, count, seed):
        rows = [
            {"question": q, "candidates": [f"{n} bad", f"{p} good", n], "answers": [1]}
            for q, p, n in pairs(count, seed)
        ]
        return write_jsonl(tmp_path / name, rows), rows

    (train, _), (test, rows) = candidates("train.jsonl", 100, 0), candidates("test.jsonl", 20, 1)
    flags = f"--train_dataset_path={train}", "--learning_rate=1e-2", "--num_devices=1"
    job = train_here(tmp_path / "job", toy[0], *flags, "--max_steps=80")
    assert metrics(job)["eval"]["map"] == 1 > metrics(job)["before"]["map"]
    assert evaluated(job, test)["map"] == 1
    pairs_to_score = [(rows[0]["question"], text) for text in rows[0]["candidates"]]
    scores = [each["score"] for each in kjbert.load(job).predict(pairs_to_score)]
    assert scores[1] > 0.5 > max(scores[::2]) > 0
    labelled = [(*pair, 1) for pair in pairs_to_score]
    table = write_csv(tmp_path / "pairs.csv", ["query", "text", "label"], labelled)
    lines = run_here("predict", f"--model={job}", f"--input={table}").stdout.splitlines()
    assert [json.loads(line)["score"] for line in lines] == scores
    said = said_here(tmp_path / "next", f"--initial_checkpoint={job}", *flags, "--max_steps=1")
    assert "head is kept" in said and metrics(tmp_path / "next")["before"] == metrics(job)["eval"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num_folds=3", "--num_folds has no effect on embedding"),
        ("--export_formats=onnx_int8", "onnx_int8"),
        ("--problem_type=single_label", "only for a sentence encoder or a reranker"),
    ],
)
def test_what_a_search_job_cannot_do_is_refused_before_it_writes(flags, tmp_path, flag, message):
    assert message in said_here(tmp_path / "job", *flags, flag, status=2)
    assert not (tmp_path / "job").exists()
