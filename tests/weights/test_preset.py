import dataclasses
import json
import sys
import types

import h5py
import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.runtime.keras_import import import_keras_nlp
from kjbert.tasks import MultiLabel, Regression
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.steps import assert_close
from tests.weights.examples import check_here
from tests.weights.reference import (
    random_batch,
    reference_logits,
    stock_classifier,
    stock_logits,
    toy_model,
    values,
    variables_by_name,
)


@pytest.fixture
def keras_nlp(monkeypatch):
    """KerasNLP as on a machine without TensorFlow."""
    module = import_keras_nlp()
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    return module


def open_path(path):
    return open_source(ModelSettings(str(path)))


def test_stock_keras_nlp_loads_the_preset(tmp_path, keras_nlp, capsys):
    model = toy_model()
    write_preset(model, tmp_path)
    classifier = keras_nlp.models.BertTextClassifier.from_preset(str(tmp_path))
    batch = random_batch(model.architecture, 3, 11)
    expected = reference_logits(model.architecture, model.weights, *batch)
    np.testing.assert_allclose(stock_logits(classifier, *batch), expected, atol=1e-5)

    tokens = [model.vocabulary.tokens.index(t) for t in ("[CLS]", "good", "film", "[SEP]")]
    ids = np.asarray(classifier.preprocessor(["GOOD fílm"])["token_ids"])
    assert ids.tolist() == [tokens + [0] * 92]
    check_here("KerasNLP", tmp_path, model, capsys)


def test_a_model_without_a_vocabulary_has_no_preprocessor(tmp_path, keras_nlp, caplog):
    write_preset(dataclasses.replace(toy_model(), vocabulary=None), tmp_path)
    assert "without a tokenizer" in caplog.text
    assert open_path(tmp_path).vocabulary is None
    classifier = keras_nlp.models.BertTextClassifier.from_preset(str(tmp_path))
    assert classifier.preprocessor is None
    assert_close(values(variables_by_name(classifier)), toy_model().weights, atol=0)


@pytest.mark.parametrize("task", [Regression(name="stsb"), MultiLabel(("a", "é"))])
def test_a_job_directory_gives_back_the_whole_model(tmp_path, task):
    task = dataclasses.replace(task, text_columns=("x", "y"), metrics=("f1",), id_column="id")
    model = toy_model(task, num_hidden_layers=11, attention_probs_dropout_prob=0.25)
    write_preset(model, tmp_path / "model")
    source = open_path(tmp_path)
    assert (source.kind, source.task, source.head_outputs) == ("preset", task, task.num_outputs)
    assert (source.architecture, source.vocabulary) == (model.architecture, model.vocabulary)
    np.testing.assert_equal(source.load(task, 0), model.weights)


@pytest.mark.parametrize("saved", ["classifier", "backbone", "shards"])
def test_presets_written_by_keras_nlp_load(tmp_path, keras_nlp, saved):
    model = toy_model()
    classifier = stock_classifier(model.architecture, model.weights)
    if saved == "classifier":
        classifier.save_to_preset(str(tmp_path))
    else:
        classifier.backbone.save_to_preset(str(tmp_path), 1.2e-5 if saved == "shards" else 10)
        del model.weights["head/kernel"], model.weights["head/bias"]
    tokenizer = keras_nlp.models.BertTokenizer(list(model.vocabulary.tokens), lowercase=True)
    tokenizer.save_to_preset(str(tmp_path))
    assert (tmp_path / "model.weights.h5").exists() == (saved != "shards")
    source = open_path(tmp_path)
    assert (source.task, source.vocabulary) == (None, model.vocabulary)
    np.testing.assert_equal(source.load(None, 0), model.weights)


def test_a_preset_name_is_downloaded_once(tmp_path, monkeypatch):
    import_keras_nlp()
    write_preset(toy_model(), tmp_path)
    handles = []

    def download(handle):
        handles.append(handle)
        if "tiny" not in handle:
            raise ConnectionError("no route")
        return str(tmp_path)

    monkeypatch.setitem(sys.modules, "kagglehub", types.SimpleNamespace(model_download=download))
    for _ in range(2):
        np.testing.assert_equal(
            open_path("bert_tiny_en_uncased").load(None, 0), toy_model().weights
        )
    assert len(handles) == 1
    assert handles[0].startswith("keras/bert/keras/bert_tiny_en_uncased/")
    with pytest.raises(InputError, match=r"no route.*offline"):
        open_path("bert_base_en")
    with pytest.raises(InputError, match=r"presets \(bert_tiny_en_uncased"):
        open_path("bert_tinny")


def test_a_missing_tensor_is_named(tmp_path):
    write_preset(toy_model(), tmp_path)
    (tmp_path / "kjbert.json").unlink()
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        del file["layers/transformer_encoder_1/_feedforward_layer_norm/vars/1"]
    with pytest.raises(InputError, match="transformer_encoder_1/_feedforward_layer_norm/vars/1"):
        open_path(tmp_path)


def test_a_cut_file_is_named(tmp_path):
    write_preset(toy_model(), tmp_path)
    (tmp_path / "kjbert.json").unlink()
    file = tmp_path / "model.weights.h5"
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"model\.weights\.h5 is not a whole"):
        open_path(tmp_path)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("kjbert.json", {"format_version": 99}, "Upgrade kjbert"),
        ("kjbert.json", {"labels": ["one", "two"]}, "names 2 outputs"),
        ("kjbert.json", {"task": None}, "damaged"),
        ("config.json", {"class_name": "FNetBackbone"}, "FNetBackbone.*: BERT"),
    ],
)
def test_files_that_do_not_fit_are_refused(tmp_path, file, change, message):
    write_preset(toy_model(), tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_path(tmp_path)
