"""`evaluate`, `export` and what `Model` shares with them, in this process."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

import kjbert
from kjbert import evaluate, export, predict
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.inference.selection import Selection
from kjbert.model.spec import TrainedModel
from kjbert.model.weights import weight_shapes
from kjbert.serving.instances import Service
from kjbert.tasks import TASKS
from kjbert.weights.head import draw
from kjbert.weights.preset import write_preset
from tests.commands import metrics, toy_rows, train_here, weights
from tests.toys import toy_architecture, toy_vocabulary

TEXTS = [text for text, _ in toy_rows(12)]


@pytest.fixture(scope="module")
def job(toy, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("evaluated"), *toy, "--max_steps=4")


@pytest.fixture
def scores(capsys):
    def scores(*flags):
        evaluate.main(list(flags))
        return json.loads(capsys.readouterr().out)

    return scores


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def drawn_model(folder, task):
    arch = toy_architecture(num_hidden_layers=1).for_task(task)
    shapes = weight_shapes(arch, task.num_outputs)
    drawn = {name: draw(name, shape, 0.5, 0) for name, shape in shapes.items()}
    folder.mkdir()
    write_preset(TrainedModel(arch, drawn, task, toy_vocabulary()), folder)
    return folder


def test_the_scores_are_the_jobs_own_and_the_job_stays(job, toy, scores, tmp_path):
    before, data = files(job), toy[1].partition("=")[2] + "/dev.tsv"
    flags = f"--model={job}", f"--input={data}"
    found = scores(*flags, f"--output_dir={tmp_path}")
    assert found == metrics(tmp_path)["eval"]
    assert found["loss"] == pytest.approx(metrics(job)["eval"]["loss"], rel=1e-5)
    assert found.keys() == metrics(job)["eval"].keys()
    with open(tmp_path / "mistakes.csv", newline="") as file:
        assert len([*csv.DictReader(file)]) == round(37 * (1 - found["accuracy"]))
    for folder, message in ((tmp_path, "--overwrite"), (job, "holds a job")):
        with pytest.raises(InputError, match=message):
            scores(*flags, f"--output_dir={folder}")
    assert files(job) == before

    model, frame = kjbert.load(job), pd.read_csv(data, sep="\t")
    assert model.evaluate(data) == model.evaluate(frame) == found
    assert model.evaluate(frame.sentence, frame.label) == found
    with pytest.raises(InputError, match=r"data, row 2.*'7'"):
        model.evaluate(["good", "bad"], [1, 7])
    with pytest.raises(InputError, match="label_column='label'"):
        model.evaluate(frame, "label")
    with pytest.raises(InputError, match=r"no column of labels. Add one\.$"):
        model.evaluate(frame[["sentence"]])
    with pytest.raises(InputError, match="no keyword doc_stride"):
        model.evaluate(frame, doc_stride=3)


def test_a_tagger_is_scored_predicts_and_serves(scores, tmp_path):
    task = TASKS["tagging"](("O", "B-X", "I-X"), num_texts=1, truncation="windows")
    folder, data = drawn_model(tmp_path / "model", task), tmp_path / "in.jsonl"
    model = kjbert.load(folder)
    lines = model.predict(TEXTS)
    rows = [{"text": text, **line} for text, line in zip(TEXTS, lines, strict=True)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = scores(f"--model={folder}", f"--input={data}")
    confidences = [entity["confidence"] for line in lines for entity in line["entities"]]
    assert (found["f1"], found["entities"]) == (1, len(confidences))
    assert model.evaluate(rows) == found

    least, output = float(np.median(confidences)), tmp_path / "out.parquet"
    flags = [f"--model={folder}", f"--input={data}", f"--output={output}"]
    predict.main([*flags, f"--min_confidence={least}"])
    sure = [{"entities": [e for e in x["entities"] if e["confidence"] >= least]} for x in lines]
    assert [{"entities": list(e)} for e in pd.read_parquet(output).entities] == sure != lines
    service = Service(Predictor.load(str(folder)), Selection(task))
    for instances in (TEXTS, rows, [text.split() for text in TEXTS]):
        assert service.predict(service.rows(instances)) == lines
    assert model.evaluate([["the", "red film"]], [["O", "B-X"]])["entities"] == 1


def test_a_reader_takes_its_own_flags_everywhere(scores, tmp_path):
    task = TASKS["question_answering"].of_head((), truncation="windows")
    folder, data = drawn_model(tmp_path / "model", task), tmp_path / "in.jsonl"
    model, rows = kjbert.load(folder), [{"question": "red", "context": text} for text in TEXTS]
    short = model.predict(rows, max_answer_length=1)
    assert all(" " not in line["answer"] for line in short) and short != model.predict(rows)
    labelled = [row | {"answers": [line["answer"]]} for row, line in zip(rows, short, strict=True)]
    data.write_text("".join(json.dumps(row) + "\n" for row in labelled))
    flags = [f"--model={folder}", f"--input={data}", "--max_answer_length=1"]
    found = scores(*flags)
    assert found == model.evaluate(labelled, max_answer_length=1)
    assert found["exact_match"] == 1 > model.evaluate(labelled)["exact_match"]
    predict.main([*flags, f"--output={tmp_path}/out.parquet"])
    assert pd.read_parquet(tmp_path / "out.parquet").to_dict("records") == [
        line | {"truncated": False} for line in short
    ]
    service = Service(Predictor.load(str(folder)), Selection.of(task, None, 1, {}))
    assert {(x["answer"], x["abstained"]) for x in service.predict(service.rows(rows))} == {
        (None, True)
    }


def test_a_language_model_is_scored_on_plain_texts(toy, scores, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    tokens = toy_vocabulary().tokens
    task = TASKS["masked_lm"].of_data((), tokens, num_texts=1, truncation="windows")
    folder = drawn_model(tmp_path / "model", task)
    model, found = kjbert.load(folder), scores(f"--model={folder}", f"--input={tmp_path}/in.txt")
    assert model.evaluate(TEXTS) == found
    assert found["perplexity"] == pytest.approx(np.exp(found["loss"]))
    with pytest.raises(InputError, match="predicts no answers"):
        model.predict(TEXTS)


def test_export_adds_to_a_job_or_writes_elsewhere(job, tmp_path):
    before = metrics(job)
    export.main([f"--model={job}/model", "--export_formats=huggingface"])
    flags = [f"--model={job}", "--export_formats=huggingface"]
    export.main([*flags, f"--output_dir={tmp_path}"])
    for folder in (job, tmp_path):
        np.testing.assert_equal(weights(folder / "export/huggingface"), weights(job))
    assert metrics(job) == before


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        (evaluate, ["--model=absent"], "Give --input"),
        (evaluate, ["--model=absent", "--input=a.csv"], "absent does not exist"),
        (evaluate, ["--model=absent", "--input=a.csv", "--overwrite"], "needs --output_dir"),
        (export, ["--model=absent"], "--export_formats is required"),
        (export, ["--model=absent", "--export_formats=onnx"], "not a job directory"),
    ],
)
def test_mistakes_in_flags(command, flags, message):
    with pytest.raises(InputError, match=message):
        command.main(flags)


def test_messages_use_the_commands_flags_and_leave_paths_alone(scores, tmp_path):
    task = TASKS["single_label"](("a", "b"), num_texts=1)
    folder, absent = drawn_model(tmp_path / "model", task), tmp_path / "--job-dir.csv"
    with pytest.raises(InputError) as caught:
        scores(f"--model={folder}", f"--input={absent}")
    assert str(caught.value) == f"--input: there is no file {absent}. Check the path."
    with pytest.raises(InputError, match=r"^--model: .* holds no model"):
        predict.main([f"--model={tmp_path / 'model' / 'assets'}", "--input=-"])
