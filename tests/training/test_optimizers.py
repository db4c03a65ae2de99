"""Each optimizer over several steps, against plain Keras training of the stock classifier."""

from dataclasses import replace

import numpy as np
import pytest

from kjbert.keras_bridge.classifier import keras
from tests.steps import STILL, Run, assert_close, padded_inputs, random_examples, without_key_biases
from tests.weights.reference import stock_classifier, values, variables_by_name

ARCH = replace(STILL, num_hidden_layers=1)
# Many words and small batches, so that most rows are absent from any one batch.
EXAMPLES = random_examples(50)
IN_KERAS = {
    "adamw": "AdamW",
    "adam": "Adam",
    "lazy_adam": "Adam",
    "adamax": "Adamax",
    "nadam": "Nadam",
}


class ModelGarden(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, done):
        return 5e-3 * keras.ops.where(done < 2, done / 2, 1 - done / 20)


@pytest.mark.parametrize("name", IN_KERAS)
def test_twenty_steps_equal_plain_keras_training(name):
    decay = 0.0 if name == "adam" else 0.4
    settings = {"learning_rate": 5e-3, "weight_decay": decay, "max_grad_norm": 0.5}
    run = Run(EXAMPLES, ARCH, optimizer=name, train_batch_size=4, max_steps=20, **settings)

    classifier = stock_classifier(ARCH, run.initial)
    model = keras.Model(classifier.input, classifier.output)
    optimizer = getattr(keras.optimizers, IN_KERAS[name])(
        ModelGarden(), weight_decay=decay, epsilon=1e-6, global_clipnorm=0.5
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    optimizer.build(model.trainable_variables)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    words = classifier.backbone.token_embedding.embeddings
    lazy = [
        v for v in (words, *optimizer.variables) if name == "lazy_adam" and v.shape == words.shape
    ]
    expected = []
    for step in range(1, 21):
        # The short batch is repeated to the full size: the same mean, and one compilation.
        indices = np.resize(run.batches.indices(step), 4)
        inputs, before = padded_inputs(EXAMPLES, indices), [np.array(v.value) for v in lazy]
        expected.append(model.train_on_batch(inputs, EXAMPLES.labels[indices]))
        used = np.isin(range(ARCH.vocab_size), inputs["token_ids"][inputs["padding_mask"] > 0])
        for variable, old in zip(lazy, before, strict=True):
            variable.assign(np.where(used[:, None], variable.value, old))

    np.testing.assert_allclose(run.train(), expected, atol=1e-5)
    found, plain = run.weights(), values(variables_by_name(classifier))
    assert_close(without_key_biases(found), without_key_biases(plain), atol=3e-5)
    assert np.abs(found["pooler/kernel"] - run.initial["pooler/kernel"]).max() > 1e-2
    # The words that no example has are not in the trained table, and decay all the same.
    assert len(run.state.vocabulary.trained_ids) < 60
    np.testing.assert_allclose(
        found["embeddings/word"][60:], plain["embeddings/word"][60:], rtol=2e-6
    )
