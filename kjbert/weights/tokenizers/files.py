"""Reads and writes the tokenizer files of a Hugging Face folder and of a KerasNLP preset."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from kjbert.data.tokenizers.tokenizer import overlap_of
from kjbert.errors import InputError
from kjbert.model.families import Family, family_of
from kjbert.model.spec import TrainedModel, Vocabulary
from kjbert.tasks.special_tokens import special_tokens
from kjbert.weights.textfiles import read_json, read_optional_json, read_text, write_json
from kjbert.weights.tokenizers import tokenizer_json
from kjbert.weights.tokenizers.tokenizer_json import Json, model_type, wordpiece_rules
from kjbert.weights.tokenizers.vocabulary import StoredTokenizer, read_tokens, write_tokens

log = logging.getLogger(__name__)

# Each has Hugging Face's names for the file, and last a preset's.
_WORDPIECE = ("vocab.txt", "vocabulary.txt")
_BYTE_PAIRS = ("vocab.json", "vocabulary.json")  # with merges.txt
_SENTENCEPIECE = ("spiece.model", "sentencepiece.bpe.model", "spm.model", "vocabulary.spm")
VOCABULARY_FILES = ("tokenizer.json", *_WORDPIECE, *_BYTE_PAIRS, *_SENTENCEPIECE)  # one is enough
_TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json")
FURTHER_FILES = ("tokenizer_config.json", "merges.txt", *_TOKEN_LISTS)
# From tokenizer_config.json's names to a BertNormalizer's.
_NORMALIZER_OPTIONS = {
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # the options of an added token


def read_tokenizer_files(
    folder: Path, family: Family, config: Json | None = None
) -> tuple[StoredTokenizer | None, bool | None]:
    """Return the tokenizer in a folder, if any, and whether its files say that it lower-cases.

    `config` stands in for tokenizer_config.json.
    """
    config_file = folder / "tokenizer_config.json"
    config = config or read_optional_json(config_file)
    config = {
        **family.tokenizer_defaults,
        **{k: v for k, v in config.items() if v is not None or k in _NORMALIZER_OPTIONS},
    }
    rules = read_optional_json(folder / "tokenizer.json")
    try:
        if stored := _read_tokenizer(folder, config, rules):
            stored = _with_added(stored, _added_tokens(folder, config, rules, stored.tokens))
    except (AttributeError, KeyError, TypeError, ValueError, DecodeError) as error:
        raise InputError(
            f"The tokenizer in {folder} cannot be read ({error!r}). Copy the model again, or load "
            "its tokenizer in transformers and call save_pretrained."
        ) from None
    if stored and stored.rules:
        return stored, tokenizer_json.lower_cases(stored.rules)
    lower_case = config.get("do_lower_case")
    if lower_case is None and isinstance(rules.get("normalizer"), dict):
        lower_case = rules["normalizer"].get("lowercase")
    if stored and (splitter := config.get("word_tokenizer_type")) not in (None, "basic"):
        stored = replace(stored, unsupported=f"{config_file} splits words with {splitter}")
    return stored, lower_case if isinstance(lower_case, bool) else None


def write_tokenizer_files(model: TrainedModel, folder: Path) -> None:
    """Write the tokenizer for transformers and the tokenizers library into `folder`."""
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
        pre_tokenizer = rules.get("pre_tokenizer") or {}
        config["add_prefix_space"] = bool(pre_tokenizer.get("add_prefix_space"))
        segments = ["token_type_ids"] if arch.type_vocab_size else []
        config["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    if vocabulary.sentencepiece:
        (folder / _SENTENCEPIECE[0]).write_bytes(vocabulary.sentencepiece)
    write_json(folder / "tokenizer_config.json", config)
    # What truncation leaves over becomes further windows, in an encoding's `overflowing`.
    overlap = overlap_of(length - 2) if model.task.reads_in_windows else 0
    rules = tokenizer_json.completed(rules, rules.get("added_tokens", ()))
    rules |= tokenizer_json.for_batches(vocabulary.tokens, length, overlap)
    write_json(folder / "tokenizer.json", rules)
    if model.task.truncation == "head_tail":
        log.warning(
            "The model was trained with truncation=head_tail. The exported tokenizer keeps only "
            "the start of a text longer than %d tokens.",
            length,
        )


def write_assets(vocabulary: Vocabulary, kind: str, folder: Path) -> Json | None:
    """Write a preset's tokenizer files into `folder`.

    Return the arguments for KerasNLP's tokenizer of that `kind`, or None if it cannot read them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rules, by_kind = json.loads(vocabulary.rules or "{}"), dict[str, Json]()
    if vocabulary.rules:  # which only kjbert reads
        (folder / "tokenizer.json").write_text(vocabulary.rules, encoding="ascii")
    if options := _wordpiece_options(vocabulary, rules):
        write_tokens(vocabulary, folder / "vocabulary.txt")
        by_kind["WordPiece"] = options
    if vocabulary.sentencepiece:
        (folder / "vocabulary.spm").write_bytes(vocabulary.sentencepiece)
        by_kind["SentencePiece"] = {"proto": None}
    splitting = rules.get("pre_tokenizer") or {}
    if splitting.get("type") == "ByteLevel" and "merges" in (model := rules["model"]):
        write_json(folder / "vocabulary.json", model["vocab"])
        merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"])
        (folder / "merges.txt").write_bytes("".join(f"{pair}\n" for pair in merges).encode())
        by_kind["BPE"] = {"add_prefix_space": bool(splitting.get("add_prefix_space"))}
    is_complete = special_tokens(vocabulary.tokens).keys() >= {"pad_token", "mask_token"}
    adds_words = any(not token["special"] for token in rules.get("added_tokens") or ())
    return by_kind.get(kind) if is_complete and not adds_words else None


def _wordpiece_options(vocabulary: Vocabulary, rules: Json) -> Json | None:
    """Return the arguments of KerasNLP's WordPiece, or None if none make it follow `rules`."""
    default = wordpiece_rules(vocabulary.tokens, vocabulary.lower_case)
    rules = rules or default
    normalizer = rules.get("normalizer") or {}
    is_alike = all(rules.get(part) == default[part] for part in ("pre_tokenizer", "model"))
    if not (is_alike and normalizer.get("type") == "BertNormalizer"):
        return None
    strip = normalizer["strip_accents"]  # where it is unset, lower-casing strips accents too
    return {
        "vocabulary": None,
        "lowercase": vocabulary.lower_case,
        "strip_accents": vocabulary.lower_case if strip is None else strip,
        "split_on_cjk": normalizer["handle_chinese_chars"],
    }


def _read_tokenizer(folder: Path, config: Json, rules: Json) -> StoredTokenizer | None:
    """Take a WordPiece vocab.txt, or else tokenizer.json's `rules`, byte pairs or SentencePiece."""

    def find(names: tuple[str, ...]) -> Path | None:
        return next((folder / name for name in names if (folder / name).is_file()), None)

    vocab_txt, vocab_json, spiece = map(find, (_WORDPIECE, _BYTE_PAIRS, _SENTENCEPIECE))
    proto = spiece.read_bytes() if spiece else None
    if vocab_txt and (not rules or model_type(rules.get("model") or {}) == "WordPiece"):
        stored = read_tokens(vocab_txt)
        return replace(stored, wordpiece_rules=_stated_rules(config, rules, stored.tokens))
    if rules:
        origin = folder / "tokenizer.json"
    elif vocab_json:
        lines = read_text(folder / "merges.txt").replace("\r\n", "\n").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        origin, prefix_space = vocab_json, bool(config.get("add_prefix_space"))
        rules = tokenizer_json.byte_pair_rules(read_json(origin), merges, prefix_space)
    elif spiece and proto:
        options = config.get("do_lower_case") is not False, bool(config.get("keep_accents"))
        origin, rules = spiece, tokenizer_json.sentencepiece_rules(proto, *options)
    else:
        return None
    tokens = tokenizer_json.tokens_by_id(rules["model"]["vocab"])
    if model_type(rules["model"]) == "WordPiece":
        return StoredTokenizer(
            tokens, str(origin), wordpiece_rules=_stated_rules(config, rules, tokens)
        )
    if proto and tokenizer_json.lower_cases(rules):
        proto = tokenizer_json.with_case_folding(proto)
    rules = tokenizer_json.for_plain_text(rules, tokens)
    return StoredTokenizer(tokens, str(origin), rules=rules, sentencepiece=proto)


def _stated_rules(config: Json, rules: Json, tokens: tuple[str, ...]) -> Json:
    """Return the parts of a tokenizer.json that say how a WordPiece model prepares its text.

    As in transformers, the options in tokenizer_config.json beat those of a BertNormalizer.
    """
    stated: Json = {part: rules[part] for part in ("normalizer", "pre_tokenizer") if part in rules}
    normalizer = stated.get("normalizer", {"type": "BertNormalizer"})
    if normalizer and normalizer["type"] == "BertNormalizer":
        options = {name: config[key] for key, name in _NORMALIZER_OPTIONS.items() if key in config}
        stated["normalizer"] = normalizer | options
    if (rules.get("model") or {}).get("continuing_subword_prefix", "##") != "##":
        stated["model"] = rules["model"]
    if "<s>" in str(config.get("cls_token")) and {"<s>", "</s>"}.issubset(tokens):  # as MPNet has
        stated["post_processor"] = tokenizer_json.template(tokens, "<s>")
    return stated


def _added_tokens(
    folder: Path, config: Json, rules: Json, tokens: tuple[str, ...]
) -> tuple[Json, ...]:
    """Return the tokens that a model's makers added, from wherever transformers lists them.

    kjbert never reads a special token out of a text, so only those such as <mask> stay special.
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
    by_id: dict[int, Json] = {
        int(i): {"content": token, "normalized": token not in special} for token, i in ids.items()
    }
    by_id |= {int(token["id"]): token for token in rules.get("added_tokens") or ()}
    by_id |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    built_in = special_tokens(tokens)
    roles = (special_tokens([token["content"] for token in by_id.values()]) | built_in).values()
    return tuple(
        {"id": i, "content": str(token["content"]), "special": token["content"] in roles}
        | {option: bool(token.get(option)) for option in _MATCHING}
        for i, token in sorted(by_id.items())
        if token["content"] not in built_in.values()
    )


def _with_added(stored: StoredTokenizer, added: tuple[Json, ...]) -> StoredTokenizer:
    """Return the tokenizer with its `added` tokens, where they change any id.

    DeBERTa's [MASK] and all of ModernBERT's special tokens are added ones, and so join `tokens`.
    """
    size = len(stored.tokens)
    later = [token["content"] for token in added if token["id"] >= size]
    if stored.rules and special_tokens(later) and added[-1]["id"] == size + len(later) - 1:
        return replace(stored, tokens=(*stored.tokens, *later), added=added)
    return stored if all(token["special"] for token in added) else replace(stored, added=added)
