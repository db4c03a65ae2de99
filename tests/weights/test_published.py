"""Classifiers that other programs saved give the answers that those programs give."""

import dataclasses
import json

import numpy as np
import pytest

import kjbert
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.tasks import Regression
from kjbert.weights.export import write_format
from kjbert.weights.preset import write_preset
from kjbert.weights.tokenizers.files import write_assets
from tests.commands import metrics, run_here, train_here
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


PAIR = ("the red film", "it is good")
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"


def cross_encoder(folder, **config):
    """Write a model with one output, and return its logit for `PAIR`."""
    model = toy_model(Regression())
    publish(model, folder, **{"problem_type": None, **config})
    return expected_logits(model, PAIR, 128)[0]


@pytest.mark.parametrize(
    ("config", "has_sigmoid"),
    [
        ({"sbert_ce_default_activation_function": SIGMOID}, True),
        ({"sentence_transformers": {"activation_fn": SIGMOID}, "problem_type": "regression"}, True),
        ({}, True),
        ({"sbert_ce_default_activation_function": IDENTITY}, False),
        ({"problem_type": "regression"}, False),
    ],
)
def test_a_cross_encoder_reads_a_query_and_has_its_own_activation(tmp_path, config, has_sigmoid):
    logit = cross_encoder(folder := tmp_path / "given", **config)
    expected = pytest.approx(1 / (1 + np.exp(-logit)) if has_sigmoid else logit, abs=1e-5)
    (table := tmp_path / "pairs.csv").write_text(f"text,query\n{PAIR[1]},{PAIR[0]}\n")
    printed = run_here("predict", f"--model={folder}", f"--input={table}").stdout
    assert json.loads(printed)["score"] == expected
    flags = "--export_formats=huggingface", f"--output_dir={tmp_path / 'out'}"
    run_here("export", f"--model={folder}", *flags)
    (tmp_path / "out/export/huggingface/kjbert.json").unlink()
    for stored in ("out/model", "out/export/huggingface"):
        assert kjbert.load(tmp_path / stored).predict([PAIR])[0]["score"] == expected


def test_a_cross_encoder_is_scored_after_its_activation(tmp_path):
    logit = cross_encoder(tmp_path)
    error = pytest.approx((1 / (1 + np.exp(-logit)) - 0.25) ** 2, abs=1e-5)
    (tmp_path / "dev.tsv").write_text(
        "sentence1\tsentence2\tscore\n" + "{}\t{}\t0.25\n".format(*PAIR)
    )
    assert kjbert.load(tmp_path).evaluate([PAIR], [0.25])["mse"] == error
    flags = "--mode=eval", "--task_name=stsb", f"--data_dir={tmp_path}"
    job = train_here(tmp_path / "job", f"--initial_checkpoint={tmp_path}", *flags)
    assert metrics(job)["eval"]["loss"] == error


def test_the_activation_may_stand_in_a_file_of_its_own(tmp_path):
    logit, file = cross_encoder(tmp_path), tmp_path / "config_sentence_transformers.json"
    file.write_text(json.dumps({"activation_fn": IDENTITY}))
    assert kjbert.load(tmp_path).predict([PAIR])[0]["score"] == pytest.approx(logit, abs=1e-5)
    file.write_text(json.dumps({"activation_fn": "torch.nn.Tanh"}))
    with pytest.raises(InputError, match="Tanh"):
        kjbert.load(tmp_path)


def test_a_head_that_records_no_length_reads_all_its_positions(tmp_path):
    """As that of a TensorFlow checkpoint, or of a preset without a preprocessor."""
    model = toy_model(max_position_embeddings=256)
    write_preset(dataclasses.replace(model, vocabulary=None), folder := tmp_path / "given")
    write_assets(model.vocabulary, "WordPiece", folder / "assets/tokenizer")
    (folder / "kjbert.json").unlink()
    assert_reads(folder, model, 256)
    (table := tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"{LONG_TEXT},{i}\n" for i in range(3))
    )
    flags = "--mode=eval", f"--initial_checkpoint={folder}", f"--eval_dataset_path={table}"
    logits = expected_logits(model, (LONG_TEXT,), 256)
    loss = np.log(np.exp(logits).sum()) - logits.mean()
    assert metrics(train_here(tmp_path / "job", *flags))["eval"]["loss"] == pytest.approx(
        loss, abs=1e-5
    )
