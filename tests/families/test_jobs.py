"""Whole jobs with other families than BERT."""

import numpy as np
import pytest

import kjbert
from kjbert import prepare
from kjbert.errors import InputError
from kjbert.keras_bridge.classifier import keras
from kjbert.storage.checkpoints import CheckpointStore
from kjbert.storage.folder import Folder
from kjbert.training import vocabulary
from kjbert.weights.huggingface import write_huggingface
from tests.commands import metrics, toy_rows, train_here, weights
from tests.families.toys import model_of

WORD = "embeddings/word"


def test_a_table_is_learnt_and_idle_words_are_only_in_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_LARGE", 0)
    model = model_of("distilbert", tokenizer="xlm-roberta", vocab_size=5000)
    write_huggingface(model, tmp_path / "start")
    table = tmp_path / "rows.csv"
    table.write_text("text,label\n" + "".join(f"{text},{y}\n" for text, y in toy_rows(200)))
    flags = [f"--initial_checkpoint={tmp_path / 'start'}", f"--train_dataset_path={table}"]
    flags += ["--learning_rate=1e-2", "--num_train_epochs=8", "--num_devices=2", "--num_folds="]
    job = train_here(tmp_path / "job", *flags, "--num_eval_per_epoch=0.5", "--weight_decay=0.1")
    assert metrics(job)["eval"]["accuracy"] == 1
    predictions = kjbert.load(job).predict(["the film is good", "the film is bad"])
    assert [each["label"] for each in predictions] == ["1", "0"]

    last = CheckpointStore(Folder(str(job)), 2).latest()
    for arrays in (last.arrays, *last.attachments.values()):
        assert max(len(array) for name, array in arrays.items() if name.endswith(WORD)) < 60
    decay = weights(job)[WORD][100:] / model.weights[WORD][100:]
    assert decay[0, 0] < 0.999
    np.testing.assert_allclose(decay, decay[0, 0], rtol=1e-6)


def test_records_must_be_of_the_models_own_tokenizer(toy, tmp_path):
    write_huggingface(model_of("roberta"), tmp_path / "start")
    start = f"--initial_checkpoint={tmp_path / 'start'}"

    def train_on_records_of(model, folder):
        prepare.main([model, *toy[1:3], f"--output_dir={folder}"])
        flags = [
            f"--{split}_dataset_path={folder}/{split}.tf_record" for split in ("train", "eval")
        ]
        return train_here(folder / "job", start, *flags, "--max_steps=1", "--freeze_layers=1")

    with pytest.raises(InputError, match="another tokenizer wrote it"):
        train_on_records_of(toy[0], tmp_path / "wordpiece")
    assert metrics(train_on_records_of(start, tmp_path / "own"))["eval"]["examples"] == 37


def test_the_keras_model_trains_on_what_it_tokenizes(tmp_path):
    write_huggingface(model_of("roberta"), tmp_path)
    model, (texts, labels) = kjbert.keras_model(tmp_path, 3), zip(*toy_rows(16), strict=True)
    inputs = model.tokenize(texts)
    assert inputs.keys() == {"token_ids", "padding_mask"}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2), loss)
    before = model.evaluate(inputs, np.array(labels), verbose=0)
    losses = model.fit(inputs, np.array(labels), 16, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(before, abs=1e-3)
    assert losses[-1] < losses[0] - 0.05
