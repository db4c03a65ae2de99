"""Tables that are passed in Python, and all that a `Model` does with them."""

import inspect
import re
import sys
import typing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kjbert
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.tables.formats.in_memory import in_memory_table, read_in_memory
from kjbert.reports.progress import ProgressDisplay
from tests.commands import metrics, scores, toy_rows, train_here, weights

ROWS = [
    {"id": i, "review": text, "mood": ("sad", "glad")[label]}
    for i, (text, label) in enumerate(toy_rows(100))
]
FRAME = pd.DataFrame(ROWS)
COLUMNS = FRAME.to_dict("list")


class Dataset:
    """What kjbert uses of a Hugging Face dataset, whose package is too large for the tests."""

    class Features(dict):
        to_dict = dict.copy

    features = Features(mood={"_type": "ClassLabel", "names": ["sad", "glad"]})

    def with_format(self, _):
        return self

    def iter(self, _):
        yield COLUMNS | {"mood": [int(mood == "glad") for mood in COLUMNS["mood"]]}


@pytest.fixture(scope="module")
def flags(toy):
    model = toy[0].partition("=")[2]
    return {"initial_checkpoint": model, "learning_rate": 5e-3, "max_steps": 30, "num_devices": 2}


@pytest.fixture(scope="module")
def job(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frame")
    kjbert.fine_tune(train_data=FRAME, job_dir=folder, **flags)
    return folder


@pytest.fixture(scope="module")
def model(job):
    return kjbert.load(job)


def cells(data):
    table = read_in_memory(in_memory_table("data", data))
    return table.columns, [list(row.cells) for row in table.rows]


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        FRAME.set_index("id"),
        FRAME.astype({"mood": "category"}).convert_dtypes(),
        pl.DataFrame(ROWS),
        pa.table(COLUMNS),
        COLUMNS,
        {name: np.array(column) for name, column in COLUMNS.items()},
        {name: FRAME[name] for name in FRAME},
        iter(ROWS),
    ],
)
def test_every_form_gives_the_same_table(data):
    assert cells(data) == (tuple(ROWS[0]), [list(map(str, row.values())) for row in ROWS])


def test_gaps_and_lists_are_as_in_json():
    gaps = [None, np.nan, pd.NA, pd.NaT]
    frame = pd.DataFrame({0: pd.Series([*gaps, {"b", "a"}, np.array([1, 2])], dtype=object)})
    assert cells(frame) == (("0",), [[""]] * 4 + [[("a", "b")], [("1", "2")]])


def test_a_frame_trains_as_its_file_does(job, flags, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    found = kjbert.fine_tune(train_data=tmp_path / "rows.csv", job_dir=tmp_path / "job", **flags)
    assert found["eval"] == metrics(job)["eval"]
    np.testing.assert_equal(weights(tmp_path / "job"), weights(job))


def test_the_same_rows_are_the_same_job(job, flags):
    before = metrics(job)
    assert kjbert.fine_tune(train_data=ROWS, job_dir=job, **flags) == before
    assert kjbert.fine_tune(train_data=COLUMNS, flagfile=job / "run.flags") == before
    with pytest.raises(kjbert.InputError, match="the training data changed"):
        kjbert.fine_tune(train_data=ROWS[1:], job_dir=job, **flags)


def test_a_teacher_labels_rows_in_memory(job, flags, tmp_path):
    more = pd.DataFrame({"review": ["good " * words for words in range(1, 8)]})
    given = flags | {"train_data": FRAME, "job_dir": tmp_path, "teacher": job, "max_steps": 1}
    with pytest.raises(kjbert.InputError, match="unlabelled_data, row 2"):
        kjbert.fine_tune(**given, unlabelled_data={"review": ["good", ["a list"]]})
    with pytest.raises(kjbert.InputError, match="no row that the labelled data lacks"):
        kjbert.fine_tune(**given, unlabelled_data=FRAME[["review"]])
    taught, alone = kjbert.fine_tune(**given, unlabelled_data=more), metrics(job)
    assert taught["train"]["examples"] == alone["train"]["examples"] + 7
    assert "--unlabelled_dataset_path=<unlabelled_data>\n" in (tmp_path / "run.flags").read_text()


def test_a_later_job_is_told_that_the_rows_were_not_stored(job):
    assert "--train_dataset_path=<train_data>\n" in (job / "run.flags").read_text()
    for words in ("--mode=eval", f"--flagfile={job}/run.flags"):
        with pytest.raises(kjbert.InputError, match="train_data was a table in Python's memory"):
            train_here(job, words)
    before = scores(job)
    found = kjbert.fine_tune(train_data=FRAME, job_dir=job, mode="eval")["eval"]
    assert {name: found[name] for name in before} == pytest.approx(before, abs=1e-6)


def test_class_labels_keep_their_names_and_order(flags, tmp_path):
    few = flags | {"max_steps": 1, "recipe": "classic"}
    found = kjbert.fine_tune(train_data=Dataset(), eval_data=ROWS[:9], job_dir=tmp_path, **few)
    assert (found["labels"], found["eval"]["examples"]) == (["sad", "glad"], 9)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"eval_data": FRAME[::-1].assign(mood=FRAME.mood.mask(FRAME.id == 7))},
            "eval_data, row 93 (index 7): ",
        ),
        ({"train_data": [*ROWS[:3], 5, *ROWS]}, "train_data, row 4 (index 3): this is not"),
        ({"eval_data": [*ROWS, ROWS[0] | {"mood": "new"}]}, "eval_data, row 101 (index 100): "),
        ({"train_data": FRAME[:0]}, "train_data has no rows"),
        ({"train_data": FRAME[["id", "id"]]}, "two columns named 'id'"),
        ({"train_data": COLUMNS | {"id": [1]}}, "'id' has 1, 'review' has 100"),
        ({"train_data": ROWS[0]}, "train_data['id'] is of the type int"),
        ({"train_data": {"train": Dataset()}}, "such as train_data['train']"),
        ({"train_data": pl.LazyFrame(ROWS)}, "collect()"),
        ({"train_data": 3}, "Give a DataFrame"),
        ({"train_data_path": "a.csv"}, "train_data and train_data_path name the same"),
        ({"task_name": "sst2"}, "train_data is a table in memory"),
        ({"label_column": "stars"}, "no column 'stars'"),
    ],
)
def test_bad_tables_are_refused(given, message, flags, tmp_path):
    with pytest.raises(kjbert.InputError, match=re.escape(message)):
        kjbert.fine_tune(**{"train_data": ROWS} | given, job_dir=tmp_path / "job", **flags)
    assert not (tmp_path / "job").exists()


def test_a_model_takes_series_arrays_and_tables(model):
    expected = model.predict(COLUMNS["review"])
    shares = [[each["probabilities"][name] for name in model.labels] for each in expected]
    series, polars = FRAME.review, pl.DataFrame(ROWS)
    for texts in (series, series.to_numpy(str)[:, None], polars["review"], FRAME, polars, ROWS):
        assert model.predict(texts) == expected
    np.testing.assert_allclose(model.predict_proba(FRAME), shares, atol=1e-8)
    assert model.predict_proba(FRAME[:0]).shape == (0, 2)


def test_the_signature_agrees_with_the_flags():
    kinds = {"integer": int, "float": float, "boolean": bool}
    for name, parameter in inspect.signature(kjbert.fine_tune).parameters.items():
        if not name.endswith(("_data", "flagfile", "flags")):
            flag, first = TRAIN_FLAGS[name], typing.get_args(parameter.annotation)[0]
            assert parameter.default is None
            assert first is kinds.get(flag.kind, str) or typing.get_args(first) == flag.choices


def test_a_notebook_gets_a_bar(monkeypatch, capsys):
    for shown in (False, True):
        with ProgressDisplay(2, 0) as progress:
            progress.update(0.5, 10, 1.0, None)
        assert ("1/2 |" in capsys.readouterr().err) == shown
        monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
