"""`evaluate --against`, and the same in `Model.evaluate`."""

import csv
import json

import numpy as np
import pytest

import kjbert
from kjbert.errors import InputError
from kjbert.model.spec import TrainedModel, Vocabulary
from kjbert.model.weights import weight_shapes
from kjbert.tasks import TASKS, MultiLabel, Regression, SingleLabel, statistics
from kjbert.weights.head import draw
from kjbert.weights.preset import write_preset
from tests.browser import parse, tables
from tests.commands import run_here, toy_rows
from tests.toys import toy_architecture, toy_vocabulary

TEXTS = [text for text, _ in toy_rows(60)]
TOKENS = toy_vocabulary().tokens
OTHER_VOCABULARY = Vocabulary((*TOKENS[:5], *reversed(TOKENS[5:])), lower_case=True)


def drawn(folder, task, seed=0, vocabulary=None):
    arch = toy_architecture(num_hidden_layers=1).for_task(task)
    shapes = weight_shapes(arch, task.num_outputs)
    weights = {name: draw(name, shape, 0.5, seed) for name, shape in shapes.items()}
    folder.mkdir()
    write_preset(TrainedModel(arch, weights, task, vocabulary or toy_vocabulary()), folder)
    return folder


def compared(folder, new, old, rows):
    """Return the command's difference and changed rows, which must equal the API's."""
    data, output = folder / "rows.jsonl", folder / "scores"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = f"--model={new}", f"--against={old}", f"--input={data}", f"--output_dir={output}"
    difference = json.loads(run_here("evaluate", *flags, "--overwrite").stdout)["difference"]
    with open(output / "changes.csv", newline="") as file:
        changes = list(csv.DictReader(file))
    from_api = kjbert.load(new).evaluate(data, against=old)["difference"]
    assert [(row["row"], row["change"]) for row in from_api.pop("rows")] == [
        (int(row["row"]), row["change"]) for row in changes
    ]
    assert from_api == difference and difference["changed"] == len(changes)
    return difference, changes


def test_classes_are_matched_by_name_and_each_model_has_its_own_tokenizer(tmp_path):
    new = drawn(tmp_path / "new", SingleLabel(("a", "b", "c"), num_texts=1))
    old_task = SingleLabel(("z", "b", "a"), num_texts=1, max_seq_length=6)
    old = drawn(tmp_path / "old", old_task, 3, OTHER_VOCABULARY)
    after, before = ([x["label"] for x in kjbert.load(m).predict(TEXTS)] for m in (new, old))
    truth = [*after[:50], *"abcabcabca"]
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, truth, strict=True)]
    difference, changes = compared(tmp_path, new, old, rows)

    is_right, was_right = (np.array(answers) == truth for answers in (after, before))
    assert difference["value"] == pytest.approx(is_right.mean() - was_right.mean())
    assert difference["winner"] == "new" and "loss" not in difference["metrics"]
    assert difference["better"] == (is_right & ~was_right).sum()
    assert difference["worse"] == (was_right & ~is_right).sum()
    listed = {int(row["row"]) - 1: (row["text"], row["old"], row["new"]) for row in changes}
    every = enumerate(zip(TEXTS, before, after, strict=True))
    assert listed == {i: row for i, row in every if row[1] != row[2]}
    report = parse((tmp_path / "scores/report.html").read_text())
    assert report.findtext("head/title") == "new scored on rows.jsonl"
    assert tables(report, "Against the old model")[0][1][3] == f"{difference['value']:.4f}"

    same, changes = compared(tmp_path, new, new, rows)
    assert (same["value"], same["winner"], changes) == (0, None, [])


@pytest.mark.parametrize(
    ("task", "old_task"),
    [
        (Regression(num_texts=1), None),
        (MultiLabel(("a", "b"), num_texts=1), None),
        (MultiLabel(("a", "b"), num_texts=1), MultiLabel(("b", "a"), thresholds=(0.2, 0.9))),
        (TASKS["tagging"](("O", "B-X", "I-X"), num_texts=1, truncation="windows"), None),
        (TASKS["question_answering"].of_head((), truncation="windows"), None),
    ],
)
def test_each_task_gives_the_old_model_the_scores_that_it_has_alone(task, old_task, tmp_path):
    new = drawn(tmp_path / "new", task)
    old = drawn(tmp_path / "old", old_task or task, 1, OTHER_VOCABULARY)
    rows = [{"text": text} for text in TEXTS]
    if task.num_texts == 2:
        rows = [{"question": "red", "context": text} for text in TEXTS]
    key = task.prediction_key
    for row, line in zip(rows, kjbert.load(new).predict(rows), strict=True):
        row |= {"answers": [line[key]]} if key == "answer" else {key: line[key]}
    difference, changes = compared(tmp_path, new, old, rows)
    alone = kjbert.load(old).evaluate(rows)
    assert difference["metrics"].keys() == set(task.metric_names)
    for name, found in difference["metrics"].items():
        assert found["old"] == pytest.approx(alone[name], rel=1e-5)
    assert difference["winner"] == "new" and difference["worse"] == 0 < len(changes)


def test_a_tagger_that_lacks_a_type_misses_its_entities(tmp_path):
    def tagger(*tags):
        return TASKS["tagging"](("O", *tags), num_texts=1, truncation="windows")

    new = drawn(tmp_path / "new", tagger("B-X", "I-X", "B-Y", "I-Y"))
    old = drawn(tmp_path / "old", tagger("B-Y", "I-Y"))
    rows = [{"tokens": text.split(), "tags": ["B-X"] * len(text.split())} for text in TEXTS]
    difference, changes = compared(tmp_path, new, old, rows)
    assert difference["old"] == 0 and changes[0]["old_missed"].endswith("(X)")


def test_language_models_are_compared_only_on_the_same_tokens(tmp_path):
    task = TASKS["masked_lm"].of_data((), TOKENS, num_texts=1, truncation="windows")
    new, old = drawn(tmp_path / "new", task), drawn(tmp_path / "old", task, 1)
    difference, _ = compared(tmp_path, new, old, [{"text": text} for text in TEXTS])
    assert difference["old"] == pytest.approx(kjbert.load(old).evaluate(TEXTS)["perplexity"])
    other = kjbert.load(drawn(tmp_path / "other", task, 1, OTHER_VOCABULARY))
    with pytest.raises(InputError, match=r"^against: that model has another vocabulary"):
        kjbert.load(new).evaluate(TEXTS, against=other)


@pytest.mark.parametrize(
    ("old_task", "message"),
    [
        (Regression(), "--against: that model predicts a score"),
        (SingleLabel(("x", "y")), "--against: that model predicts one of 2 labels (x, y)"),
        (SingleLabel(("a", "b"), num_texts=2), "reads 2 text(s) in a row"),
        (SingleLabel(("a", "b"), trained=False), "old has no trained head"),
        (None, "old does not exist"),
    ],
)
def test_a_model_of_another_task_is_refused(old_task, message, tmp_path):
    new, old = drawn(tmp_path / "new", SingleLabel(("a", "b"), num_texts=1)), tmp_path / "old"
    if old_task:
        drawn(old, old_task)
    (tmp_path / "rows.csv").write_text("text,label\ngood film,a\nbad film,b\n")
    flags = f"--model={new}", f"--against={old}", f"--input={tmp_path}/rows.csv"
    assert message in run_here("evaluate", *flags, status=2).stderr


def accuracy_interval(was_right, is_right):
    def scores(part):
        return [{"accuracy": right[part].mean()} for right in (was_right, is_right)]

    return statistics.paired_differences(scores, is_right, ["accuracy"])["accuracy"]["interval"]


@pytest.mark.parametrize(
    ("rows", "better", "worse"), [(100, 0, 0), (100, 4, 0), (1000, 50, 20), (20_000, 900, 700)]
)
def test_the_paired_interval_is_bonett_and_prices(rows, better, worse):
    counts = [better, worse, rows // 2, rows // 2 - better - worse]
    was_right, is_right = np.repeat([[0, 1, 1, 0], [1, 0, 1, 0]], counts, axis=1)
    low, high = accuracy_interval(was_right, is_right)
    shift, changed = (better - worse) / (rows + 2), (better + worse + 2) / (rows + 2)
    radius = 1.96 * ((changed - shift**2) / (rows + 2)) ** 0.5
    assert (high + low) / 2 == pytest.approx((better - worse) / rows)
    assert (high - low) / 2 == pytest.approx(radius, rel=0.1)
