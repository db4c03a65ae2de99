import errno
import importlib.util
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.runtime.plan import CorePlan
from kjbert.spec import TrainedModel
from kjbert.tasks import Regression, SingleLabel
from kjbert.weights.export import check_formats, write_format
from kjbert.weights.preset import write_preset
from tests.conftest import ROOT
from tests.families.toys import model_of
from tests.weights import tensorflow_side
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
    assert added - {"fingerprint.pb"} == {"saved_model.pb", "variables"}

    task = SingleLabel(("0", "1"))
    real = TrainedModel(garden.source.architecture, garden.source.load(task, 0), task, None)
    write_format("saved_model", real, tmp_path / "garden")

    write_format("saved_model", other := model_of("distilbert"), tmp_path / "other")

    batches = [random_batch(toy.architecture, *shape) for shape in SHAPES]
    models = [
        (str(tmp_path / name), [[array.tolist() for array in batch] for batch in inputs])
        for name, inputs in (("toy", batches), ("garden", [garden.batch]), ("other", batches[1:]))
    ]
    toy_answer, answer, other_answer = tensorflow_side.ask(tensorflow_side.serve, models=models)
    ids, mask, segments = batches[1]
    examples = Examples(ids[mask > 0], segments[mask > 0], np.append(0, mask.sum(1).cumsum()))
    expected = Predictor(other, CorePlan(1, 1, 1)).logits(examples)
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
        monkeypatch.setattr("kjbert.weights.onnx_graph.LARGEST_SINGLE_FILE", 0)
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


@pytest.mark.parametrize(
    ("texts", "tokens", "first"),
    [
        (["The fílm is OK!"], "[CLS] the film is o ##k ! [SEP]", 8),
        (["good", "bad film"], "[CLS] good [SEP] bad film [SEP]", 3),
    ],
)
def test_the_example_in_the_docs_goes_from_text_to_label(tmp_path, texts, tokens, first):
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = toy_model()
    write_format("onnx", model, tmp_path)
    page = (ROOT / "docs" / "predict.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    program = f"import sys; sys.modules['kjbert'] = None\n{example}"
    command = [sys.executable, "-X", "utf8", "-c", program, str(tmp_path), *texts]
    label, probability = subprocess.check_output(command, encoding="utf-8", timeout=900).split()

    ids = np.array([[model.vocabulary.tokens.index(token) for token in tokens.split()]])
    segments = (np.arange(ids.size)[None] >= first).astype(int)
    odds = np.exp(reference_logits(model.architecture, model.weights, ids, ids > 0, segments)[0])
    assert label == model.task.labels[odds.argmax()]
    assert float(probability) == pytest.approx(odds.max() / odds.sum(), abs=2e-5)


def test_formats_are_checked_before_training(monkeypatch):
    with pytest.raises(InputError, match=r"'tflite'.*huggingface, onnx, saved_model"):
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
