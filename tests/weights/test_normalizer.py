"""A WordPiece model's own way to prepare text, from its files to those of every export."""

import json
import subprocess

import pytest
import tokenizers

from kjbert.config.settings import ModelSettings
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.model.spec import TrainedModel, Vocabulary
from kjbert.runtime.keras_import import import_keras_nlp
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.commands import train_here
from tests.peers import transformers_python
from tests.toys import toy_vocabulary
from tests.weights.reference import toy_model
from tests.weights.test_published import edit_json, publish

TOKENS = (*toy_vocabulary().tokens, "cafe", "café", "Cafe", "北", "京", "北京")
TEXT = "Café 北京"
LOWER_ONLY = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}
# Changes to tokenizer_config.json, changes to tokenizer.json, and the tokens of TEXT.
CASES = {
    "accents kept": ({"strip_accents": False}, {}, "café 北 京"),
    "cased": ({"strip_accents": True, "do_lower_case": False}, {}, "Cafe 北 京"),
    "Chinese words": ({"tokenize_chinese_chars": False}, {}, "cafe 北京"),
    "other steps": ({"tokenizer_class": "PreTrainedTokenizerFast"}, LOWER_ONLY, "café 北京"),
}


def write_model(folder, config, rules=()):
    model = toy_model(vocab_size=len(TOKENS))
    publish(TrainedModel(**vars(model) | {"vocabulary": Vocabulary(TOKENS, True)}), folder)
    edit_json(folder / "tokenizer_config.json", **config)
    edit_json(folder / "tokenizer.json", **dict(rules))
    return folder


def reopened(folder, **flags):
    source = open_source(ModelSettings(str(folder), **flags))
    return TrainedModel(source.architecture, source.load(None, 0), source.task, source.vocabulary)


def spelt(ids):
    return " ".join(TOKENS[i] for i in ids[1:-1])


def tokens_of(folder, **flags):
    tokenizer = Tokenizer(reopened(folder, **flags).vocabulary, 32)
    return spelt(tokenizer.encode([(TEXT,)]).examples.token_ids)


@pytest.mark.parametrize("case", CASES)
def test_the_normalizer_reaches_the_stored_model_and_the_exports(tmp_path, case):
    *changes, expected = CASES[case]
    assert tokens_of(write_model(tmp_path / "given", *changes)) == expected
    write_preset(reopened(tmp_path / "given"), tmp_path / "model")
    assert tokens_of(tmp_path / "model") == expected
    write_huggingface(reopened(tmp_path / "model"), tmp_path / "export")
    assert tokens_of(tmp_path / "export") == expected
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "export/tokenizer.json"))
    assert spelt(exported.encode(TEXT).ids) == expected


def test_a_job_trains_with_it_and_keras_nlp_reads_it(toy, tmp_path):
    given = write_model(
        tmp_path / "given", {"strip_accents": False, "tokenize_chinese_chars": False}
    )
    job = train_here(tmp_path / "job", *toy[1:], "--max_steps=1", f"--initial_checkpoint={given}")
    assert tokens_of(job) == "café 北京"
    stock = import_keras_nlp().models.BertTokenizer.from_preset(str(job / "model"))
    assert spelt([0, *stock(TEXT), 0]) == "café 北京"
    for file in ("kjbert.json", "assets/tokenizer/tokenizer.json"):  # as KerasNLP would save it
        (job / "model" / file).unlink()
    assert tokens_of(job / "model") == "café 北京"


@pytest.mark.parametrize("case", ["accents kept", "other steps"])
def test_a_job_of_the_first_release_goes_on_with_googles_rules(tmp_path, case):
    assert tokens_of(write_model(tmp_path, *CASES[case][:2]), legacy=True) == "cafe 北 京"


def test_a_word_splitter_that_kjbert_lacks_is_refused(tmp_path):
    write_model(tmp_path, {"word_tokenizer_type": "mecab"})
    with pytest.raises(InputError, match=r"mecab.*--vocab_file"):
        tokens_of(tmp_path)
    assert tokens_of(tmp_path, vocab_file=str(tmp_path / "vocab.txt")) == "cafe 北 京"


@pytest.mark.peer
def test_transformers_gives_the_same_tokens(tmp_path):
    folders = []
    for name, (*changes, _) in CASES.items():
        folders += [write_model(tmp_path / name, *changes), tmp_path / f"{name}, exported"]
        write_huggingface(reopened(folders[-2]), folders[-1])
    program = (
        "import json, sys, transformers as t; "
        "print(json.dumps([t.AutoTokenizer.from_pretrained(f)(sys.argv[1]).input_ids "
        "for f in sys.argv[2:]]))"
    )
    found = json.loads(
        subprocess.check_output([transformers_python(), "-c", program, TEXT, *folders])
    )
    assert list(map(spelt, found)) == [case[-1] for case in CASES.values() for _ in range(2)]
