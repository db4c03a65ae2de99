"""`kjbert.keras_model`, against plain Keras training of the stock classifier."""

from dataclasses import replace

import numpy as np
import pytest

import kjbert
from kjbert.keras_bridge.classifier import keras
from kjbert.model.spec import TrainedModel
from kjbert.weights.preset import write_preset
from tests.commands import toy_rows
from tests.steps import (
    STILL,
    TASK,
    assert_close,
    padded_inputs,
    random_examples,
    without_key_biases,
)
from tests.toys import random_weights, toy_vocabulary
from tests.weights.reference import keras_nlp, stock_classifier, values, variables_by_name

ARCH = replace(STILL, num_hidden_layers=1)
EXAMPLES = random_examples(23)  # in batches of 8, the last has 7
X, Y = padded_inputs(EXAMPLES, np.arange(23)), EXAMPLES.labels
IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}
Sparse = keras.losses.SparseCategoricalCrossentropy


@pytest.fixture
def opened(tmp_path):
    def open_model(arch=ARCH, labels=3, **options):
        write_preset(TrainedModel(arch, random_weights(arch, 3), TASK, toy_vocabulary()), tmp_path)
        usual = {"precision": "float32", "gradients": "exact", "num_devices": 3}
        return kjbert.keras_model(tmp_path, labels, **usual | options)

    return open_model


def plain_twin(model):
    """A plain Keras model with the same weights, and its variables by name."""
    stock = stock_classifier(ARCH, values(model.variables_by_name()))
    plain = keras.Model(stock.input, stock.output)
    plain.backbone = stock.backbone
    return plain, variables_by_name(stock)


def assert_same_weights(model, variables):
    found, expected = values(model.variables_by_name()), values(variables)
    assert_close(without_key_biases(found), without_key_biases(expected), atol=2e-5)


class Reader(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(self.model.backbone.pooled_dense.get_weights()[0])


def test_fit_with_a_users_own_parts_equals_plain_keras(opened, tmp_path):
    model = opened()
    assert type(model.backbone) is keras_nlp.models.BertBackbone
    plain, variables = plain_twin(model)

    def fit(one, name):
        optimizer = keras.optimizers.SGD(0.05, momentum=0.9, clipnorm=1.0)
        one.compile(optimizer, Sparse(True), metrics=["accuracy"], weighted_metrics=["accuracy"])
        callbacks = [
            Reader(),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch)),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras"),
            # The loss falls, so by this measure the first epoch stays the best.
            keras.callbacks.EarlyStopping(
                "loss", patience=2, mode="max", restore_best_weights=True
            ),
        ]
        weights = np.linspace(0.5, 2, 23)
        fitted = one.fit(
            X,
            Y,
            sample_weight=weights,
            validation_data=(first, Y[:8]),
            epochs=9,
            callbacks=callbacks,
            **IN_ORDER,
        )
        return fitted.history, callbacks[0].seen

    first = {name: array[:8] for name, array in X.items()}
    (history, seen), (expected, expected_seen) = fit(model, "ours"), fit(plain, "plain")
    assert len(history["loss"]) == 3 and len(seen) == 9
    assert_close({name: np.array(row) for name, row in history.items()}, expected, atol=1e-5)
    np.testing.assert_allclose(seen, expected_seen, atol=1e-5)
    np.testing.assert_array_equal(model.backbone.pooled_dense.kernel.value, seen[2])
    assert_same_weights(model, variables)
    scores = model.evaluate(first, Y[:8], verbose=0, return_dict=True)
    assert scores["loss"] == pytest.approx(history["val_loss"][0], abs=1e-6)
    np.testing.assert_allclose(
        model.predict(first, verbose=0), plain.predict(first, verbose=0), atol=1e-5
    )

    # The file has the last epoch's weights, and the optimizer's state to go on with.
    loaded, theirs = (keras.saving.load_model(tmp_path / f"{n}.keras") for n in ("ours", "plain"))
    assert (type(loaded), loaded.precision) == (type(model), "float32")
    np.testing.assert_array_equal(loaded.backbone.pooled_dense.kernel.value, seen[-1])
    for one in (loaded, theirs):
        one.train_on_batch(first, Y[:8])
    for ours, other in zip(loaded.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(ours, other, atol=2e-5)


def test_a_frozen_backbone_and_then_a_thawed_one_equal_plain_keras(opened):
    model = opened()
    (plain, variables), before = plain_twin(model), model.backbone.get_weights()
    for one in (model, plain):
        one.backbone.trainable = False
        optimizer = keras.optimizers.Adam(1e-2, use_ema=True, ema_momentum=0.5)
        one.compile(optimizer, Sparse(True), loss_weights=0.5, steps_per_execution=2)
        for _ in range(2):
            one.fit(X, Y, class_weight={0: 1.0, 1: 3.0, 2: 0.5}, **IN_ORDER)
            # Plain Keras cannot go on while a weight and its average are one array.
            plain.set_weights(plain.get_weights())
    np.testing.assert_equal(model.backbone.get_weights(), before)
    assert model.optimizer.iterations.value == 6
    assert_same_weights(model, variables)

    found = []
    for one in (model, plain):
        one.backbone.trainable = True
        one.compile(keras.optimizers.AdamW(1e-3, epsilon=1e-6), Sparse(True))
        found.append([one.train_on_batch(X, Y) for _ in range(3)])
    np.testing.assert_allclose(*found, atol=1e-5)
    assert_same_weights(model, variables)


def test_a_users_function_is_a_loss_even_if_it_is_nan_for_an_empty_place(opened):
    def loss(y, scores):
        return keras.ops.mean((scores * scores / scores - y) ** 2)

    model, targets = opened(labels=1), np.linspace(-1, 1, 23)
    plain, variables = plain_twin(model)
    found = []
    for one in (model, plain):
        one.compile(keras.optimizers.SGD(0.01), loss)
        found.append([one.train_on_batch(X, targets) for _ in range(3)])
    np.testing.assert_allclose(*found, atol=1e-5)
    assert_same_weights(model, variables)


def test_texts_are_learnt_with_dropout_at_the_default_precision(opened):
    keras.utils.set_random_seed(0)
    dropping = replace(ARCH, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    model = opened(dropping, labels=2, precision="auto", num_devices=2)
    texts, labels = zip(*toy_rows(100), strict=True)
    x, y = model.tokenize(texts), np.array(labels)
    model.compile(keras.optimizers.Adam(1e-2), Sparse(True))
    model.fit(x, y, batch_size=20, epochs=30, verbose=0)
    assert (model.predict(x, batch_size=100, verbose=0).argmax(1) == y).mean() > 0.95
    model.optimizer.learning_rate = 0.0
    twenty = {name: array[:20] for name, array in x.items()}
    assert model.train_on_batch(twenty, y[:20]) != model.train_on_batch(twenty, y[:20])


def test_what_the_step_cannot_honour_is_refused_and_harms_nothing(opened):
    model = opened()
    before, optimizer = model.get_weights(), keras.optimizers.SGD()

    def refused(message, x=X, y=Y, **options):
        model.compile(**{"optimizer": optimizer, "loss": Sparse(True)} | options)
        with pytest.raises(kjbert.InputError, match=message):
            model.fit(x, y, **IN_ORDER)

    refused("a loss", loss=None)
    refused("list or dict", loss=[Sparse(True)])
    refused("reduction='sum'", loss=Sparse(True, reduction="sum"))
    refused("reduction='mean_with", loss=Sparse(True, reduction="mean_with_sample_weight"))
    refused("ignore_class", loss=Sparse(True, ignore_class=1))
    refused("each example's own", y=np.eye(3)[Y], loss=lambda y, z: keras.ops.max((y - z) ** 2))
    refused("loss scaling", optimizer=keras.optimizers.SGD(loss_scale_factor=8.0))
    refused("loss scaling", optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    refused("run_eagerly", run_eagerly=True)
    for labels in (Y + 1, Y - 1, Y / 2):
        refused("A label is not", y=labels)
    refused("token id", x=X | {"token_ids": X["token_ids"] + 100})
    refused("Pad on the right", x=X | {"padding_mask": X["padding_mask"][:, ::-1]})
    model.head.kernel.regularizer = keras.regularizers.L2()
    refused("regularizer")
    model.head.kernel.regularizer = None
    np.testing.assert_equal(model.get_weights(), before)
    model.head.enable_lora(2)
    refused("LoRA", optimizer="sgd")

    with pytest.raises(kjbert.InputError, match="needs the native kernels"):
        opened(precision="int16", kernels="xla")


def test_a_wide_model_samples_only_when_asked(opened, monkeypatch):
    monkeypatch.setattr("kjbert.kernels.choice._WIDE_MODEL", ARCH.hidden_size)

    def trained(gradients):
        model = opened(gradients=gradients, num_devices=1)
        model.compile(keras.optimizers.SGD(0.1), Sparse(from_logits=True))
        model.fit(X, Y, **IN_ORDER)
        return np.concatenate([each.ravel() for each in model.get_weights()])

    auto = trained("auto")
    np.testing.assert_array_equal(auto, trained("exact"))
    assert not np.array_equal(auto, trained("sampled"))
