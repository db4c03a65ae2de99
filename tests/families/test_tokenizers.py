"""Byte pairs and SentencePiece, through the tokenizers library."""

import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.tasks.special_tokens import special_tokens
from kjbert.weights.huggingface import write_huggingface
from kjbert.weights.source import open_source
from tests.families.toys import model_of, vocabulary_of


def spell(name, row, length=128, truncation="head"):
    vocabulary = vocabulary_of(name)
    examples = Tokenizer(vocabulary, length, truncation).encode([row]).examples
    tokens = [vocabulary.tokens[i].strip("▁Ġ") for i in examples.token_ids]
    return " ".join(tokens), examples.segment_ids.tolist()


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta"])
def test_a_pair_has_four_marks_however_it_is_cut(name):
    row = ["red green blue the was", "film"]
    assert spell(name, row) == ("<s> red green blue the was </s> </s> film </s>", [0] * 10)
    assert spell(name, [row[1], ""])[0] == "<s> film </s>"
    assert spell(name, row, 8)[0] == "<s> red green blue </s> </s> film </s>"
    assert spell(name, row, 8, "head_tail")[0] == "<s> red green was </s> </s> film </s>"
    windows = "<s> red green blue </s> </s> film </s> <s> the was </s> </s> film </s>"
    assert spell(name, row, 8, "windows")[0] == windows


def test_albert_has_segments_and_no_capitals():
    assert spell("albert", ["Blúe", "film"]) == ("[CLS] blue [SEP] film [SEP]", [0, 0, 0, 1, 1])


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta", "albert"])
def test_a_text_that_spells_a_mark_stays_text(name):
    marks = special_tokens(vocabulary_of(name).tokens)
    inner = spell(name, [f"{' '.join(marks.values())} a{''.join(marks.values())}\ud800"])[0]
    assert set(inner.split()[1:-1]) & set(marks.values()) <= {"<unk>"}


def test_offsets_and_the_unknown_share():
    tokenizer = Tokenizer(vocabulary_of("xlm-roberta"), 16)
    assert tokenizer.splitter.with_spans("blue  film")[1] == [(0, 4), (6, 10)]
    ids = tokenizer.encode([["blue中", "red film"]]).examples.token_ids
    assert tokenizer.unknown_share(ids) == 1 / 4


def test_what_is_for_wordpiece_and_damaged_files_are_refused(tmp_path):
    write_huggingface(model_of("xlm-roberta"), tmp_path)
    assert not open_source(ModelSettings(str(tmp_path), do_lower_case=False)).vocabulary.lower_case
    for flag, value in (("do_lower_case", True), ("vocab_file", "vocab.txt")):
        with pytest.raises(InputError, match=f"--{flag} is for WordPiece"):
            open_source(ModelSettings(str(tmp_path), **{flag: value}))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "spiece.model").write_text("a pointer of Git LFS")
    with pytest.raises(InputError, match="cannot be read"):
        open_source(ModelSettings(str(tmp_path)))
