"""Invented files of each kind of annotations that was misread or refused."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from kjbert.errors import InputError
from kjbert.tasks.entities import entities_of
from tests.data.annotations.reading import entities
from tests.data.tables.splits import as_settings, label_names, read_split, remedies

FOLDER = Path(__file__).parent / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())
STOPS = {
    "span_text_differs.jsonl": "line 5: .*'Wendel Ash'.*'letter'",
    "damaged_byte.conll": "line 170: some bytes are damaged",
    "label_id.csv": "--label_column=label_id",
}


def check(expected, split, task):
    """Compare a split with a case's expected reading."""
    assert task.problem_type == expected["problem_type"]
    assert len(split.labels) == expected.get("rows", 23)
    if "entities" in expected:
        counts = Counter(kind for sentence in split.labels for *_, kind in entities(sentence))
        assert counts == expected["entities"] and set(task.kinds) == set(counts)
    for i, (row, read) in enumerate(zip(expected.get("first_rows", ()), split.labels)):  # noqa: B905
        if "words" in row:
            assert (read.words, entities_of(read.tags)) == (row["words"], entities_of(row["tags"]))
        elif "entities" in row:
            assert read.text == row["text"]
            assert entities(read) == [tuple(entity.values()) for entity in row["entities"]]
        elif "question" in row:
            assert (read.text, read.answers[0], read.answer_start) == tuple(row.values())
        else:
            assert (*split.rows.texts[i], label_names(split, task)[i]) == tuple(row.values())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_each_case_gives_its_reading(case):
    path, flags = FOLDER / case["file"], as_settings(case["flags"])
    if case["file"] in STOPS:
        with pytest.raises(InputError, match=STOPS[case["file"]]) as stop:
            read_split(path)
        flags = {"skip_bad_rows": True} if "stop" in case["expected"] else remedies(stop.value)[0]
        flags = {"label_column": "label_id"} if "label_column" in flags else flags
    check(case["expected"], *read_split(path, **flags))
    # The same file is read alike as validation data, when the task is already known.
    check(case["expected"], *read_split(path, eval_dataset_path=os.fspath(path), **flags))


def test_without_a_flag_conllu_gives_parts_of_speech():
    assert "PROPN" in read_split(FOLDER / "name_in_misc.conllu")[1].labels


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("bmes.txt", "'禾' (PER); '北 风 镇' (LOC)"),
        ("crlf_offsets.jsonl", "a CRLF line end as one"),
        ("qa_other_names.csv", "'Who first kept the mill?': 'Tobren' at 63"),
        ("answer_start_near.json", "12 answers had to be moved"),
    ],
)
def test_the_log_shows_what_was_read(file, message, caplog):
    with caplog.at_level("INFO", "kjbert"):
        read_split(FOLDER / file)
    assert message in caplog.text
