"""Other spellings of marks, of several labels in a cell, and of one label."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kjbert.errors import InputError
from kjbert.tasks import SingleLabel
from tests.data.jobs import EVERYTHING, load
from tests.data.tables.splits import label_names, offered, predicted, read_split
from tests.data.tables.test_sources import delimited

MARKS = [(1, 0, 0), (0, 1, 1), (0, 0, 0), (1, 0, 1)]
MARKED = [["0"], ["1", "2"], [], ["0", "2"]]
SETS = [["a"], ["b"], ["c"], ["a", "b"], ["a", "c"], ["a", "b", "c"]]


@pytest.fixture
def table(write):
    def table(labels, name="data.csv"):
        return write(delimited([("text", "label"), *(("a film", c) for c in labels)]), name)

    return table


@pytest.mark.parametrize(
    "form",
    [
        *("[{} {} {}]", "[{}. {}. {}.]", "({}, {}, {})", "{{{},{},{}}}", "['{}', '{}', '{}']"),
        *("array([{}, {}, {}], dtype=int8)", "tensor([{}., {}., {}.])", "{} {} {}", "{},{},{}"),
        *("[np.int64({}), np.int64({}), np.int64({})]", "{}.0; {}.0; {}.0", "{}|{}|{}"),
    ],
)
def test_marks_however_printed(table, form):
    path = table(form.format(*marks) for marks in MARKS)
    split, task = read_split(path)
    assert label_names(split, task) == MARKED
    assert predicted(task, path)[1] == 4


def test_marks_as_truth_values_and_as_digits(table, write):
    truths = [list(map(bool, marks)) for marks in MARKS]
    as_json = write([{"text": "a film", "labels": marks} for marks in truths], "a.json")
    for path in (table(map(str, truths)), as_json):
        assert label_names(*read_split(path)) == MARKED
    marks, classes = offered(table("{}{}{}".format(*marks) for marks in MARKS))
    assert label_names(*marks[1:]) == MARKED
    assert label_names(*classes[1:]) == ["100", "011", "000", "101"]


def test_one_mark_a_row_can_be_a_class(table):
    path = table(["[1, 0]", "[0, 1]", "[1, 0]"])
    assert label_names(*read_split(path, problem_type="single_label")) == ["0", "1", "0"]


def test_numbers_of_labels_are_no_marks(table):
    path = table(["[0, 1]", "[1]", "[0]", "[2, 1]"])
    split, task = read_split(path)
    assert label_names(split, task) == [["0", "1"], ["1"], ["0"], ["1", "2"]]
    data = load(train_dataset_path=path, eval_dataset_path=table(["[0, 1]"], "eval.csv"))
    assert data.evals["eval"].labels.tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("cell", ["[1, 0]", "[0, 2, 1]", "[0.2, 0.8, 0.0]"])
def test_a_spoilt_vector_is_a_bad_row(table, cell):
    with pytest.raises(InputError, match=r"line 6: .* have 3 marks"):
        read_split(table([*map(str, map(list, MARKS)), cell]))


@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in (";", ", ", "||", "#", " / ", "+", " ", "\n", "、")),
        lambda labels: str(tuple(labels)),
        lambda labels: f"[{', '.join(labels)}]",
        lambda labels: json.dumps({"choices": labels}) if labels[1:] else labels[0],
    ],
)
def test_several_labels_in_a_cell(table, spell):
    path = table(map(spell, SETS))
    split, task = read_split(path)
    assert label_names(split, task) == SETS
    assert predicted(task, path)[1] == 6


@pytest.mark.parametrize(
    ("cells", "several", "other"),
    [
        (["a", "b", "a/b"], ["a", "b"], "a/b"),
        (["1", "2", "1,2"], ["1", "2"], pytest.approx(1.2)),
        (["1,0", "0,1", "1,1"], ["0", "1"], pytest.approx(1.1)),
    ],
)
def test_a_cell_that_reads_two_ways_gets_the_flags_for_both(table, cells, several, other):
    assert [label_names(*found[1:])[-1] for found in offered(table(cells))] == [several, other]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["1", "2", "3", "4", "5", "1,5", "2,5", "3,5"], "regression"),
        (["1", "2", "3", "1,2", "2,2", "3,1"], "regression"),
        ([f"{very}{name}" for name in "abcde" for very in ("", "very ")], "single_label"),
        (["Sci/Tech", "World", "Toys & Games", "[spam]", "(none)", "C++"], "single_label"),
        (["1,0", "0,0"], "single_label"),
        (["[1.5]", "[2.5]"], "regression"),
        (["['a']", "['b']"], "single_label"),
        (["['a']", "[]"], "multi_label"),
    ],
)
def test_what_only_looks_like_several_labels(table, cells, problem):
    assert read_split(table(cells))[1].problem_type == problem


def test_lists_of_one_and_of_none_read_two_ways(table):
    several, one = offered(table(["['a']", "[]", r'["caf\u00e9"]']))
    assert label_names(*several[1:]) == [["a"], [], ["café"]]
    assert label_names(*one[1:]) == ["a", "café"]


def test_lists_of_lists_that_are_no_spans_are_no_labels(write):
    for label in ([["a", "b"]], "[['a', 'b']]"):
        with pytest.raises(InputError, match="lists of lists"):
            read_split(write([{"text": "Ann is here", "label": label}] * 2))


def test_a_value_is_one_class_however_it_is_spelt(table):
    floats, whole = table(["1.0", "0.0"], "floats.csv"), table(["0", "1"], "whole.csv")
    assert read_split(floats)[1].labels == ("0.0", "1.0")  # as stored jobs have them
    for train, validation, labels in ((floats, whole, [0, 1]), (whole, floats, [1, 0])):
        data = load(train_dataset_path=train, eval_dataset_path=validation)
        assert (data.task.labels, data.evals["eval"].labels.tolist()) == (("0", "1"), labels)
    assert label_names(*read_split(f"{floats},{whole}")) == ["1", "0", "0", "1"]
    assert predicted(read_split(table(["TRUE", "FALSE"]))[1], table(["true"], "b.csv"))[1] == 1


def test_hugging_faces_class_names_and_hidden_labels(tmp_path, caplog):
    def save(name, labels, feature):
        notes = json.dumps({"info": {"features": {"kind": feature}}})
        rows = pa.table({"text": ["a film"] * len(labels), "kind": labels})
        pq.write_table(rows.replace_schema_metadata({"huggingface": notes}), tmp_path / name)
        return str(tmp_path / name)

    classes = {"_type": "ClassLabel", "names": ["world", "sport"]}
    train, test = save("train", [1, 0, 1], classes), save("test", [-1, -1], classes)
    numbers = str(tmp_path / "numbers.csv")
    (tmp_path / "numbers.csv").write_text("text,kind\ngood,1\nbad,0\n")
    data = load(
        EVERYTHING, train_dataset_path=train, eval_dataset_path=numbers, test_dataset_path=test
    )
    assert (data.task.labels, data.train.labels.tolist()) == (("world", "sport"), [1, 0, 1])
    assert (data.evals["eval"].labels.tolist(), len(data.test)) == ([1, 0], 2)
    assert predicted(data.task, test) == (["a film"] * 2, 0) and "not scored" not in caplog.text
    assert predicted(SingleLabel(("0", "1"), label_column="kind"), train)[1] == 3
    with pytest.raises(InputError, match=r"No row of .* has a label.*--test_dataset_path"):
        load(train_dataset_path=train, eval_dataset_path=test)
    lists = save("lists", [[0, 1], [1, 0]], {"_type": "List", "feature": classes})
    assert label_names(*read_split(lists)) == [["world", "sport"]] * 2


def test_goemotions_needs_no_flag(shared_data):
    path = shared_data / "goemotions" / "dev.tsv"
    split, task = read_split(path)
    assert task.labels == tuple(map(str, range(28))) and not split.findings
    assert (len(split.labels), label_names(split, task)[1]) == (5426, ["4", "27"])
    assert split.rows.origin(1) == ("ee84bjg", str(path), 2)


def test_a_label_that_first_comes_late_in_a_json_object_is_read(write):
    cats = [{"a": 1, "b": i % 2} for i in range(600)] + [{"a": 0, "z": 1}]
    path = write("".join(json.dumps({"text": "a film", "cats": each}) + "\n" for each in cats))
    assert label_names(*read_split(path))[-2:] == [["a", "b"], ["z"]]


def test_labels_that_differ_only_by_case_stop_until_they_are_confirmed(write):
    ((_, _, task),) = offered(write("text,label\ngood,pos\nfine,Pos\nbad,neg\n"))
    assert task.labels == ("Pos", "neg", "pos")
