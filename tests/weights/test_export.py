import errno
import importlib.util
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from scipy.special import softmax

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import Regression, SingleLabel
from kjbert.weights.export import check_formats, write_format
from kjbert.weights.preset import write_preset
from kjbert.weights.tokenizers.files import write_tokenizer_files
from tests.conftest import ROOT
from tests.families.toys import model_of
from tests.peers import transformers_python
from tests.weights import examples, tensorflow_side
from tests.weights.reference import COLOURS, random_batch, reference_logits, toy_model

SHAPES = [(1, 5), (3, 77)]


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_saved_models_have_the_signature_and_the_logits(garden, tmp_path):
    toy = toy_model()
    write_preset(toy, tmp_path / "toy")
    preset = files(tmp_path / "toy")
    write_format("saved_model", toy, tmp_path / "toy")
    assert preset.items() <= files(tmp_path / "toy").items()
    added = {name.split("/")[0] for name in files(tmp_path / "toy").keys() - preset.keys()}
    assert added - {"fingerprint.pb"} == {"saved_model.pb", "variables", "assets.extra"}

    task = SingleLabel(("0", "1"))
    real = TrainedModel(garden.source.architecture, garden.source.load(task, 0), task, None)
    write_format("saved_model", real, tmp_path / "garden")

    write_format("saved_model", other := model_of("distilbert"), tmp_path / "other")

    batches = [random_batch(toy.architecture, *shape) for shape in SHAPES]
    models = [
        (str(tmp_path / name), [[array.tolist() for array in batch] for batch in inputs])
        for name, inputs in (("toy", batches), ("garden", [garden.batch]), ("other", batches[1:]))
    ]
    code = examples.example("SavedModel", tmp_path / "toy")
    answers = tensorflow_side.ask(tensorflow_side.serve, models=models, example=code)
    toy_answer, answer, other_answer, (logits, printed) = answers
    np.testing.assert_allclose(logits, examples.expected(toy)[0], atol=1e-5, rtol=0)
    assert printed == examples.expected(toy)[1]
    ids, mask, segments = batches[1]
    rows = Examples(ids[mask > 0], segments[mask > 0], np.append(0, mask.sum(1).cumsum()))
    expected = Predictor(other, CorePlan(1, 1, 1)).logits(rows)
    np.testing.assert_allclose(other_answer["logits"][0], expected, atol=1e-5, rtol=0)
    for batch, logits in zip(batches, toy_answer["logits"], strict=True):
        expected = reference_logits(toy.architecture, toy.weights, *batch)
        np.testing.assert_allclose(logits, expected, atol=1e-5, rtol=0)
    np.testing.assert_allclose(answer["logits"][0], garden.logits, atol=1e-6, rtol=0)
    signature = json.loads((garden.folder / "savedmodel_signature.json").read_text())
    for key in ("signatures", "inputs", "outputs"):
        assert answer[key] == signature["export_only"][key]


@pytest.mark.parametrize("task", [COLOURS, Regression()])
@pytest.mark.parametrize("one_file", [True, False])
def test_onnx_gives_the_logits_at_any_shape(tmp_path, monkeypatch, task, one_file):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if not one_file:
        monkeypatch.setattr("kjbert.weights.onnx.graph.LARGEST_SINGLE_FILE", 0)
    model = toy_model(task)
    write_format("onnx", model, tmp_path)
    assert (tmp_path / "model.onnx.data").exists() != one_file
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    for shape in SHAPES:
        batch = random_batch(model.architecture, *shape)
        names = ("input_ids", "attention_mask", "token_type_ids")
        feed = {name: array.astype(np.int64) for name, array in zip(names, batch, strict=True)}
        expected = reference_logits(model.architecture, model.weights, *batch)
        np.testing.assert_allclose(session.run(["logits"], feed)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "least", "most"), [("onnx", 0, 1e-5), ("onnx_int8", 1e-5, 0.05)])
def test_the_onnx_example_goes_from_texts_to_labels(tmp_path, capsys, name, least, most):
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    write_format(name, model := toy_model(), tmp_path)
    assert examples.check_here("ONNX", tmp_path, model, capsys, most) >= least


@pytest.mark.peer
def test_the_hugging_face_example(tmp_path):
    write_format("huggingface", model := toy_model(), tmp_path)
    code = examples.example("Hugging Face", tmp_path) + "print(*(a['score'] for a in answers))"
    command = [transformers_python(), "-I", "-X", "utf8", "-c", code]
    labels, scores = subprocess.check_output(command, encoding="utf-8").splitlines(True)
    logits, printed = examples.expected(model)
    assert labels == printed
    np.testing.assert_allclose(np.array(scores.split(), float), softmax(logits, 1).max(1), 1e-5)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("truncation", ["head", "windows"])
def test_the_tokenizer_pads_and_cuts_as_in_training(tmp_path, caplog, family, truncation):
    model = toy_model() if family == "bert" else model_of(family)
    model = replace(model, task=replace(COLOURS, max_seq_length=18, truncation=truncation))
    write_tokenizer_files(model, tmp_path)
    assert not caplog.text
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    own = Tokenizer(model.vocabulary, 18, truncation)
    texts = ["good", ("bad", "film"), " ".join("the quick brown fox jumps over the lazy dog 123")]
    for text, row in zip(texts, exported.encode_batch(texts), strict=True):
        windows = [row, *row.overflowing] if truncation == "windows" else [row]
        assert {len(window) for window in windows} == {18}
        ids = np.concatenate([window.ids for window in windows])
        real = np.concatenate([window.attention_mask for window in windows]) > 0
        wanted = own.encode([[text] if isinstance(text, str) else text]).examples.token_ids
        np.testing.assert_array_equal(ids[real], wanted)
        assert {model.vocabulary.tokens[i] for i in ids[~real]} <= {"[PAD]", "<pad>"}
    assert len(exported.encode("good")) < 18


def test_formats_are_checked_before_training(monkeypatch):
    with pytest.raises(InputError, match=r"'tflite'.*huggingface, onnx, onnx_int8, saved_model"):
        check_formats(["huggingface", "tflite"], toy_model().architecture)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    check_formats(["huggingface"], toy_model().architecture)
    for name, package in (("onnx", "onnx"), ("saved_model", "tensorflow")):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(InputError, match=rf"pip install.*\[{package}\]"):
            check_formats([name], toy_model().architecture)


def test_a_failed_write_is_an_os_error_and_not_a_crash(tmp_path):
    program = """
import pathlib, resource, sys
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.preset import write_preset
from tests.weights.reference import toy_model
resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
for write in (write_preset, write_huggingface):
    try:
        write(toy_model(), pathlib.Path(sys.argv[1]))
    except OSError as error:
        print(error.errno)
"""
    command = [sys.executable, "-B", "-c", program, str(tmp_path)]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=900)
    assert output.split() == [str(errno.EFBIG)] * 2
