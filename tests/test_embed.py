"""Embeddings, against the stock backbone and the files of sentence-transformers."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import kjbert
from kjbert import embed
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.model.spec import TrainedModel
from kjbert.tasks import SingleLabel
from kjbert.weights.export import write_format
from tests.toys import random_weights, toy_architecture, toy_vocabulary
from tests.weights.reference import stock_classifier

TEXTS = ["the film was good", "awful, red", "green " * 20]
ARCHITECTURE = toy_architecture(num_hidden_layers=1)
WEIGHTS = random_weights(ARCHITECTURE, 2)


@pytest.fixture
def encoder(tmp_path):
    """Its head is not trained. It reads 12 tokens, and scales their mean to length 1."""
    task, folder = SingleLabel(("a", "b"), trained=False), tmp_path / "encoder"
    write_format("huggingface", TrainedModel(ARCHITECTURE, WEIGHTS, task, toy_vocabulary()), folder)
    modules = ("Transformer", "Pooling", "Normalize")
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{name}"} for name in modules],
        "sentence_bert_config.json": {"max_seq_length": 12},
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def test_vectors_are_the_backbones(encoder):
    examples = Tokenizer(toy_vocabulary(), 12).encode([(text,) for text in TEXTS]).examples
    mask = np.arange(12) < examples.lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = examples.token_ids
    inputs = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": mask}
    tokens = np.asarray(stock_classifier(ARCHITECTURE, WEIGHTS).backbone(inputs)["sequence_output"])
    sums, model = (tokens * mask[..., None]).sum(1), kjbert.load(encoder)
    unit = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(model.embed(TEXTS), unit, atol=1e-5)
    firsts = model.embed({"text": TEXTS}, pooling="cls", normalize=False)
    np.testing.assert_allclose(firsts, tokens[:, 0], atol=1e-5)
    assert model.embed([]).shape == (0, 16)
    for call in (model.predict, model.predict_proba):
        with pytest.raises(InputError, match="no trained head"):
            call(TEXTS)


def test_each_format_holds_the_vectors_and_a_bad_row_keeps_its_place(encoder, tmp_path):
    rows = [{"id": f"r{i}", "text": text} for i, text in enumerate([*TEXTS, ["a list"]])]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [f"--model={encoder}", f"--input={tmp_path}/in.jsonl", "--skip_bad_rows"]
    for ending in ("npy", "jsonl", "parquet"):
        embed.main([*flags, f"--output={tmp_path}/out.{ending}"])
    vectors, array = kjbert.load(encoder).embed(TEXTS), np.load(tmp_path / "out.npy")
    np.testing.assert_array_equal(array, [*vectors, np.full(16, np.nan)])
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    for *good, bad in (lines, pq.read_table(tmp_path / "out.parquet").to_pylist()):
        np.testing.assert_array_equal(np.float32([row["embedding"] for row in good]), vectors)
        assert (bad["id"], bad["embedding"], bad["error"][:6]) == ("r3", None, "line 4")
    with pytest.raises(InputError, match="holds only the vectors"):
        embed.main([*flags, f"--output={tmp_path}/other.npy", "--keep_columns=text"])


def test_a_pooling_that_kjbert_lacks_is_not_replaced_unasked(encoder):
    expected = kjbert.load(encoder).embed(TEXTS)
    (encoder / "1_Pooling/config.json").write_text('{"pooling_mode": "median"}')
    model = kjbert.load(encoder)
    with pytest.raises(InputError, match="the pooling median"):
        model.embed(TEXTS)
    np.testing.assert_array_equal(model.embed(TEXTS, pooling="mean"), expected)
