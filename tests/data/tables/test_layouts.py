"""The same rows in lines, folders, nested JSON and the exports of annotation tools."""

import json
from pathlib import Path

import pytest

from kjbert.bundling.inputs import InputPacker
from kjbert.config.settings import DataSettings
from kjbert.errors import InputError
from tests.data.jobs import load
from tests.data.tables.splits import label_names, pairs, predicted, read_split

BAD = ["It broke, sadly", "We sent it back", "Not what I hoped"]
GOOD = ["It works well", "We like it @ home", "My best buy so far"]
ROWS = [(text, "bad") for text in BAD] + [(text, "good") for text in GOOD]
TEXTS = BAD + GOOD
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def assert_read(path, **flags):
    assert pairs(path, **flags) == ROWS
    assert predicted(read_split(path, **flags)[1], path) == (TEXTS, 6)


@pytest.mark.parametrize(
    "form",
    [
        *("__label__{1} {0}", "{0} __label__{1}", "__label__{1} , {0}", "{1} {0}", "{0} {1}"),
        *("{0}@{1}", "{1}: {0}", "{1}:{0}", "{1} ::: {0}", "{0} => {1}", "{0} #{1}"),
    ],
)
def test_a_label_and_a_text_on_a_line(write, form):
    assert_read(write("\n".join(form.format(*row) for row in ROWS), "data.txt"))


def test_fasttext_with_several_labels(write):
    path = write("__label__a __label__b It is both\n__label__b It is one\n", "data.txt")
    assert pairs(path) == [("It is both", ["a", "b"]), ("It is one", ["b"])]


def test_a_plain_line_keeps_its_first_word(write):
    plain = write("good film\nbad film\n", "plain.txt")
    assert predicted(read_split(write(OBJECTS))[1], plain) == (["good film", "bad film"], 0)
    questions = write("What is it\nHow is it\n" * 5, "questions.txt")
    with pytest.raises(InputError, match=r"no column of labels.*put a tab"):
        read_split(questions)


@pytest.mark.parametrize(
    "value",
    [
        {"version": 1, "data": OBJECTS},
        {"data": OBJECTS, "count": 6, "about": {"by": "us"}},
        {"labels": [{"name": "bad"}, {"name": "good"}], "rows": OBJECTS},
        {"nlu": {"synonyms": [], "common_examples": OBJECTS}},
        {"columns": ["text", "label"], "index": [*range(6)], "data": ROWS},
        {f"r{i}": row for i, row in enumerate(OBJECTS)},
        {"bad": BAD, "good": GOOD},
        dict(ROWS),
        [{"name": "bad", "utterances": BAD}, {"name": "good", "utterances": GOOD}],
        [{"text": text, "label": {"name": label, "by": "us"}} for text, label in ROWS],
        [{"text": text, "labels": [{"id": 7, "name": label}]} for text, label in ROWS],
    ],
    ids=range(11),
)
def test_rows_and_labels_nested_in_json(write, value):
    assert_read(write(value, "a.json"))
    assert_read(write(json.dumps(value), "b.json"))


def test_the_words_of_one_example_are_not_spread_over_rows(write):
    path = write([{"text": text.split(), "label": label} for text, label in ROWS])
    with pytest.raises(InputError, match="'text' is a list"):
        read_split(path)


def test_each_flag_takes_its_own_split_of_a_file_or_folder(write, tmp_path):
    write(OBJECTS, "set/reviews_train.json")
    write(OBJECTS[:1], "set/reviews_dev.json")
    for path in (
        write({"train": OBJECTS, "dev": OBJECTS[:1]}, "a.json"),
        write({"test": ROWS[:2], "oos_train": ROWS, "val": ROWS[:1], "train": ROWS}, "b.json"),
        tmp_path / "set",
    ):
        data = load(train_dataset_path=path, eval_dataset_path=path)
        assert (len(data.train), data.rows["eval"].texts) == (6, [(BAD[0],)])


def test_marks_in_an_object(write):
    path = write(
        [{"text": t, "cats": {"bad": 1.0 * (v == "bad"), "good": v == "good"}} for t, v in ROWS]
    )
    assert pairs(path) == [(text, [label]) for text, label in ROWS]
    assert predicted(read_split(path)[1], path) == (TEXTS, 6)


def test_prodigys_choices_and_single_questions(write):
    def export(**fields):
        ignored = {"text": "Unsure", "_task_hash": 1, **fields, "answer": "ignore"}
        return lambda rows: write([*(ignored | row for row in rows), ignored])

    chosen = ({"text": text, "accept": [label], "answer": "accept"} for text, label in ROWS)
    path = export(accept=[], options=[{"id": "bad", "text": "It is bad"}])(chosen)
    assert pairs(path) == ROWS
    assert predicted(read_split(path)[1], path) == ([*TEXTS, "Unsure"], 6)
    asked = [(text, "accept" if label == "good" else "reject") for text, label in ROWS]
    assert pairs(export(label="GOOD")({"text": t, "answer": a} for t, a in asked)) == asked


def test_label_studio_counts_only_what_its_annotators_agree_on(write, caplog):
    def answer(label, **more):
        return {"result": [{"from_name": "view", "value": {"choices": [label]}}], **more}

    def task(text, *annotations):
        return {"data": {"body": text}, "annotations": annotations, "predictions": [answer("x")]}

    tasks = [task(t, answer("x", was_cancelled=True), answer(v), answer(v)) for t, v in ROWS]
    path = write([task("Not yet"), *tasks, task("Hard to say", answer("bad"), answer("good"))])
    assert pairs(path) == ROWS and "left out 2 rows" in caplog.text
    assert predicted(read_split(path)[1], path) == (["Not yet", *TEXTS, "Hard to say"], 6)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("nlu:\n- intent: greet\n", "data.txt", "YAML"),
        ("- text: good\n  label: x\n", "data.yaml", "YAML"),
        ("% by us\n@RELATION reviews\n", "data.txt", "ARFF"),
        (b"ARROW1\0\0", "data", "Arrow"),
        (b"SQLite format 3\0", "data", "SQLite"),
        ({"about": "us", "a": OBJECTS, "b": OBJECTS}, "data.json", "several lists of rows"),
    ],
)
def test_what_is_not_read_is_named(write, content, name, message):
    with pytest.raises(InputError, match=message):
        read_split(write(content, name))


def test_a_folder_for_each_class(write, tmp_path, caplog):
    for i, (text, label) in enumerate(ROWS):
        write(f"{text}\n", f"set/train/{label}/{i}.txt")
    for other in ("train/README", "train/unsup/1.txt", "train/bad/.DS_Store", "test/bad/1.txt"):
        write("Something else", f"set/{other}")
    assert_read(tmp_path / "set/train")
    assert "left out: 'README', 'unsup'" in caplog.text
    split, task = read_split(tmp_path / "set")
    assert split.rows.origin(3) == ("good/3.txt", str(tmp_path / "set/train/good/3.txt"), 1)
    assert predicted(task, tmp_path / "set/train/good") == (GOOD, 0)
    for pattern in ("set/train/*", "set/train/[bg]*/*.txt"):
        with pytest.raises(InputError, match="folder for each"):
            read_split(tmp_path / pattern)
    write(bytes(range(32)) * 9, "set/train/good/photo")
    with pytest.raises(InputError, match="good/photo, line 1: the file cannot be read as text"):
        read_split(tmp_path / "set")
    assert pairs(tmp_path / "set", skip_bad_rows=True) == ROWS


@pytest.mark.parametrize("name", ["{}.txt", "reviews.{}", "{}/all.txt", "train_{}.txt"])
def test_a_file_for_each_class(write, tmp_path, name):
    files = [
        write("\n\n".join(t), "set/" + name.format(v)) for v, t in (("bad", BAD), ("good", GOOD))
    ]
    assert_read(tmp_path / "set")
    assert pairs(",".join(files)) == ROWS
    assert read_split(tmp_path / "set")[0].rows.origin(4) == ("", files[1], 3)


def test_the_file_as_the_label_of_a_wider_table(write, tmp_path):
    for label, texts in (("bad", BAD), ("good", GOOD)):
        write(
            [{"text": text, "shop": "ab"[i % 2]} for i, text in enumerate(texts)], f"{label}.json"
        )
    assert_read(tmp_path, label_column="file_name")
    assert label_names(*read_split(tmp_path)) == list("abaaba")


def test_shards_are_no_classes(write, tmp_path):
    for name in ("part1.txt", "part2.txt"):
        write("\n".join(TEXTS), name)
    with pytest.raises(InputError, match="names of the files are no classes"):
        read_split(tmp_path)


def test_a_bundle_keeps_the_names_of_the_classes(write, tmp_path):
    for i, (text, label) in enumerate(ROWS):
        write(text, f"my set/très {label}/{i}.txt")
    inputs, given = InputPacker(tmp_path / "bundle"), str(tmp_path / "my set")
    inputs._add_files(DataSettings(train_dataset_path=given))
    place = Path(inputs.places["train_dataset_path", given].partition("/")[2])
    assert pairs(tmp_path / "bundle" / place) == [(t, f"très {label}") for t, label in ROWS]
