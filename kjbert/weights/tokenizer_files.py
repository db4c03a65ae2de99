"""Reads and writes the tokenizer files of a Hugging Face folder. A preset's read the same way."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from kjbert.data.tokenizer import overlap_of
from kjbert.errors import InputError
from kjbert.families import family_of
from kjbert.spec import TrainedModel, special_tokens
from kjbert.weights.textfiles import read_json, read_text, write_json
from kjbert.weights.tokenizer_rules import (
    Json,
    byte_pair_rules,
    completed,
    for_batches,
    for_plain_text,
    in_order,
    kind_of,
    sentencepiece_rules,
    wordpiece_rules,
)
from kjbert.weights.vocabulary import Tokens, read_tokens, write_tokens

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
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # of an added token


def read_tokenizer_files(
    folder: Path, config: Json | None = None
) -> tuple[Tokens | None, bool | None]:
    """The tokenizer in a folder, and whether it says that text is lower-cased.

    `config` stands in for tokenizer_config.json.
    """
    config_file = folder / "tokenizer_config.json"
    config, whole = config or _optional(config_file), _optional(folder / "tokenizer.json")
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
        normalizer = json.dumps(tokens.rules.get("normalizer"))
        return tokens, '"Lowercase"' in normalizer or '"lowercase": true' in normalizer
    lower_case = config.get("do_lower_case")
    if lower_case is None and isinstance(whole.get("normalizer"), dict):
        lower_case = whole["normalizer"].get("lowercase")
    unusual = {
        "strip_accents": config.get("strip_accents") not in (None, lower_case),
        "tokenize_chinese_chars": config.get("tokenize_chinese_chars") is False,
        "do_basic_tokenize": config.get("do_basic_tokenize") is False,
        "word_tokenizer_type": config.get("word_tokenizer_type") not in (None, "basic"),
    }
    for key in (key for key, differs in unusual.items() if differs):
        log.warning(
            "%s sets %s to %s. kjbert always tokenizes as Google's BERT does, so some text "
            "will get other tokens than in pre-training.",
            config_file,
            key,
            config[key],
        )
    return tokens, lower_case if isinstance(lower_case, bool) else None


def write_tokenizer_files(model: TrainedModel, folder: Path) -> None:
    vocabulary, arch = model.vocabulary, model.architecture
    if vocabulary is None:
        log.warning("No vocabulary was found, so the export has no tokenizer.")
        return
    length = min(model.task.max_seq_length, arch.max_position_embeddings)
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
    if vocabulary.rules or family_of(arch).keras_tokenizer != "WordPiece":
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
    overlap = overlap_of(length - 2) if model.task.window or arch.head == "tokens" else 0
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
        return read_tokens(listed)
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
        return Tokens(tokens, str(origin))
    return Tokens(tokens, str(origin), rules=for_plain_text(rules, tokens), sentencepiece=proto)


def _added_tokens(
    folder: Path, config: Json, whole: Json, tokens: tuple[str, ...]
) -> tuple[Json, ...]:
    """Those that the model's makers added, from wherever a version of transformers lists them.

    A special token is not looked for in a text, so only marks such as <mask> stay special.
    """
    special = [
        token["content"] if isinstance(token, dict) else token
        for file in (config, _optional(folder / "special_tokens_map.json"))
        for key in ("additional_special_tokens", "extra_special_tokens")
        if isinstance(file.get(key), list)
        for token in file[key]
    ]
    ids = {token: tokens.index(token) for token in special if token in tokens}
    ids |= _optional(folder / "added_tokens.json")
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


def _optional(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}
