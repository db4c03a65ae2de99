"""Invented files of each kind that people's real files were misread or refused for."""

import json
import os
from pathlib import Path

import pytest

from kjbert.errors import InputError
from kjbert.inference.files.predict import PredictRequest, predict_file
from tests.data.tables.splits import as_settings, label_names, read_split, remedies
from tests.inference.test_predict_file import WordCounter

FOLDER = Path(__file__).parent / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())
UNREAD = {"rasa.yml": "YAML, which is not read", "split_text.txt,split_labels.txt": "paste"}
UNCLEAR = {"stance.tsv": "Stance", "sorted_600.csv": "is_complaint"}
GOOD = ("ran smoothly", "held up", "pleased", "delight", "sturdy", "its shine")
BAD = ("flimsy", "lost its paint", "rattling", "stopped", "fell apart", "letdown", "annoyed")


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case["file"], *case["flags"]]))
def test_each_case_gives_its_reading(case, monkeypatch):
    monkeypatch.chdir(FOLDER)
    file, flags, expected = case["file"], as_settings(case["flags"]), case["expected"]
    if file in UNREAD or file in UNCLEAR:
        with pytest.raises(InputError, match=UNREAD.get(file)) as stop:
            read_split(file)
        if file in UNREAD:
            return
        flags = {"label_column": UNCLEAR[file]}
        assert flags in remedies(stop.value)
    split, task = read_split(file, **flags)
    assert len(split.rows.texts) == len(split.rows.lines) == expected["rows"]
    if expected["labels"] is None:
        assert [finding.kind for finding in split.findings] == ["guessed_column"]
        return
    assert task.problem_type == expected["problem_type"]
    assert sorted(task.labels) == sorted(expected["labels"])
    assert task.num_texts == (2 if isinstance(expected["text_column"], list) else 1)
    for (text, *_), label in zip(split.rows.texts, label_names(split, task), strict=True):
        assert text.startswith("The ") and not text.endswith(("'", "good", "bad"))
        if task.labels == ("bad", "good"):
            assert not any(sign in text for sign in (BAD if label == "good" else GOOD))
        elif "noticed" in text and task.several_labels:
            held = [i for i, name in enumerate(("price", "delivery", "finish")) if name in text]
            assert label == list(map(str, held)) or all(name in text for name in label)
            assert len(label) == len(held)

    summary = predict_file(WordCounter(task), PredictRequest(file, os.devnull))
    rows = 12 if file == "splits_of_pairs.json" else expected["rows"]  # its other split
    assert (summary.scores["examples"], summary.bad_rows) == (rows, 0)
