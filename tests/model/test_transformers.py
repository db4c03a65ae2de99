"""The whole model against transformers' own, which runs in the benchmark's environment."""

import subprocess

import numpy as np
import pytest

from kjbert.model.spec import TrainedModel
from kjbert.weights.huggingface import tensor_name, write_huggingface
from tests.peers import transformers_python
from tests.steps import STILL, TASK, assert_close, first_step, padded_inputs, random_examples
from tests.toys import toy_vocabulary

PEER = """
import numpy as np, torch
from transformers import BertForSequenceClassification

model = BertForSequenceClassification.from_pretrained("model").eval()
assert model.config.hidden_act == "gelu_new"
given = {name: torch.tensor(array).long() for name, array in np.load("inputs.npz").items()}
result = model(
    input_ids=given["token_ids"],
    token_type_ids=given["segment_ids"],
    attention_mask=given["padding_mask"],
    labels=given["labels"],
)
result.loss.backward()
gradient = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
np.savez("outputs.npz", logits=result.logits.detach(), loss=result.loss.detach(), **gradient)
"""


@pytest.mark.peer
def test_logits_and_gradients_equal_transformers(tmp_path):
    examples = random_examples(30)
    run, loss, gradient = first_step(examples, STILL)
    write_huggingface(TrainedModel(STILL, run.initial, TASK, toy_vocabulary()), tmp_path / "model")
    inputs = padded_inputs(examples, np.arange(30))
    np.savez(tmp_path / "inputs.npz", labels=examples.labels, **inputs)
    subprocess.run([transformers_python(), "-I", "-c", PEER], cwd=tmp_path, check=True)

    with np.load(tmp_path / "outputs.npz") as theirs:
        np.testing.assert_allclose(run.logits(run.initial), theirs["logits"], atol=2e-6)
        assert loss == pytest.approx(theirs["loss"], abs=2e-6)
        expected = {name: theirs[tensor_name(STILL, name)] for name in gradient}
    expected = {name: a.T if name.endswith("kernel") else a for name, a in expected.items()}
    assert_close(gradient, expected, atol=5e-7, rtol=1e-4)
