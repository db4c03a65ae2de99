import codecs
import gzip

import pytest

from kjbert.data.glue.tasks import find_task
from kjbert.errors import InputError
from tests.data.jobs import (
    EVAL,
    EVERYTHING,
    PREDICT,
    RTE_HEADER,
    RTE_ROWS,
    TRAIN,
    assert_same,
    load,
    write_lines,
    write_rte,
)


@pytest.mark.parametrize(
    ("task", "label_column", "text_columns", "headline"),
    [
        ("CoLA", 1, [3], ("mcc",)),
        ("SST-2", 1, [0], ("accuracy",)),
        ("MRPC", 0, [3, 4], ("accuracy", "f1")),
        ("QQP", 5, [3, 4], ("accuracy", "f1")),
        ("STS-B", 9, [7, 8], ("pearson", "spearman")),
        ("MNLI", -1, [8, 9], ("accuracy",)),
        ("QNLI", 3, [1, 2], ("accuracy",)),
        ("RTE", 3, [1, 2], ("accuracy",)),
        ("WNLI", 3, [1, 2], ("accuracy",)),
    ],
)
def test_reads_the_real_files(task, label_column, text_columns, headline, shared_data, tmp_path):
    rows = {}
    for file in (shared_data / "glue" / task).glob("*.tsv"):
        lines = file.read_text("utf-8").rstrip("\n").split("\n")[:200]
        write_lines(tmp_path / task / file.name, lines)
        has_header = task != "CoLA" or file.stem == "test"
        rows[file.stem.removesuffix("_matched")] = [row.split("\t") for row in lines[has_header:]]
    data = load(EVERYTHING, task_name=task, data_dir=tmp_path)
    assert data.task.metrics == headline
    assert data.task.num_texts == len(text_columns)
    assert data.rows["eval"].texts == [tuple(row[i] for i in text_columns) for row in rows["dev"]]
    assert (len(data.test), data.test.labels) == (len(rows["test"]), None)
    assert list(data.evals) == (["eval", "eval_mismatched"] if task == "MNLI" else ["eval"])
    cells = [row[label_column] for row in rows["train"]]
    if task == "STS-B":
        assert data.train.labels.tolist() == pytest.approx([float(cell) for cell in cells])
    else:
        assert [data.task.labels[i] for i in data.train.labels] == cells


def test_task_names_and_folders(tmp_path):
    assert {find_task(name).name for name in ("sst2", "SST-2", "Sst_2", "glue/sst2")} == {"sst2"}
    assert find_task("MNLI").labels == ("contradiction", "entailment", "neutral")
    with pytest.raises(InputError, match="Did you mean mrpc"):
        find_task("mprc")
    write_rte(tmp_path / "RTE")
    above = load(task_name="rte", data_dir=tmp_path)
    assert_same(load(task_name="rte", data_dir=tmp_path / "RTE").train, above.train)
    with pytest.raises(InputError, match=r"neither train.tsv nor WNLI/train.tsv"):
        load(task_name="wnli", data_dir=tmp_path)
    with pytest.raises(InputError, match="is the folder of RTE"):
        load(task_name="qnli", data_dir=tmp_path / "RTE")


SAVED_AGAIN = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank rows": lambda text: text.replace("\n", "\n\t\t\t\n\n").encode(),
    "trailing tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "no header": lambda text: text.split("\n", 1)[1].encode(),
    "other header": lambda text: text.replace("sentence", "text").encode(),
    "title": lambda text: f"RTE, second export\n\n{text}".encode(),
    "label case": lambda text: text.replace("not_entailment", "Not entailment ").encode(),
    "reordered": lambda text: "\n".join(
        "\t".join(reversed(line.split("\t"))) for line in text.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_file_saved_again_reads_the_same(way, tmp_path):
    file = write_rte(tmp_path) / "train.tsv"
    expected = load(TRAIN, task_name="rte", data_dir=tmp_path).train
    assert expected.labels.tolist() == [0, 1, 1]
    file.write_bytes(SAVED_AGAIN[way](file.read_text("utf-8")))
    assert_same(load(TRAIN, task_name="rte", data_dir=tmp_path).train, expected)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("3\ta\tb\tmaybe", "the label 'maybe' is not one of RTE's"),
        ("3\ta\tb\t1", "the label '1'"),
        ("3\ta\tentailment", "expected 4 tab-separated cells and found 3"),
        ("3\ta\tb\tc\tentailment", "expected 4 tab-separated cells and found 5"),
    ],
)
def test_a_bad_row_is_named_or_counted(row, problem, tmp_path, caplog):
    write_lines(tmp_path / "train.tsv", [RTE_HEADER, RTE_ROWS[0], "", row, RTE_ROWS[1]])
    with pytest.raises(InputError, match=f"train.tsv, line 4: {problem}"):
        load(TRAIN, task_name="rte", data_dir=tmp_path)
    data = load(TRAIN, task_name="rte", data_dir=tmp_path, skip_bad_rows=True)
    assert data.train.labels.tolist() == [0, 1]
    assert "Skipped 1 bad rows" in caplog.text


def test_a_test_set_loses_no_row(tmp_path):
    write_lines(tmp_path / "test.tsv", ["index\tsentence1\tsentence2", "0\tonly one"])
    with pytest.raises(InputError, match=r"test\.tsv, line 2"):
        load(PREDICT, task_name="rte", data_dir=tmp_path, skip_bad_rows=True)


def test_scores(tmp_path):
    file = write_lines(tmp_path / "dev.tsv", ["sentence1\tsentence2\tscore", "a\tb\t2,5"])
    assert load(EVAL, task_name="stsb", data_dir=tmp_path).evals["eval"].labels.tolist() == [2.5]
    file.write_text(file.read_text().replace("2,5", "nan"))
    with pytest.raises(InputError, match="line 2: the score 'nan'"):
        load(EVAL, task_name="stsb", data_dir=tmp_path)


def test_empty_files_and_other_layouts_are_refused(tmp_path):
    write_lines(tmp_path / "train.tsv", [RTE_HEADER])
    with pytest.raises(InputError, match="has no examples"):
        load(TRAIN, task_name="rte", data_dir=tmp_path)
    write_lines(tmp_path / "train.tsv", [RTE_HEADER.replace("\t", ","), "0,a,b,entailment"])
    with pytest.raises(InputError, match="line 1: RTE needs the tab-separated columns"):
        load(TRAIN, task_name="rte", data_dir=tmp_path)


def test_xnli_is_the_chinese_rows(tmp_path):
    train = ["premise\thypo\tlabel", "a\tb\tcontradictory", "c\td\tneutral"]
    write_lines(tmp_path / "multinli" / "multinli.train.zh.tsv", train)
    dev = [
        "language\tgold_label\tw\tx\ty\tz\tsentence1\tsentence2",
        "de\tneutral\t\t\t\t\te\tf",
        "zh\tentailment\t\t\t\t\tg\th",
    ]
    write_lines(tmp_path / "xnli.dev.tsv", dev)
    data = load(task_name="XNLI", data_dir=tmp_path)
    assert data.train.labels.tolist() == [0, 2]
    assert (data.rows["eval"].texts, data.evals["eval"].labels.tolist()) == ([("g", "h")], [1])


def test_colas_first_line_is_a_row(tmp_path, caplog):
    file = write_lines(tmp_path / "dev.tsv", ["src\t1\t\tgood", "src\t0\t*\t"])
    expected = load(EVAL, task_name="cola", data_dir=tmp_path).evals["eval"]
    assert "1 of them have an empty text" in caplog.text
    test = load(PREDICT, task_name="cola", test_dataset_path=file).test
    assert test.token_ids.tolist() == expected.token_ids.tolist()
    file.write_text(file.read_text().replace("1", "n/a"))
    with pytest.raises(InputError, match="line 1: the label 'n/a'"):
        load(EVAL, task_name="cola", data_dir=tmp_path)
