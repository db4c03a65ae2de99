"""Prediction's kernels, in every form that this processor runs, against NumPy and plain JAX."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kjbert.config.settings import TrainingSettings
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import gather
from kjbert.inference.runners.native import NativeModel
from kjbert.kernels import jax_ops as plain
from kjbert.kernels.program import Argument
from kjbert.kernels.recording import InferenceOps
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import UNREAD
from tests.steps import ODD, TASK, random_examples
from tests.toys import random_weights

ERRORS = {"float32": 1e-6, "int16": 4e-4, "int8": 2.5e-2}  # of a result's norm
PRECISIONS, WEIGHTS = list(ERRORS), ("kernel", "bias")
XLA = TrainingSettings(kernels="xla")
EXAMPLES = random_examples(120)


def dense(library, precision, x, kernel, bias, threads=1, gelu=None):
    ops = InferenceOps(library, {"kernel": kernel, "bias": bias}, precision, threads)
    given = ops.copy(Argument("x", *x.shape))
    y = ops.dense_of_gelu(None, given, gelu, *WEIGHTS) if gelu else ops.dense(None, given, *WEIGHTS)
    program = ops.program(y)
    return program.run({"x": x}, threads)[program.plan.slots[y]].reshape(len(x), -1)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", [(1, 3, 2), (5, 130, 65), (61, 3101, 150), (16, 384, 384)])
def test_a_dense_layer_is_as_exact_as_its_precision_on_any_threads(library, precision, shape):
    x, kernel, bias = normal(shape[:2], shape[1:], shape[2])
    found = dense(library, precision, x, kernel, bias)
    assert error(found, x.astype(float) @ kernel + bias) < ERRORS[precision]
    np.testing.assert_array_equal(dense(library, precision, x, kernel, bias, 3), found)
    np.testing.assert_array_equal(dense(library, precision, x[-1:], kernel, bias), found[-1:])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_sum_overflows_and_a_nan_stays_in_its_row(library, precision):
    """Lines that are parallel give the largest sums, whether spread out or in a few numbers."""
    lines = [np.arange(512) % step < run for step in (1, 4, 32, 128) for run in (1, 2)]
    x = np.concatenate([lines, np.negative(lines, dtype=float), np.zeros((2, 512))], dtype="f4")
    kernel, x[-1, 7] = x.T.copy(), np.nan
    found = dense(library, precision, x, kernel, np.zeros(len(x), np.float32))
    np.testing.assert_allclose(found, x @ kernel, rtol=4 * ERRORS[precision])


@pytest.mark.parametrize("form", ["tanh", "erf"])
def test_gelu_on_the_way_into_a_layer(library, form):
    x = np.append(np.linspace(-12, 12, 396), [-1e4, 1e4, -100, 100]).astype("f4").reshape(-1, 40)
    found = dense(library, "float32", x, np.eye(40, dtype="f4"), np.zeros(40, "f4"), gelu=form)
    np.testing.assert_allclose(found, plain.JaxOps("float32").gelu(None, x, form), 1e-6, 1e-6)


@cache
def case(head):
    """A model, examples, and their logits in plain JAX."""
    task, examples = TASK, EXAMPLES
    if head == "tokens":
        task = Tagging(("O", "B-X", "I-X"), max_seq_length=16)
        targets = np.where(np.arange(len(examples.token_ids)) % 23 % 3 == 1, 0, UNREAD)
        examples = replace(examples, labels=None, targets=targets.astype(np.int32))
    model = TrainedModel(ODD, random_weights(ODD, 3), task, None)
    return model, examples, Predictor(model, CorePlan(1, 1, 1), settings=XLA).logits(examples)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("head", ["pooled", "tokens"])
def test_a_model_gives_plain_jaxs_logits(library, precision, head):
    model, examples, expected = case(head)
    run = NativeModel(model, library, precision, 2).runner(None)
    found = gather(model.task, run, examples)
    assert list(map(len, found)) == list(map(len, expected))
    difference = error(np.concatenate(found), np.concatenate(expected))
    assert ERRORS[precision] / 100 < difference < ERRORS[precision]
    alone = gather(model.task, run, examples.take(np.array([119])))
    np.testing.assert_array_equal(alone[0], found[119])


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_lanes_and_teams_change_no_bit(threads, monkeypatch):
    monkeypatch.setattr("kjbert.inference.runners.native._WEIGHTS_PER_THREAD", 1)
    model, examples, _ = case("pooled")
    alone, shared = (Predictor(model, CorePlan(n, 1, n)) for n in (1, threads))
    for rows in (1, 50, 120):
        some = examples.take(np.arange(rows))
        np.testing.assert_array_equal(shared.logits(some), alone.logits(some))


def test_embeddings_are_plain_jaxs_and_what_the_head_reads():
    model, examples, logits = case("pooled")
    native, xla = (Predictor(model, CorePlan(1, 1, 1), 32, s) for s in (TrainingSettings(), XLA))
    mean, first, pooled = (native.embeddings(examples, way) for way in ("mean", "cls", "pooled"))
    np.testing.assert_allclose(mean, xla.embeddings(examples, "mean"), atol=5e-6)
    w = model.weights
    np.testing.assert_allclose(
        np.tanh(first @ w["pooler/kernel"] + w["pooler/bias"]), pooled, 0, 2e-6
    )
    np.testing.assert_allclose(pooled @ w["head/kernel"] + w["head/bias"], logits, atol=5e-6)
    assert error(mean, first) > 0.1
    assert native.embeddings(examples.take(np.arange(0)), "mean").shape == (0, ODD.hidden_size)


def test_a_precision_that_cannot_run_is_refused():
    model, plan = case("pooled")[0], CorePlan(1, 1, 1)
    with pytest.raises(InputError, match="Choose from float32, int16, int8"):
        Predictor(model, plan, precision="int4")
    with pytest.raises(InputError, match="needs the native kernels"):
        Predictor(model, plan, settings=XLA, precision="int8")
