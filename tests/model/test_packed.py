"""The fast path against the stock backbone, and with dropout against a plain padded encoder."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kjbert.data.examples import Examples
from kjbert.inference.predictor import Predictor
from kjbert.model.dropout import Dropout, token_keys
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import TASKS
from tests.steps import (
    DROPPING,
    LONGEST,
    STILL,
    TASK,
    assert_close,
    first_step,
    padded_inputs,
    random_examples,
)
from tests.toys import random_weights
from tests.weights.reference import stock_classifier, variables_by_name

EXAMPLES = random_examples(30)
EVERY = np.arange(30)
EMBEDDINGS, PROBABILITIES, ATTENTION_OUTPUT, FEED_FORWARD, POOLED = range(5)


def cross_entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels].mean()


@pytest.fixture(scope="module")
def stock():
    """The stock classifier's logits for all examples, and the gradient of their mean loss."""
    classifier = stock_classifier(STILL, random_weights(STILL, 3))
    variables = variables_by_name(classifier)
    names = {id(variable): name for name, variable in variables.items()}

    def loss(values):
        trainable = [values[names[id(variable)]] for variable in classifier.trainable_variables]
        fixed = [variable.value for variable in classifier.non_trainable_variables]
        logits, _ = classifier.stateless_call(trainable, fixed, padded_inputs(EXAMPLES, EVERY))
        return cross_entropy(logits, EXAMPLES.labels), logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(
        {name: variable.value for name, variable in variables.items()}
    )
    return np.asarray(logits), gradient


@pytest.mark.parametrize(
    "path", [{"kernels": "native"}, {"kernels": "xla"}, {"pack": False}], ids=str
)
def test_logits_and_gradients_equal_the_stock_classifiers(stock, path):
    run, _, gradient = first_step(EXAMPLES, STILL, **path)
    assert stock[0].std(0).min() > 1e-3
    np.testing.assert_allclose(run.logits(run.initial), stock[0], atol=2e-6)
    assert_close(gradient, stock[1], atol=5e-7, rtol=1e-4)


@pytest.mark.parametrize(("precision", "most"), [("int16", 5e-3), ("bfloat16", 3e-2)])
def test_a_lower_precision_rounds_the_gradient_but_no_score(stock, precision, most):
    run, _, gradient = first_step(EXAMPLES, STILL, precision=precision)
    np.testing.assert_allclose(run.logits(run.initial), stock[0], atol=2e-6)
    found, exact = (
        np.concatenate([np.ravel(g[n]) for n in gradient]) for g in (gradient, stock[1])
    )
    assert 1e-5 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < most


def test_no_bit_of_a_logit_depends_on_batch_size_devices_or_neighbours():
    model = TrainedModel(DROPPING, random_weights(DROPPING, 3), TASK, None)
    many = random_examples(300)
    expected = Predictor(model, CorePlan(2, 1, 1), 1).logits(many)
    other = Predictor(model, CorePlan(2, 3, 6), 1000)
    np.testing.assert_array_equal(other.logits(many), expected)
    first = Examples(many.token_ids, many.segment_ids, many.offsets[:2])
    np.testing.assert_array_equal(other.logits(first), expected[:1])


def plain_logits(w, arch, inputs, keys):
    """BERT as Google wrote it, on padded rows, with kjbert's masks."""
    heads = arch.num_attention_heads

    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * w[f"{name}/gamma"] + w[f"{name}/beta"]

    def drop(x, layer, site, keys=keys[..., None], features=None):
        features = np.arange(x.shape[-1], dtype=np.uint32) if features is None else features
        rate = {PROBABILITIES: 0.3, POOLED: 0.4}.get(site, arch.hidden_dropout_prob)
        kept = Dropout.at(5 * (layer + 2) + site, rate).keeps(keys, features)
        return x * kept / (1 - rate)

    x = w["embeddings/word"][inputs["token_ids"]] + w["embeddings/position"][:LONGEST]
    x = norm(x + w["embeddings/segment"][inputs["segment_ids"]], "embeddings/norm")
    x = drop(x, -1, EMBEDDINGS)
    features = ((np.arange(heads)[:, None, None] << 20) + np.arange(LONGEST)).astype(np.uint32)
    for i in range(arch.num_hidden_layers):
        q, k, v = (
            dense(x, f"layer_{i}/{part}").reshape(len(x), LONGEST, heads, -1)
            for part in ("query", "key", "value")
        )
        scores = jnp.einsum("bqad,bkad->baqk", q, k) / np.sqrt(q.shape[-1])
        p = jax.nn.softmax(scores - 10000 * (1 - inputs["padding_mask"][:, None, None]))
        p = drop(p, i, PROBABILITIES, keys[:, None, :, None], features)
        y = dense(
            jnp.einsum("baqk,bkad->bqad", p, v).reshape(x.shape), f"layer_{i}/attention_output"
        )
        x = norm(x + drop(y, i, ATTENTION_OUTPUT), f"layer_{i}/attention_norm")
        y = dense(jax.nn.gelu(dense(x, f"layer_{i}/intermediate")), f"layer_{i}/output")
        x = norm(x + drop(y, i, FEED_FORWARD), f"layer_{i}/output_norm")
    pooled = drop(jnp.tanh(dense(x[:, 0], "pooler")), i, POOLED, keys[:, :1])
    return dense(pooled, "head")


LOSSES = {
    "single_label": lambda z, y: -jax.nn.log_softmax(z)[np.arange(len(y)), y],
    "multi_label": lambda z, y: (
        -(y * jax.nn.log_sigmoid(z) + (1 - y) * jax.nn.log_sigmoid(-z)).mean(1)
    ),
    "regression": lambda z, y: (z[:, 0] - y) ** 2,
}


@pytest.mark.parametrize("problem", LOSSES)
def test_with_dropout_loss_and_gradients_equal_a_plain_encoders(problem):
    task = TASKS[problem](() if problem == "regression" else TASK.labels)
    examples = dataclasses.replace(
        random_examples(30, task=task), weights=np.linspace(0.5, 2, 30, dtype=np.float32)
    )
    arch = dataclasses.replace(DROPPING, classifier_dropout=0.4)
    run, found_loss, gradient = first_step(examples, arch, task=task, seed=5)
    keys = token_keys(5, 1, EVERY[:, None], np.arange(LONGEST))

    def loss(weights):
        logits = plain_logits(weights, arch, padded_inputs(examples, EVERY), keys)
        return (LOSSES[problem](logits, examples.labels) * examples.weights).mean()

    expected_loss, expected = jax.jit(jax.value_and_grad(loss))(run.initial)
    assert_close(gradient, expected, atol=2e-6, rtol=1e-4)
    assert found_loss == pytest.approx(float(expected_loss), abs=2e-6)
