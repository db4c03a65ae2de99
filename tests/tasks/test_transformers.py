"""The exports of the tasks that read tokens, and their losses, in transformers."""

import json
import subprocess

import numpy as np
import onnxruntime
import pytest

from kjbert import tasks
from kjbert.config.settings import ModelSettings
from kjbert.data.passages import encode_rows
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks.question_answering import Question, QuestionAnswering, answer_ends
from kjbert.tasks.tagged_text import Sentence
from kjbert.tasks.tagging import Tagging
from kjbert.weights.export import write_format
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.source import open_source
from tests.families.toys import RELATIVE, model_of, vocabulary_of
from tests.peers import transformers_python

pytestmark = pytest.mark.peer

TEXT = "the film is good was red blue the bad film is green"
TAGS = ("O", "B-X", "I-X")
CASES = [
    (problem, family)
    for problem in ("tagging", "question_answering", "masked_lm")
    for family in ("bert", "distilbert", "roberta", "albert", "electra", *RELATIVE)
]

RUN = """
import json, numpy as np, torch, transformers

for folder, (kind, given) in json.loads(input()).items():
    model, loaded = getattr(transformers, f"AutoModel{kind}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not loaded["missing_keys"], loaded
    result = model.eval()(**{name: torch.tensor([value]) for name, value in given.items()})
    np.savez(f"{folder}.npz", **{name: value.detach() for name, value in result.items()})
    model.save_pretrained(folder)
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
        given |= (
            {"token_type_ids": examples.segment_ids} if model.architecture.type_vocab_size else {}
        )
        if problem == "question_answering":
            given["start_positions"], given["end_positions"] = answer_ends(examples.targets).argmax(
                0
            )
        else:
            given["labels"] = np.where(examples.targets < 0, -100, examples.targets)
        given = {name: value.tolist() for name, value in given.items()}
        cases[f"{problem}-{family}"] = model.task.transformers_class, given
    command = [transformers_python(), "-I", "-c", RUN]
    subprocess.run(command, cwd=root, check=True, input=json.dumps(cases), text=True)
    return root


@pytest.mark.parametrize(("problem", "family"), CASES)
def test_what_transformers_saves_again_has_its_loss(problem, family, peer_folder):
    (model, examples), name = case(problem, family), f"{problem}-{family}"
    source = open_source(ModelSettings(str(peer_folder / name)))
    again = TrainedModel(source.architecture, source.load(None, 0), model.task, source.vocabulary)
    outcomes = Predictor(again, CorePlan(1, 1, 1)).outcomes(examples)
    with np.load(peer_folder / f"{name}.npz") as theirs:
        loss = model.task.score(outcomes, examples.labels)["loss"]
        # This one head has the exact GELU there, whatever `hidden_act` says.
        gap = 1e-4 if name == "masked_lm-electra" else 2e-5
        assert loss == pytest.approx(float(theirs["loss"]), abs=gap)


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
