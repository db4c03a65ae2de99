import csv
import gzip
import io
import json
import os
import random
import sys
import threading
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kjbert.data.tables import limits
from kjbert.data.tables.formats import text_stream
from kjbert.data.tables.formats.sources import open_table
from kjbert.data.tables.table import Hints
from kjbert.errors import InputError
from tests.data.jobs import RTE_HEADER, RTE_ROWS, assert_same, load, write_rte

HEADER = ["id", "text", "label"]
ROWS = [["1", "Très bon, n'est-ce pas", "pos"], ["2", "Größe falsch – 5 €", "neg"]]
CLEAN = 'id,text,label\n1,"Très bon, n\'est-ce pas",pos\n2,Größe falsch – 5 €,neg\n'
PIECES = [
    *("good", "Bad", "NA", "null", "007", "1.50", "é", "日本語", "Привет", "مرحبا", "😀", "\u2028"),
    *(" ", " ", " ", ",", ", ", ";", "\t", "|", '"', '""', "'", "\n", "\\", "#", "{", "["),
]


@pytest.fixture
def read(tmp_path):
    """The columns and rows of a file. A bad row is its line's number and its problem."""

    def read(data, name="data.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with open_table(str(tmp_path / name), Hints()) as table:
            rows = [(r.number, r.problem) if r.problem else list(r.cells) for r in table.rows]
        return [list(table.columns), *rows]

    return read


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records(rows)), file, row_group_size=7)
    return file.getvalue()


def random_table(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 9))) + rng.choice(["x", '"', "."])

    labels = rng.choice([("pos", "neg"), ("0", "1", "02"), ("a, b", "question", "NA")])
    rows = [[f"r{i}", text(), rng.choice(labels)] for i in range(rng.randint(1, 30))]
    order = rng.sample(range(3), 3)
    return [[row[i] for i in order] for row in [HEADER, *rows]]


def test_random_tables_survive_delimited_files(read, monkeypatch):
    monkeypatch.setattr(text_stream, "BLOCK", 256)  # so that blocks end at every kind of place
    for seed in range(400):
        rng = random.Random(seed)
        rows = random_table(rng)
        text = delimited(
            rows,
            delimiter=rng.choice(",;\t|"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(gzip.compress(data) if rng.random() < 0.3 else data) == rows, seed


def test_random_tables_survive_json(read, monkeypatch):
    monkeypatch.setattr(text_stream, "BLOCK", 256)
    for seed in range(100):
        rng = random.Random(seed)
        rows, escape = random_table(rng), rng.random() < 0.5
        for text in (
            "\n".join(json.dumps(record, ensure_ascii=escape) for record in records(rows)),
            "\n".join(json.dumps(record, indent=1) for record in records(rows)),
            json.dumps(records(rows), ensure_ascii=escape, indent=rng.choice([None, 0, 2])),
            json.dumps({k: dict(enumerate(v)) for k, *v in zip(*rows, strict=True)}),
            json.dumps({"data": records(rows)}, indent=rng.choice([None, 2])),
        ):
            assert read(text) == rows, seed


def test_random_tables_survive_parquet_and_workbooks(read):
    for seed in range(15):
        rows = random_table(random.Random(seed))
        assert read(parquet(rows)) == rows, seed
        assert read(workbook(rows)) == rows, seed


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        "\ufeff".encode("utf-16-be") + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",\n") + ",,,\n   \n",
        "Tickets of May,,\n\n" + CLEAN,
        "# Exported: today\n# Source: the shop, floor 2\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        f"```json\n{json.dumps(records([HEADER, *ROWS]), indent=1)}\n```",
        "// May\n" + json.dumps({"data": records([HEADER, *ROWS])}, indent=1),
        json.dumps(records([HEADER, *ROWS])).replace("}", ", }"),
        "\n".join(json.dumps(row)[:-1] + ",}" for row in records([HEADER, *ROWS])),
        "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
        'id , text , label \n1, "Très bon, n\'est-ce pas", pos\n2, Größe falsch – 5 €, neg',
        workbook([["Read me"]], [["Tickets"], [], HEADER, *([int(i), t, v] for i, t, v in ROWS)]),
    ],
    ids=range(16),
)
def test_files_as_people_save_them(read, data):
    assert read(data, "data.tsv") == [HEADER, *ROWS]


@pytest.mark.parametrize(
    "texts",
    [
        ['"lone at the start', "plain", 'lone at the end"'],
        ['"Hello," he said', '"whole"', '5" of rain', 'a " b'],
        ['"never closed', "plain"],
    ],
)
def test_quotes_in_a_tsv_never_join_rows(read, texts):
    rows = [["text", "label"], *([text, "x"] for text in texts)]
    assert read("\n".join("\t".join(row) for row in rows)) == rows


def test_a_glue_file_saved_again_with_every_cell_in_quotes(tmp_path):
    expected = load(task_name="rte", data_dir=write_rte(tmp_path))
    rows = [line.split("\t") for line in (RTE_HEADER, *RTE_ROWS)]
    text = delimited(rows, delimiter="\t", quoting=csv.QUOTE_ALL)
    (tmp_path / "train.tsv").write_bytes(f"{text}```\n".encode())
    assert_same(load(task_name="rte", data_dir=tmp_path).train, expected.train)


def test_an_open_quote_in_a_csv_spoils_only_its_own_row(read):
    _, (line, problem), *rest = read('text,label\n"open,x\nfine,y\n"a, b",z\n')
    assert (line, rest) == (2, [["fine", "y"], ["a, b", "z"]]) and "quote" in problem


def test_quotes_as_databases_and_people_write_them(read):
    rows = read('text,label\n"a \\"b\\", c",x\n"d, e" ,y\n"F" said g,z\n')
    assert [row[0] for row in rows[1:]] == ['a "b", c', "d, e", '"F" said g']
    assert read('"open\nplain\nshut"\n', "list.txt")[1:] == [['"open'], ["plain"], ['shut"']]


def test_short_rows_and_repeated_headers_are_bad(read):
    rows = read("text,label\na,x\nb\ntext,label\nc,y\n")
    assert [row[0] for row in rows[1:]] == ["a", 3, 4, "c"]


@pytest.mark.parametrize(
    "text",
    [
        "great film,pos\nbad,neg\nso so,pos\n",
        "great,1\nawful film,0\n",
        "review,it was good\nquestion,is it good\nreview,it was bad\n",
        "no label here,\nbad film,neg\ngood film,pos\n",
        "great\nan awful film\n",
    ],
)
def test_a_first_row_of_data_is_no_header(read, text):
    assert read(text)[1:] == [line.split(",") for line in text.splitlines()]


def test_json_values_stay_as_spelt(read):
    text = '{"text": "cut \\ud83d", "label": 1.10, "m": {"a": null}}\n{"TEXT": "b"}\n{"text": \n7'
    header, first, second, *bad = read(text)
    assert (header, first) == (["text", "label", "m.a"], ["cut \ufffd", "1.10", ""])
    assert (second, [line for line, _ in bad]) == (["b", None, None], [3, 4])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        ('[{"text": "a"},\n{"text": "b"}', "line 2: a comma or the closing"),
        ('[{"text": "a"},\n{"text" "b"}]', "line 2: this is not valid JSON"),
        ("[" * 100_000, "nested more than 64"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
        (parquet([HEADER, *ROWS])[:-20], "cannot be read as Parquet"),
        (workbook([HEADER])[:-200], "cannot be read as an xlsx"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "old Excel"),
        (b"\x80\x04\x95", "pickle"),
        (random.Random(0).randbytes(5000), "not a table"),
    ],
    ids=range(10),
)
def test_what_is_no_table_is_refused(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_limits(read, monkeypatch):
    assert read("text,label\n" + "a" * 500_000 + ",x\n")[1][1] == "x"
    assert "nested" in read('{"text": "a", "deep": ' + "[" * 70 + "]" * 70 + "}")[1][1]
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 100)
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "FREE_BYTES", 10_000)
    long = [["text", "label"], ["a" * 101, "x"]]
    for data in (delimited(long), json.dumps(records(long)), parquet(long), workbook(long)):
        assert "the limit" in read(data)[1][1]
    with pytest.raises(InputError, match="line 2: the row has more than 1,000"):
        read("text\n" + "a" * 2000)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/sharedStrings.xml", b" " * 10**6)
    for data in (gzip.compress(b"\n" * 10**6), archive.getvalue()):
        with pytest.raises(InputError, match="expands to more than"):
            read(data)


@pytest.mark.parametrize(
    "pack", [parquet, workbook, lambda r: gzip.compress(delimited(r).encode())]
)
def test_standard_input_may_be_a_pipe(monkeypatch, pack):
    ends = os.pipe()

    def feed():
        with open(ends[1], "wb") as pipe:
            pipe.write(pack([HEADER, *ROWS]))

    threading.Thread(target=feed).start()
    with open(ends[0]) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        with open_table("-", Hints()) as table:
            assert [list(row.cells) for row in table.rows] == ROWS
