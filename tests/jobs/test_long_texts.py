"""`--truncation=windows` and `--pooling=mean`, against the stock backbone and the exports."""

import numpy as np
import pytest

import kjbert
from kjbert.config.settings import CoreSettings, TrainingSettings
from kjbert.data.tokenizers.tokenizer import MOST_WINDOWED_TOKENS, Tokenizer
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.start import start_runtime
from kjbert.tasks import SingleLabel
from tests.commands import FILLERS, losses, metrics, train_here
from tests.jobs.outputs import softmax
from tests.jobs.tables import without_data, write_table
from tests.toys import random_weights, toy_architecture, toy_vocabulary

VOCABULARY = toy_vocabulary()


def words(ids):
    return " ".join(VOCABULARY.tokens[i] for i in ids).replace("[CLS]", "<").replace("[SEP]", ">")


def test_windows_overlap_and_lose_nothing():
    tokenizer, text = Tokenizer(VOCABULARY, 7, "windows"), "a b c d e f g h i j"
    encoded = tokenizer.encode([(text,), ("a",), ("x", text[:9])])
    assert words(encoded.examples.token_ids) == (
        "< a b c d e > < e f g h i > < i j > < a > < x > a b c > < x > d e >"
    )
    assert (encoded.truncated, encoded.examples.lengths.tolist()) == (0, [18, 3, 13])
    encoded = tokenizer.encode([("a " * 20_000,)])
    assert encoded.truncated == 1 and encoded.examples.lengths[0] <= MOST_WINDOWED_TOKENS


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_text_gets_the_mean_of_the_stock_models_logits_for_its_windows(pooling):
    arch = toy_architecture(pooling=pooling)
    cores = start_runtime(CoreSettings(), arch, None)

    def logits(rows, truncation, **settings):
        task = SingleLabel(("a", "b"), max_seq_length=7, truncation=truncation)
        model = TrainedModel(arch, random_weights(arch, 2), task, VOCABULARY)
        predictor = Predictor(model, cores, settings=TrainingSettings(**settings))
        return predictor.logits(predictor.tokenizer.encode([(text,) for text in rows]).examples)

    plain = logits(["a b c d e", "e f g h i", "i j", "x"], "head", pack=False)
    found = logits(["x", "a b c d e f g h i j"] * 20, "windows")
    np.testing.assert_allclose(found, [plain[3], plain[:3].mean(0)] * 20, atol=1e-5)


def long_rows(count):
    """Only words beyond the model's 128 positions tell the label."""
    rng, rows = np.random.default_rng(0), []
    for i in range(count):
        text = list(rng.choice(FILLERS, 140 + i % 30))
        text[130:] = ["good" if i % 2 else "bad"] * len(text[130:])
        rows.append({"text": " ".join(text), "label": "yes" if i % 2 else "no"})
    return rows


def test_a_label_from_past_the_models_length_is_learnt(toy, tmp_path):
    rows = long_rows(160)
    flags = [*without_data(toy), f"--train_dataset_path={write_table(tmp_path / 'rows.csv', rows)}"]
    flags += ["--truncation=windows", "--max_seq_length=64", "--precision=float32"]
    job = train_here(tmp_path / "job", *flags, "--max_steps=60")
    assert metrics(job)["eval"]["accuracy"] > 0.9
    answers = kjbert.load(job).predict([row["text"] for row in rows[:8]])
    assert [line["label"] for line in answers] == [row["label"] for row in rows[:8]]

    flags += ["--max_steps=3", "--recipe=classic", "--freeze_layers=1"]
    one, three = (train_here(tmp_path / str(n), *flags, f"--num_devices={n}") for n in (1, 3))
    np.testing.assert_allclose(losses(three), losses(one), atol=1e-5)


def test_mean_pooling_is_stored_and_exported_or_refused(toy, tmp_path):
    import onnxruntime

    flags = [*toy, "--pooling=mean", "--max_steps=5"]
    with pytest.raises(InputError, match="cannot hold --pooling=mean"):
        train_here(tmp_path / "job", *flags, "--export_formats=huggingface")
    job = train_here(tmp_path / "job", *flags, "--export_formats=onnx")
    ids = np.array([[2, 5, 15, 3, 0, 0]])  # "good film", padded
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    (logits,) = onnxruntime.InferenceSession(job / "export/onnx/model.onnx").run(None, inputs)
    (line,) = kjbert.load(job).predict(["good film"])
    np.testing.assert_allclose(list(line["probabilities"].values()), softmax(logits)[0], atol=1e-6)
    assert not (job / "model/task.json").exists()
