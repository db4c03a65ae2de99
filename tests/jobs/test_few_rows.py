"""From a file with a few labels to a calibrated classifier that knows what it has not seen."""

import csv
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
from safetensors.numpy import load_file

import kjbert
from kjbert.config.parse import parse_train
from kjbert.config.settings import JobSettings, TrainingSettings
from kjbert.data.language import is_english
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.jobs.train import folds, model_choice
from kjbert.model.familiarity import Familiarity
from kjbert.model.families.activations import TANH
from kjbert.model.spec import TrainedModel
from kjbert.serving.opening import open_service
from kjbert.sklearn import TextClassifier
from kjbert.tasks import SingleLabel
from kjbert.training.linear.calibration import calibrate
from kjbert.training.linear.sentence_head import fit_sentence_head, name_texts
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.source import open_source
from tests.commands import metrics, run_here, said_here, train_here, weights
from tests.jobs.tables import COLOURS, labelled_rows, read_csv, without_data, write_table
from tests.toys import toy_architecture, toy_vocabulary

FOREIGN = "awful awful awful"
FORMULA = "=red green blue"


@pytest.fixture(scope="module")
def encoder(toy, tmp_path_factory):
    """The toy model as a sentence encoder with mean pooling."""
    folder = tmp_path_factory.mktemp("encoder")
    source = open_source(parse_train([*toy, "--job-dir=j"]).model)
    task = source.embedding_task("mean")
    model = TrainedModel(toy_architecture(), source.load(task, 0), task, toy_vocabulary())
    write_huggingface(model, folder)
    (folder / "kjbert.json").unlink()
    return folder


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """60 labelled rows, of which r8 is wrong, and 41 without a label."""
    rows = labelled_rows("single_label", 100, 0)
    rows[8]["label"] = next(name for name in COLOURS if name != rows[8]["label"])
    rows[60:] = [row | {"label": ""} for row in rows[60:]]
    rows.append({"id": "formula", "text": FORMULA, "label": ""})
    rows = [{"id": row["id"], "message": row["text"], "team": row["label"]} for row in rows]
    return write_table(tmp_path_factory.mktemp("rows") / "tickets.csv", rows)


@pytest.fixture(scope="module")
def job(encoder, table, tmp_path_factory):
    """What `kjbert train` makes of nothing but that file."""
    folder = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            model_choice, "choice_for", lambda *_: model_choice.Choice(str(encoder), "why")
        )
        patch.chdir(folder)
        said = run_here("train", f"--train_dataset_path={table}", "--num_devices=1").stderr
    (folder / "said.txt").write_text(said)
    return folder / "runs" / "tickets"


def test_a_file_alone_gives_a_cross_validated_model_on_all_labelled_rows(job, encoder):
    found, said = metrics(job), (job.parents[1] / "said.txt").read_text()
    assert f"takes {encoder}, why" in said and "Of 101 rows, 60 have a label" in said
    recipe = found["recipe"]
    assert recipe["initial_checkpoint"] == str(encoder)
    assert (recipe["pooling"], recipe["num_folds"]) == ("mean", 5)
    assert found["train"]["examples"] == found["eval"]["examples"] == 60
    assert found["out_of_fold"] and found["eval"]["accuracy"] > 0.85
    assert found["unlabelled_rows"] == 41
    again = parse_train([f"--flagfile={job}/run.flags"])
    assert (again.validation.num_folds, again.data.validation_fraction) == (5, 0)


def test_the_same_command_finds_its_model_and_its_scores_again(job, table):
    assert "finished already" in said_here(job, f"--train_dataset_path={table}")
    assert "Cross-validation (60 examples)" in said_here(job, "--mode=eval")


def test_only_the_wrong_label_is_suspect(job):
    assert [row["id"] for row in read_csv(job / "suspects.csv")] == ["r8"]
    assert "suspects.csv" in (job.parents[1] / "said.txt").read_text()


def test_unfamiliar_texts_get_no_answer_anywhere(job, tmp_path):
    texts = [row["text"] for row in labelled_rows("single_label", 200, 5)]
    model = kjbert.load(job)
    lines = model.predict([*texts, FOREIGN], max_unfamiliarity=0.95)
    assert lines[-1]["abstained"] and lines[-1]["label"] is None
    assert 0.85 < np.mean([line["label"] is not None for line in lines[:-1]]) <= 1
    assert 0.3 < np.mean([line["unfamiliarity"] for line in lines[:-1]]) < 0.7
    assert model.predict(texts[3:4], max_unfamiliarity=0.95) == lines[3:4]
    probabilities = [list(line["probabilities"].values()) for line in model.predict(texts)]
    np.testing.assert_allclose(probabilities, model.predict_proba(texts), atol=1e-7)

    rows = write_table(tmp_path / "new.csv", [{"message": t} for t in (texts[3], FOREIGN)])
    flags = [f"--input={rows}", "--max_unfamiliarity=0.95", f"--output={tmp_path}/out.csv"]
    run_here("predict", f"--model={job}", *flags)
    written = [float(row["unfamiliarity"]) for row in read_csv(tmp_path / "out.csv")]
    assert written == [lines[3]["unfamiliarity"], lines[-1]["unfamiliarity"]]

    given = defaultdict(lambda: None, precision="float32", max_unfamiliarity=0.95)
    service, _ = open_service(str(job), given, JobSettings())
    served = service.predict_in_steps([(texts[3],), (FOREIGN,)], lambda step: step(False))
    assert served == [lines[3], lines[-1]]

    copy = shutil.copytree(job / "model", tmp_path / "model")
    assert set(load_file(copy / "familiarity.safetensors")) == {"vectors", "levels"}
    (copy / "familiarity.safetensors").unlink()
    with pytest.raises(InputError, match="max_unfamiliarity needs a classifier"):
        kjbert.load(copy).predict(texts, max_unfamiliarity=0.95)


def test_to_label_is_filled_in_by_a_spreadsheet_and_read_back(job, table, encoder, tmp_path):
    job = shutil.copytree(job, tmp_path / "job")
    with (job / "to_label.csv").open(newline="", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "message", "team", "model_suggests"]
    assert len(rows) == metrics(job)["to_label"] > 30 and not any(row[2] for row in rows)
    rows.sort(key=lambda row: row[1] != f"'{FORMULA}")
    filled = [[*row[:2], row[3] if i < 10 else "", row[3]] for i, row in enumerate(rows)]
    with (job / "to_label.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([header, *filled])

    flags = [f"--initial_checkpoint={encoder}", "--max_steps=1", "--validation_fraction=0"]
    both = f"--train_dataset_path={table},{job}/to_label.csv"
    assert "would replace" in said_here(job, *flags, both, "--overwrite", status=2)
    one = f"--train_dataset_path={table}"
    assert "has been edited" in said_here(job, *flags, one, "--overwrite", status=2)
    second = train_here(tmp_path / "second", *flags, both)
    assert metrics(second)["train"]["examples"] == 70
    assert metrics(second)["to_label"] == metrics(second)["unlabelled_rows"] == len(rows) - 10
    assert FORMULA not in (second / "to_label.csv").read_text()


def test_the_frozen_model_is_kept_where_fine_tuning_does_harm(encoder, table, tmp_path):
    flags = [f"--initial_checkpoint={encoder}", f"--train_dataset_path={table}", "--num_folds=2"]
    job = train_here(tmp_path / "job", *flags, "--learning_rate=1", "--num_devices=1")
    found = metrics(job)
    assert found["recipe"]["kept"]["model"] == "frozen" and found["exported_step"] == 0
    assert found["eval"]["accuracy"] > 0.85 > found["recipe"]["kept"]["fine_tuned"]
    name = "layer_0/query/kernel"
    np.testing.assert_array_equal(weights(job)[name], weights(encoder)[name])
    rows = labelled_rows("single_label", 100, 7)
    assert (
        kjbert.load(job).evaluate(rows, text_columns="text", label_column="label")["accuracy"]
        > 0.85
    )


def test_a_class_is_added_to_a_cross_validated_job(job, tmp_path):
    rows = [{"message": "awful " * (2 + i), "team": "awful"} for i in range(12)]
    data = f"--train_dataset_path={write_table(tmp_path / 'more.csv', rows)}"
    further = train_here(tmp_path / "job", f"--initial_checkpoint={job}", data, "--num_devices=1")
    old = metrics(further)["old_classes"]
    assert (old["rows"], old["examples"]) == ("training", 60) and old["after"] > 0.95
    lines = kjbert.load(further).predict([FOREIGN, "red the red"])
    assert [line["label"] for line in lines] == ["awful", "red"]


@pytest.mark.parametrize("problem", ["multi_label", "regression"])
def test_other_problems_are_cross_validated_too(problem, encoder, tmp_path):
    rows = labelled_rows(problem, 70, 0)
    rows[60:] = [row | {"label": None} for row in rows[60:] if problem == "regression"]
    flags = {"initial_checkpoint": encoder, "num_folds": 2, "num_devices": 1}
    found = kjbert.fine_tune(train_data=rows, job_dir=tmp_path, **flags)
    assert found["train"]["examples"] == found["eval"]["examples"] == 60
    assert max(found["recipe"]["kept"]["frozen"], found["recipe"]["kept"]["fine_tuned"]) > 0.6
    if problem == "regression":
        assert len(read_csv(tmp_path / "to_label.csv")) == found["to_label"] == 10
    else:
        model = kjbert.load(tmp_path)
        assert model.thresholds == list(found["recipe"]["thresholds"].values()) != [0.5] * 3
        assert model.predict([FOREIGN], max_unfamiliarity=0.95)[0]["labels"] is None


def test_the_estimator_and_xla_give_the_unfamiliarity_too(job, encoder):
    rows = labelled_rows("single_label", 40, 0)
    texts, labels = ([row[key] for row in rows] for key in ("text", "label"))
    estimator = TextClassifier(initial_checkpoint=encoder, max_steps=2, num_devices=1)
    seen, foreign = estimator.fit(texts, labels).unfamiliarity([texts[5], FOREIGN])
    assert foreign > 0.9 > seen and estimator.metrics_["labels"][0] == "class_0 blue"

    native = Predictor.load(str(job))
    xla = Predictor(native.model, native.cores, settings=TrainingSettings(kernels="xla"))
    examples = native.encode([(text,) for text in (*texts[20:24], FOREIGN)]).examples
    np.testing.assert_allclose(xla.outputs(examples), native.outputs(examples), atol=5e-3)


def test_no_fold_is_scored_by_a_choice_that_it_took_part_in():
    # Each candidate is right on one fold alone, so the other fold always chooses the wrong one.
    task, labels, fold = SingleLabel(("a", "b")), np.array([0, 1] * 4), np.repeat([0, 1], 4)
    right = np.eye(2)[labels[:4]]
    parts = [
        {
            "model": task.outcomes(labels[:4], right),
            "fine_tuned": sign * right,
            "frozen": -sign * right,
        }
        for sign in (1, -1)
    ]
    job = type("Job", (), {"data": type("Data", (), {"task": task})})
    assert task.score(folds._combine(job, fold, labels, parts).outcomes, labels)["accuracy"] == 0


def test_a_temperature_recovers_the_true_probabilities():
    rng, task = np.random.default_rng(0), SingleLabel(tuple("abcde"))
    logits = 2 * rng.standard_normal((4000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert calibrate(task, labels, 4 * logits).scale == pytest.approx(0.25, rel=0.05)


def test_many_rows_are_calibrated_without_the_validation_file(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("kjbert.data.holdout._CALIBRATION_SHARE", 0.25)
    rows = labelled_rows("single_label", 460, 0)
    rows[::4] = [row | {"label": COLOURS[i % 3]} for i, row in enumerate(rows[::4])]
    train, dev = (
        write_table(tmp_path / n, r) for n, r in (("t.csv", rows[:400]), ("d.csv", rows[400:]))
    )
    flags = [*without_data(toy), f"--train_dataset_path={train}", f"--eval_dataset_path={dev}"]
    job = train_here(tmp_path / "job", *flags, "--export_formats=huggingface")
    found = metrics(job)
    assert found["train"]["examples"] < 350 and found["recipe"]["temperature"] != 1
    assert found["exported_step"] == found["train"]["steps"]
    for path in (job, job / "export/huggingface"):
        model = kjbert.load(path)
        assert model.evaluate(dev)["loss"] == pytest.approx(found["eval"]["loss"], abs=1e-5)
        assert model.predict([FOREIGN])[0]["unfamiliarity"] > 0.9
    suspects = {int(row["id"][1:]) for row in read_csv(job / "suspects.csv")}
    assert len(suspects) > 20 and np.mean([row % 4 == 0 for row in suspects]) > 0.9
    assert "wrong_labels" in [finding["kind"] for finding in found["findings"]]


def test_class_names_count_only_where_the_rows_bear_them_out():
    assert name_texts(["card_arrival", "topUp", "0", "LABEL_1", "class_2 fees", "B"]) == [
        *("card arrival", "top Up", "", "", "fees", "")
    ]
    rng, task = np.random.default_rng(0), SingleLabel(tuple("abcdefgh"))
    centres, labels = 3 + rng.standard_normal((8, 32)), np.arange(816) % 8
    vectors = centres[labels] + 2 * rng.standard_normal((816, 32))
    train = type("Rows", (), {"truth": labels[:16], "weights": None})

    def accuracy(names):
        head = fit_sentence_head(task, train, vectors[:16], names, TANH)
        pooled = np.tanh(vectors[16:] @ head["pooler/kernel"] + head["pooler/bias"])
        return np.mean((pooled @ head["head/kernel"] + head["head/bias"]).argmax(1) == labels[16:])

    without = accuracy(np.zeros((8, 32)))
    assert accuracy(centres) > without + 0.05
    assert accuracy(np.roll(centres, 1, 0)) == without > 0.4


def test_unfamiliarity_is_the_share_of_ordinary_rows_that_are_more_familiar():
    vectors = 5 + np.random.default_rng(0).standard_normal((3000, 16))
    familiarity = Familiarity.of(vectors[:1000])
    shares = familiarity.unfamiliarity(familiarity.similarities(vectors[1000:]))
    assert np.quantile(shares, [0.1, 0.5, 0.95]) == pytest.approx([0.1, 0.5, 0.95], abs=0.04)


@pytest.mark.parametrize(
    ("texts", "english"),
    [
        (["Where is my new card?", "I was charged twice for the same order last week"], True),
        (["Was ist mit meiner Karte passiert, sie ist seit zwei Wochen nicht angekommen?"], False),
        (["Mijn pakket is nog steeds niet aangekomen en niemand neemt de telefoon op"], False),
        (["Saya belum menerima kartu baru"], False),
        (["Where is my new card, and when will it come?", "我的卡还没有到"], False),
    ],
)
def test_the_language_is_told(texts, english):
    assert is_english([(text,) for text in texts]) == english


def test_the_model_suits_the_task_and_the_language(tmp_path):
    def chosen(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = parse_train([f"--train_dataset_path={path}"])
        return model_choice.with_chosen_model(settings).model.initial_checkpoint

    texts = "where is my card", "what is the fee"
    assert "/e5-" in chosen(*({"text": text, "label": text[-3:]} for text in texts))
    for rows, classes in ((30, 15), (1200, 2)):
        assert "/all-" in chosen(*({"text": texts[0], "label": i % classes} for i in range(rows)))
    assert "multilingual" in chosen(*({"text": "wo ist meine Karte", "label": n} for n in "ab"))
    assert "nli" in chosen(*({"text1": texts[0], "text2": t, "label": t[-3:]} for t in texts))
    assert "-cased" in chosen({"tokens": ["where", "is", "Rome"], "tags": ["O", "O", "B-LOC"]})
    assert "/all-" in chosen(*({"query": text[-4:], "positive": text} for text in texts))
    said = said_here(tmp_path / "job", "--train_dataset_path=-", status=2)
    assert "Save it as a file, or name a model" in said
