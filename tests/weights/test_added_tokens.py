"""Tokens that a model's makers added to its vocabulary."""

import json
import subprocess

import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.model.spec import TrainedModel
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.peers import transformers_python
from tests.toys import toy_vocabulary
from tests.weights.reference import toy_model

TOKENS = toy_vocabulary().tokens
SIZE = len(TOKENS)
TEXT = "COVID-19 is [E1]bad [e1] [SEP]"
SPELT = "[CLS] covid-19 is [E1] bad [ e ##1 ] [ s ##e ##p ] [SEP]"
IDS = [(*TOKENS, "covid-19", "[E1]").index(token) for token in SPELT.split()]
ADDED = [
    {"id": SIZE, "content": "covid-19", "normalized": True, "special": False},
    {"id": SIZE + 1, "content": "[E1]", "normalized": False, "special": True},
]
# As the versions of transformers write them.
LAYOUTS = [
    {
        "added_tokens.json": {"covid-19": SIZE, "[E1]": SIZE + 1},
        "special_tokens_map.json": {"additional_special_tokens": ["[E1]"]},
    },
    {"tokenizer_config.json": {"added_tokens_decoder": {t["id"]: t for t in ADDED}}},
    {"tokenizer.json": {"added_tokens": ADDED}},
]


def write_model(folder, layout, rows=SIZE + 2):
    write_huggingface(toy_model(vocab_size=rows), folder)
    for name, content in layout.items():
        there = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(there | content))
    return folder


def own_ids(folder, text=TEXT):
    vocabulary = open_source(ModelSettings(str(folder))).vocabulary
    return Tokenizer(vocabulary, 64).encode([[text]]).examples.token_ids.tolist()


def write_again(folder, write, target):
    source = open_source(ModelSettings(str(folder)))
    write(
        TrainedModel(source.architecture, source.load(None, 0), source.task, source.vocabulary),
        target,
    )
    return target


@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_get_their_ids_in_the_model_and_its_exports(tmp_path, layout):
    folder = write_model(tmp_path / "given", layout)
    assert own_ids(folder) == IDS
    for write in (write_preset, write_huggingface):
        assert own_ids(write_again(folder, write, tmp_path / write.__name__)) == IDS


def test_those_without_embeddings_are_refused(tmp_path):
    with pytest.raises(InputError, match=f"has {SIZE + 2} tokens, but the model has embeddings"):
        own_ids(write_model(tmp_path, LAYOUTS[0], rows=SIZE))


PEER = """
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("given", split_special_tokens=False)
tokenizer.add_tokens(["covid-19"])
tokenizer.add_tokens(["[E1]"], special_tokens=True)
tokenizer.save_pretrained("given")
print([each(input())["input_ids"] for each in (tokenizer, AutoTokenizer.from_pretrained("export"))])
"""


@pytest.mark.peer
def test_their_ids_equal_transformers(tmp_path):
    write_again(write_model(tmp_path / "old", LAYOUTS[0]), write_huggingface, tmp_path / "export")
    given, text = write_model(tmp_path / "given", {}), TEXT.removesuffix("[SEP]")
    command = [transformers_python(), "-I", "-c", PEER]
    printed = subprocess.check_output(command, cwd=tmp_path, input=f"{text}\n{TEXT}", text=True)
    assert json.loads(printed) == [own_ids(given, text), IDS]
