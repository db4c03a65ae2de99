import csv
import json
import logging

import numpy as np
import pytest

from kjbert.config.settings import Stages
from kjbert.data.tables import limits
from kjbert.errors import InputError
from kjbert.tasks import SingleLabel
from tests.data.jobs import EVAL, assert_same, load
from tests.data.tables.splits import read_split


@pytest.fixture
def read(write):
    """Load a text as both splits, so that its rows come back in order."""

    def read(text, name="data.csv", **flags):
        path = write(text, name)
        return load(train_dataset_path=path, eval_dataset_path=path, **flags)

    return read


def reviews(size=60):
    labels = ("pos", "pos", "neg")
    return "id,text,label\n" + "".join(f"{i},film {i},{labels[i % 3]}\n" for i in range(size))


def test_sst2_in_other_formats_gives_the_examples_of_glue(shared_data, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    glue = load(EVAL, task_name="sst2", data_dir=str(shared_data / "glue"))
    original = shared_data / "glue" / "SST-2" / "dev.tsv"
    lines = original.read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines]
    records = [{"sentence": text, "label": int(label)} for text, label in rows[1:]]
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for path in (original, *tmp_path.iterdir()):
        data = load(EVAL, eval_dataset_path=str(path))
        assert data.task.labels == glue.task.labels
        assert_same(data.evals["eval"], glue.evals["eval"])


def test_the_task_records_what_predict_must_repeat(write, caplog):
    caplog.set_level(logging.INFO)
    data = load(train_dataset_path=write(reviews()), max_seq_length=4, truncation="head_tail")
    assert data.task == SingleLabel(
        ("neg", "pos"), None, (), 4, "head_tail", 1, ("text",), "label", "id"
    )
    assert (len(data.train), len(data.evals["eval"]), data.test) == (54, 6, None)
    assert np.bincount(data.evals["eval"].labels).tolist() == [2, 4]
    assert "Read 60 rows" in caplog.text and "neg (20), pos (40)" in caplog.text
    assert "longer than 4 tokens" in caplog.text


def test_a_later_evaluation_holds_out_the_same_rows(write):
    path = write(reviews())
    first = load(train_dataset_path=path, seed=3, max_seq_length=9)
    later = load(EVAL, trained=first.task, seed=3, train_dataset_path=path)
    assert (later.rows["eval"].texts, later.task, later.train) == (
        first.rows["eval"].texts,
        first.task,
        None,
    )
    assert load(train_dataset_path=path, seed=4).rows["eval"].texts != first.rows["eval"].texts


@pytest.mark.parametrize("problem", ["single_label", "multi_label"])
def test_holding_out_keeps_every_class_in_training(write, problem):
    labels = [0] * 70 + [1] * 20 + list(range(2, 12))
    path = write("text,label\n" + "".join(f"a film,{label}\n" for label in labels))
    for seed in range(20):
        data = load(
            train_dataset_path=path, problem_type=problem, validation_fraction=0.2, seed=seed
        )
        assert data.task.label_counts(data.evals["eval"].labels).tolist() == [14, 4] + [0] * 10


def test_held_out_scores_span_their_range(write):
    scores = np.random.default_rng(0).permutation(100) + 0.5
    path = write("text,score\n" + "".join(f"a film,{score}\n" for score in scores))
    assert sorted(load(train_dataset_path=path).evals["eval"].labels // 10) == list(range(10))


def test_labels_match_by_name_across_files(write):
    train = write(reviews())
    other = write('{"Label": "pos", "Text": "good"}\n{"Label": "neg", "Text": "bad"}', "v.jsonl")
    data = load(train_dataset_path=train, eval_dataset_path=other)
    assert data.evals["eval"].labels.tolist() == [1, 0]
    unseen = write("text,label\ngood,pos\nbad,meh\n", "v.csv")
    with pytest.raises(InputError, match=r"v\.csv, line 3: the label 'meh' is not among"):
        load(train_dataset_path=train, eval_dataset_path=unseen)


def test_prediction_reads_the_test_file_or_else_the_validation_rows(write):
    path, stages = write(reviews()), Stages(predict=True)
    assert len(load(stages, train_dataset_path=path).test) == 6
    test = write("text\ngood, great\nbad\n", "test.csv")
    data = load(stages, train_dataset_path=path, test_dataset_path=test)
    assert data.test.lengths.tolist() == [5, 3] and data.test.labels is None


def test_a_glob_joins_files_whatever_their_column_order(write, tmp_path):
    write("text,label\ngood,pos\n", "a.csv")
    write("label;text\nneg;bad\n", "b.csv")
    data = load(train_dataset_path=str(tmp_path / "*.csv"), validation_fraction=0)
    assert data.train.labels.tolist() == [1, 0] and data.evals == {}


@pytest.mark.parametrize(
    ("text", "texts", "label"),
    [
        ("ticket_id,body,category\nT 1 a,it is bad,x\nT 2 b,it is good,y\n", ("body",), "category"),
        ("hypothesis,premise,label\na b,c d,x\ne f,g h,y\n", ("premise", "hypothesis"), "label"),
        ("Nr,Anliegen,Stufe\n1,das ist gut so,1\n2,gar nicht gut,2\n", ("Anliegen",), "Stufe"),
        ("0,1\nit is good,1\nit is bad,0\n", ("0",), "1"),
        ("x,it is good\ny,it is bad\nx,the film\n", ("2",), "1"),
        ("a1,好的电影,x\na2,不好的电影,y\na3,很好的电影,x\n", ("2",), "3"),
        ("question,is it good\nreview,it is bad\nquestion,is it red\n", ("2",), "1"),
    ],
)
def test_plain_columns_are_found(read, text, texts, label):
    task = read(text).task
    assert (task.text_columns, task.label_column) == (texts, label)


def test_unclear_columns_are_listed_with_their_flag(read):
    text = "subject,body,category,priority\nmy bill,it is bad,x,1\nmy film,it is good,y,2\n"
    with pytest.raises(InputError, match=r"'subject', 'body', 'category'.*--text_columns"):
        read(text)
    with pytest.raises(InputError, match="--label_column"):
        read(text, text_columns=("BODY",))
    data = read(text, text_columns=("body", "1"), label_column="4")
    assert data.rows["eval"].texts[0] == ("it is bad", "my bill") and data.task.labels == ("1", "2")
    with pytest.raises(InputError, match="no column 'txt'"):
        read(text, text_columns=("txt",))
    with pytest.raises(InputError, match="--text_columns"):
        read("id,label\nfirst one,x\nsecond one,y\n")


def test_labels_stay_strings_and_lookalikes_are_reported(read, caplog):
    data = read("text,label\nNA,None\nnull,NA\n007,01\n,na\ne, NA\n", problem_type="single_label")
    assert data.task.labels == ("01", "NA", "None", "na")
    assert [text for (text,) in data.rows["eval"].texts] == ["NA", "null", "007", "", "e"]
    for report in ("'NA', 'na', which differ", "'NA', ' NA'", "empty text, the first at line 5"):
        assert report in caplog.text
    assert read("text,label\na,10\nb,2\nc,-1\n").task.labels == ("-1", "2", "10")


def test_bad_rows_are_refused_or_counted(read, caplog):
    text = 'text,label\n"two\nlines",x\nbad, row,x\nno label,\nfine,y\n'
    with pytest.raises(InputError, match=r"line 4: the row has 3 cells.*--skip_bad_rows"):
        read(text)
    assert read(text, skip_bad_rows=True).rows["eval"].texts == [("two\nlines",), ("fine",)]
    assert "skipped 2 bad rows" in caplog.text


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("text,tags\na,x;y\nb,y\nc,\n", {"label_separator": ";"}),
        ("text,y,x\na,1,1\nb,TRUE,0\nc,0,\n", {"label_column": "x,y"}),
        ("text,tags\na,y | x\nb,y\nc,\n", {"problem_type": "multi_label"}),
        ("text,tags\na,\"['x', 'y']\"\nb,['y']\nc,[]\n", {}),
        ('[{"text":"a","tags":["x","y"]},{"text":"b","tags":["y"]},{"text":"c","tags":[]}]', {}),
    ],
)
def test_multi_label(read, text, flags):
    data = read(text, **flags)
    assert (data.task.problem_type, data.task.labels) == ("multi_label", ("x", "y"))
    assert data.train.labels.tolist() == [[1, 1], [0, 1], [0, 0]]


def test_joined_labels_are_not_taken_for_classes_unasked(read):
    text = "text,label\na,x;y\nb,y\nc,x\n"
    with pytest.raises(InputError, match="--label_separator=';'"):
        read(text)
    assert read(text, problem_type="single_label").task.labels == ("x", "x;y", "y")


@pytest.mark.parametrize(
    "scores",
    [("1.5", "-2", "1234.5"), ("1,5", "−2", "1.234,5"), ("1,500", "-2,0", "1 234,5")],
)
def test_scores(read, scores):
    data = read("text;score\n" + "".join(f"a film;{score}\n" for score in scores))
    assert data.task.problem_type == "regression"
    assert data.train.labels.tolist() == [1.5, -2, 1234.5]


@pytest.mark.parametrize("score", ["n/a", "NaN", "inf", "1e40", "about 2", ""])
def test_a_score_that_is_no_number_is_a_bad_row(read, score):
    with pytest.raises(InputError, match="line 3"):
        read(f"text,score\na,1.5\nb,{score}\nc,2.5\n")


def test_a_row_of_totals_is_bad(read):
    with pytest.raises(InputError, match="line 5: this is the total"):
        read("text,score\na,1.5\nb,2\nc,2.5\nTotal,6\n")


def test_an_ambiguous_score_is_not_guessed(read):
    with pytest.raises(InputError, match=r"may be 1\.234 or 1234"):
        read("text;score\na;1,234\nb;2\n")


def test_too_few_or_too_many_classes(read, monkeypatch):
    with pytest.raises(InputError, match="only the label 'x'"):
        read("text,label\na,x\nb,x\n")
    with pytest.raises(InputError, match="30 different labels in 30 rows"):
        read("text,label\n" + "".join(f"a,{i}\n" for i in range(30)))
    monkeypatch.setattr(limits, "CLASSES", 2)
    with pytest.raises(InputError, match="the limit is 2"):
        read("text,label\na,x\nb,y\nc,z\n")


def test_class_weights(read):
    data = read("text,label\na,x\nb,x\nc,x\nd,y\n", class_weights="balanced")
    np.testing.assert_allclose(data.train.weights, [2 / 3, 2 / 3, 2 / 3, 2])
    assert data.evals["eval"].weights is None

    def weights(spec, text='text,label\na,"a, b"\nb,c\n'):
        return read(text, class_weights=spec).train.weights.tolist()

    assert weights("a, b=1.5") == [1.5, 1]
    assert weights("c:3, a, b:0") == [0, 3]
    assert weights("c=3", '[{"text":"a","tags":["b","c"]},{"text":"b","tags":[]}]') == [2, 1]
    for spec in ("d=1", "c=-1", "c", "c=1,c=2", "c=0,a, b=0"):
        with pytest.raises(InputError, match="--class_weights"):
            weights(spec)


def test_each_row_keeps_its_id_file_and_line(write, tmp_path):
    first = write('id,text,label\n7,"two\nlines",x\n8,no label,\n\n9,fine,y\n', "a.csv")
    second = write('{"text": "good", "label": "x"}', "b.jsonl")
    split, _ = read_split(tmp_path / "*", skip_bad_rows=True)
    assert split.rows.texts == [("two\nlines",), ("fine",), ("good",)] and not split.findings
    origins = [split.rows.origin(i) for i in range(3)]
    assert origins == [("7", first, 2), ("9", first, 6), ("", second, 1)]
