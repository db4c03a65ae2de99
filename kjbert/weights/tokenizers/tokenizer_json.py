"""Builds and edits the content of a tokenizer.json, which this package calls its "rules".

It is plain JSON, so that the result does not depend on the version of the tokenizers library.
"""

import base64
import importlib
import json
import re
from collections.abc import Sequence
from typing import Any

from kjbert.tasks.special_tokens import special_tokens

Json = dict[str, Any]

_QUOTES = ("``", "''")


def wordpiece_rules(tokens: Sequence[str], lower_case: bool) -> Json:
    """Return the rules of Google's WordPiece tokenizer."""
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    return {
        "normalizer": normalizer | {"strip_accents": None, "lowercase": lower_case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": template(tokens, "[CLS]" if "[CLS]" in tokens else None),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 200,
            "vocab": {token: i for i, token in enumerate(tokens)},
        },
    }


def byte_pair_rules(ids: dict[str, int], merges: Sequence[str], prefix_space: bool) -> Json:
    """Return the rules of RoBERTa's tokenizer, from its vocab.json and merges.txt."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
    return {
        "pre_tokenizer": byte_level,
        "post_processor": template(tokens_by_id(ids)),
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": list(merges)},
    }


def sentencepiece_rules(proto: bytes, lower_case: bool, keep_accents: bool) -> Json:
    """Convert ALBERT's, DeBERTa's or XLM-R's SentencePiece as transformers does."""
    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    model = messages.ModelProto.FromString(proto)
    if model.trainer_spec.model_type != messages.TrainerSpec.UNIGRAM:
        raise ValueError("its SentencePiece model is not a unigram one")
    pieces, steps = [[piece.piece, piece.score] for piece in model.pieces], list[Json]()
    known = {piece for piece, _ in pieces}
    if "[UNK]" in known:  # DeBERTa's, whose [MASK] follows the pieces
        steps += [{"type": "Lowercase"}] if lower_case else []
        pieces += [] if "[MASK]" in known else [["[MASK]", 0.0]]
    elif "[CLS]" in known:  # ALBERT's
        steps += [{"type": "Replace", "pattern": {"String": q}, "content": '"'} for q in _QUOTES]
        steps += [] if keep_accents else [{"type": "NFKD"}, {"type": "StripAccents"}]
        steps += [{"type": "Lowercase"}] if lower_case else []
        # ALBERT's own tokenizer splits a number from its comma, so such pieces get a low score.
        pieces = [[p, s - 100 if p[-1] == "," and p[-2:-1].isdigit() else s] for p, s in pieces]
    else:  # fairseq put its own special tokens around the pieces
        first = [[token, 0.0] for token in ("<s>", "<pad>", "</s>", "<unk>")]
        pieces = [*first, *pieces[3:], ["<mask>", 0.0]]
    if table := model.normalizer_spec.precompiled_charsmap:
        steps += [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}]
    tokens = [piece for piece, _ in pieces]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": _sequence({"type": "WhitespaceSplit"}, spaces),
        "post_processor": template(tokens),
        "decoder": spaces,
        "model": {
            "type": "Unigram",
            "unk_id": tokens.index(special_tokens(tokens)["unk_token"]),
            "vocab": pieces,
        },
    }


def with_case_folding(proto: bytes) -> bytes:
    """Return a SentencePiece model that lower-cases text itself, since KerasNLP does not.

    ALBERT's leaves that to its caller, and has no piece for a capital letter.
    """
    import sentencepiece

    messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    model = messages.ModelProto.FromString(proto)
    folding = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc_cf")
    spec = messages.ModelProto.FromString(folding.serialized_model_proto()).normalizer_spec
    model.normalizer_spec.precompiled_charsmap = spec.precompiled_charsmap
    return bytes(model.SerializeToString())


def lower_cases(rules: Json) -> bool:
    """Return whether the normalizer of a tokenizer.json lower-cases text, at any of its steps."""
    normalizer = json.dumps(rules.get("normalizer"))
    return '"Lowercase"' in normalizer or '"lowercase": true' in normalizer


def model_type(model: Json) -> str:
    """Return the type of a tokenizer's `model`, which older files do not state."""
    implied = "Unigram" if "unk_id" in model else "BPE" if "merges" in model else "WordPiece"
    return model.get("type", implied)


def tokens_by_id(vocab: Any) -> tuple[str, ...]:
    """Return the tokens of a tokenizer model's `vocab`, in the order of their ids."""
    if isinstance(vocab, list):
        return tuple(token for token, _ in vocab)
    if not all(type(i) is int and i >= 0 for i in vocab.values()):
        raise ValueError("an id is not a whole number")
    by_id = {i: token for token, i in vocab.items()}
    # A token that stood twice in vocab.txt leaves a gap.
    size = min(max(by_id, default=-1) + 1, 2 * len(by_id))
    return tuple(by_id.get(i, f"[gap{i}]") for i in range(size))


def for_plain_text(rules: Json, tokens: Sequence[str]) -> Json:
    """Return rules that have no randomness, and never read a special token out of a text."""
    if rules["model"].get("dropout"):
        return rules | {"model": rules["model"] | {"dropout": None}}
    if model_type(rules["model"]) != "Unigram":
        return rules
    # Unigram's special tokens are ordinary pieces, so a word that holds one is split inside it.
    special = special_tokens(tokens).values()
    pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special)
    cut: Json = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithPrevious"}
    cut["invert"] = False
    before = rules.get("pre_tokenizer") or _sequence()
    steps = [step for step in before.get("pretokenizers", [before]) if step != cut]
    return rules | {"pre_tokenizer": _sequence(*steps, cut)}


def completed(rules: Json, added: Sequence[Json] = ()) -> Json:
    """Return a whole tokenizer.json with these added tokens, which neither pads nor truncates."""
    fixed = {"version": "1.0", "truncation": None, "padding": None}
    return rules | fixed | {"added_tokens": list(added)}


def for_batches(tokens: Sequence[str], length: int, overlap: int) -> Json:
    """Return the rules that truncate a row at `length`, and pad a batch to its longest row."""
    cut = {"max_length": length, "strategy": "LongestFirst", "stride": overlap}
    pad = special_tokens(tokens).get("pad_token", tokens[0])
    padding = {"pad_token": pad, "pad_id": tokens.index(pad), "pad_type_id": 0}
    padding |= {"strategy": "BatchLongest", "pad_to_multiple_of": None}
    return {"truncation": cut | {"direction": "Right"}, "padding": padding | {"direction": "Right"}}


def _sequence(*pre_tokenizers: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(pre_tokenizers)}


def template(tokens: Sequence[str], start: str | None = None) -> Json:
    """Return the post-processor that puts the special tokens around a text or a pair.

    `start` is the first of them, "[CLS]" or "<s>". Without it, the vocabulary decides.
    """
    start = start or special_tokens(tokens)["cls_token"]
    end = "[SEP]" if start == "[CLS]" else "</s>"

    def pieces(segment: int, *names: str) -> list[Json]:
        kinds = ["Sequence" if name in ("A", "B") else "SpecialToken" for name in names]
        return [{k: {"id": n, "type_id": segment}} for k, n in zip(kinds, names, strict=True)]

    single = pieces(0, start, "A", end)
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + (pieces(1, "B", end) if start == "[CLS]" else pieces(0, end, "B", end)),
        "special_tokens": {
            token: {"id": token, "ids": [tokens.index(token)], "tokens": [token]}
            for token in (start, end)
        },
    }
