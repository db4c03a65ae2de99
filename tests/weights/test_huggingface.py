import dataclasses
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.keras_bridge.classifier import Classifier
from kjbert.runtime.keras_import import import_keras_nlp
from kjbert.tasks import MultiLabel, SingleLabel
from kjbert.weights.export import write_format
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.conftest import ROOT
from tests.weights.reference import COLOURS, toy_model, variables_by_name

MODEL = toy_model()


@pytest.fixture
def folder(tmp_path):
    """A folder as transformers would have written it."""
    write_format("huggingface", MODEL, tmp_path)
    (tmp_path / "kjbert.json").unlink()
    return tmp_path


def open_path(path, **settings):
    return open_source(ModelSettings(str(path), **settings))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    edited = [edit(key, value.copy()) for key, value in load_file(path).items()]
    save_file(dict(filter(None, edited)), path)


def test_an_export_gives_back_the_whole_model(tmp_path):
    write_format("huggingface", MODEL, tmp_path)
    source = open_path(tmp_path)
    assert (source.kind, source.task, source.vocabulary) == (
        "huggingface",
        COLOURS,
        MODEL.vocabulary,
    )
    assert source.architecture == MODEL.architecture
    np.testing.assert_equal(source.load(None, 0), MODEL.weights)


def test_kernels_larger_than_a_strip_are_transposed_both_ways(tmp_path):
    model = toy_model(intermediate_size=300)
    write_format("huggingface", model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")["bert.encoder.layer.0.output.dense.weight"]
    np.testing.assert_array_equal(stored, model.weights["layer_0/output/kernel"].T)
    np.testing.assert_equal(open_path(tmp_path).load(None, 0), model.weights)


def test_names_agree_with_the_converter_of_keras_nlp(folder, monkeypatch):
    edit_tensors(
        folder,
        lambda k, v: (k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"), v),
    )
    np.testing.assert_equal(open_path(folder).load(None, 0), MODEL.weights)
    models = import_keras_nlp().models
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    backbone = models.BertBackbone.from_preset(str(folder), max_sequence_length=128)
    for name, variable in variables_by_name(models.BertTextClassifier(backbone, 3)).items():
        if not name.startswith("head/"):
            np.testing.assert_array_equal(np.ravel(variable.value), MODEL.weights[name].ravel())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_of_half_precision_without_a_prefix_load(folder, dtype):
    tensors = load_file(folder / "model.safetensors")
    tensors = {key.removeprefix("bert."): value.astype(dtype) for key, value in tensors.items()}
    weight_map = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "model.safetensors").unlink()
    for name, value in open_path(folder).load(None, 0).items():
        expected = MODEL.weights[name].astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(value, expected, strict=True)


def test_the_task_comes_from_the_config(folder):
    assert open_path(folder).task == SingleLabel(COLOURS.labels, max_seq_length=96)
    names = {i: f"LABEL_{i}" for i in (2, 0, 1)}
    edit_config(folder, id2label=names, problem_type="multi_label_classification")
    assert open_path(folder).task == MultiLabel(("0", "1", "2"), max_seq_length=96)
    edit_config(folder, architectures=["BertForMultipleChoice"])
    assert (open_path(folder).task, open_path(folder).head_outputs) == (None, None)


def test_classifier_dropout_reaches_the_keras_model_and_the_exports(folder, tmp_path_factory):
    edit_config(folder, classifier_dropout=0.4)
    model = dataclasses.replace(MODEL, architecture=open_path(folder).architecture)
    assert Classifier.without_values(model.architecture, 3).layers[-2].rate == 0.4
    for write in (write_preset, write_huggingface):
        write(model, place := tmp_path_factory.mktemp("export"))
        assert open_path(place).architecture.classifier_dropout == 0.4


def test_tokenizer_json_alone_gives_the_vocabulary(folder):
    (folder / "vocab.txt").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert open_path(folder).vocabulary == MODEL.vocabulary


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "relu"),
        ("layer_norm_eps", 1e-5),
        ("position_embedding_type", "relative_key"),
        ("model_type", "deberta"),
        ("is_decoder", True),
        ("hidden_size", "16"),
        ("num_attention_heads", 3),
        ("hidden_dropout_prob", 1.5),
        ("vocab_size", None),
        ("id2label", {"0": "one"}),
    ],
)
def test_a_config_that_the_backbone_would_get_wrong_is_refused(folder, key, value):
    edit_config(folder, **{key: value})
    with pytest.raises(InputError, match=key):
        open_path(folder)


@pytest.mark.parametrize(
    "key", ["bert.encoder.layer.1.output.dense.weight", "bert.pooler.dense.bias"]
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda k, v: None,
        lambda k, v: (k, v[1:]),
        lambda k, v: (k, v * np.nan),
        lambda k, v: (k, v.astype(np.int8)),
    ],
)
def test_a_bad_tensor_is_named(folder, key, damage):
    edit_tensors(folder, lambda k, v: damage(k, v) if k == key else (k, v))
    with pytest.raises(InputError, match=key):
        open_path(folder).load(None, 0)


def test_a_missing_pooler_is_announced(folder, caplog):
    edit_tensors(folder, lambda k, v: None if "pooler" in k or "classifier" in k else (k, v))
    weights = open_path(folder).load(COLOURS, 0)
    assert "no pooler" in caplog.text
    assert 0.012 < weights["pooler/kernel"].std() < 0.022


def test_pickles_and_cut_files_are_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="not a whole safetensors"):
        open_path(folder)
    file.rename(folder / "pytorch_model.bin")
    for path in (folder, folder / "pytorch_model.bin"):
        with pytest.raises(InputError, match="pickles"):
            open_path(path)


def test_opening_and_writing_import_no_framework(folder):
    pytest.importorskip("onnx")
    program = """
import pathlib, sys
from kjbert.config.settings import ModelSettings
from kjbert.model.spec import TrainedModel
from kjbert.weights import export, preset, source
s = source.open_source(ModelSettings(sys.argv[1]))
model = TrainedModel(s.architecture, s.load(None, 0), s.task, s.vocabulary)
preset.write_preset(model, pathlib.Path(sys.argv[1], "preset"))
export.write_format("onnx", model, pathlib.Path(sys.argv[1], "onnx"))
source.open_source(ModelSettings(sys.argv[1] + "/preset")).load(None, 0)
print(sorted({"jax", "keras", "tensorflow", "fsspec"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", program, str(folder)]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=900).strip() == "[]"
