"""A family and a head that exist only here. One class and one row each must be enough to reach
scoring, training on every path, the exports and the imports."""

import json
from dataclasses import replace

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.examples import Examples
from kjbert.inference.predictor import Predictor
from kjbert.keras_bridge.classifier import Classifier, keras
from kjbert.model.context import DropoutSite
from kjbert.model.families import FAMILIES
from kjbert.model.families.bert import Bert
from kjbert.model.heads import POOLINGS
from kjbert.model.heads.pooled import MeanHead
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.export import write_format, write_own_format
from kjbert.weights.head import draw
from kjbert.weights.source import open_source
from tests.commands import losses, train_here
from tests.steps import STILL, assert_close, first_step, random_examples
from tests.weights.reference import keras_inputs, random_batch, reference_logits, toy_model


class PreNorm(Bert):
    """LayerNorm comes before each branch. KerasNLP has no such backbone."""

    name, title, keras_nlp = "pre-norm", "pre-norm BERT", None

    def layer(self, context, number, tokens, queries):
        ops = context.ops

        def norm(name, rows, x):
            weights = context.norm_weights(f"{self.layer_name(number)}/{name}")
            return ops.norm(rows, x, *weights, self.epsilon)

        def add(x, branch, site):
            return ops.add(x, ops.dropout(queries.rows, branch, context.dropout_at(number, site)))

        normal = norm("attention_norm", context.inputs.rows, tokens)
        branch = self.self_attention(context, number, normal, queries.select(normal), queries)
        x = add(queries.select(tokens), branch, DropoutSite.ATTENTION_OUTPUT)
        branch = self.feed_forward(context, number, norm("output_norm", queries.rows, x), queries)
        return add(x, branch, DropoutSite.FEED_FORWARD)


class ClsPlusMean(MeanHead):
    def summary(self, context):
        ops, rows = context.ops, (context.inputs.head_rows, context.inputs.rows)
        tokens = FAMILIES[context.architecture.family].encode(context, context.all_tokens)
        return ops.add(ops.first_tokens(*rows, tokens), ops.mean_tokens(*rows, tokens))

    def keras_summary(self, keras, tokens, padding_mask):
        return tokens[:, 0] + super().keras_summary(keras, tokens, padding_mask)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, PreNorm.name, PreNorm())
    monkeypatch.setitem(POOLINGS, "cls_plus_mean", ClsPlusMean())


@pytest.fixture(
    params=[
        {"family": "pre-norm"},
        {"pooling": "cls_plus_mean"},
        {"family": "pre-norm", "pooling": "cls_plus_mean"},
    ],
    ids=["family", "head", "both"],
)
def changes(request):
    return request.param


def assert_like_reference(logits, model, batch):
    def summary(x, mask):
        mean = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return x[:, 0] + mean * (model.architecture.pooling != "cls")

    arch, pre_norm = model.architecture, model.architecture.family == "pre-norm"
    expected = reference_logits(arch, model.weights, *batch, pre_norm=pre_norm, summary=summary)
    np.testing.assert_allclose(logits, expected, atol=3e-6, rtol=0)


def test_scoring_and_onnx_follow(changes, tmp_path):
    model = toy_model(**changes)
    ids, mask, segments = batch = random_batch(model.architecture, 3, 9)
    examples = Examples(ids[mask > 0], segments[mask > 0], np.append(0, mask.sum(1).cumsum()))
    assert_like_reference(Predictor(model, CorePlan(1, 1, 1), 4).logits(examples), model, batch)

    write_format("onnx", model, tmp_path)
    session = pytest.importorskip("onnxruntime").InferenceSession(str(tmp_path / "model.onnx"))
    names = ("input_ids", "attention_mask", "token_type_ids")
    feed = {name: array.astype(np.int64) for name, array in zip(names, batch, strict=True)}
    assert_like_reference(session.run(["logits"], feed)[0], model, batch)


def test_the_keras_model_follows(changes):
    model = toy_model(**changes)
    classifier = Classifier.without_values(model.architecture, 3)
    classifier.assign(model.weights)
    batch = random_batch(model.architecture, 3, 9)
    assert_like_reference(classifier.predict(keras_inputs(*batch), verbose=0), model, batch)
    copy = Classifier.from_config(classifier.get_config())
    assert isinstance(copy, keras.Model) and copy.architecture == model.architecture


def test_the_native_gradient_equals_that_of_the_keras_layers(changes):
    examples, arch = random_examples(9), replace(STILL, num_hidden_layers=2, **changes)
    _, loss, gradient = first_step(examples, arch)
    _, stock_loss, stock_gradient = first_step(examples, arch, pack=False)
    assert loss == pytest.approx(stock_loss, abs=1e-6)
    assert_close(gradient, stock_gradient, atol=1e-6, rtol=1e-4)


def test_a_stored_model_opens_and_trains_on(changes, toy, tmp_path):
    model = toy_model(**changes)
    kind = write_own_format(model, tmp_path / "start")
    config = json.loads((tmp_path / "start" / "config.json").read_text())
    assert (
        ("Hugging Face" in kind)
        == (config.get("model_type") == "pre-norm")
        == ("family" in changes)
    )
    source = open_source(ModelSettings(str(tmp_path / "start")))
    assert source.architecture == model.architecture
    np.testing.assert_equal(source.load(None, 0), model.weights)

    # The toy's weights are too far from BERT's initialization to learn in a few steps.
    weights = {name: draw(name, value.shape, 0.1, 0) for name, value in model.weights.items()}
    write_own_format(replace(model, weights=weights), start := tmp_path / "drawn")
    job = train_here(tmp_path / "job", *toy, f"--initial_checkpoint={start}", "--max_steps=60")
    assert np.mean(losses(job)[-5:]) < np.mean(losses(job)[:5]) / 2
    assert open_source(ModelSettings(str(job))).architecture == model.architecture
