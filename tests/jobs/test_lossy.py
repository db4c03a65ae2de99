"""Each lossy form is scored on the job's validation rows as it is made."""

import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from kjbert import export, predict
from kjbert.errors import RunError
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import gather
from kjbert.jobs.quality import quantization_check as lossy
from kjbert.model.families import FAMILIES
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks.question_answering import QuestionAnswering
from kjbert.tasks.tagging import Tagging
from kjbert.weights.export import write_format
from kjbert.weights.preset import write_preset
from tests.commands import metrics, run_here, toy_rows, train_here
from tests.families.toys import model_of
from tests.toys import random_weights
from tests.weights.reference import toy_model

pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def job(toy, tmp_path_factory):
    """Its validation rows were held out of a table."""
    folder = tmp_path_factory.mktemp("lossy")
    rows = "".join(f"{text},{label}\n" for text, label in toy_rows(200))
    (folder / "rows.csv").write_text(f"text,label\n{rows}")
    flags = [toy[0], f"--train_dataset_path={folder}/rows.csv", "--recipe=classic", "--seed=3"]
    flags += ["--max_steps=2", "--precision=float32", "--export_formats=onnx_int8"]
    return train_here(folder / "job", *flags)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "kjbert")
    return caplog


def check_line(text, form, job):
    """The lossy score less its change is the job's own."""
    own = metrics(job)["eval"]
    (line,) = re.findall(rf"{form} on {own['examples']} validation rows.*", text)
    for name in ("accuracy", "loss"):
        score, change = map(float, re.search(rf"{name} (\S+) \((\S+)\)", line).groups())
        assert score - change == pytest.approx(own[name], abs=1.1e-4)


def test_an_export_is_scored_on_the_rows_that_the_job_held_out(job, logged, tmp_path):
    export.main([f"--model={job}", "--export_formats=onnx_int8", f"--output_dir={tmp_path}"])
    check_line(logged.text, "onnx_int8", job)
    graphs = [(folder / "export/onnx_int8/model.onnx").read_bytes() for folder in (job, tmp_path)]
    assert graphs[0] == graphs[1]


def test_a_precision_is_scored_once_and_needs_no_data(job, logged, tmp_path):
    rows = job.with_name("rows.csv")
    flags = [f"--model={job}", f"--input={shutil.copy(rows, tmp_path / 'new.csv')}"]
    predict.main([*flags, "--precision=int8"])
    check_line(logged.text, "int8", job)
    logged.clear()
    moved = rows.rename(tmp_path / "moved.csv")
    try:
        for precision in ("int8", "int16"):
            predict.main([*flags, f"--precision={precision}"])
    finally:
        moved.rename(rows)
    check_line(logged.text, "int8", job)
    assert "int16 is not measured. The job's validation rows can no longer be read" in logged.text


@pytest.fixture
def harmful_quantizer(monkeypatch):
    """It writes the graph of a model that always gives another answer."""

    def write(model, folder):
        opposite = {name: -9 * model.weights[name] for name in ("head/kernel", "head/bias")}
        write_format("onnx", replace(model, weights=model.weights | opposite), folder)

    monkeypatch.setattr("kjbert.weights.onnx.int8.write_onnx_int8", write)


def test_a_loss_of_accuracy_fails_the_check(job, harmful_quantizer, monkeypatch, tmp_path):
    model = Predictor.load(str(job)).model
    write_format("onnx_int8", model, tmp_path)
    predictor = Predictor(model, CorePlan(1, 1, 1))
    examples = predictor.encode([(text,) for text, _ in toy_rows(40)]).examples
    examples = replace(examples, labels=predictor.logits(examples).argmax(1))
    monkeypatch.setattr(lossy, "MOST_TOKENS", len(examples.token_ids) // 2)
    with pytest.raises(RunError, match=r"20 of 40 validation rows.*accuracy 0.0000 \(-1.0000\)"):
        lossy.report_onnx(model, predictor.cores, examples, tmp_path / "model.onnx")


def test_an_export_that_fails_without_validation_rows_is_not_published(harmful_quantizer, tmp_path):
    write_preset(toy_model(), tmp_path / "given")
    flags = f"--model={tmp_path / 'given'}", f"--output_dir={tmp_path / 'out'}"
    done = run_here("export", *flags, "--export_formats=onnx_int8,onnx", status=1)
    assert "onnx_int8 export is not written. On made-up rows" in done.stderr
    assert [path.name for path in (tmp_path / "out/export").iterdir()] == ["onnx"]


def test_huge_activations_at_one_token_do_not_spoil_the_others(tmp_path):
    """As in BERT-base, one unit is huge after GELU, and only at [SEP]."""
    from kjbert.inference.runners.onnx import onnx_runner

    model = toy_model(num_hidden_layers=1)
    weights, sep = model.weights, model.vocabulary.tokens.index("[SEP]")
    weights["embeddings/word"][sep, 0] = 1000
    weights["layer_0/intermediate/kernel"][:, 0] = 0
    weights["layer_0/intermediate/kernel"][0, 0] = 1000
    weights["layer_0/intermediate/bias"][0] = -2500
    examples = Predictor(model, CorePlan(1, 1, 1)).encode([(t,) for t, _ in toy_rows(20)]).examples
    found = {}
    for name, batch_tokens in (("onnx", 512), ("onnx_int8", 512), ("onnx_int8", 8)):
        write_format(name, model, tmp_path)
        run = onnx_runner(tmp_path / "model.onnx", model.task, 1, batch_tokens)
        found[name, batch_tokens] = gather(model.task, run, examples)
    np.testing.assert_allclose(found["onnx_int8", 512], found["onnx", 512], atol=0.03)
    np.testing.assert_allclose(found["onnx_int8", 512], found["onnx_int8", 8], atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", [Tagging(("O", "B-X", "I-X")), QuestionAnswering(doc_stride=9)])
def test_every_form_of_a_head_on_tokens_agrees_with_onnx(family, task, tmp_path, caplog, capfd):
    from kjbert.inference.runners.onnx import onnx_runner

    toy = toy_model() if family == "bert" else model_of(family)
    task, arch = (
        replace(task, max_seq_length=24, truncation="windows"),
        toy.architecture.for_task(task),
    )
    model = TrainedModel(arch, random_weights(arch, task.num_outputs), task, toy.vocabulary)
    question = ("is it",) if isinstance(task, QuestionAnswering) else ()
    texts = [(*question, "the film is good " * n) for n in (1, 14)]
    examples, found = Predictor(model, CorePlan(1, 1, 1)).encode(texts).examples, {}
    for name in ("onnx", "onnx_int8"):
        write_format(name, model, tmp_path / name)
        run = onnx_runner(tmp_path / name / "model.onnx", task, 1)
        found[name] = np.concatenate(gather(task, run, examples))
    for name in ("float32", "int8"):
        predictor = Predictor(model, CorePlan(1, 1, 1), precision=name)
        found[name] = np.concatenate(predictor.logits(examples))
    assert examples.lengths[1] > 48 and not caplog.text and not capfd.readouterr().err
    for name, bound in (("float32", 1e-5), ("int8", 0.03), ("onnx_int8", 0.1)):
        assert np.linalg.norm(found[name] - found["onnx"]) < bound * np.linalg.norm(found["onnx"])
