"""A family that exists only here: one class and one row must reach scoring, exports and imports."""

import json
import math

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.examples import Examples
from kjbert.model.families import FAMILIES
from kjbert.model.families.bert import BERT, Bert
from kjbert.model.families.family import prefixed
from kjbert.inference.predictor import Predictor
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.export import write_format
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.weights.reference import random_batch, reference_logits, toy_model


class Ernie(Bert):
    name, title, class_prefix, keras_module = "ernie", "Ernie", "Ernie", "ernie"
    epsilon, gelu = 1e-2, "erf"
    names = prefixed(BERT.names, "ernie")


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(FAMILIES, "ernie", Ernie())
    return toy_model(family="ernie")


def expected_logits(model, batch):
    def gelu(x):
        return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))

    return reference_logits(model.architecture, model.weights, *batch, epsilon=1e-2, gelu=gelu)


def test_scoring_follows_the_family(model):
    ids, mask, segments = batch = random_batch(model.architecture, 3, 9)
    examples = Examples(ids[mask > 0], segments[mask > 0], np.append(0, mask.sum(1).cumsum()))
    logits = Predictor(model, CorePlan(1, 1, 1), 4).logits(examples)
    np.testing.assert_allclose(logits, expected_logits(model, batch), atol=2e-6, rtol=0)


def test_onnx_follows_the_family(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    write_format("onnx", model, tmp_path)
    batch = random_batch(model.architecture, 3, 9)
    names = ("input_ids", "attention_mask", "token_type_ids")
    feed = {name: array.astype(np.int64) for name, array in zip(names, batch, strict=True)}
    (logits,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(["logits"], feed)
    np.testing.assert_allclose(logits, expected_logits(model, batch), atol=2e-6, rtol=0)


def test_each_format_names_the_family_and_gives_it_back(model, tmp_path):
    write_preset(model, tmp_path / "preset")
    write_format("huggingface", model, tmp_path / "huggingface")
    for folder, key, value in (
        (tmp_path / "preset", "class_name", "ErnieBackbone"),
        (tmp_path / "huggingface", "architectures", ["ErnieForSequenceClassification"]),
    ):
        assert json.loads((folder / "config.json").read_text())[key] == value
        source = open_source(ModelSettings(str(folder)))
        assert source.architecture == model.architecture
        np.testing.assert_equal(source.load(None, 0), model.weights)
