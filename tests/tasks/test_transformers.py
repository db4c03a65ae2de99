"""The exports of the tasks that read tokens, their losses and SQuAD's scores, in transformers."""

import json
import subprocess

import numpy as np
import onnxruntime
import pytest

from kjbert import tasks
from kjbert.config.settings import ModelSettings
from kjbert.data.passages import encode_rows
from kjbert.data.tokenizer import Tokenizer
from kjbert.inference.predictor import Predictor
from kjbert.runtime.plan import CorePlan
from kjbert.spec import TrainedModel
from kjbert.studies.benchmark.environment import peers_python
from kjbert.tasks.answers import match
from kjbert.tasks.question_answering import Question, QuestionAnswering, wanted_ends
from kjbert.tasks.tagging import Sentence, Tagging
from kjbert.weights.export import write_format
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.source import open_source
from tests import conftest
from tests.families.toys import model_of, vocabulary_of

pytestmark = pytest.mark.peer

TEXT = "the film is good was red blue the bad film is green"
TAGS = ("O", "B-X", "I-X")
CASES = [
    (problem, family)
    for problem in ("tagging", "question_answering", "masked_lm")
    for family in ("bert", "distilbert", "roberta", "albert", "electra")
]
WORDS = ["a", "An", "the", "The,", "theatre", "cat", "cat's", "Cats", "-", "é", "1,0", "10", " "]
_RNG = np.random.default_rng(0)
PAIRS = [[" ".join(_RNG.choice(WORDS, _RNG.integers(5))) for _ in "ab"] for _ in range(2000)]

RUN = """
import json, numpy as np, torch, transformers
from transformers.data.metrics import squad_metrics

cases, pairs = json.loads(input())
for folder, (kind, given) in cases.items():
    model, loaded = getattr(transformers, f"AutoModel{kind}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not loaded["missing_keys"], loaded
    result = model.eval()(**{name: torch.tensor([value]) for name, value in given.items()})
    np.savez(f"{folder}.npz", **{name: value.detach() for name, value in result.items()})
    model.save_pretrained(folder)
scores = [(squad_metrics.compute_exact(*p), squad_metrics.compute_f1(*p)) for p in pairs]
np.save("squad.npy", scores)
"""


def case(problem, family):
    """A model, and one labelled example of one window."""
    vocabulary, texts, passage = vocabulary_of(family), (TEXT,), None
    if problem == "tagging":
        task, plain = Tagging(TAGS), Sentence.of_text(TEXT, "treebank")
        passage = Sentence(TEXT, plain.spans, TAGS * 4)
    elif problem == "question_answering":
        task, texts = QuestionAnswering(), ("is red", TEXT)
        passage = Question(*texts, answers=("red blue",), answer_start=TEXT.index("red"))
    else:
        task = tasks.TASKS[problem].of_data((), vocabulary.tokens)
    examples = encode_rows(task, Tokenizer(vocabulary, 128), [texts], [passage]).examples
    return model_of(family, task=task, head=task.head), examples


@pytest.fixture(scope="module")
def peer_folder(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("peer"), {}
    for problem, family in CASES:
        model, examples = case(problem, family)
        write_huggingface(model, root / f"{problem}-{family}")
        given = {"input_ids": examples.token_ids}
        given |= {"token_type_ids": examples.segment_ids} if family != "distilbert" else {}
        if problem == "question_answering":
            given["start_positions"], given["end_positions"] = wanted_ends(examples.targets).argmax(
                0
            )
        else:
            given["labels"] = np.where(examples.targets < 0, -100, examples.targets)
        given = {name: value.tolist() for name, value in given.items()}
        cases[f"{problem}-{family}"] = model.task.transformers_class, given
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(conftest._user_cache))
        command = [peers_python(None), "-I", "-c", RUN]
    subprocess.run(command, cwd=root, check=True, input=json.dumps([cases, PAIRS]), text=True)
    return root


@pytest.mark.parametrize(("problem", "family"), CASES)
def test_what_transformers_saves_again_has_its_loss(problem, family, peer_folder):
    (model, examples), name = case(problem, family), f"{problem}-{family}"
    source = open_source(ModelSettings(str(peer_folder / name)))
    again = TrainedModel(source.architecture, source.load(None, 0), model.task, source.vocabulary)
    outcomes = Predictor(again, CorePlan(1, 1, 1)).outcomes(examples)
    with np.load(peer_folder / f"{name}.npz") as theirs:
        loss = model.task.score(outcomes, examples.labels)["loss"]
        assert loss == pytest.approx(float(theirs["loss"]), abs=2e-5)


@pytest.mark.parametrize("problem", ["tagging", "question_answering"])
def test_onnx_gives_transformers_logits(problem, peer_folder, tmp_path):
    model, examples = case(problem, "bert")
    write_format("onnx", model, tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    given = {"input_ids": examples.token_ids, "token_type_ids": examples.segment_ids}
    given["attention_mask"] = np.ones(len(examples.token_ids))
    with np.load(peer_folder / f"{problem}-bert.npz") as theirs:
        for name in model.task.output_names:
            (own,) = session.run([name], {k: v[None].astype(np.int64) for k, v in given.items()})
            np.testing.assert_allclose(own, theirs[name], atol=2e-5)


def test_answers_score_as_in_squads_own_script(peer_folder):
    """transformers carries that of version 2. Version 1 differs only where both have no words."""
    expected = np.load(peer_folder / "squad.npy")
    assert 0.1 < expected[:, 0].mean() < 0.5 and len(np.unique(expected[:, 1])) > 5
    np.testing.assert_allclose([match(own, [true], True) for true, own in PAIRS], expected)
    first = np.array([match(own, [true], False) for true, own in PAIRS])
    has_words = np.array([not match(own, [], True)[0] for _, own in PAIRS])
    np.testing.assert_allclose(first, expected * np.c_[np.ones(len(PAIRS)), has_words])
    assert match("a cat sat", ["dog", "The cat", "cat sat down"], False) == (0, 0.8)
