"""Reads and writes the tokenizer files of a Hugging Face folder. A preset's read the same way."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from kjbert.data.tokenizers.tokenizer import overlap_of
from kjbert.errors import InputError
from kjbert.model.families import family_of
from kjbert.model.spec import TrainedModel, special_tokens
from kjbert.weights.textfiles import read_json, read_optional_json, read_text, write_json
from kjbert.weights.tokenizers.rules import (
    Json,
    byte_pair_rules,
    completed,
    for_batches,
    for_plain_text,
    in_order,
    kind_of,
    lower_cases,
    sentencepiece_rules,
    with_case_folding,
    wordpiece_rules,
)
from kjbert.weights.tokenizers.vocabulary import Tokens, read_tokens, write_tokens

log = logging.getLogger(__name__)

# Hugging Face's names, and last a preset's.
_WORDPIECE = ("vocab.txt", "vocabulary.txt")
_BYTE_PAIRS = ("vocab.json", "vocabulary.json")  # with merges.txt
_SENTENCEPIECE = ("spiece.model", "sentencepiece.bpe.model", "vocabulary.spm")
VOCABULARY_FILES = ("tokenizer.json", *_WORDPIECE, *_BYTE_PAIRS, *_SENTENCEPIECE)  # one is enough
FURTHER_FILES = (
    "tokenizer_config.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
# From tokenizer_config.json's names to a BertNormalizer's.
_NORMALIZER_OPTIONS = {
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # of an added token


def read_tokenizer_files(
    folder: Path, config: Json | None = None
) -> tuple[Tokens | None, bool | None]:
    """The tokenizer in a folder, and whether it says that text is lower-cased.

    `config` stands in for tokenizer_config.json.
    """
    config_file = folder / "tokenizer_config.json"
    config, whole = (
        config or read_optional_json(config_file),
        read_optional_json(folder / "tokenizer.json"),
    )
    try:
        tokens = _tokens(folder, config, whole)
        if tokens:
            tokens = replace(tokens, added=_added_tokens(folder, config, whole, tokens.tokens))
    except (AttributeError, KeyError, TypeError, ValueError, DecodeError) as error:
        raise InputError(
            f"The tokenizer in {folder} cannot be read ({error!r}). Copy the model again, or load "
            "its tokenizer in transformers and call save_pretrained."
        ) from None
    if tokens and tokens.rules:
        return tokens, lower_cases(tokens.rules)
    lower_case = config.get("do_lower_case")
    if lower_case is None and isinstance(whole.get("normalizer"), dict):
        lower_case = whole["normalizer"].get("lowercase")
    if tokens and (splitter := config.get("word_tokenizer_type")) not in (None, "basic"):
        tokens = replace(tokens, unsupported=f"{config_file} splits words with {splitter}")
    return tokens, lower_case if isinstance(lower_case, bool) else None


def write_tokenizer_files(model: TrainedModel, folder: Path) -> None:
    vocabulary, arch = model.vocabulary, model.architecture
    if vocabulary is None:
        log.warning("No vocabulary was found, so the export has no tokenizer.")
        return
    length = model.task.max_seq_length
    config: Json = {
        "tokenizer_class": f"{family_of(arch).class_prefix}Tokenizer",
        "do_lower_case": vocabulary.lower_case,
        "model_max_length": length,
        "split_special_tokens": True,  # "[SEP]" in a text is text, as in training
    }
    if vocabulary.rules:
        rules = json.loads(vocabulary.rules)
    else:
        rules = wordpiece_rules(vocabulary.tokens, vocabulary.lower_case)
        write_tokens(vocabulary, folder / "vocab.txt")
    if (normalizer := rules.get("normalizer") or {}).get("type") == "BertNormalizer":
        config |= {key: normalizer.get(name) for key, name in _NORMALIZER_OPTIONS.items()}
    if vocabulary.rules or family_of(arch).tokenizer_kind != "WordPiece":
        # A family's own class would rebuild the tokenizer by its own rules.
        config |= {"tokenizer_class": "PreTrainedTokenizerFast"} | special_tokens(vocabulary.tokens)
        config["add_prefix_space"] = bool(
            (rules.get("pre_tokenizer") or {}).get("add_prefix_space")
        )
        segments = ["token_type_ids"] if arch.type_vocab_size else []
        config["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    if vocabulary.sentencepiece:
        (folder / _SENTENCEPIECE[0]).write_bytes(vocabulary.sentencepiece)
    write_json(folder / "tokenizer_config.json", config)
    # What a cut leaves over becomes further windows, in an encoding's `overflowing`.
    overlap = overlap_of(length - 2) if model.task.reads_in_windows else 0
    rules = completed(rules, rules.get("added_tokens", ()))
    write_json(folder / "tokenizer.json", rules | for_batches(vocabulary.tokens, length, overlap))
    if model.task.truncation == "head_tail":
        log.warning(
            "The model was trained with truncation=head_tail. The exported tokenizer keeps only "
            "the start of a text longer than %d tokens.",
            length,
        )


def _tokens(folder: Path, config: Json, whole: Json) -> Tokens | None:
    def find(names: tuple[str, ...]) -> Path | None:
        return next((folder / name for name in names if (folder / name).is_file()), None)

    listed, ids, pieces = map(find, (_WORDPIECE, _BYTE_PAIRS, _SENTENCEPIECE))
    proto, origin = pieces.read_bytes() if pieces else None, folder / "tokenizer.json"
    if listed and (not whole or kind_of(whole.get("model") or {}) == "WordPiece"):
        return replace(read_tokens(listed), own_rules=_own_wordpiece_rules(config, whole))
    if whole:
        rules = whole
    elif ids:
        lines = read_text(folder / "merges.txt").replace("\r\n", "\n").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        prefix_space = bool(config.get("add_prefix_space"))
        rules, origin = byte_pair_rules(read_json(ids), merges, prefix_space), ids
    elif pieces and proto:
        options = config.get("do_lower_case") is not False, bool(config.get("keep_accents"))
        rules, origin = sentencepiece_rules(proto, *options), pieces
    else:
        return None
    tokens = in_order(rules["model"]["vocab"])
    if kind_of(rules["model"]) == "WordPiece":
        return Tokens(tokens, str(origin), own_rules=_own_wordpiece_rules(config, whole))
    if proto and lower_cases(rules):
        proto = with_case_folding(proto)
    return Tokens(tokens, str(origin), rules=for_plain_text(rules, tokens), sentencepiece=proto)


def _own_wordpiece_rules(config: Json, whole: Json) -> Json:
    """Return the parts of a tokenizer.json that say how a WordPiece model prepares its text.

    As in transformers, the options in tokenizer_config.json beat those of a BertNormalizer.
    """
    own: Json = {part: whole[part] for part in ("normalizer", "pre_tokenizer") if part in whole}
    normalizer = own.get("normalizer", {"type": "BertNormalizer"})
    if normalizer and normalizer["type"] == "BertNormalizer":
        options = {name: config[key] for key, name in _NORMALIZER_OPTIONS.items() if key in config}
        own["normalizer"] = normalizer | options
    if (whole.get("model") or {}).get("continuing_subword_prefix", "##") != "##":
        own["model"] = whole["model"]
    return own


def _added_tokens(
    folder: Path, config: Json, whole: Json, tokens: tuple[str, ...]
) -> tuple[Json, ...]:
    """Those that the model's makers added, from wherever a version of transformers lists them.

    A special token is not looked for in a text, so only marks such as <mask> stay special.
    """
    special = [
        token["content"] if isinstance(token, dict) else token
        for file in (config, read_optional_json(folder / "special_tokens_map.json"))
        for key in ("additional_special_tokens", "extra_special_tokens")
        if isinstance(file.get(key), list)
        for token in file[key]
    ]
    ids = {token: tokens.index(token) for token in special if token in tokens}
    ids |= read_optional_json(folder / "added_tokens.json")
    found: dict[int, Json] = {
        int(i): {"content": token, "normalized": token not in special} for token, i in ids.items()
    }
    found |= {int(token["id"]): token for token in whole.get("added_tokens") or ()}
    found |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    own = special_tokens(tokens)
    marks = (special_tokens([token["content"] for token in found.values()]) | own).values()
    added = tuple(
        {"id": i, "content": str(token["content"]), "special": token["content"] in marks}
        | {option: bool(token.get(option)) for option in _MATCHING}
        for i, token in sorted(found.items())
        if token["content"] not in own.values()
    )
    return () if all(token["special"] for token in added) else added
