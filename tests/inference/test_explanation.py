"""`predict --explain`."""

import json

import numpy as np
import pandas as pd
import pytest

import kjbert
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.inference.explanation import Explainer
from kjbert.tasks import TASKS, MultiLabel, Regression, SingleLabel
from tests.commands import run_here, write_toy_model
from tests.test_compare import drawn
from tests.toys import toy_vocabulary

VALUES = {"good": 1.0, "great": 3.0, "bad": -2.0}


def weights(task, row, answer, length=512, truncation="head"):
    """Explain a model whose last logit is the sum of the words' `VALUES`, and the others 0."""
    vocabulary = toy_vocabulary()
    by_token = np.array([VALUES.get(token, 0) for token in vocabulary.tokens])

    def logits(examples):
        sums = np.add.reduceat(by_token[examples.token_ids], examples.offsets[:-1])
        return np.pad(sums[:, None], ((0, 0), (task.num_outputs - 1, 0)))

    explainer = Explainer(task, Tokenizer(vocabulary, length, truncation), logits)
    found = explainer.explain(row, {task.prediction_key: answer})
    return [(item["word"], item["weight"]) for item in found]


def test_a_weight_is_the_words_share_of_the_log_odds_or_the_score():
    row, binary = ("Good film, good... great but bad",), SingleLabel(("no", "yes"))
    assert weights(binary, row, "yes") == [("great", 3), ("Good", 2)]
    assert weights(binary, row, "no") == [("bad", 2)]
    assert weights(MultiLabel(("a", "b")), row, ["b"]) == [("great", 3), ("Good", 2)]
    assert weights(Regression(), ("good bad", "good great"), 0) == [
        *(("great", 3), ("bad", -2), ("good", 1), ("good", 1))
    ]
    assert weights(binary, row, None) == weights(binary, (" ",), "yes") == []


def test_words_are_found_in_a_long_text_but_only_where_the_model_reads():
    words = [str(number) for number in range(100, 250)]  # three tokens each
    words[2:2], words[77:77], words[-2:-2] = ["good"], ["bad"], ["great"]
    row, task = (" ".join(words),), Regression()
    assert weights(task, row, 0) == [("great", 3), ("bad", -2), ("good", 1)]
    assert weights(task, row, 0, 64) == [("good", 1)]
    assert weights(task, row, 0, 64, "head_tail") == [("great", 3), ("good", 1)]
    # "great" is the first token that is cut, and would move into view if a word were removed.
    assert weights(task, ("the good film great",), 0, 5) == [("good", 1)]


def test_the_command_and_the_api_explain_the_real_model(tmp_path):
    folder, data = write_toy_model(tmp_path / "model"), tmp_path / "rows.csv"
    model, texts = kjbert.load(folder), ["the red film was great", "awful green film"]
    data.write_text("\n".join(["text", *texts]))
    flags = f"--model={folder}", f"--input={data}", "--explain"
    lines = list(map(json.loads, run_here("predict", *flags).stdout.splitlines()))
    assert lines == model.predict(texts, explain=True)
    for text, line in zip(texts, lines, strict=True):
        shorter = [text.replace(word, "") for word in text.split()]
        shares = model.predict_proba([text, *shorter])[:, model.labels.index(line["label"])]
        odds = np.log(shares / (1 - shares))
        falls = dict(zip(text.split(), odds[0] - odds[1:], strict=True))
        found = {item["word"]: item["weight"] for item in line["explanation"]}
        assert found == pytest.approx({w: f for w, f in falls.items() if f > 0}, rel=0.01)
    assert any(line["explanation"] for line in lines)
    run_here("predict", *flags, f"--output={tmp_path}/out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet").explanation) == [
        "; ".join(f"{item['word']} ({item['weight']:g})" for item in line["explanation"])
        for line in lines
    ]


def test_a_tagger_has_no_explanation(tmp_path):
    task = TASKS["tagging"](("O", "B-X", "I-X"), num_texts=1, truncation="windows")
    with pytest.raises(InputError, match="explain has no meaning"):
        kjbert.load(drawn(tmp_path / "model", task)).predict(["red"], explain=True)
