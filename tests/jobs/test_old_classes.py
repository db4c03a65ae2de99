"""Training on from a model keeps its classes working, or stops and names them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import kjbert
from kjbert.jobs.files.directory import JobDirectory
from kjbert.tasks import MultiLabel
from kjbert.tasks.multi_label import UNANNOTATED
from tests.commands import FILLERS, metrics, said_here, train_here
from tests.jobs.tables import without_data, write_table
from tests.tasks.toys import conll, saved, sentences

OLD = ["blue", "green", "red"]


def rows(names, count, seed, several=False):
    """Each row's label is the word that most of its text repeats."""
    rng, found = np.random.default_rng(seed), []
    for i in range(count):
        held = [names[i % len(names)], *[str(rng.choice(names))] * several]
        words = [*held, *held, *rng.choice(FILLERS[:4], 5), *held]
        found.append({"text": " ".join(words), "label": sorted({*held}) if several else held[0]})
    return found


def further(folder, model, start, table, *flags, status=0):
    """Train on from `start`. Returns the job and what the command said."""
    file = write_table(folder.with_suffix(".jsonl"), table)
    data = [f"--initial_checkpoint={start}", f"--train_dataset_path={file}"]
    return folder, said_here(folder, *model, *data, *flags, status=status)


def accuracy(job, names, several=False):
    return kjbert.load(job).evaluate(rows(names, 120, 9, several))["accuracy"]


@pytest.fixture(scope="module")
def model(toy):
    return [*without_data(toy), "--max_steps=60", "--dropout_rate=0", "--num_devices=1"]


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    table = write_table(tmp_path_factory.mktemp("first") / "rows.jsonl", rows(OLD, 300, 0))
    job = train_here(table.with_name("job"), *model, f"--train_dataset_path={table}")
    assert accuracy(job, OLD) == 1
    return job


def test_a_chain_of_jobs_keeps_every_class_without_the_earlier_files(model, first, tmp_path):
    second, _ = further(tmp_path / "second", model, first, rows(["awful", "red"], 100, 1))
    found = metrics(second)
    assert found["labels"] == ["awful", *OLD]
    assert found["old_classes"]["before"] == found["old_classes"]["after"] == 1
    assert accuracy(second, ["awful", *OLD]) >= 0.97
    assert "scored these rows already" in said_here(second, "--mode=eval")

    second.with_suffix(".jsonl").unlink()
    third, _ = further(tmp_path / "third", model, second / "model", rows(["great"], 60, 2))
    assert accuracy(third, ["awful", "great", *OLD]) >= 0.97


def test_validation_may_have_old_classes_and_folds_score_only_the_new_rows(model, first, tmp_path):
    dev = write_table(tmp_path / "dev.jsonl", rows(["awful", *OLD], 40, 3))
    flags = [f"--eval_dataset_path={dev}", "--num_folds=2", "--recipe=classic", "--max_steps=2"]
    flags += ["--learning_rate=1e-6"]
    job, _ = further(tmp_path / "job", model, first, rows(["awful", "red"], 50, 1), *flags)
    assert metrics(job)["eval"]["per_class"]["green"]["recall"] == 1
    folds = [job / f"fold_scores/fold-{n}.safetensors" for n in (1, 2)]
    assert sum(len(load_file(fold)["model"]) for fold in folds) == 50


def test_dropping_them_is_a_choice(model, first, tmp_path):
    flags = "--old_classes=drop", "--max_steps=1"
    job, _ = further(tmp_path / "job", model, first, rows(["awful", "red"], 50, 1), *flags)
    assert metrics(job)["labels"] == ["awful", "red"]


def test_long_texts_are_read_as_the_model_learnt_to(model, first, tmp_path):
    start = shutil.copytree(first, tmp_path / "start")
    description = json.loads((start / "model/kjbert.json").read_text())
    description["task"]["truncation"] = "windows"
    (start / "model/kjbert.json").write_text(json.dumps(description))
    flags = "--max_steps=1", "--warmup_proportion=1"
    job, _ = further(tmp_path / "job", model, start, rows(OLD, 50, 1), *flags)
    assert json.loads((job / "model/kjbert.json").read_text())["task"]["truncation"] == "windows"


def test_a_job_without_stored_rows_is_replayed_from_its_file_while_that_lasts(
    model, first, tmp_path
):
    start = shutil.copytree(first, tmp_path / "start")
    (start / "replay.json").unlink()
    new = rows(["awful", "red"], 50, 1)
    job, _ = further(tmp_path / "job", model, start, new)
    assert accuracy(job, ["awful", *OLD]) >= 0.97

    record = json.loads((start / "job.json").read_text())
    record["flags"]["train_dataset_path"] = str(tmp_path / "gone.jsonl")
    (start / "job.json").write_text(json.dumps(record))
    job, said = further(tmp_path / "other", model, start, new, status=2)
    assert "'blue', 'green'" in said and "is gone" in said and not job.exists()


@pytest.mark.parametrize(
    ("start", "names", "message"),
    [
        ("published", ["awful", "red"], "not that of a job directory"),
        ("job", ["awful", "great"], "--old_classes=keep"),
        ("job", ["awful", "Red"], "writes the label 'Red' as 'red'"),
    ],
)
def test_it_stops_and_names_the_classes_that_it_cannot_be_sure_to_keep(
    model, first, tmp_path, start, names, message
):
    start = first if start == "job" else shutil.copytree(first / "model", tmp_path / "published")
    job, said = further(tmp_path / "job", model, start, rows(names, 50, 1), status=2)
    assert "'blue', 'green'" in said and message in said and "--old_classes=drop" in said
    assert not job.exists()


def test_a_model_that_forgets_all_the_same_is_written_only_on_request(model, first, tmp_path):
    # The new class takes over the rows of an old one, and far outnumbers them.
    new = [row | {"text": f"{row['text']} is", "label": "teal"} for row in rows(["blue"], 1500, 1)]
    new += [row | {"label": "teal"} for row in rows(["blue"], 40, 2)] + rows(["red"], 20, 3)
    flags = "--class_weights=blue=0", "--max_steps=30"
    job, said = further(tmp_path / "job", model, first, new, *flags, status=1)
    assert "F1 fell for blue (1.00 to 0.00)" in said and not (job / "model").exists()
    _, said = further(job, model, first, new, *flags, "--old_classes=keep")
    assert "Resuming after step 30" in said
    assert "forgot" in [finding["kind"] for finding in metrics(job)["findings"]]


def test_no_row_that_the_model_was_trained_on_is_held_out(model, first, tmp_path):
    grown, flags = rows(OLD, 300, 0) + rows(OLD, 100, 1), ["--seed=5", "--max_steps=1"]
    job, _ = further(tmp_path / "job", model, first, grown, *flags)
    before, after = (JobDirectory(each).replay().rows for each in (first, job))
    held = {row.texts for row in after["eval"]}
    assert len(held) > 30 and held.isdisjoint(row.texts for row in before["train"])
    assert "scored these rows already" in said_here(job, "--mode=eval")


def test_labels_that_a_multi_label_file_leaves_out_are_kept(model, tmp_path):
    flags = [*model, "--max_steps=150"]
    table = write_table(tmp_path / "rows.jsonl", rows(OLD, 400, 0, several=True))
    first = train_here(tmp_path / "first", *flags, f"--train_dataset_path={table}")
    # Its rows have the old labels too, but only these two were annotated.
    new = rows(["awful", *OLD], 300, 1, several=True)
    new = [row | {"label": [n for n in row["label"] if n in ("awful", "red")]} for row in new]
    job, _ = further(tmp_path / "job", flags, first, new)
    # A toy's scores vary by seed. Had it learnt those labels as absent, their F1 would be near 0.5.
    trained = kjbert.load(job)
    assert trained.evaluate(rows(OLD, 120, 9, several=True))["micro_f1"] > 0.9
    assert trained.evaluate(rows(["awful", *OLD], 120, 9, several=True))["macro_f1"] > 0.8
    assert metrics(job)["old_classes"]["after"] > 0.97


def test_an_unannotated_label_weighs_a_tenth_in_the_loss():
    task, logits = MultiLabel(("a", "b")), np.array([[2.0, 3.0]])
    found = task.losses(np.array([[1.0, UNANNOTATED]]), logits)
    assert found == pytest.approx((np.log1p(np.exp(-2)) + 0.1 * np.log1p(np.exp(3))) / 2)


def test_a_tagger_learns_a_type_from_a_file_that_marks_no_other(model, tmp_path):
    def only(kind, seed):
        found = sentences(150, seed)
        tagged = [(w, [t if t.endswith(kind) else "O" for t in tags]) for w, tags in found]
        return f"--train_dataset_path={saved(tmp_path / f'{kind}.conll', conll(tagged))}"

    flags = [*model, "--learning_rate=1e-2", "--max_steps=200"]
    first = train_here(tmp_path / "first", *flags, only("COLOUR", 0))
    job = train_here(tmp_path / "job", *flags, f"--initial_checkpoint={first}", only("VIEW", 1))
    test = saved(tmp_path / "test.conll", conll(sentences(100, 2)))
    scores = kjbert.load(job).evaluate(test)["per_class"]
    assert metrics(job)["old_classes"]["after"] >= metrics(job)["old_classes"]["before"] - 0.03
    assert min(scores["COLOUR"]["f1"], scores["VIEW"]["f1"], metrics(job)["eval"]["f1"]) > 0.6
