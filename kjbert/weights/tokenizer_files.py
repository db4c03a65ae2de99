"""Reads and writes the tokenizer files of a Hugging Face folder."""

import logging
from pathlib import Path
from typing import Any

from kjbert.errors import InputError
from kjbert.families import Family, family_of
from kjbert.spec import TrainedModel, Vocabulary
from kjbert.weights.textfiles import read_json, write_json
from kjbert.weights.vocabulary import Tokens, read_tokens, write_tokens

log = logging.getLogger(__name__)


def read_tokenizer_files(folder: Path, family: Family) -> tuple[Tokens | None, bool | None]:
    """The tokens in a folder, and whether it says that text is lower-cased."""
    config_file, whole_file = folder / "tokenizer_config.json", folder / "tokenizer.json"
    config = read_json(config_file) if config_file.is_file() else {}
    lower_case = config.get("do_lower_case")
    tokens = read_tokens(folder / "vocab.txt") if (folder / "vocab.txt").is_file() else None
    if whole_file.is_file() and (tokens is None or lower_case is None):
        whole = read_json(whole_file)
        tokens = tokens or _listed_tokens(whole, whole_file, family.tokenizer_kind)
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
    vocabulary = model.vocabulary
    if vocabulary is None:
        log.warning("No vocabulary was found, so the export has no tokenizer.")
        return
    length = min(model.task.max_seq_length, model.architecture.max_position_embeddings)
    config = {
        "tokenizer_class": f"{family_of(model.architecture).class_prefix}Tokenizer",
        "do_lower_case": vocabulary.lower_case,
        "model_max_length": length,
        "split_special_tokens": True,  # "[SEP]" in a text is text, as in training
    }
    write_tokens(vocabulary, folder / "vocab.txt")
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "tokenizer.json", _whole_tokenizer(vocabulary, length))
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


def _whole_tokenizer(vocabulary: Vocabulary, length: int) -> dict[str, Any]:
    """A tokenizer.json, spelt out so that it does not depend on the installed `tokenizers`."""
    ids = {token: i for i, token in enumerate(vocabulary.tokens)}

    def piece(name: str, segment: int) -> dict[str, Any]:
        kind = "Sequence" if name in ("A", "B") else "SpecialToken"
        return {kind: {"id": name, "type_id": segment}}

    single = [piece("[CLS]", 0), piece("A", 0), piece("[SEP]", 0)]
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": length,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": None,
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": vocabulary.lower_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("B", 1), piece("[SEP]", 1)],
            "special_tokens": {
                token: {"id": token, "ids": [ids[token]], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 200,
            "vocab": ids,
        },
    }
