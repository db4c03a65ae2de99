"""Reads and writes the tokenizer files of a Hugging Face folder."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from kjbert.errors import InputError
from kjbert.families import Family, family_of
from kjbert.spec import TrainedModel, special_tokens
from kjbert.weights.textfiles import read_json, write_json
from kjbert.weights.tokenizer_rules import Json, completed, wordpiece_rules
from kjbert.weights.vocabulary import Tokens, read_tokens, write_tokens

log = logging.getLogger(__name__)

_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # of an added token


def read_tokenizer_files(folder: Path, family: Family) -> tuple[Tokens | None, bool | None]:
    """The tokens in a folder, and whether it says that text is lower-cased."""
    config_file, whole_file = folder / "tokenizer_config.json", folder / "tokenizer.json"
    config, whole = _optional(config_file), _optional(whole_file)
    lower_case = config.get("do_lower_case")
    tokens = read_tokens(folder / "vocab.txt") if (folder / "vocab.txt").is_file() else None
    if whole:
        tokens = tokens or _listed_tokens(whole, whole_file, family.tokenizer_kind)
        if lower_case is None and isinstance(whole.get("normalizer"), dict):
            lower_case = whole["normalizer"].get("lowercase")
    if tokens:
        tokens = replace(tokens, added=_added_tokens(folder, config, whole, tokens.tokens))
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
    vocabulary = model.vocabulary
    if vocabulary is None:
        log.warning("No vocabulary was found, so the export has no tokenizer.")
        return
    length = min(model.task.max_seq_length, model.architecture.max_position_embeddings)
    config = {
        "do_lower_case": vocabulary.lower_case,
        "model_max_length": length,
        "split_special_tokens": True,  # "[SEP]" in a text is text, as in training
    }
    if vocabulary.rules:
        rules, inputs = json.loads(vocabulary.rules), ["input_ids", "attention_mask"]
        # The class that takes the file as it is.
        named = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens(vocabulary.tokens)}
        named_inputs = {"model_input_names": [*inputs, "token_type_ids"]}
        write_json(folder / "tokenizer_config.json", named | config | named_inputs)
    else:
        rules = wordpiece_rules(vocabulary.tokens, vocabulary.lower_case)
        named = {"tokenizer_class": f"{family_of(model.architecture).class_prefix}Tokenizer"}
        write_json(folder / "tokenizer_config.json", named | config)
        write_tokens(vocabulary, folder / "vocab.txt")
    write_json(folder / "tokenizer.json", completed(rules, rules.get("added_tokens", ()), length))
    if model.task.truncation != "head":
        log.warning(
            "The model was trained with truncation=%s. The exported tokenizer keeps only the "
            "start of a text longer than %d tokens.",
            model.task.truncation,
            length,
        )


def _listed_tokens(whole: dict[str, Any], path: Path, kind: str) -> Tokens | None:
    model = whole.get("model")
    if not isinstance(model, dict) or model.get("type", kind) != kind:
        log.warning("%s is not a %s tokenizer, so kjbert cannot use it.", path, kind)
        return None
    ids = model.get("vocab")
    if not isinstance(ids, dict) or not all(type(i) is int and i >= 0 for i in ids.values()):
        raise InputError(f"{path} has no vocab of tokens and ids. Copy the model again.")
    by_id = {i: token for token, i in ids.items()}
    # A token that stood twice in vocab.txt leaves a gap.
    size = min(max(by_id, default=-1) + 1, 2 * len(by_id))
    return Tokens(tuple(by_id.get(i, f"[gap{i}]") for i in range(size)), str(path))


def _added_tokens(
    folder: Path, config: Json, whole: Json, tokens: tuple[str, ...]
) -> tuple[Json, ...]:
    """Those that the model's makers added, from wherever a version of transformers lists them.

    None is marked as special, since special tokens are not looked for in a text.
    """
    try:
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
            int(i): {"content": token, "normalized": token not in special}
            for token, i in ids.items()
        }
        found |= {int(token["id"]): token for token in whole.get("added_tokens") or ()}
        found |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
        marks = special_tokens(tokens).values()
        return tuple(
            {"id": i, "content": str(token["content"]), "special": False}
            | {option: bool(token.get(option)) for option in _MATCHING}
            for i, token in sorted(found.items())
            if token["content"] not in marks
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"The added tokens in {folder} are not as transformers writes them. "
            "Copy the model again."
        ) from None


def _optional(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}
