import csv
import dataclasses
import io
import json
import os
import sys
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

from kjbert.data.glue.tasks import TASKS
from kjbert.data.glue.tsv import read_tsv
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError, RunError
from kjbert.inference.files import binary as binary_files
from kjbert.inference.files import scores as file_scores
from kjbert.inference.files.predict import CHUNK_ROWS, PredictRequest, predict_file
from kjbert.tasks import MultiLabel, Regression, SingleLabel
from kjbert.wording import as_text
from tests.toys import toy_vocabulary

TASK = SingleLabel(
    ("neg", "pos"),
    num_texts=1,
    text_columns=("body",),
    label_column="verdict",
    id_column="ticket",
)


class WordCounter:
    """A model whose logits are the counts of "bad" and of "good"."""

    output_name = None

    def __init__(self, task=TASK):
        self.task = task
        self.tokenizer = Tokenizer(toy_vocabulary(), task.max_seq_length)
        self.calls = 0

    def logits(self, examples):
        self.calls += 1
        words = [toy_vocabulary().tokens.index(word) for word in ("bad", "good", "red")]
        hits = (examples.token_ids[:, None] == words[: self.task.num_outputs]).astype(np.float32)
        return np.add.reduceat(hits, examples.offsets[:-1])

    outputs = logits


@pytest.fixture
def run(tmp_path):
    def run(text, output="out.jsonl", model=None, name="in.csv", **flags):
        (tmp_path / name).write_text(text, encoding="utf-8")
        request = PredictRequest(str(tmp_path / name), str(tmp_path / output), **flags)
        summary = predict_file(model or WordCounter(), request)
        if output.endswith(".parquet"):
            return pq.read_table(tmp_path / output).to_pylist(), summary
        with open(tmp_path / output, encoding="utf-8", newline="") as file:
            if output.endswith(".jsonl"):
                return [json.loads(line) for line in file], summary
            return list(csv.reader(file, delimiter="," if "csv" in output else "\t")), summary

    return run


def test_records_of_each_problem():
    logits = np.array([[0, np.log(3)]], np.float32)
    (one,), (several,) = TASK.predictions(logits), MultiLabel(("a", "b")).predictions(logits)
    assert one.pop("probabilities") == pytest.approx({"neg": 0.25, "pos": 0.75})
    assert one == {"label": "pos", "confidence": pytest.approx(0.75)}
    assert several.pop("probabilities") == pytest.approx({"a": 0.5, "b": 0.75})
    assert several == {"labels": ["b"], "confidence": pytest.approx(0.5 * 0.75)}
    assert Regression().predictions(np.array([[-1.5]])) == [{"score": -1.5}]
    with pytest.raises(RunError, match="not finite"):
        TASK.predictions(logits * np.nan)


def test_a_row_out_for_each_row_in_across_chunks(run):
    words = np.random.default_rng(0).choice(["good", "bad", ""], 2 * CHUNK_ROWS + 7)
    rows = "".join(f"a long note,{word},{i:04},pos\n" for i, word in enumerate(words))
    lines, summary = run("text,Body,ticket,verdict\n" + rows)
    assert [line["id"] for line in lines] == [f"{i:04}" for i in range(len(words))]
    assert [line["label"] == "pos" for line in lines] == list(words == "good")
    assert summary.scores["accuracy"] == np.mean(words == "good")


def test_a_long_sorted_file_is_scored_on_rows_from_all_of_it(run, monkeypatch):
    monkeypatch.setattr(file_scores, "MOST_VALUES", 4000)
    _, summary = run("body,verdict\n" + "good,pos\n" * 2000 + "good,neg\n" * 2000)
    assert summary.scores["examples"] <= 2000
    assert summary.scores["accuracy"] == pytest.approx(0.5, abs=0.06)


def test_json_keeps_the_types_of_ids_and_kept_columns(run):
    text = '{"ticket": 12345678901234567890, "body": "good", "label": ["a", 1], "m": {"ok": true}}'
    (line,), _ = run(text, keep_columns=("label", "m.ok"))
    assert line["id"] == 12345678901234567890
    assert (line["label"], line["input_label"], line["m.ok"]) == ("pos", ["a", 1], True)


@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
def test_formulas_stay_text(run, output):
    model = WordCounter(dataclasses.replace(TASK, labels=("-1", "=pos")))
    text = 'ticket,body\n@a,"=1+1 good\n\t""x"""\n-2,bad\n'
    rows, _ = run(text, output, model, keep_columns=("body",))
    assert rows[0] == [
        "id",
        "label",
        "probability_-1",
        "probability_=pos",
        "confidence",
        "truncated",
        "body",
    ]
    assert [row[:2] + row[6:] for row in rows[1:]] == [
        ["'@a", "'=pos", '\'=1+1 good\n\t"x"'],
        ["-2", "-1", "bad"],
    ]
    assert float(rows[1][3]) == pytest.approx(1 / (1 + np.exp(-1)))
    assert list(map(as_text, [" =A1", "-2+3", "+1.5", "a=b"])) == ["' =A1", "'-2+3", "+1.5", "a=b"]


def test_multi_label_and_regression(run):
    task = MultiLabel(**vars(TASK) | {"label_separator": "|"})
    rows, summary = run("body,verdict\ngood bad,pos|neg\nred,pos\n", "a.csv", WordCounter(task))
    assert [row[0] for row in rows] == ["labels", "neg|pos", ""]
    assert summary.scores["accuracy"] == 0.5
    task = Regression(**vars(TASK) | {"labels": ()})
    lines, summary = run("body;verdict\nbad bad;1,5\nred;0,5\n", model=WordCounter(task))
    assert (lines, summary.scores["mse"]) == ([{"score": 2}, {"score": 0}], 0.25)


def test_the_likeliest_labels_and_abstention(run, caplog):
    model = WordCounter(dataclasses.replace(TASK, labels=("neg", "pos", "red")))
    text, flags = "body\nred red red good\nbad\n", {"top_k": 2, "min_confidence": 0.7}
    with caplog.at_level("INFO"):
        (sure, unsure), _ = run(text, model=model, **flags)
    assert (sure["label"], sure["abstained"]) == ("red", False)
    assert list(sure["probabilities"]) == ["red", "pos"]
    assert (unsure["label"], unsure["abstained"]) == (None, True)
    assert unsure["confidence"] == pytest.approx(np.e / (np.e + 2))
    assert "Abstained on 1 (50.0%)" in caplog.text
    (header, *rows), _ = run(text, "out.csv", model, **flags)
    ranks = ["top_1", "top_1_probability", "top_2", "top_2_probability"]
    assert header == ["label", *ranks, "confidence", "abstained", "truncated"]
    assert [[row[0], row[1], row[-2]] for row in rows] == [
        ["red", "red", "false"],
        ["", "neg", "true"],
    ]


@pytest.mark.parametrize(
    "flags", [{"top_k": 1}, {"min_confidence": 0.5}, {"task_flags": {"doc_stride": 8}}]
)
def test_a_flag_of_another_task_is_refused(run, flags):
    with pytest.raises(InputError, match="has no meaning for a model that predicts"):
        run("body\ngood\n", model=WordCounter(Regression(num_texts=1)), **flags)


def test_parquet_holds_the_same_lines(run, monkeypatch):
    monkeypatch.setattr(binary_files, "_PIECE_BYTES", 1000)
    model = WordCounter(MultiLabel(**vars(TASK)))
    text = "ticket,body,score\n" + "01,good,=1\n" * CHUNK_ROWS + "2,a,b,c\n3,bad good,x\n"
    flags = {"model": model, "skip_bad_rows": True, "keep_columns": ("score",)}
    (lines, _), (rows, _) = run(text, **flags), run(text, "out.parquet", **flags)
    for line, row in zip(lines, rows, strict=True):
        line |= {f"probability_{k}": p for k, p in line.pop("probabilities", {}).items()}
        assert row == dict.fromkeys(row) | ({} if "error" in line else {"truncated": False}) | line
    assert (rows[0]["id"], rows[0]["score"], rows[-1]["labels"]) == ("01", "=1", ["neg", "pos"])
    assert run("ticket,body\n", "empty.parquet")[0] == []


def test_unknown_and_missing_labels_are_predicted_but_not_scored(run, caplog):
    lines, summary = run("body,verdict\ngood,pos\nbad,\nbad,meh\n")
    assert (len(lines), summary.scores["examples"]) == (3, 1)
    assert "1 row not scored. At line 4" in caplog.text


def test_a_plain_list_of_texts_loses_no_line(run):
    lines, _ = run('good\n"bad" film, bad\nred, green, good\ngood film\n', name="in.txt")
    assert [line["label"] for line in lines] == ["pos", "neg", "pos", "pos"]


def test_columns_follow_the_job_or_the_flags(run):
    model, text = WordCounter(), "ticket,note,remark\n1,it is good,it is bad\n"
    with pytest.raises(InputError, match=r"'body'.*'note', 'remark'.*--text_columns"):
        run(text, model=model)
    with pytest.raises(InputError, match="as in training"):
        run(text, model=model, columns=ColumnFlags(("note", "remark")))
    with pytest.raises(InputError, match="--keep_columns"):
        run("body\ngood\n", model=model, keep_columns=("nope",))
    with pytest.raises(InputError, match="line 3"):
        run("ticket,body\n1,good\n2,bad,x\n", model=model)
    assert model.calls == 0
    (line,), _ = run(text, columns=ColumnFlags(("2",), id_column="remark"))
    assert (line["id"], line["label"]) == ("it is bad", "pos")


def test_a_skipped_row_keeps_its_place(run):
    lines, summary = run("ticket,body\n1,good\n2,a,b\n3,bad\n", skip_bad_rows=True)
    assert [line["label"] for line in lines] == ["pos", None, "neg"]
    assert lines[1]["error"].startswith("line 3") and summary.bad_rows == 1


def test_no_file_is_lost_or_left_half_written(run, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(InputError, match="--overwrite"):
        run("body\ngood\n", "out.csv")
    late_mistake = "ticket,body\n" + "1,good\n" * (3 * CHUNK_ROWS) + "2,a,b\n"
    with pytest.raises(InputError, match=f"line {3 * CHUNK_ROWS + 2}"):
        run(late_mistake, "out.csv", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"
    (tmp_path / "link.csv").symlink_to(tmp_path / "in.csv")
    for output in ("in.csv", "link.csv"):
        with pytest.raises(InputError, match="is the input file"):
            run("body\ngood\n", output, overwrite=True)
    with pytest.raises(InputError, match="does not show a format"):
        run("body\ngood\n", "out.xlsx")
    assert len(run("body\ngood\n", "out.csv", overwrite=True)[0]) == 2


def test_standard_streams(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"body": "good"}\n')))
    predict_file(WordCounter(), PredictRequest("-", "-", output_format="tsv"))
    assert [line[:4] for line in capsys.readouterr().out.splitlines()] == ["labe", "pos\t"]


@pytest.mark.parametrize(("stream", "message"), [("stdout", "--output"), ("stdin", "Name a file")])
def test_a_closed_standard_stream_gets_one_message(monkeypatch, stream, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"good\n")))
    monkeypatch.setattr(sys, stream, None)
    with pytest.raises(InputError, match=f"is closed.*{message}"):
        predict_file(WordCounter(), PredictRequest("-", "-"))


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        (tmp_path / "in.csv").write_text("body,note\n" + f"good,{'n' * 2000}\n" * rows)
        request = PredictRequest(str(tmp_path / "in.csv"), os.devnull, keep_columns=("note",))
        tracemalloc.start()
        predict_file(WordCounter(), request)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(6_000) < 1.2 * peak(2_000)


@pytest.mark.parametrize("name", [name for name in TASKS if name != "xnli"])
def test_glue_files_give_the_rows_that_training_reads(shared_data, name):
    glue = TASKS[name]
    for key in ("eval", "test"):
        split = glue.splits[key]
        path, texts = str(shared_data / "glue" / glue.folder / split.file), []
        model = WordCounter(glue.task(8, "head"))
        encode = model.tokenizer.encode
        model.tokenizer.encode = lambda rows, e=encode, seen=texts: e(seen.extend(rows) or rows)
        summary = predict_file(model, PredictRequest(path, os.devnull))
        assert texts == [row[0] for row in read_tsv(path, glue, split.layout)]
        assert summary.scores.get("examples", 0) == (len(texts) if key == "eval" else 0)


def test_glue_submissions(run):
    text = "index\tsentence1\tsentence2\n0\tbad\tbad bad bad bad bad\n1\tgood\tred\n"
    for name, expected in (("rte", ["entailment", "not_entailment"]), ("stsb", ["5.000", "0.000"])):
        model = WordCounter(TASKS[name].task(128, "head"))
        rows, _ = run(text, f"{name}.tsv", model, glue_submission=True)
        assert rows == [["index", "prediction"], ["0", expected[0]], ["1", expected[1]]]
    with pytest.raises(InputError, match="--task_name"):
        run(text, "own.tsv", glue_submission=True)
