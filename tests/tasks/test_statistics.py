import numpy as np
import pytest
from scipy import stats

from kjbert.tasks import MultiLabel, Regression, SingleLabel, statistics
from kjbert.training.linear.calibration import calibrate

BINARY = SingleLabel(("no", "yes"))


def answering(shares_of_yes, labels):
    shares, labels = np.asarray(shares_of_yes, float), np.asarray(labels, np.int32)
    return BINARY.outcomes(labels, np.log(np.column_stack([1 - shares, shares]))), labels


@pytest.mark.parametrize(("right", "rows"), [(6, 6), (80, 100), (16_000, 20_000)])
def test_the_interval_of_an_accuracy_is_wilsons(right, rows):
    outcomes, labels = answering([0.9] * rows, np.arange(rows) < right)
    low, high = stats.binomtest(right, rows).proportion_ci(method="wilson")
    found = statistics.intervals(BINARY, outcomes, labels)["accuracy"]
    assert found == pytest.approx([low, high], abs=0.08 * (high - low))


def test_the_interval_of_a_correlation_is_near_fishers():
    true, noise = np.random.default_rng(0).normal(size=(2, 400))
    outcomes = Regression().outcomes(true, (true + noise)[:, None])
    found = statistics.intervals(Regression(), outcomes, true)["pearson"]
    assert found == pytest.approx(
        stats.pearsonr(true, true + noise).confidence_interval(), abs=0.01
    )


def test_classes_calibration_and_coverage():
    outcomes, labels = answering([0.96, 0.96, 0.35, 0.65], [1, 1, 0, 0])
    found = statistics.details(BINARY, outcomes, labels)
    assert found["per_class"]["yes"] == {"precision": 2 / 3, "recall": 1, "f1": 0.8, "examples": 2}
    assert found["calibration_error"] == pytest.approx((0.04 + 0.15) / 2)
    table = statistics.coverage(BINARY, outcomes, labels)
    assert [tuple(row.values()) for row in (table[0], table[-1])] == [(0, 1, 0.75), (0.95, 0.5, 1)]


def test_platt_scaling_undoes_overconfidence():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(-1, 2, (20_000, 2))
    labels = (rng.random(true_logits.shape) < 1 / (1 + np.exp(-true_logits))).astype(np.float32)
    found = calibrate(MultiLabel(("a", "b")), labels, 2 * true_logits + 1)[1:]
    assert found == pytest.approx((0.5, -0.5), abs=0.04)


def test_thresholds_follow_each_label_that_has_the_examples():
    task, rng = MultiLabel(("a", "b")), np.random.default_rng(0)
    labels = (rng.random((2000, 2)) < 0.3).astype(np.float32)
    logits = 2 * labels - 1 + rng.normal(0, 0.5, labels.shape) - [2, 0]
    tuned = task.with_tuned_thresholds(labels, logits).thresholds
    assert tuned == (pytest.approx(1 / (1 + np.e**2), abs=0.03), pytest.approx(0.5, abs=0.07))


@pytest.mark.parametrize("kind", [SingleLabel, MultiLabel, Regression])
def test_loss_gradients_are_the_gradient_of_the_loss(kind):
    import jax

    task = kind(("a", "b", "c"))
    labels = {SingleLabel: [2, 0], MultiLabel: [[1.0, 0, 1], [0, 0, 0]], Regression: [0.5, 3]}[kind]
    logits = np.random.default_rng(0).normal(size=(2, task.num_outputs))
    gradient = jax.grad(lambda x: task.losses(np.array(labels), x).sum())(logits)
    np.testing.assert_allclose(task.loss_gradients(np.array(labels), logits), gradient, atol=1e-6)


@pytest.mark.parametrize("kind", [SingleLabel, MultiLabel])
def test_outcomes_hold_the_answers_in_far_less_than_the_logits(kind):
    task, rng = kind(tuple(map(str, range(1000)))), np.random.default_rng(0)
    logits = rng.normal(size=(50, 1000)).astype(np.float32)
    answers = logits > 0 if task.several_labels else logits.argmax(1)
    outcomes = task.outcomes(answers.astype(task.label_dtype), logits)
    np.testing.assert_array_equal(task.predicted(outcomes), answers)
    assert outcomes.nbytes < logits.nbytes / 10
