import random
import unicodedata

import numpy as np
import pytest

from kjbert.data.tokenizers import wordpiece
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from tests.toys import toy_vocabulary

CJK = "4E00-9FFF 3400-4DBF F900-FAFF 20000-2A6DF 2A700-2CEAF 2F800-2FA1F"
CJK_RANGES = [[int(end, 16) for end in span.split("-")] for span in CJK.split()]
# Spaces and controls of every kind, accents, sigmas, ligatures, Hangul, ideographs on both sides of
# the ranges, private-use and unassigned code points, a lone surrogate, and symbols.
ODD = (
    "\0\t\n\r\x0b\x0c\x1c\x1f\x7f\x85\xa0\xad\u200b\u200d\u2003\u2028\u2029\u3000\ufeff\ufffd"
    "éÉñ\u0301\u0308İıßẞµΣσςﬁǅ한글あ中\u9fff\ua000\uf900\U0002b820\U0002ceb0\U0002f800"
    "\ue000\U000f0000\u0378\uffff\ud800$^`#[]¿—…€≠\u037e\u1fef😀"
)


def words_by_the_rules(text, lower_case):
    cleaned = ""
    for char in text:
        category = unicodedata.category(char)
        if char in " \t\n\r" or category == "Zs":
            cleaned += " "
        elif any(low <= ord(char) <= high for low, high in CJK_RANGES):
            cleaned += f" {char} "
        elif ord(char) not in (0, 0xFFFD) and category not in ("Cc", "Cf"):
            cleaned += char
    spaced = ""
    for word in cleaned.split():
        if lower_case:
            word = unicodedata.normalize("NFD", word.lower())
            word = "".join(char for char in word if unicodedata.category(char) != "Mn")
        for char in word:
            is_symbol = 33 <= ord(char) <= 126 and not char.isalnum()
            spaced += f" {char} " if is_symbol or unicodedata.category(char)[0] == "P" else char
        spaced += " "
    return spaced.split()


def pieces_by_the_rules(word, known):
    pieces, rest = [], word
    while rest and len(word) <= 200:
        prefix = "##" if pieces else ""
        sizes = [size for size in range(1, len(rest) + 1) if prefix + rest[:size] in known]
        if not sizes:
            break
        pieces.append(prefix + rest[: sizes[-1]])
        rest = rest[sizes[-1] :]
    return ["[UNK]"] if rest else pieces


def row_by_the_rules(row, known, lower_case, length):
    a, b = (
        [
            p
            for word in words_by_the_rules(text, lower_case)
            for p in pieces_by_the_rules(word, known)
        ]
        for text in [*row, ""][:2]
    )
    if not b:
        return ["[CLS]", *a[: length - 2], "[SEP]"], []
    while len(a) + len(b) > length - 3:
        (a if len(a) > len(b) else b).pop()
    return ["[CLS]", *a, "[SEP]"], [*b, "[SEP]"]


def spell(row, length=128, truncation="head"):
    vocabulary = toy_vocabulary()
    examples = Tokenizer(vocabulary, length, truncation).encode([row]).examples
    return " ".join(vocabulary.tokens[i] for i in examples.token_ids)


@pytest.mark.parametrize("lower_case", [True, False])
@pytest.mark.parametrize("length", [12, 13, 128])
def test_follows_the_rules_on_random_unicode(lower_case, length, monkeypatch):
    monkeypatch.setattr(wordpiece, "_CACHED_WORDS", 50)
    rng = random.Random(length)
    wild = [chr(rng.randrange(0x110000 if i % 4 == 0 else 0x3100)) for i in range(300)]

    def text():
        pools = ["abAB  ", "abAB  ", ODD, wild]
        return "".join(rng.choice(rng.choice(pools)) for _ in range(rng.choice([0, 1, 9, 25, 60])))

    rows = [(text(), text())[: rng.randint(1, 2)] for _ in range(500)]
    seen = sorted(
        {c for r in rows for t in r for w in words_by_the_rules(t, lower_case) for c in w}
    )
    seen = [char for char in seen if rng.random() < 0.97] + ["ab", "aba", "bb"]
    tokens = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", *seen, *(f"##{piece}" for piece in seen))
    encoded = Tokenizer(Vocabulary(tokens, lower_case), length).encode(iter(rows))

    known, examples, cut = set(tokens), encoded.examples, 0
    assert len(examples) == len(rows)
    for row, start, end in zip(rows, examples.offsets, examples.offsets[1:], strict=False):
        first, second = row_by_the_rules(row, known, lower_case, length)
        assert [tokens[i] for i in examples.token_ids[start:end]] == first + second, row
        assert examples.segment_ids[start:end].tolist() == [0] * len(first) + [1] * len(second)
        cut += (first, second) != row_by_the_rules(row, known, lower_case, 10_000)
    assert encoded.truncated == cut


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (["a [SEP] b"], "[CLS] a [ s ##e ##p ] b [SEP]"),
        (["go\u200bod\x1cé"], "[CLS] good ##e [SEP]"),
        (["red\ue000 blue \u0378"], "[CLS] [UNK] blue [UNK] [SEP]"),
        (["red", " \u200b"], "[CLS] red [SEP]"),
        (["", "red"], "[CLS] [SEP] red [SEP]"),
        (["a" * 201], "[CLS] [UNK] [SEP]"),
    ],
)
def test_odd_cases(row, expected):
    assert spell(row) == expected


def test_a_word_of_200_characters_is_spelt():
    assert spell(["a" * 200], 256).count("a") == 200


def test_truncation():
    assert spell(["a b c d", "1 2 3 4"], 8) == "[CLS] a b c [SEP] 1 2 [SEP]"
    assert spell(["a b c d e f g"], 7, "head_tail") == "[CLS] a b c f g [SEP]"
    assert spell(["a b c d", "1 2 3 4"], 8, "head_tail") == "[CLS] a b d [SEP] 1 4 [SEP]"
    assert spell(["a", "1 2 3 4"], 5, "head_tail") == "[CLS] a [SEP] 1 [SEP]"


def test_types_and_no_rows():
    examples = Tokenizer(toy_vocabulary(), 8).encode([]).examples
    assert len(examples) == 0
    arrays = (examples.token_ids, examples.segment_ids, examples.offsets)
    assert [array.dtype for array in arrays] == [np.int32, np.int8, np.int64]


def test_refuses_what_it_cannot_encode():
    with pytest.raises(InputError, match=r"no \[SEP\]"):
        Tokenizer(Vocabulary(("[CLS]", "[UNK]"), True), 8)
    with pytest.raises(ValueError, match="one or two texts"):
        Tokenizer(toy_vocabulary(), 8).encode(["ab"])
