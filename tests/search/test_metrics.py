"""The retrieval metrics against trec_eval's, and the losses against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytrec_eval

from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search import losses
from kjbert.tasks.search.corpus import Corpus, Query
from kjbert.tasks.search.losses import BatchPairs, batch_loss
from kjbert.tasks.search.task import Results
from kjbert.tasks.tokens import object_array


def corpus_of(texts):
    ids = sorted(map(str, range(len(texts))), reverse=True)
    return Corpus(ids, texts, np.arange(len(texts), dtype=np.uint64))


@pytest.mark.parametrize("documents", [4, 60, 1500])
def test_the_metrics_equal_trec_evals_with_grades_and_ties(documents):
    rng, corpus = np.random.default_rng(0), corpus_of([""] * documents)
    queries, found, qrels, run, first_ten = [], [], {}, {}, {}
    for name in map(str, range(40)):
        judged = rng.permutation(documents)[: rng.integers(1, 25)].tolist()
        grades = dict(zip(judged, [1, *rng.integers(4, size=24).tolist()], strict=False))
        scores = rng.integers(30, size=documents).astype(float)
        scores[judged] += rng.integers(20, size=len(judged))
        query = Query("", corpus, {index: grade for index, grade in grades.items() if grade})
        best = query.best_of(scores, 1000)
        queries.append(query)
        found.append(Results(best, scores[best]))
        qrels[name] = {corpus.ids[index]: grade for index, grade in grades.items()}
        run[name] = dict(zip(corpus.ids, scores.tolist(), strict=True))
        first_ten[name] = dict(sorted(run[name].items(), key=lambda each: each[::-1])[-10:])

    def mean(measure, run):
        by_query = pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(run)
        return np.mean([scores[measure] for scores in by_query.values()])

    task, labels = Embedding(), object_array(queries)
    scores = task.score(task.outcomes(labels, object_array(found)), labels)
    assert scores["ndcg_at_10"] == pytest.approx(mean("ndcg_cut_10", run), abs=1e-12)
    assert scores["recall_at_10"] == pytest.approx(mean("recall_10", run), abs=1e-12)
    assert scores["map"] == pytest.approx(mean("map_cut_1000", run), abs=1e-12)
    assert scores["mrr_at_10"] == pytest.approx(mean("recip_rank", first_ten), abs=1e-12)


def test_bm25_stems_words_splits_chinese_and_bears_texts_without_words():
    bm25 = corpus_of(["the running dogs", "a cat", "我喜欢猫", "..."]).bm25
    idf, length = np.log(1 + 3.5 / 1.5), 0.6 + 0.4 * 2 / (7 / 4)
    np.testing.assert_allclose(bm25("Dog"), [idf / (1 + 0.9 * length), 0, 0, 0], rtol=1e-5)
    assert bm25("猫在哪里").argmax() == 2
    assert not bm25("the").any() and not bm25("unknown").any()
    assert not corpus_of(["...", "the"]).bm25("dog").any()


def cosines(vectors, width):
    units = vectors[:, :width] / jnp.linalg.norm(vectors[:, :width], axis=1, keepdims=True)
    return 20 * units @ units.T


PAIRS = BatchPairs(
    np.array([2, 0, 1, 3]), np.arange(4, 9), np.array([0, 1, 1, 3]), [[2], [], [0, 4], []]
)


def in_batch_negatives(vectors, width):
    logits = cosines(vectors, width)[PAIRS.queries][:, PAIRS.documents]
    logits = logits.at[np.array([0, 2, 2]), np.array([2, 0, 4])].set(-1e9)
    return -jax.nn.log_softmax(logits)[np.arange(4), PAIRS.positives].mean()


SCORES = np.array([0.2, 1.0, 0.2, 0.0])


def cosent(vectors, width):
    own = cosines(vectors, width)[PAIRS.queries, PAIRS.documents[PAIRS.positives]]
    return jnp.log1p((jnp.exp(own[:, None] - own) * (SCORES[:, None] < SCORES)).sum())


@pytest.mark.parametrize(("formula", "scores"), [(in_batch_negatives, None), (cosent, SCORES)])
def test_the_losses_and_their_gradients_follow_the_formulas(formula, scores, monkeypatch):
    monkeypatch.setattr(losses, "_ROWS_AT_A_TIME", 3)
    vectors = np.random.default_rng(0).normal(size=(9, 12)).astype(np.float32)
    summed = jax.jit(jax.value_and_grad(lambda v: formula(v, 12) + formula(v, 5)))
    loss, gradient = batch_loss(vectors, PAIRS._replace(scores=scores), (12, 5))
    expected_loss, expected = summed(vectors)
    assert loss == pytest.approx(float(expected_loss), rel=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=2e-5)
