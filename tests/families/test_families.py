"""Each family against stock KerasNLP, and in each format."""

import json
import sys

import jax
import numpy as np
import pytest

from kjbert.config.settings import ModelSettings, TrainingSettings
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.keras_bridge.classifier import Classifier, variables_by_name
from kjbert.model.families import FAMILIES
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.export import write_format, write_own_format
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.families.toys import IN_KERAS_NLP, OTHERS, model_of
from tests.steps import assert_close, first_step, padded_inputs, random_examples
from tests.weights.reference import keras_nlp

EXAMPLES = random_examples(8)
PADDED = padded_inputs(EXAMPLES, np.arange(8))
BATCH = [PADDED[name] for name in ("token_ids", "padding_mask", "segment_ids")]


def own_logits(model):
    return Predictor(model, CorePlan(1, 1, 1)).logits(EXAMPLES)


def inputs_of(keras_model):
    return {name: PADDED[name] for name in keras_model.input}


@pytest.mark.parametrize("name", IN_KERAS_NLP)
def test_stock_keras_nlp_loads_the_preset_and_onnx_agrees(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    model, family, text = model_of(name), FAMILIES[name], "The film is GOOD"
    write_preset(model, tmp_path)
    ids = Tokenizer(model.vocabulary, 128).encode([[text]]).examples.token_ids.tolist()
    if family.keras_nlp.has_classifier:
        stock = keras_nlp.models.TextClassifier.from_preset(str(tmp_path))
        assert type(stock).__name__ == f"{family.keras_nlp.prefix}TextClassifier"
        expected = jax.jit(lambda inputs: stock(inputs))(inputs_of(stock))
        assert np.asarray(stock.preprocessor([text])["token_ids"])[0, : len(ids)].tolist() == ids
    else:
        stock, w = keras_nlp.models.Backbone.from_preset(str(tmp_path)), model.weights
        first = np.asarray(jax.jit(lambda inputs: stock(inputs))(PADDED)["sequence_output"][:, 0])
        pooled = family.pooler_activation.function(first @ w["pooler/kernel"] + w["pooler/bias"])
        expected = pooled @ w["head/kernel"] + w["head/bias"]
    np.testing.assert_allclose(own_logits(model), expected, atol=1e-5)

    onnxruntime = pytest.importorskip("onnxruntime")
    write_format("onnx", model, tmp_path / "onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "onnx" / "model.onnx"))
    names = [each.name for each in session.get_inputs()]
    assert len(names) == len(stock.input)
    feed = {name: array.astype(np.int64) for name, array in zip(names, BATCH, strict=False)}
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("distilbert", {"pooling": "mean"}),
        ("albert", {"num_hidden_layers": 3}),
        ("electra", {}),
        ("deberta-v2", {}),
    ],
    ids=str,
)
def test_gradients_equal_the_keras_models(name, changes):
    model = model_of(name, **changes)
    plain = Classifier.without_values(model.architecture, 3)
    plain.assign(model.weights)
    variables = variables_by_name(plain, model.architecture)

    def loss(values):
        by_id = {id(variables[name]): value for name, value in values.items()}
        trainable = [by_id[id(variable)] for variable in plain.trainable_variables]
        fixed = [variable.value for variable in plain.non_trainable_variables]
        logits, _ = plain.stateless_call(trainable, fixed, inputs_of(plain))
        return -jax.nn.log_softmax(logits)[np.arange(8), EXAMPLES.labels].mean()

    expected = jax.jit(jax.grad(loss))({name: v.value for name, v in variables.items()})
    assert_close(first_step(EXAMPLES, model.architecture)[2], expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, {}) for name in OTHERS),
        ("bert", {"tokenizer": "xlm-roberta"}),
        ("albert", {"embedding_size": 16}),
        ("electra", {"embedding_size": None}),
    ],
    ids=str,
)
def test_each_format_gives_back_the_whole_model(name, more, tmp_path):
    model = model_of(name, classifier_dropout=0.3, **more)
    write_own_format(model, tmp_path / "own")
    write_format("huggingface", model, tmp_path / "huggingface")
    for folder in tmp_path.iterdir():
        source = open_source(ModelSettings(str(folder)))
        assert (source.architecture, source.vocabulary) == (model.architecture, model.vocabulary)
        np.testing.assert_equal(source.load(None, 0), model.weights)


@pytest.mark.parametrize("name", ["roberta", "albert", "deberta-v2"])
def test_a_preset_that_keras_nlp_wrote_has_its_head_and_tokenizer(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    write_preset(model := model_of(name), tmp_path / "own")
    stock = keras_nlp.models.TextClassifier.from_preset(str(tmp_path / "own"))
    stock.save_to_preset(str(tmp_path / "stock"))
    source = open_source(ModelSettings(str(tmp_path / "stock")))
    found, own = (
        Tokenizer(each.vocabulary, 32).encode([["Blúe Film", "red"]]) for each in (source, model)
    )
    assert source.vocabulary.tokens == model.vocabulary.tokens
    np.testing.assert_array_equal(found.examples.token_ids, own.examples.token_ids)
    np.testing.assert_equal(source.load(None, 0), model.weights)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("roberta", {"model_type": "deberta"}, "'deberta'.*BERT, DistilBERT, RoBERTa, XLM-R"),
        ("roberta", {"pad_token_id": 0}, "pad_token_id is 0"),
        ("roberta", {"max_position_embeddings": 128}, "position_embeddings.weight has shape"),
        ("distilbert", {"activation": "relu"}, "activation is 'relu'"),
        ("distilbert", {"n_layers": 0}, "n_layers is 0"),
        ("albert", {"num_hidden_groups": 2}, "num_hidden_groups is 2"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets is 64"),
        ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size is 3"),
        ("deberta-v2", {"position_biased_input": True}, "position_biased_input is True"),
        ("deberta-v2", {"pos_att_type": "c2p"}, r"pos_att_type is \['c2p'\]"),
        ("deberta-v2", {"embedding_size": 8}, "embedding_size is 8"),
        ("deberta-v2", {"position_buckets": -1}, "position_buckets is -1"),
        ("modernbert", {"mlp_bias": True}, "mlp_bias is True"),
        ("modernbert", {"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 2}, "layer_types is"),
        ("modernbert", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("modernbert", {"intermediate_size": 16}, "Wi.weight has shape"),
    ],
)
def test_a_config_that_the_backbone_would_get_wrong_is_refused(name, change, message, tmp_path):
    write_format("huggingface", model_of(name), tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_source(ModelSettings(str(tmp_path)))


def test_a_shared_layer_is_frozen_whole_or_not_at_all():
    arch = model_of("albert").architecture
    for layers in (0.1, 2):
        TrainingSettings(freeze_layers=layers).applied_to(arch)
    with pytest.raises(InputError, match="--freeze_layers=2"):
        TrainingSettings(freeze_layers=1).applied_to(arch)
