"""Holds every task's metrics against scikit-learn and SciPy, with ties and empty classes."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from kjbert.tasks import TASKS, MultiLabel, Regression, SingleLabel, statistics
from kjbert.tasks.masked_lm import MaskedLm, Text
from kjbert.tasks.question_answering import Question, QuestionAnswering
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.tokens import object_array

ROWS = 60
SEARCH = ("embedding", "ranking")  # tests/search holds their metrics against pytrec_eval.


def tied_logits(rng, *shape):
    """Whole numbers, so that many are equal, and some lie exactly on a threshold."""
    return rng.integers(-2, 3, shape).astype(np.float64)


def check_per_class(task, outcomes, labels, true, predicted):
    classes = list(range(len(task.labels)))
    expected = metrics.precision_recall_fscore_support(
        true, predicted, labels=classes, zero_division=0
    )
    per_class = statistics.details(task, outcomes, labels)["per_class"]
    found = [list(row.values()) for row in per_class.values()]
    np.testing.assert_allclose(found, np.transpose(expected))


def single_label(rng, classes=5):
    task, logits = SingleLabel(tuple("abcde"[:classes])), tied_logits(rng, ROWS, classes)
    true = rng.integers(min(classes, 3), size=ROWS).astype(np.int32)
    # Of five classes, c is never predicted, d never occurs, and e does neither.
    logits[:, 2::2] = -5
    outcomes, predicted = task.outcomes(true, logits), logits.argmax(1)
    check_per_class(task, outcomes, true, true, predicted)
    name, average = ("f1", "binary") if classes == 2 else ("macro_f1", "macro")
    return task.score(outcomes, true), {
        "loss": metrics.log_loss(true, special.softmax(logits, 1), labels=range(classes)),
        "accuracy": metrics.accuracy_score(true, predicted),
        name: metrics.f1_score(true, predicted, average=average),
        "mcc": metrics.matthews_corrcoef(true, predicted),
    }


def binary(rng):
    return single_label(rng, 2)


def multi_label(rng):
    task, logits = MultiLabel(tuple("abcde")), tied_logits(rng, ROWS, 5)
    true = (rng.random((ROWS, 5)) < 0.4).astype(np.float32)
    logits[:, 2::2], true[:, 3:] = -5, 0  # The same classes are empty as above.
    outcomes, predicted = task.outcomes(true, logits), logits > 0
    check_per_class(task, outcomes, true, true, predicted)
    return task.score(outcomes, true), {
        "loss": metrics.log_loss(true.ravel(), special.expit(logits).ravel()),
        "micro_f1": metrics.f1_score(true, predicted, average="micro"),
        # kjbert leaves out a label that neither occurs nor is predicted.
        "macro_f1": metrics.f1_score(true, predicted, average="macro", zero_division=np.nan),
        "accuracy": metrics.accuracy_score(true, predicted),
    }


def regression(rng):
    task, predicted = Regression(), tied_logits(rng, ROWS)
    true = (predicted + tied_logits(rng, ROWS)).astype(np.float32)
    mse = metrics.mean_squared_error(true, predicted)
    return task.score(task.outcomes(true, predicted[:, None]), true), {
        "loss": mse,
        "mse": mse,
        "pearson": stats.pearsonr(true, predicted).statistic,
        "spearman": stats.spearmanr(true, predicted).statistic,
    }


def tagging(rng):
    """Each entity is one word, so the scores of entities are micro averages over the B tags."""
    task, logits = Tagging(("O", "B-X", "B-Y", "B-Z")), tied_logits(rng, ROWS, 4, 4)
    tags, words = rng.integers(3, size=(ROWS, 4)), Sentence.of_text(Words("abcd"), "treebank")
    rows = (tuple(task.labels[k] for k in row) for row in tags)
    labels = object_array(Sentence(words.text, words.spans, row) for row in rows)
    true, predicted = tags.ravel(), logits.argmax(-1).ravel()
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        true, predicted, labels=[1, 2, 3], average="micro"
    )
    probabilities = special.softmax(logits, -1).reshape(-1, 4)
    return task.score(task.outcomes(labels, object_array(logits)), labels), {
        "loss": metrics.log_loss(true, probabilities, labels=range(4)),
        "accuracy": metrics.accuracy_score(true, predicted),
        **{"f1": f1, "precision": precision, "recall": recall},
    }


def question_answering(rng):
    """The context's words all differ, so SQuAD's F1 is scikit-learn's F1 by sample."""
    task, words = QuestionAnswering(), "bcdefg"
    spans = 2 * np.arange(6)[:, None] + [0, 1]
    true, predicted = np.sort(rng.integers(6, size=(2, ROWS, 2)))
    logits, questions = np.zeros((ROWS, 7, 2)), []
    for row, (start, end) in enumerate(true):
        logits[row, predicted[row] + 1, [0, 1]] = 3
        targets = np.zeros(7, np.int8)
        np.add.at(targets, [0, start + 1, end + 1], [4, 1, 2])
        answer = " ".join(words[start : end + 1])
        questions.append(
            Question("q", " ".join(words), "", (answer,), 2 * start, spans, 1, 6, targets)
        )
    labels, binarize = object_array(questions), MultiLabelBinarizer(classes=range(6)).fit_transform
    masks = [binarize([range(a, b + 1) for a, b in ends]) for ends in (true, predicted)]
    probabilities = special.softmax(logits, 1).transpose(0, 2, 1).reshape(-1, 7)
    return task.score(task.outcomes(labels, object_array(logits)), labels), {
        "loss": metrics.log_loss(true.ravel() + 1, probabilities, labels=range(7)),
        "f1": metrics.f1_score(*masks, average="samples"),
        "exact_match": metrics.accuracy_score(*masks),
    }


def masked_lm(rng):
    """A tie with the best word counts as right here, so these logits have no ties."""
    task, logits = MaskedLm(pieces=8), rng.normal(size=(ROWS, 3, 8))
    true = rng.integers(6, size=(ROWS, 3))
    labels = object_array(map(Text, true))
    outputs = object_array(map(task.of_exported_logits, true, logits))
    probabilities = special.softmax(logits, -1).reshape(-1, 8)
    loss = metrics.log_loss(true.ravel(), probabilities, labels=range(8))
    return task.score(task.outcomes(labels, outputs), labels), {
        "loss": loss,
        "perplexity": np.exp(loss),
        "accuracy": metrics.accuracy_score(true.ravel(), logits.argmax(-1).ravel()),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("problem", ["binary", *(n for n in TASKS if n not in SEARCH)])
def test_metrics_match(problem, seed):
    scores, expected = globals()[problem](np.random.default_rng(seed))
    assert scores == pytest.approx({"examples": ROWS, **expected}, abs=1e-6)
