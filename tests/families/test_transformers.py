"""Each family against a tiny random model that transformers writes."""

import json
import subprocess

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.inference.predictor import Predictor
from kjbert.model.families import FAMILIES
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.huggingface import tensor_name, write_huggingface
from kjbert.weights.source import open_source
from tests.families.toys import OPTIONS, OTHERS, model_of, write_tokenizer
from tests.peers import transformers_python
from tests.steps import assert_close, first_step

pytestmark = pytest.mark.peer

TEXTS = ["I ❤️ it 😀", "Café naïve", "我爱北京", "  runs   of \t spaces\n", "", "the film is good"]
ROWS = [[text] for text in TEXTS] + [[text, "bad film"] for text in TEXTS]
ROWS.append(["film " * 100])  # past MPNet's last bucket

WRITE = """
import json, sys, torch, transformers

options = json.loads(input())
for name in sys.argv[1:]:
    torch.manual_seed(0)
    sizes = dict(vocab_size=320, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    sizes |= dict(intermediate_size=32, hidden_dim=32, num_labels=3, initializer_range=0.2)
    sizes |= dict(layer_norm_eps=1e-5) if "roberta" in name or name == "mpnet" else {}
    sizes |= dict(embedding_size=6) if name in ("albert", "electra") else {}
    if name == "deberta-v2":
        sizes |= dict(relative_attention=True, position_biased_input=False, share_att_key=True)
        sizes |= dict(norm_rel_ebd="layer_norm", pos_att_type="p2c|c2p", pooler_hidden_size=16)
    if name == "modernbert":
        sizes |= dict(num_hidden_layers=4, classifier_pooling="mean", pad_token_id=0)
    config = transformers.AutoConfig.for_model(name, **sizes, **options.get(name, {}))
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(name)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(name)
"""
RUN = """
import json, sys, numpy as np, torch, transformers

rows = json.loads(input())
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    has_segments = model.config.model_type not in ("distilbert", "mpnet", "modernbert")
    encoded = [tokenizer(*row, return_token_type_ids=has_segments) for row in rows]
    labels = torch.arange(len(rows)) % 3
    result = model(**tokenizer.pad(encoded, return_tensors="pt"), labels=labels)
    result.loss.backward()
    found = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    ids = sum((each["input_ids"] for each in encoded), [])
    np.savez(f"{folder}.npz", ids=ids, logits=result.logits.detach(), **found)
"""


@pytest.fixture(scope="module")
def peer_folder(tmp_path_factory):
    """For each family: its model, that model's export, and the export of a toy of kjbert's."""
    root = tmp_path_factory.mktemp("peer")
    python = transformers_python()
    for name in OTHERS:
        (root / name).mkdir()
        write_tokenizer(name, root / name)
    subprocess.run(
        [python, "-I", "-c", WRITE, *OTHERS],
        cwd=root,
        check=True,
        input=json.dumps(OPTIONS),
        text=True,
    )
    for name in OTHERS:
        write_huggingface(opened(root / name), root / f"{name}-export")
        write_huggingface(model_of(name), root / f"{name}-toy")
    command = [python, "-I", "-c", RUN, *(folder.name for folder in root.iterdir())]
    subprocess.run(command, cwd=root, check=True, input=json.dumps(ROWS), text=True)
    return root


def opened(folder):
    source = open_source(ModelSettings(str(folder)))
    return TrainedModel(source.architecture, source.load(None, 0), source.task, source.vocabulary)


def their_gradient(tensors, arch, names):
    """transformers' gradient, under kjbert's names."""
    gradient, keys = {}, {name: tensor_name(arch, name) for name in names}
    for name, key in keys.items():
        parts = [other for other in names if keys[other] == key]
        part = np.split(tensors[key], len(parts))[parts.index(name)]
        gradient[name] = part.T if name.endswith("kernel") else part
    if first := FAMILIES[arch.family].first_position:
        gradient["embeddings/position"] = gradient["embeddings/position"][first:]
    return gradient


@pytest.mark.parametrize("name", OTHERS)
def test_ids_logits_and_gradients_equal_transformers(name, peer_folder):
    model = opened(peer_folder / name)
    examples = Tokenizer(model.vocabulary, 128).encode(ROWS).examples
    logits = Predictor(model, CorePlan(1, 1, 1)).logits(examples)
    # ELECTRA's config has the erf form of GELU, and its backbone and the export the tanh form.
    for suffix, most in (("", 1e-3 if name == "electra" else 1e-5), ("-export", 1e-5)):
        with np.load(peer_folder / f"{name}{suffix}.npz") as theirs:
            np.testing.assert_array_equal(examples.token_ids, theirs["ids"])
            np.testing.assert_allclose(logits, theirs["logits"], atol=most, rtol=0)

    labels = np.arange(len(ROWS), dtype=np.int32) % 3
    labelled = Examples(examples.token_ids, examples.segment_ids, examples.offsets, labels)
    gradient = first_step(labelled, model_of(name).architecture)[2]
    with np.load(peer_folder / f"{name}-toy.npz") as theirs:
        expected = their_gradient(theirs, model.architecture, gradient)
    assert_close(gradient, expected, atol=2e-6, rtol=1e-4)
