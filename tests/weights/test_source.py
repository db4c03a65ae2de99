import dataclasses
import json
import logging

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.model.weights import weight_shapes
from kjbert.tasks import MultiLabel, Regression, SingleLabel
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.toys import toy_architecture, toy_vocabulary
from tests.weights.reference import COLOURS, toy_model

TOKENS = toy_vocabulary().tokens


def write_config(folder, **changes):
    path = folder / "bert_config.json"
    path.write_text(json.dumps(dataclasses.asdict(toy_architecture(**changes))))
    return str(path)


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        (COLOURS, [0, 1, 2]),
        (SingleLabel(("blue", "red", "grün")), [2, 0, 1]),
        (SingleLabel(("BLUE", "RED", "GRÜN")), [2, 0, 1]),
        (SingleLabel(("0", "1", "2")), [0, 1, 2]),
        (SingleLabel(("red", "grün", "pink")), None),
        (SingleLabel(("red", "blue")), None),
        (MultiLabel(COLOURS.labels), None),
        (Regression(), None),
    ],
)
def test_a_head_is_kept_only_where_it_fits(tmp_path, caplog, task, columns):
    model = toy_model()
    write_preset(model, tmp_path)
    source = open_source(ModelSettings(str(tmp_path)))
    weights = source.load(task, 0)
    assert source.head_fits(task) == (columns is not None) == ("replaced" not in caplog.text)
    np.testing.assert_array_equal(weights["pooler/kernel"], model.weights["pooler/kernel"])
    if columns:
        for name in ("head/kernel", "head/bias"):
            np.testing.assert_array_equal(weights[name], model.weights[name][..., columns])
    else:
        assert weights["head/kernel"].shape == (16, task.num_outputs)
        assert 0 < np.abs(weights["head/kernel"]).max() <= 0.04
        assert not weights["head/bias"].any()


def test_one_glue_tasks_head_does_not_serve_another(tmp_path):
    cola = SingleLabel(("0", "1"), name="cola")
    write_preset(toy_model(cola), tmp_path)
    source = open_source(ModelSettings(str(tmp_path)))
    assert source.head_fits(cola)
    assert not source.head_fits(dataclasses.replace(cola, name="mrpc"))


def test_a_config_alone_means_random_weights(tmp_path, caplog):
    source = open_source(ModelSettings(bert_config_file=write_config(tmp_path, vocab_size=4000)))
    assert "random weights" in caplog.text
    assert (source.kind, source.vocabulary, source.head_outputs) == ("random", None, None)
    weights = source.load(COLOURS, 1)
    assert {n: w.shape for n, w in weights.items()} == weight_shapes(source.architecture, 3)
    assert weights["embeddings/word"].std() == pytest.approx(0.02 * 0.8796, rel=0.02)
    assert (weights["embeddings/norm/gamma"] == 1).all()
    assert (weights["layer_0/key/kernel"] != weights["layer_0/query/kernel"]).all()
    np.testing.assert_equal(source.load(COLOURS, 1), weights)
    assert (source.load(COLOURS, 2)["head/kernel"] != weights["head/kernel"]).all()


def test_a_config_flag_sets_dropout_but_not_sizes(tmp_path):
    write_preset(toy_model(), tmp_path)
    config = write_config(tmp_path, num_hidden_layers=2, hidden_dropout_prob=0.3)
    assert open_source(ModelSettings(str(tmp_path), config)).architecture.hidden_dropout_prob == 0.3
    with pytest.raises(InputError, match="transformer_encoder_2"):
        open_source(ModelSettings(str(tmp_path), write_config(tmp_path)))


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r\n")]
)
def test_a_vocabulary_keeps_its_ids_however_it_was_saved(tmp_path, encoding, end):
    tokens = (*TOKENS[:9], "\u2028", "##\u2028", "<S>", *TOKENS[12:])
    (tmp_path / "vocab.txt").write_bytes((end.join(tokens) + end * 2).encode(encoding))
    vocabulary = open_source(ModelSettings(bert_config_file=write_config(tmp_path))).vocabulary
    assert (vocabulary.tokens, vocabulary.lower_case) == (tokens, True)


def test_casing_is_inferred_logged_and_overridden(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "cased.txt").write_text("\n".join([*TOKENS[:-1], "Paris"]))
    settings = ModelSettings(None, write_config(tmp_path), str(tmp_path / "cased.txt"))
    assert not open_source(settings).vocabulary.lower_case
    assert "looks cased" in caplog.text
    assert open_source(dataclasses.replace(settings, do_lower_case=True)).vocabulary.lower_case
    assert "but the model is cased" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "message"), [(TOKENS[3:], r"no token \[UNK\]"), ((*TOKENS, "x"), "embeddings for")]
)
def test_a_vocabulary_that_does_not_fit_is_refused(tmp_path, tokens, message):
    (tmp_path / "vocab.txt").write_text("\n".join(tokens))
    with pytest.raises(InputError, match=message):
        open_source(ModelSettings(bert_config_file=write_config(tmp_path)))


def test_a_folder_without_a_model_is_explained(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        open_source(ModelSettings(str(tmp_path)))
    (tmp_path / "run.flags").touch()
    with pytest.raises(InputError, match="has not written its model"):
        open_source(ModelSettings(str(tmp_path)))
