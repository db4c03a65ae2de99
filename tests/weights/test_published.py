"""Classifiers that other programs saved give the answers that those programs give."""

import json

import numpy as np
import pytest

import kjbert
from kjbert.data.tokenizer import Tokenizer
from kjbert.weights.export import write_format
from kjbert.weights.preset import write_preset
from tests.weights.reference import reference_logits, toy_model

LONG_TEXT = "the " * 150 + "good " * 100


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def publish(model, folder, **config):
    """Write the model as transformers would, with these changes to its config.json."""
    write_format("huggingface", model, folder)
    (folder / "kjbert.json").unlink()
    edit_json(folder / "config.json", **config)
    return folder


def expected_logits(model, texts, length):
    examples = Tokenizer(model.vocabulary, length).encode([texts]).examples
    ids, segments = examples.token_ids[None], examples.segment_ids[None]
    return reference_logits(model.architecture, model.weights, ids, np.ones_like(ids), segments)[0]


def assert_reads(folder, model, length):
    odds = np.exp(expected_logits(model, (LONG_TEXT,), length))
    found = kjbert.load(folder).predict_proba([LONG_TEXT])
    np.testing.assert_allclose(found, [odds / odds.sum()], atol=1e-5)


@pytest.mark.parametrize(("stated", "length"), [(200, 200), (1e30, 256), (None, 256)])
def test_a_hugging_face_classifier_reads_as_much_as_its_tokenizer_says(tmp_path, stated, length):
    model = toy_model(max_position_embeddings=256)
    edit_json(publish(model, tmp_path) / "tokenizer_config.json", model_max_length=stated)
    assert_reads(tmp_path, model, length)


def test_a_preset_has_its_preprocessors_length_and_its_own_activation(tmp_path):
    model = toy_model(max_position_embeddings=256)
    write_preset(model, tmp_path)
    (tmp_path / "kjbert.json").unlink()
    config = json.loads((tmp_path / "task.json").read_text())["config"]
    config["preprocessor"]["config"]["sequence_length"] = 200
    edit_json(tmp_path / "task.json", config=config)
    assert_reads(tmp_path, model, 200)
    edit_json(tmp_path / "task.json", config=config | {"activation": "sigmoid"})
    expected = 1 / (1 + np.exp(-expected_logits(model, (LONG_TEXT,), 200)))
    found = kjbert.load(tmp_path).predict_proba([LONG_TEXT])
    np.testing.assert_allclose(found, [expected], atol=1e-5)
