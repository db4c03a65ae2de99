import functools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.model.spec import Architecture
from kjbert.model.weights import weight_shapes
from kjbert.tasks import SingleLabel
from kjbert.weights.source import open_source
from kjbert.weights.tensorflow import checkpoint as tf_checkpoint
from kjbert.weights.tensorflow import names as tf_names
from kjbert.weights.tensors import Tensor
from tests.weights import tensorflow_side
from tests.weights.reference import reference_logits, stock_classifier, stock_logits

NOT_WEIGHTS = re.compile(
    r"^cls/seq_relationship|adam_[mv]$|global_step|OPTIMIZER|^optimizer/|save_counter|GRAPH"
)


@pytest.fixture(scope="module")
def indexes(shared_data, with_tensorflow):
    prefixes = {
        "tiny": "tf1/tf1_google_L-2_H-128_A-2_index_only/bert_model.ckpt",
        "mrpc": "tf1/tf1_finetuned_mrpc_index_only/model.ckpt-343",
        "encoder": "garden/encoder/bert_model.ckpt",
        "trained": "garden/classifier_with_optimizer_index_only/ckpt-10",
    }
    prefixes = {name: str(shared_data / prefix) for name, prefix in prefixes.items()}
    return tensorflow_side.ask(tensorflow_side.shapes, prefixes=prefixes)


def test_the_garden_classifier_gives_its_own_logits(garden):
    source = garden.source
    assert (source.kind, source.head_outputs, source.task) == ("tensorflow", 2, None)
    assert source.vocabulary.lower_case
    weights = source.load(SingleLabel(("0", "1")), 0)
    classifier = stock_classifier(source.architecture, weights)
    logits = stock_logits(classifier, *garden.batch)
    np.testing.assert_allclose(logits, garden.logits, atol=1e-6, rtol=0)


@pytest.mark.parametrize("ending", ["", "ckpt-10", "ckpt-10.index", "ckpt-10.data-00000-of-00001"])
def test_a_copy_is_found_in_the_cache_under_any_spelling(garden, tmp_path, monkeypatch, ending):
    folder = shutil.copytree(garden.folder / "classifier", tmp_path / "job [1]")
    shutil.copy(garden.config, folder)
    monkeypatch.setattr(tf_checkpoint, "run_with_tensorflow", None)
    source = open_source(ModelSettings(str(folder / ending)))
    assert source.vocabulary is None
    np.testing.assert_equal(source.load(None, 0), garden.source.load(None, 0))


def test_the_toy_tf1_checkpoint_loads(shared_data, with_tensorflow):
    source = open_source(ModelSettings(str(shared_data / "tf1" / "tf1_mini_complete")))
    weights = source.load(None, 0)
    assert {name: w.shape for name, w in weights.items()} == weight_shapes(source.architecture)
    assert source.vocabulary.tokens[-1] == "boy"
    np.testing.assert_allclose(weights["layer_1/output_norm/gamma"], 1, atol=0.1)


@pytest.mark.parametrize(
    ("index", "layers", "outputs"),
    [("tiny", 2, None), ("mrpc", 2, 2), ("encoder", 2, None), ("trained", 2, 2)],
)
def test_every_weight_of_a_real_index_has_its_mapping(indexes, index, layers, outputs):
    shapes = indexes[index]
    mapping = tf_names.map_names(shapes)
    assert set(mapping.values()) == {key for key in shapes if not NOT_WEIGHTS.search(key)}
    words, hidden = shapes[mapping["embeddings/word"]]
    inner = shapes[mapping["layer_0/intermediate/bias"]][0]
    positions = shapes[mapping["embeddings/position"]][0]
    arch = Architecture(words, hidden, layers, 2, inner, positions)
    wanted = weight_shapes(arch, outputs)
    if index == "tiny":  # the only one with the head of pre-training
        wanted |= weight_shapes(replace(arch, head="words"), words)
    sizes = {name: np.prod(shapes[key]) for name, key in mapping.items()}
    assert sizes == {name: np.prod(shape) for name, shape in wanted.items()}


def as_tf1(garden):
    weights = garden.source.load(None, 0)
    weights["head/kernel"] = weights["head/kernel"].T
    return {tf_names.spell(name, [], 2): value for name, value in weights.items()}


def as_v3(garden):
    arrays = {}
    for key, tensor in tf_checkpoint._converted(str(garden.folder / "classifier/ckpt-10")).items():
        key = key.replace("model/layer_with_weights-0/", "encoder/")
        key = key.replace("_attention_output_dense", "_attention_layer/_output_dense")
        key = key.replace("encoder/layer_with_weights-6", "next_sentence..pooler_dense")
        arrays[key] = tensor.read()
    return arrays


@pytest.mark.parametrize("layout", [as_tf1, as_v3])
def test_other_layouts_give_the_same_logits(garden, monkeypatch, layout):
    stored = {
        key: Tensor(key, value.shape, functools.partial(np.copy, value))
        for key, value in layout(garden).items()
    }
    monkeypatch.setattr(tf_checkpoint, "_converted", lambda prefix: stored)
    source = open_source(ModelSettings(str(garden.folder / "classifier"), garden.config))
    assert source.head_outputs == (2 if layout is as_tf1 else None)
    weights = garden.source.load(None, 0) | source.load(None, 1)
    logits = reference_logits(source.architecture, weights, *garden.batch)
    np.testing.assert_allclose(logits, garden.logits, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 128}, r"weights-4/_intermediate_dense/kernel.*\[32, 64\].*128\]"),
        ({"num_attention_heads": 4}, r"_query_dense/kernel.*\[32, 2, 16\].*\[32, 4, 8\]"),
        ({"num_hidden_layers": 3}, "no tensor .*weights-6/_attention_layer/_query_dense/kernel"),
        ({"num_hidden_layers": 1}, "weights-5/.* only 1 layers"),
        ({"vocab_size": 100}, r"weights-0/embeddings.*\[30522, 32\]"),
    ],
)
def test_a_config_that_does_not_fit_names_the_tensor(garden, tmp_path, change, message):
    config = tmp_path / "config.json"
    original = json.loads((garden.folder / "bert_config.json").read_text())
    config.write_text(json.dumps(original | change))
    with pytest.raises(InputError, match=message):
        open_source(ModelSettings(str(garden.folder / "classifier"), str(config)))


def test_missing_and_cut_files_are_named(garden, tmp_path):
    with pytest.raises(InputError, match="--bert_config_file"):
        open_source(ModelSettings(str(garden.folder / "encoder")))
    shutil.copy(garden.folder / "encoder" / "bert_model.ckpt.index", tmp_path)
    settings = ModelSettings(str(tmp_path), garden.config)
    with pytest.raises(InputError, match="not its weights"):
        open_source(settings)
    (tmp_path / "bert_model.ckpt.data-00000-of-00001").write_bytes(bytes(1000))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="cannot be read"):
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        open_source(settings)


def test_a_folder_gives_its_latest_checkpoint(tmp_path):
    for name in ("model.ckpt-9", "model.ckpt-10"):
        (tmp_path / f"{name}.index").touch()
    assert tf_checkpoint.find_in_folder(str(tmp_path)) == str(tmp_path / "model.ckpt-10")
    (tmp_path / "other.index").touch()
    with pytest.raises(InputError, match="several checkpoints"):
        tf_checkpoint.find_in_folder(str(tmp_path))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/moved/model.ckpt-9"\n')
    assert tf_checkpoint.find_in_folder(str(tmp_path)) == str(tmp_path / "model.ckpt-9")
