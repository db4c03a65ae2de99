import json

import numpy as np
import pytest
from scipy import special, stats

from kjbert.config.table import TRAIN_FLAGS
from kjbert.errors import RunError
from kjbert.tasks import TASKS, MultiLabel, Regression, SingleLabel
from kjbert.tasks.task import higher_is_better

BINARY = SingleLabel(("no", "yes"))
THREE = SingleLabel(("a", "b", "c"))
TAGS = MultiLabel(("x", "y", "z"))
SCORE = Regression()


def labelled(labels):
    labels = np.asarray(labels)
    return labels.astype(np.int32 if labels.dtype.kind == "i" else np.float32)


def score(task, logits, labels, weights=None):
    return task.score(task.outcomes(labels, logits), labels, weights)


def choosing(classes, task):
    return np.eye(task.num_outputs, dtype=np.float32)[classes]


def test_binary():
    chosen, true = [1, 1, 1, 0, 0, 1, 0, 1], [1, 1, 0, 0, 1, 1, 0, 0]
    scores = score(BINARY, choosing(chosen, BINARY), labelled(true))
    assert scores == pytest.approx(
        {
            "examples": 8,
            "loss": np.log(1 + np.e) - 5 / 8,
            "accuracy": 5 / 8,
            "f1": 6 / 9,
            "mcc": stats.pearsonr(chosen, true).statistic,
        }
    )
    assert json.loads(json.dumps(scores)) == scores


def test_several_classes():
    scores = score(THREE, choosing([0, 0, 1, 2, 2, 2], THREE), labelled([0, 1, 1, 2, 2, 0]))
    assert scores["accuracy"] == pytest.approx(4 / 6)
    assert scores["macro_f1"] == pytest.approx((2 / 4 + 2 / 3 + 4 / 5) / 3)
    assert scores["mcc"] == pytest.approx((4 * 6 - 12) / np.sqrt((36 - 14) * (36 - 12)))
    assert score(THREE, choosing([0, 1], THREE), labelled([0, 1]))["macro_f1"] == 1


def test_multi_label():
    logits = np.array([[2.0, -1, -1], [1, 1, -3], [-1, -1, -1]])
    true = np.array([[1.0, 0, 0], [0, 1, 1], [0, 0, 0]])
    p = special.expit(logits)
    assert score(TAGS, logits, labelled(true)) == pytest.approx(
        {
            "examples": 3,
            "loss": -np.log(np.where(true, p, 1 - p)).mean(),
            "micro_f1": 4 / 6,
            "macro_f1": (2 / 3 + 1 + 0) / 3,
            "accuracy": 2 / 3,
        }
    )
    np.testing.assert_allclose(TAGS.probabilities(logits), p)


def test_regression_with_ties():
    rng = np.random.default_rng(0)
    true = rng.integers(0, 6, 200).astype(float)
    predicted = (true + rng.normal(size=200)).round(1)
    scores = score(SCORE, predicted[:, None], labelled(true))
    assert scores["pearson"] == pytest.approx(stats.pearsonr(predicted, true).statistic)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(predicted, true).statistic)
    assert scores["mse"] == scores["loss"] == pytest.approx(((predicted - true) ** 2).mean())


def test_weights_change_the_loss_alone():
    logits, weights = np.array([[1.0], [3.0]]), np.array([3, 0.5], np.float32)
    scores = score(SCORE, logits, labelled([0.0, 1.0]), weights)
    assert (scores["loss"], scores["mse"]) == ((3 * 1 + 0.5 * 4) / 2, (1 + 4) / 2)


def test_huge_logits_stay_finite():
    logits = np.array([[1e4, -1e4], [1.0, 2.0]], np.float32)
    np.testing.assert_allclose(
        BINARY.probabilities(logits), special.softmax(logits.astype(float), axis=1)
    )
    assert BINARY.losses(np.array([1, 1]), logits)[0] == 2e4
    with pytest.raises(RunError, match="not finite"):
        score(BINARY, logits * np.nan, labelled([0, 1]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "labels"), [(BINARY, [0]), (THREE, [1, 1]), (TAGS, [[0.0, 0, 0]]), (SCORE, [2.0])]
)
def test_every_named_metric_is_finite_on_constants(task, labels):
    examples = labelled(labels)
    for scores in (
        score(task, np.zeros((len(labels), task.num_outputs)), examples),
        task.baseline_scores(examples, examples),
    ):
        assert tuple(scores) == ("examples", *task.metric_names)
        assert np.isfinite(list(scores.values())).all()
        assert set(task.headline) < set(scores)


def test_headline_and_direction():
    assert SingleLabel(("0", "1"), metrics=("mcc",)).headline == ("mcc",)
    leading = [task.headline[0] for task in (BINARY, THREE, TAGS, SCORE)]
    assert leading == ["accuracy", "accuracy", "micro_f1", "pearson"]
    lower = [name for name in SCORE.metric_names if not higher_is_better(name)]
    assert lower == ["loss", "mse"]


def test_the_majority_is_the_training_sets():
    examples = labelled([0, 0, 0, 1])
    scores = BINARY.baseline_scores(labelled([1, 1, 0]), examples)
    assert (scores["accuracy"], scores["f1"], scores["mcc"]) == (0.25, 0.4, 0)
    assert BINARY.baseline_scores(examples, examples)["accuracy"] == 0.75
    scores = SCORE.baseline_scores(labelled([1.0, 3.0]), labelled([2.0, 4.0]))
    assert (scores["mse"], scores["pearson"]) == (2, 0)
    tags = labelled([[1.0, 0, 0], [1, 1, 0], [1, 0, 0]])
    assert TAGS.baseline_scores(tags, tags)["accuracy"] == pytest.approx(2 / 3)


def warnings(task, logits, labels):
    return task.signs_of_no_learning(
        task.outcomes(labels, logits), labels, task.baseline_scores(labels, labels)
    )


def test_the_flag_offers_every_task():
    assert TRAIN_FLAGS["problem_type"].choices == tuple(TASKS)


def test_warnings():
    examples = labelled([1, 1, 0])
    one_class, no_better = warnings(BINARY, choosing([1, 1, 1], BINARY), examples)
    assert "one class, 'yes'" in one_class
    assert "majority class: accuracy 0.6667 against 0.6667" in no_better
    assert warnings(BINARY, choosing([1, 1, 0], BINARY), examples) == []
    (far_off,) = warnings(SCORE, np.array([[5.0], [6.0]]), labelled([0.0, 1.0]))
    assert "the mean: mse 25.0000 against 0.2500" in far_off
