"""Other spellings of unclear columns, headers, and rows that only look bad."""

import pytest

from kjbert.errors import InputError
from tests.data.jobs import EVERYTHING, load
from tests.data.tables.splits import label_names, offered, pairs, predicted, read_split, remedies
from tests.data.tables.test_sources import workbook


def rows(header, row, size=12):
    return "\n".join([header, *map(row, range(size))]).lstrip("\n")


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (rows("topic,text,my view", lambda i: f"t{i % 3},a film,v{i % 2}"), ["topic", "my view"]),
        (rows("text,late,shop", lambda i: f"a film,{i // 550},s{i % 3}", 600), ["late", "shop"]),
        (rows("text,a,b", lambda i: f"a film,{i % 2},{i % 3 // 2}"), ["a,b", "a", "b"]),
        (rows("", lambda i: f"it is film {i},c{i % 2},d{i % 3}"), ["2", "3"]),
        (
            rows("text,a,quality,c", lambda i: f"a film,{i % 2},{i // 6},{i % 3 // 2}"),
            ["a,quality,c", "quality", "a", "c"],
        ),
        (
            rows("text,label_id,channel", lambda i: f"a film,{i % 2},s{i % 3}"),
            ["channel", "label_id"],
        ),
        (
            rows("text,dept_id,channel", lambda i: f"a film,{i % 2},s{i % 3}"),
            ["channel", "dept_id"],
        ),
        (rows("text,classId,stars", lambda i: f"a film,{i % 2},{i % 3}"), ["stars", "classId"]),
        (rows("text,category,shop", lambda i: f"a film,c{i % 2},s{i % 3}"), ["category", "shop"]),
        (
            rows("text,why,shop", lambda i: f"a film,it came too late {i % 2},s{i % 3}"),
            ["shop", "why"],
        ),
    ],
    ids=range(10),
)
def test_each_column_that_fits_the_labels_is_offered(write, text, columns):
    assert [task.label_column for _, _, task in offered(write(text))] == columns


@pytest.mark.parametrize(
    ("header", "row", "chosen"),
    [
        ("text,label,shop", "a film,c{0},s{1}", "label"),
        ("text,category,category_id", "a film,c{0},{0}", "category"),
        ("text,category,user_id", "a film,c{0},{1}", "category"),
        ("text,label_id", "a film,{0}", "label_id"),
    ],
)
def test_a_plain_label_column_needs_no_flag(write, header, row, chosen):
    path = write(rows(header, lambda i: row.format(i % 2, i % 3)))
    assert read_split(path)[1].label_column == chosen


@pytest.mark.parametrize(
    ("header", "row", "texts"),
    [
        ("text,query,label", "it is film {0},which film {0},{1}", ("query", "text")),
        ("query,body,label", "good films,it is film {0},{1}", ("query", "body")),
        (
            "content,question,label",
            "it is the film of {0},which film {0},{1}",
            ("question", "content"),
        ),
        ("query,text,label", "NO_QUERY,it is film {0},{1}", ("text",)),
        ("query,label", "which film {0},{1}", ("query",)),
    ],
)
def test_a_query_is_the_first_text_of_a_pair(write, header, row, texts):
    path = write(rows(header, lambda i: row.format(i, i % 2)))
    assert read_split(path)[1].text_columns == texts


def test_a_job_of_the_first_release_goes_on_with_its_own_columns(write):
    row = "which film,it is a film,{},{}".format
    path = write(rows("query,text,label_id,channel", lambda i: row(i % 2, "aAb"[i % 3])))
    task = read_split(path, legacy=True)[1]
    assert (task.text_columns, task.label_column) == (("text",), "channel")


def test_a_column_that_never_changes_is_no_rival(write):
    text = rows("text,late,shop", lambda i: f"a film,{i // 550},web", 600)
    assert label_names(*read_split(write(text))) == ["0"] * 550 + ["1"] * 50


@pytest.mark.parametrize(
    "text",
    [
        rows("text,a,b,c", lambda i: f"a film,{'x' * (i % 2)},{i % 3 > 0},{i // 6}"),
        rows("text,reply,label", lambda i: f"a film,we are sorry about it,{i % 2}"),
    ],
    ids=range(2),
)
def test_each_remedy_of_a_guess_settles_it(write, caplog, text):
    path = write(text)
    (finding,) = read_split(path)[0].findings
    assert finding.kind == "guessed_column" and finding.message in caplog.text
    assert len(found := remedies(finding.message)) > 1
    assert not any(read_split(path, **flags)[0].findings for flags in found)


def test_unclear_texts_are_offered_together_and_alone(write):
    path = write(rows("Frage,Antwort,label", lambda i: f"was ist {i},das ist {i},{i % 2}"))
    texts = [split.rows.texts[0] for _, split, _ in offered(path)]
    assert texts == [("was ist 0", "das ist 0"), ("was ist 0",), ("das ist 0",)]


def test_a_usual_name_beats_dates_and_people(write):
    row = "Ann Lee{0},March {0} 2020 at noon,it is a good film {0},c{1}".format
    path = write(rows("author,posted,review,label", lambda i: row(i + 1, i % 2)))
    split, task = read_split(path)
    assert task.text_columns == ("review",) and not split.findings


def test_three_text_columns_are_joined(write):
    path = write("a,b,c,label\nthe,good,film,x\nbad,,film,y\n")
    split, task = read_split(path, text_columns=("a", "b", "c"))
    assert (split.rows.texts, task.num_texts) == ([("the good film",), ("bad film",)], 1)
    assert predicted(task, path) == (["the good film", "bad film"], 2)


@pytest.mark.parametrize(
    ("header", "flags"),
    [("Review,1", {}), ("SMS,c1", {}), ("Nachricht,c1", {"text_columns": ("Nachricht",)})],
)
def test_a_header_may_hold_a_label_or_a_number(write, header, flags):
    prefix = header[-2].strip(",")
    path = write(rows(header, lambda i: f"it is a film,{prefix}{i % 2}"))
    assert {text for text, _ in pairs(path, **flags)} == {"it is a film"}


def test_a_first_row_that_may_be_such_a_header_is_reported(write, caplog):
    read_split(write(rows("Nachricht,c1", lambda i: f"it is film {i},c{i % 2}")))
    assert "line 1 is read as data" in caplog.text


@pytest.mark.parametrize(
    ("text", "last"),
    [
        (
            "label,text,,\nx,it is good,,\nx,it is red,,\ny,it is bad,and red,\n",
            "it is bad,and red",
        ),
        ("label,text\nx,it is good\ny,it is bad, and red, too\n", "it is bad, and red, too"),
        ("text,label\n'it is, or was',x\nfine,x\n'it\\'s, it''s, it's',y\n", "it's, it's, it's"),
        ("text,label\n'tis good,x\n'so' it is,y\n", "'so' it is"),
    ],
)
def test_a_separator_in_a_text(write, text, last):
    assert pairs(write(text))[-1] == (last, "y")


@pytest.mark.parametrize("text", ["text,category\n", "id,Anliegen,label\n", "text,label\n\n,\n"])
def test_a_header_without_rows(write, text):
    with pytest.raises(InputError, match="has a header but no rows"):
        read_split(write(text))


def test_no_row_need_be_held_out_to_predict_a_test_file(write):
    train, test = write("text,label\ngood,x\nbad,y\n"), write("text\nred\n", "test.csv")
    data = load(EVERYTHING, train_dataset_path=train, test_dataset_path=test, validation_fraction=0)
    assert (len(data.train), data.evals, len(data.test)) == (2, {}, 1)


def test_a_sheet_by_name_or_position(write, caplog):
    sheets = ([["text", "label"], [text, "x"], ["bad", "y"]] for text in ("first", "second"))
    book, plain = write(workbook(*sheets), "a.xlsx"), write("text,label\ngood,x\nbad,y\n")
    assert pairs(book)[0][0] == "first" and "set --sheet" in caplog.text
    for sheet in ("Sheet2", "sheet 2", "3"):  # after an empty one
        assert pairs(book, sheet=sheet, eval_dataset_path=plain)[0][0] == "second"
    task = read_split(plain, sheet="3", eval_dataset_path=book)[1]
    assert predicted(task, book, sheet="Sheet2") == (["second", "bad"], 2)
    with pytest.raises(InputError, match=r"no sheet '4'.*'Sheet1', 'Sheet2'"):
        read_split(book, sheet="4")
    with pytest.raises(InputError, match="--sheet has no effect"):
        read_split(plain, sheet="1", eval_dataset_path=plain)
    with pytest.raises(InputError, match="--sheet has no effect"):
        predicted(task, plain, sheet="1")
