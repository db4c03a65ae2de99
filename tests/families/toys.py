"""A tiny model of each family, with a tokenizer of the family's kind."""

import functools
import io
import json
import tempfile
from pathlib import Path

import sentencepiece
import tokenizers

from kjbert.model.families import FAMILIES
from kjbert.model.spec import TrainedModel
from kjbert.weights.tokenizers.files import read_tokenizer_files
from kjbert.weights.tokenizers.vocabulary import settle_vocabulary
from tests.commands import toy_rows
from tests.steps import TASK
from tests.toys import random_weights, toy_architecture, toy_vocabulary

OTHERS = [name for name in FAMILIES if name != "bert"]
IN_KERAS_NLP = [name for name in OTHERS if FAMILIES[name].keras_nlp]
RELATIVE = [name for name in OTHERS if FAMILIES[name].has_relative_positions]
# Small enough for short texts to pass the windows and to reach the shared buckets.
OPTIONS = {
    "deberta-v2": {"position_buckets": 8},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "local_rope_theta": 50.0},
}
_TEXTS = [*(text for text, _ in toy_rows(200)), "a b c d e f g <s> </s> <pad> 1 2 3 4"]


def write_tokenizer(name, folder):
    """Only the files of the tokenizer's first makers: no tokenizer.json."""
    kind = FAMILIES[name].tokenizer_kind
    if kind == "WordPiece":
        tokens = toy_vocabulary().tokens
        if name == "mpnet":
            tokens = ("<s>", "<pad>", "</s>", "<unk>", *tokens, "<mask>")
        (folder / "vocab.txt").write_text("\n".join(tokens))
    elif name == "modernbert":  # which has only a tokenizer.json, with added special tokens
        pairs = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc")
        pairs.train_from_iterator(_TEXTS, 300, show_progress=False)
        pairs.add_tokens(["   "])
        pairs.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"])
        marks = [(token, pairs.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
        templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"
        pairs.post_processor = tokenizers.processors.TemplateProcessing(*templates, marks)
        pairs.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    elif kind == "BPE":
        pairs, marks = tokenizers.ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>"]
        pairs.train_from_iterator(_TEXTS, 300, show_progress=False, special_tokens=marks)
        pairs.save_model(str(folder))
        ids = json.loads((folder / "vocab.json").read_bytes())
        (folder / "vocab.json").write_text(json.dumps(ids | {"<mask>": len(ids)}))
    else:
        marks = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
        marks["control_symbols"] = ["[CLS]", "[SEP]", "[MASK]"]
        if name == "deberta-v2":
            marks = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]"}
            marks |= {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_TEXTS),
            model_writer=(proto := io.BytesIO()),
            vocab_size=60,
            hard_vocab_limit=False,
            character_coverage=1.0,
            num_threads=1,
            minloglevel=2,
            **({} if name == "xlm-roberta" else marks),
        )
        file = {"albert": "spiece.model", "deberta-v2": "spm.model"}.get(
            name, "sentencepiece.bpe.model"
        )
        (folder / file).write_bytes(proto.getvalue())


@functools.cache
def vocabulary_of(name):
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(name, Path(folder))
        tokens, lower_case = read_tokenizer_files(Path(folder), FAMILIES[name])
    return settle_vocabulary(tokens, len(tokens.tokens), lower_case, None)


def model_of(name, tokenizer=None, task=TASK, **changes):
    """Without dropout."""
    vocabulary, family = vocabulary_of(tokenizer or name), FAMILIES[name]
    sizes = {
        "vocab_size": max(60, len(vocabulary.tokens)),
        "num_hidden_layers": 2,
        "type_vocab_size": 2 * family.has_segments,
        "embedding_size": 6 if family.may_project else None,
        "options": OPTIONS.get(name, {}).items(),
    }
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
    arch = toy_architecture(family=name, **sizes | dict.fromkeys(rates, 0.0) | changes)
    return TrainedModel(arch, random_weights(arch, task.num_outputs), task, vocabulary)
