"""A reader's files, windows and choice of an answer."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from kjbert.errors import InputError
from kjbert.tasks.question_answering import answer_ends, match
from kjbert.tasks.tokens import object_array
from tests.tasks.toys import jsonl, questions, read, saved, squad

ROWS, SHORT = questions(12, bare=True), ("--max_seq_length=16", "--doc_stride=4")


def with_answers(change):
    return [{**row, "answers": change(row["answers"])} for row in ROWS]


def by_key(answers, as_list=list):
    return {key: as_list([each[key] for each in answers]) for key in ("text", "answer_start")}


def csv(rows):
    return pd.DataFrame(rows).to_csv(index=False)


FILES = {
    "one_article.json": squad(ROWS, 1),
    "indented.json": json.dumps(json.loads(squad(ROWS)), indent=1),
    "objects.jsonl": jsonl(ROWS),
    "datasets.jsonl": jsonl(with_answers(by_key)),
    "datasets.parquet": None,
    "json.csv": csv(with_answers(json.dumps)),
    "python.csv": csv(with_answers(by_key)),
    "numpy.csv": csv(with_answers(lambda answers: by_key(answers, lambda x: np.array(x, object)))),
    "columns.csv": csv(
        {k: row[k] for k in ("id", "question", "context")}
        | {"answer": each["text"], "answer_start": each["answer_start"]}
        for row in ROWS
        for each in row["answers"] or [{"text": None, "answer_start": None}]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_examples(name, tmp_path):
    if FILES[name] is None:
        pd.DataFrame(with_answers(by_key)).to_parquet(tmp_path / name)
    else:
        saved(tmp_path / name, FILES[name])
    found, clean = read(tmp_path / name), read(saved(tmp_path / "clean.json", squad(ROWS)))
    assert found.task.version_2_with_negative
    assert [question.id for question in found.train.labels] == [row["id"] for row in ROWS]
    np.testing.assert_array_equal(found.train.token_ids, clean.train.token_ids)
    np.testing.assert_array_equal(found.train.targets, clean.train.targets)


def test_answers_without_offsets_are_quotations_or_classes(tmp_path):
    rows = [{"question": "is?", "context": f"no yes is {i} red", "answer": i} for i in range(9)]
    data = read(saved(tmp_path / "quoted.csv", csv(rows)))
    assert [question.answer_start for question in data.train.labels] == [10] * 9
    rows = [row | {"answer": ("no", "yes")[row["answer"] % 2]} for row in rows]
    classes = read(saved(tmp_path / "classes.csv", csv(rows)), "--text_columns=question,context")
    assert classes.task.labels == ("no", "yes")


def test_windows_point_at_the_answer_or_at_their_start(tmp_path):
    data = read(saved(tmp_path / "a.json", squad(ROWS)), *SHORT)
    windows, red, blue = data.training_examples, 9, 11
    assert len(windows) > 2 * len(ROWS)
    for part in map(slice, windows.offsets, windows.offsets[1:]):
        ids, ends = windows.token_ids[part].tolist(), answer_ends(windows.targets[part]).argmax(0)
        assert ends.tolist() == (
            [ids.index(red), ids.index(blue)] if {red, blue} <= {*ids} else [0, 0]
        )
        assert windows.segment_ids[part].tolist() == [0] * 5 + [1] * (len(ids) - 5)


@pytest.mark.parametrize("seed", range(5))
def test_the_answer_is_the_best_span_of_a_search_through_all(seed, tmp_path):
    flags = (*SHORT, "--max_answer_length=3", "--null_score_diff_threshold=-1")
    data, rng = read(saved(tmp_path / "a.json", squad(ROWS)), *flags), np.random.default_rng(seed)
    logits = object_array(rng.normal(size=(size, 2)) for size in data.train.lengths)
    lines = data.task.predictions(logits, data.train.labels)
    for question, own, line in zip(data.train.labels, logits, lines, strict=True):
        windows = [own[at : at + 16] for at in range(0, len(own), 16)]
        shown = [range(4 * n, 4 * n + len(window) - 6) for n, window in enumerate(windows)]
        spans = []
        for first in range(len(question.spans)):
            around = [min(first - r[0], r[-1] - first) + 0.01 * len(r) for r in shown]
            n = int(np.argmax(around))
            for last in set(range(first, first + 3)) & set(shown[n]):
                score = windows[n][5 + first - 4 * n, 0] + windows[n][5 + last - 4 * n, 1]
                spans.append((score, question.spans[first, 0], question.spans[last, 1]))
        score, *place = max(spans)
        gives_none = min(window[0].sum() for window in windows) - score > -1
        assert [line["start"], line["end"]] == ([0, 0] if gives_none else place)


GOOD = {"id": "q7", "question": "is?", "context": "the red film"}


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (
            {
                "context": "the red film" + " is" * 9,
                "answers": [{"text": "red", "answer_start": 18}],
            },
            [],
            "line 13: the question q7 'is?' has the answer 'red' at 18, where its context has "
            "' is'. Write 4",
        ),
        ({"answers": ["blue"]}, [], "q7 'is?' has the answer 'blue', which is not in its context"),
        ({"answers": [{"span": 1}]}, [], "q7 'is?' has answers that cannot be read"),
        ({"answers": []}, ["--noversion_2_with_negative"], "has questions without an answer"),
        ({"answers": []}, ["--class_weights=balanced"], "--class_weights has no effect"),
    ],
)
def test_bad_input_is_named(change, flags, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        read(saved(tmp_path / "a.jsonl", jsonl([*ROWS, GOOD | change])), *flags)


def test_a_question_of_squad_without_answers_is_no_unanswerable_one(tmp_path):
    text = squad(ROWS).replace(', "answers": []', "", 1)
    with pytest.raises(InputError, match=r"q0 .* lacks its answers"):
        read(saved(tmp_path / "a.json", text))


# Each with what SQuAD's own script leaves of it.
NORMAL = {"a": "", "An": "", "the": "", "The,": "", "-": "", " ": "", "theatre": "theatre"}
NORMAL |= {"cat": "cat", "cat's": "cats", "Cats": "cats", "É": "é", "1,0": "10", "10": "10"}


@pytest.mark.parametrize("version_2", [False, True])
def test_answers_score_by_squads_definition(version_2):
    rng = np.random.default_rng(0)
    for _ in range(2000):
        drawn = [rng.choice(list(NORMAL), rng.integers(5)) for _ in range(2)]
        own, true = ([NORMAL[word] for word in words if NORMAL[word]] for words in drawn)
        shared = sum(min(own.count(word), true.count(word)) for word in set(own))
        f1 = 2 / (len(own) / shared + len(true) / shared) if shared else version_2 and own == true
        scores = match(" ".join(drawn[0]), [" ".join(drawn[1])], version_2)
        assert scores == pytest.approx((float(own == true), float(f1)))
    assert match("a cat sat", ["dog", "The cat", "cat sat down"], version_2) == (0, 0.8)


def test_an_answer_without_an_offset_is_not_taken_from_inside_a_word(tmp_path):
    rows = [{"question": "who?", "context": "the redo was red", "answer": a} for a in ("red", "do")]
    data = read(saved(tmp_path / "a.jsonl", jsonl(rows)), "--problem_type=question_answering")
    assert [question.answer_start for question in data.train.labels] == [13, 6]
