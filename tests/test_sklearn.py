import json
import shutil
import zlib
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kjbert
from kjbert.model.spec import TrainedModel
from kjbert.sklearn import TextClassifier, TextRegressor, _StoredModel
from kjbert.tasks import MultiLabel
from kjbert.weights.preset import write_preset
from tests.by_hand.estimator_checks import SpeltClassifier, SpeltRegressor, run_checks
from tests.commands import toy_rows, write_toy_model
from tests.toys import random_weights, toy_architecture, toy_vocabulary

TEXTS, GOOD = map(np.array, zip(*toy_rows(120), strict=True))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = write_toy_model(tmp_path_factory.mktemp("sklearn") / "pretrained")
    return {"initial_checkpoint": model, "learning_rate": 5e-3, "max_steps": 100, "num_devices": 1}


def test_a_pipeline_learns_keeps_its_labels_and_survives_a_dump(flags, tmp_path):
    labels = np.array([" a", "a", "-1"])[np.where(GOOD, 0, 1 + (np.char.count(TEXTS, " ") > 6))]
    classifier = TextClassifier(**flags, job_dir=tmp_path / "job", class_weights={"a": 1.1})
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame["review"]), classifier)
    frame = pd.DataFrame({"review": TEXTS, "stars": 1})
    predicted = pipeline.fit(frame, pd.Series(labels)).predict(frame)
    assert classifier.classes_.tolist() == [" a", "-1", "a"]
    assert np.mean((predicted == " a") == GOOD) > 0.95
    assert classifier.metrics_ == json.loads((tmp_path / "job" / "metrics.json").read_text())
    joblib.dump(classifier, tmp_path / "dump")
    shutil.rmtree(tmp_path / "job")
    shares = joblib.load(tmp_path / "dump").predict_proba(pl.Series(TEXTS))
    np.testing.assert_array_equal(shares, pipeline.predict_proba(frame))


def test_a_regressor_learns_from_pairs(flags):
    pairs = [("the film", text) for text in TEXTS]
    assert TextRegressor(**flags).fit(pairs, 10 + 5 * GOOD).score(pairs, 10 + 5 * GOOD) > 0.8


def test_several_labels_a_row_keep_their_columns(flags):
    marks = np.column_stack([GOOD, 0 * GOOD, 1 - GOOD])
    assert TextClassifier(**flags).fit(TEXTS, marks).score(TEXTS, marks) > 0.9


class StandIn:
    """Stands in for a job and its model, where a test is about the many calls around them."""

    @staticmethod
    def fine_tune(train_data, label_column, job_dir, problem_type, max_steps=1, **flags):
        names = label_column.split(",")
        labels = names if problem_type == "multi_label" else sorted(set(train_data[names[0]]))
        (job_dir / "model").mkdir()
        (job_dir / "model" / "notes").write_text(json.dumps([labels, max_steps, problem_type]))
        return flags

    def __init__(self, folder):
        self.labels, self.steps, self.problem = json.loads(Path(folder, "notes").read_text())

    def predict(self, rows):
        if self.problem == "multi_label":
            return [{"labels": np.array(self.labels)[p > 0.5]} for p in self.predict_proba(rows)]
        return [{"score": zlib.crc32(row[0].encode()) / 2**32} for row in rows]

    def predict_proba(self, rows):
        chosen = ["good" in row[0] and self.steps > 1 for row in rows]
        return 0.9 * np.eye(len(self.labels))[np.array(chosen, int)] + 0.1 / len(self.labels)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(kjbert, "fine_tune", StandIn.fine_tune)
    monkeypatch.setattr(kjbert, "load", StandIn)


@pytest.mark.parametrize("kind", [SpeltClassifier, SpeltRegressor])
def test_the_checks_of_scikit_learn_pass(stand_in, kind):
    passed, failed = run_checks(kind())
    assert not failed
    assert passed > 40


def test_a_search_reaches_the_flags(stand_in):
    search = GridSearchCV(TextClassifier(seed=3), {"max_steps": [1, 2]}, cv=2).fit(TEXTS, GOOD == 1)
    assert search.best_params_ == {"max_steps": 2}
    assert search.best_estimator_.metrics_["seed"] == 3
    assert search.predict(["good", "bad"]).tolist() == [True, False]
    scores = cross_val_score(clone(search.best_estimator_), list(TEXTS), GOOD, scoring="roc_auc")
    assert scores.tolist() == [1] * 5


def test_other_columns_than_in_fit_are_refused(stand_in):
    frame = pd.DataFrame({"title": TEXTS, "body": TEXTS})
    with pytest.raises(ValueError, match="same order"):
        TextClassifier().fit(frame, GOOD).predict(frame[["body", "title"]])


@pytest.mark.parametrize(
    ("changes", "X", "message"),
    [
        ({}, "a text", "X is a str"),
        ({}, ["a", None], "Row 1 of X has None"),
        ({}, pd.DataFrame({"text": ["a", "b"], "stars": [1, 2]}), "Row 0 of X has 1"),
        ({"learning_rate": -1}, ["a", "b"], "learning_rate"),
        ({"class_weights": {"1": 2}}, ["a", "b"], "'1', which y lacks"),
        ({"export_formats": "onnx"}, ["a", "b"], "needs a job_dir"),
        ({"old_classes": "keep"}, ["a", "b"], "only the classes of y"),
    ],
)
def test_bad_input_is_a_value_error_and_an_input_error(flags, changes, X, message):
    with pytest.raises(ValueError, match=message) as caught:
        TextClassifier(**flags | changes).fit(X, [0, 1])
    assert isinstance(caught.value, kjbert.InputError)


def test_a_misspelt_flag_is_refused():
    with pytest.raises(TypeError, match="Did you mean learning_rate"):
        TextClassifier(learning_rat=1)


def test_several_labels_are_chosen_by_their_own_thresholds(tmp_path):
    arch = toy_architecture()
    task = MultiLabel(("class_0", "class_2"), num_texts=1, thresholds=(0.0001, 0.9999))
    write_preset(TrainedModel(arch, random_weights(arch, 2), task, toy_vocabulary()), tmp_path)
    assert kjbert.load(tmp_path).thresholds == [0.0001, 0.9999]
    classifier = TextClassifier()
    vars(classifier).update(
        classes_=np.arange(3), _several=True, _stored=_StoredModel.read(tmp_path)
    )
    assert classifier.predict(["good", "the film"]).tolist() == [[1, 0, 0]] * 2
    assert (classifier.predict_proba(["good"]) > 0.5).tolist() != [[True, False, False]]
