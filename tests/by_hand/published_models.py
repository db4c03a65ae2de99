"""Holds published models against transformers: token ids, logits and gradients.

kjbert runs in float32, and transformers in float64: its own float32 gradient of ModernBERT is off
by 2e-4.

Usage: python -m tests.by_hand.published_models [MODEL ...]
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from kjbert.config.settings import ModelSettings
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.source import open_source
from tests.families.test_transformers import their_gradient
from tests.peers import transformers_python
from tests.steps import TASK, first_step

MODELS = (
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/nli-deberta-v3-xsmall",
    "answerdotai/ModernBERT-base",
)
LONG = " ".join(f"Train {n} leaves platform {n * n % 17} at noon." for n in range(32))
ROWS = [[LONG, "Nothing moves."], ["Café naïve 😀,  and   spaces"], ["It rains.", "It is wet."]]

# The published model with its own tokenizer and kjbert's head, one row at a time.
RUN = """
import json, sys, numpy as np, safetensors.torch, torch, transformers

name, export = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
kind = transformers.AutoModelForSequenceClassification
model = kind.from_pretrained(name, num_labels=3, dtype=torch.float64).eval()
stored = safetensors.torch.load_file(f"{export}/model.safetensors")
head = {key: value for key, value in stored.items() if key.startswith("classifier.")}
model.load_state_dict(head, strict=False)
rows, ids, logits = json.loads(input()), [], []
for label, row in enumerate(rows):
    inputs = tokenizer(*row, return_tensors="pt", return_token_type_ids=False)
    result = model(**inputs, labels=torch.tensor([label]))
    (result.loss / len(rows)).backward()
    ids += inputs["input_ids"][0].tolist()
    logits.append(result.logits.detach()[0])
gradient = {key: weight.grad.numpy() for key, weight in model.named_parameters()}
np.savez(f"{export}/theirs.npz", ids=ids, logits=np.stack(logits), **gradient)
"""


def check(name, folder):
    source = open_source(ModelSettings(name))
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
    arch = replace(source.architecture, **dict.fromkeys(rates, 0.0))
    task = source.task or TASK
    model = TrainedModel(arch, source.load(task, 0), task, source.vocabulary)
    write_huggingface(model, folder)
    command = [transformers_python(), "-I", "-c", RUN, name, str(folder)]
    subprocess.run(command, check=True, input=json.dumps(ROWS), text=True)

    examples = Tokenizer(model.vocabulary, 512).encode(ROWS).examples
    logits = Predictor(model, CorePlan(1, 1, 1)).logits(examples)
    labelled = replace(examples, labels=np.arange(3, dtype=np.int32))
    gradient = first_step(labelled, arch, devices=1, initial=model.weights)[2]
    with np.load(folder / "theirs.npz") as theirs:
        np.testing.assert_array_equal(examples.token_ids, theirs["ids"])
        expected, logits_error = (
            their_gradient(theirs, arch, gradient),
            abs(logits - theirs["logits"]).max(),
        )
    error = max(abs(gradient[key].reshape(a.shape) - a).max() for key, a in expected.items())
    largest = max(abs(a).max() for a in expected.values())
    print(f"{name}, at lengths {examples.lengths}: the logits differ by {logits_error:.1e},")
    print(f"and the gradient by {error:.1e}, where its largest entry is {largest:.1e}.")
    assert logits_error < 1e-4 and error < 1e-4


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            check(name, Path(folder))
