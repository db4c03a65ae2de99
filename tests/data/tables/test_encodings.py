"""A damaged byte spoils one row in every reader, and a code page is never guessed."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kjbert.errors import InputError
from tests.data.jobs import load
from tests.data.tables.splits import pairs, read_split

ROWS = [(f"très bon film {i} à voir", ["pos", "nég"][i % 2]) for i in range(24)]
DAMAGED = 6  # the row


def as_lines(header, pattern):
    return header + "".join(pattern.format(*row) + "\n" for row in ROWS)


def as_json(value):
    return json.dumps(value, ensure_ascii=False, indent=1)


FILES = {
    "data.csv": as_lines("text,label\n", "{},{}"),
    "no_header.tsv": as_lines("", "{}\t{}"),
    "fasttext.txt": as_lines("", "__label__{1} {0}"),
    "data.jsonl": as_lines("", '{{"text": "{}", "label": "{}"}}'),
    "array.json": as_json([{"text": text, "label": label} for text, label in ROWS]),
    "by_text.json": as_json(dict(ROWS)),
}


def damaged(data):
    """Return the bytes with one replaced in the row `DAMAGED`, and the line of that byte."""
    at = data.index(f"film {DAMAGED} ".encode())
    return data[:at] + b"\xff" + data[at + 1 :], data.count(b"\n", 0, at) + 1


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_byte_stops_at_its_line_or_loses_its_row_alone(tmp_path, name):
    data, line = damaged(FILES[name].encode())
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=rf"line {line}\b.*--encoding"):
        read_split(path)
    assert pairs(path, skip_bad_rows=True) == ROWS[:DAMAGED] + ROWS[DAMAGED + 1 :]


def test_a_damaged_byte_in_a_glue_file(tmp_path):
    text = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text, _ in ROWS)
    (tmp_path / "dev.tsv").write_bytes(text.encode())
    (tmp_path / "train.tsv").write_bytes(damaged(text.encode())[0])
    with pytest.raises(InputError, match=rf"line {DAMAGED + 2}: .*--encoding"):
        load(task_name="sst2", data_dir=tmp_path)
    data = load(task_name="sst2", data_dir=tmp_path, skip_bad_rows=True)
    expected = data.evals["eval"].lengths.tolist()
    assert data.train.lengths.tolist() == expected[:DAMAGED] + expected[DAMAGED + 1 :]


def test_a_damaged_byte_in_a_folder_of_documents(tmp_path):
    for i, (text, label) in enumerate(ROWS):
        (tmp_path / label).mkdir(exist_ok=True)
        data = f"Title\n{text}".encode()
        (tmp_path / label / f"{i}.txt").write_bytes(damaged(data)[0] if i == DAMAGED else data)
    with pytest.raises(InputError, match=rf"/{DAMAGED}\.txt, line 2: .*--encoding"):
        read_split(tmp_path)
    expected = {(f"Title\n{text}", label) for text, label in ROWS[:DAMAGED] + ROWS[DAMAGED + 1 :]}
    assert set(pairs(tmp_path, skip_bad_rows=True)) == expected


@pytest.mark.parametrize("kind", [pa.string(), pa.binary()])
def test_a_damaged_byte_in_parquet(tmp_path, kind):
    texts, labels = zip(*ROWS, strict=True)
    columns = {"text": pa.array(texts).cast(kind), "label": labels, "image": [b"\xff"] * len(ROWS)}
    pq.write_table(pa.table(columns), file := io.BytesIO(), compression="none")
    (path := tmp_path / "data.parquet").write_bytes(damaged(file.getvalue())[0])
    with pytest.raises(InputError, match=f"row {DAMAGED + 1}: .* not UTF-8"):
        read_split(path)
    assert pairs(path, skip_bad_rows=True) == ROWS[:DAMAGED] + ROWS[DAMAGED + 1 :]


def test_a_damaged_header_is_never_skipped(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(FILES["data.csv"].encode().replace(b"x", b"\xff"))
    with pytest.raises(InputError, match=r"line 1: .*--encoding"):
        read_split(path, skip_bad_rows=True)


def test_half_a_character_in_utf16_spoils_one_row(tmp_path):
    text = FILES["data.csv"].replace(f"film {DAMAGED} ", "\ud83d")
    (path := tmp_path / "data.csv").write_bytes(text.encode("utf-16", "surrogatepass"))
    assert pairs(path, skip_bad_rows=True) == ROWS[:DAMAGED] + ROWS[DAMAGED + 1 :]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "It’s a naïve café"), ("cp1251", "хороший товар"), ("cp932", "とても良い商品")],
)
def test_a_code_page_stops_until_it_is_named(tmp_path, encoding, text):
    path = tmp_path / "data.csv"
    path.write_bytes(f"text,label\nplain,x\n{text},y\nplain too,y\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 3: .*--encoding"):
        read_split(path)
    assert pairs(path, encoding=encoding)[1] == (text, "y")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_rarer_forms_of_unicode_stop_until_they_are_named(tmp_path, encoding):
    (path := tmp_path / "data.csv").write_bytes(FILES["data.csv"].encode(encoding))
    with pytest.raises(InputError, match=r"line 1\b.*--encoding"):
        read_split(path, skip_bad_rows=True)
    assert pairs(path, encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("encoding", "message"), [("klingon", "unknown"), ("hex", "unknown"), ("utf-16", "is not in")]
)
def test_an_encoding_that_cannot_be_used(write, encoding, message):
    with pytest.raises(InputError, match=message):
        read_split(write("text,label\ngood,x\nbad,y\n"), encoding=encoding)
