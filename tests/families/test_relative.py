"""The families whose attention depends on distances, on every path and with every head."""

import json
from dataclasses import replace

import numpy as np
import pytest

import kjbert
from kjbert.config.settings import ModelSettings
from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.keras_bridge.classifier import Classifier
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.export import write_format, write_own_format
from kjbert.weights.source import open_source
from tests.commands import metrics, toy_rows, train_here, weights
from tests.families.toys import RELATIVE, model_of, vocabulary_of
from tests.steps import Run, assert_close, first_step

each_family = pytest.mark.parametrize("name", RELATIVE)

LENGTHS = np.array([3, 120, 17, 1, 66, 49])  # past the kernels' blocks of 48 queries too
IDS = np.random.default_rng(0).integers(5, 60, LENGTHS.sum(), np.int32)
LABELS = np.arange(len(LENGTHS), dtype=np.int32) % 3
EXAMPLES = Examples(IDS, np.zeros(len(IDS), np.int8), np.append(0, LENGTHS.cumsum()), LABELS)
MASK = np.arange(LENGTHS.max()) < LENGTHS[:, None]
PADDED = np.zeros(MASK.shape, np.int64)
PADDED[MASK] = IDS


def logits_of(model, examples=EXAMPLES):
    return Predictor(model, CorePlan(1, 1, 1)).logits(examples)


@each_family
def test_a_text_gives_the_same_bits_alone_as_between_neighbours(name):
    model = model_of(name, pooling="mean")
    together = logits_of(model)
    for number in (1, 4):
        alone = logits_of(model, EXAMPLES.take(np.array([number])))
        np.testing.assert_array_equal(alone[0], together[number])


@each_family
def test_the_keras_model_and_onnx_give_the_kernels_logits(name, tmp_path):
    model, onnxruntime = model_of(name), pytest.importorskip("onnxruntime")
    expected = logits_of(model)
    classifier = Classifier.without_values(model.architecture, 3)
    classifier.assign(model.weights)
    inputs = {"token_ids": PADDED.astype(np.int32), "padding_mask": MASK.astype(np.int32)}
    np.testing.assert_allclose(classifier.predict(inputs, verbose=0), expected, atol=1e-5)
    feed = {"input_ids": PADDED, "attention_mask": MASK.astype(np.int64)}
    for export, tolerance in (("onnx", 1e-5), ("onnx_int8", 0.1)):
        write_format(export, model, tmp_path / export)
        session = onnxruntime.InferenceSession(str(tmp_path / export / "model.onnx"))
        np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=tolerance)
    with pytest.raises(InputError, match="no saved_model of"):
        write_format("saved_model", model, tmp_path / "saved_model")


@each_family
def test_the_native_gradient_equals_jaxs_under_dropout(name):
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}
    arch = replace(model_of(name).architecture, **rates)
    _, loss, gradient = first_step(EXAMPLES, arch)
    _, plain_loss, plain_gradient = first_step(EXAMPLES, arch, kernels="xla")
    assert loss == pytest.approx(plain_loss, abs=1e-6)
    assert_close(gradient, plain_gradient, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("name", ["deberta-v2", "modernbert"])
def test_cached_frozen_layers_give_the_losses_of_the_keras_model(name):
    arch = model_of(name, num_hidden_layers=3).architecture
    settings = {"devices": 1, "freeze_layers": 1, "max_steps": 3, "warmup_proportion": 0.0}
    native, plain = (Run(EXAMPLES, arch, pack=pack, **settings).train() for pack in (True, False))
    assert native[2] < native[0]
    np.testing.assert_allclose(native, plain, atol=1e-5)


@each_family
def test_a_table_is_learnt_to_the_same_bits_on_any_devices(name, tmp_path):
    write_own_format(model_of(name, hidden_dropout_prob=0.05), tmp_path / "start")
    table = tmp_path / "rows.csv"
    table.write_text("text,label\n" + "".join(f"{text},{y}\n" for text, y in toy_rows(200)))
    flags = [f"--initial_checkpoint={tmp_path / 'start'}", f"--train_dataset_path={table}"]
    flags += ["--learning_rate=1e-2", "--num_train_epochs=10", "--num_eval_per_epoch=0.1"]
    flags += ["--num_folds="]
    one, three = (train_here(tmp_path / str(n), *flags, f"--num_devices={n}") for n in (1, 3))
    assert metrics(one)["eval"]["accuracy"] >= 0.9
    np.testing.assert_equal(weights(one), weights(three))
    texts = [text for text, _ in toy_rows(200)]
    predicted = [int(each["label"]) for each in kjbert.load(one).predict(texts)]
    assert np.mean(np.equal(predicted, [label for _, label in toy_rows(200)])) >= 0.9


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("mpnet", ["<s>", "</s>", "</s>", "</s>"]),
        ("deberta-v2", ["[CLS]", "[SEP]", "[SEP]"]),
        ("modernbert", ["[CLS]", "[SEP]", "[SEP]"]),
    ],
)
def test_a_pair_has_the_familys_special_tokens_and_words_have_no_spaces(name, marks):
    vocabulary = vocabulary_of(name)
    tokenizer = Tokenizer(vocabulary, 128)
    ids = tokenizer.encode([["good [SEP] film", "bad </s>"]]).examples.token_ids
    assert [token for i in ids if (token := vocabulary.tokens[i]) in marks] == marks
    text = "the film is good"
    pieces = [text[start:end] for start, end in tokenizer.splitter.with_spans(text)[1]]
    assert not any(piece[0] == " " and piece.strip() for piece in pieces)


def test_both_spellings_of_modernberts_config_are_read(tmp_path):
    write_format("huggingface", model := model_of("modernbert", pooling="mean"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    thetas = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
    config["rope_parameters"] = {
        kind: {"rope_type": "default", "rope_theta": config.pop(key)}
        for kind, key in thetas.items()
    }
    config["layer_types"] = list(thetas)
    del config["global_attn_every_n_layers"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_source(ModelSettings(str(tmp_path))).architecture == model.architecture
