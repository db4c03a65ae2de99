"""What a tagger predicts: on invisible characters, in CSV, and by confidence."""

import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest

from kjbert.data.passages import encode_rows
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.inference.files.predict import PredictRequest, predict_file
from kjbert.inference.files.writers import OutputRow, Writer
from kjbert.inference.selection import Selection
from kjbert.tasks import statistics
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import object_array
from tests.toys import toy_vocabulary

TASK = Tagging(("O", "B-A", "I-A"))


@pytest.mark.parametrize("mark", "\u00ad\u200b\u200d\u200e\u202a\u2066\ufeff")
@pytest.mark.parametrize("as_words", [False, True])
def test_invisible_characters_change_no_input_and_are_no_entity(mark, as_words):
    clean, marked = "the film is red", f"{mark}the fi{mark}lm {mark} is red{mark}"
    texts = [(Words(text.split(" ")) if as_words else text,) for text in (clean, marked)]
    examples = encode_rows(TASK, Tokenizer(toy_vocabulary(), 32), texts).examples
    np.testing.assert_array_equal(*np.split(examples.token_ids, 2))
    every_word = object_array([np.eye(3)[[1] * 4]] * 2)
    entities = TASK.predictions(every_word, examples.labels)[1]["entities"]
    assert [marked[e["start"] : e["end"]].replace(mark, "") for e in entities] == clean.split()


def test_sentences_end_where_they_would_without_invisible_characters():
    sentence = Sentence.of_text("It is red.\u200e The film is.", "treebank")
    assert sentence.segment_starts(at_line_breaks=True) == [4]


def test_csv_has_a_row_for_each_entity():
    entity = {"label": "A", "start": 0, "end": 2, "text": "=1", "confidence": 0.5}
    rows = [
        OutputRow("a", ["x"], {"entities": [entity, entity | {"start": 1}]}),
        OutputRow("b", ["y"], {"entities": []}),
    ]
    text = b"".join(Writer("csv", Selection(TASK), True, ("text",)).pieces([rows])).decode()
    assert list(csv.reader(io.StringIO(text))) == [
        ["id", "label", "start", "end", "text", "confidence", "input_text"],
        ["a", "A", "0", "2", "'=1", "0.5", "x"],
        ["a", "A", "1", "2", "'=1", "0.5", "x"],
        ["b", "", "", "", "", "", "y"],
    ]


def test_entities_of_rows_without_ids_get_their_rows_numbers(tmp_path):
    (tmp_path / "in.csv").write_text("text\nred film\nis\n")

    def forward(examples):
        return object_array(np.eye(3)[[1] * len(row.spans)] for row in examples.labels)

    model = SimpleNamespace(task=TASK, tokenizer=Tokenizer(toy_vocabulary(), 32))
    model.outputs, model.output_name = forward, None
    predict_file(model, PredictRequest(str(tmp_path / "in.csv"), str(tmp_path / "out.csv")))
    rows = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert [(r["id"], r["text"]) for r in rows] == [("1", "red"), ("1", "film"), ("2", "is")]


def test_the_table_of_confidence_counts_the_entities_that_min_confidence_keeps():
    rng, spans = np.random.default_rng(0), np.arange(12).reshape(6, 2)
    true = rng.integers(3, size=(40, 6))
    labels = object_array(Sentence("w" * 12, spans, tuple(np.take(TASK.labels, k))) for k in true)
    logits = object_array(3 * np.eye(3)[k] + 2 * rng.normal(size=(6, 3)) for k in true)
    outcomes, predicted = TASK.outcomes(labels, logits), TASK.predictions(logits, labels)
    perfect = TASK.predictions(object_array(np.eye(3)[k] for k in true), labels)

    def kept(predictions, minimum):
        rows = (TASK.if_confident(row, minimum)["entities"] for row in predictions)
        return {(i, e["start"], e["end"]) for i, row in enumerate(rows) for e in row}

    table = statistics.coverage(TASK, outcomes, labels)
    assert len(table) == 7
    for row in table:
        entities = kept(predicted, row["confidence"])
        assert row["coverage"] == pytest.approx(len(entities) / len(kept(predicted, 0)))
        assert row["accuracy"] == pytest.approx(len(entities & kept(perfect, 0)) / len(entities))
    # The outcomes in an older checkpoint lack those counts, and still give their scores.
    assert TASK.score(outcomes[:, :-14], labels) == TASK.score(outcomes, labels)
    assert statistics.coverage(TASK, outcomes[:, :-14], labels) == []
