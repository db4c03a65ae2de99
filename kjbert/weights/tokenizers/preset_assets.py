"""Writes the files of a preset's tokenizer."""

import json
from pathlib import Path

from kjbert.model.spec import Vocabulary, special_tokens
from kjbert.weights.textfiles import write_json
from kjbert.weights.tokenizers.rules import Json, wordpiece_rules
from kjbert.weights.tokenizers.vocabulary import write_tokens


def write_assets(vocabulary: Vocabulary, kind: str, folder: Path) -> Json | None:
    """Return the arguments of KerasNLP's tokenizer of that `kind`, if that can read them."""
    folder.mkdir(parents=True, exist_ok=True)
    rules, found = json.loads(vocabulary.rules or "{}"), dict[str, Json]()
    if vocabulary.rules:  # which only kjbert reads
        (folder / "tokenizer.json").write_text(vocabulary.rules, encoding="ascii")
    if options := _wordpiece_options(vocabulary, rules):
        write_tokens(vocabulary, folder / "vocabulary.txt")
        found["WordPiece"] = options
    if vocabulary.sentencepiece:
        (folder / "vocabulary.spm").write_bytes(vocabulary.sentencepiece)
        found["SentencePiece"] = {"proto": None}
    splitting = rules.get("pre_tokenizer") or {}
    if splitting.get("type") == "ByteLevel" and "merges" in (model := rules["model"]):
        write_json(folder / "vocabulary.json", model["vocab"])
        merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"])
        (folder / "merges.txt").write_bytes("".join(f"{pair}\n" for pair in merges).encode())
        found["BPE"] = {"add_prefix_space": bool(splitting.get("add_prefix_space"))}
    is_whole = special_tokens(vocabulary.tokens).keys() >= {"pad_token", "mask_token"}
    return found.get(kind) if is_whole and not rules.get("added_tokens") else None


def _wordpiece_options(vocabulary: Vocabulary, rules: Json) -> Json | None:
    """Return the arguments of KerasNLP's WordPiece, or None if none make it follow `rules`."""
    googles = wordpiece_rules(vocabulary.tokens, lower := vocabulary.lower_case)
    rules = rules or googles
    normalizer = rules.get("normalizer") or {}
    is_alike = all(rules.get(part) == googles[part] for part in ("pre_tokenizer", "model"))
    if not (is_alike and normalizer.get("type") == "BertNormalizer"):
        return None
    strip = normalizer["strip_accents"]  # where it is unset, lower-casing strips accents too
    return {
        "vocabulary": None,
        "lowercase": lower,
        "strip_accents": lower if strip is None else strip,
        "split_on_cjk": normalizer["handle_chinese_chars"],
    }
