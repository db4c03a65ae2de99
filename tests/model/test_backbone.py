import jax
import numpy as np
import pytest

from kjbert.keras_bridge.classifier import Classifier
from kjbert.model.weights import weight_shapes
from tests.steps import assert_close
from tests.toys import random_weights, toy_architecture
from tests.weights.reference import (
    keras_inputs,
    random_batch,
    reference_logits,
    stock_logits,
    values,
)

ARCH = toy_architecture(num_hidden_layers=2)


def built(arch, outputs):
    classifier = Classifier.without_values(arch, outputs)
    classifier.assign(random_weights(arch, outputs))
    return classifier


def test_every_variable_has_a_name_and_takes_its_weight():
    classifier = Classifier.without_values(ARCH, 3)
    variables = classifier.variables_by_name()
    assert set(variables) == set(weight_shapes(ARCH, 3))
    assert {id(v) for v in variables.values()} == {id(v) for v in classifier.trainable_variables}
    weights = random_weights(ARCH, 3)
    classifier.assign(weights)
    assert_close(values(variables), weights, atol=0)


def test_logits_equal_a_plain_numpy_bert():
    weights, batch = random_weights(ARCH, 3), random_batch(ARCH, 3, 9)
    classifier = built(ARCH, 3)
    expected = reference_logits(ARCH, weights, *batch)
    np.testing.assert_allclose(stock_logits(classifier, *batch), expected, atol=1e-5)


@pytest.mark.parametrize(("hidden", "attention"), [(0, 0), (0, 0.5), (0.5, 0)])
def test_each_dropout_rate_acts_in_a_stateless_call(hidden, attention):
    arch = toy_architecture(
        num_hidden_layers=1, hidden_dropout_prob=hidden, attention_probs_dropout_prob=attention
    )
    classifier = built(arch, 2)
    rates = {
        layer.name: layer.rate for layer in classifier._flatten_layers() if "rate" in vars(layer)
    }
    assert sorted(rates.values()) == sorted([hidden] * 4 + [attention])

    weights = [v.value for v in classifier.trainable_variables]
    inputs = keras_inputs(*random_batch(arch, 2, 6))
    call = jax.jit(lambda seeds: classifier.stateless_call(weights, seeds, inputs, training=True))
    first, seeds = call([v.value for v in classifier.non_trainable_variables])
    second, _ = call(seeds)
    assert np.array_equal(first, second) == (hidden == attention == 0)
