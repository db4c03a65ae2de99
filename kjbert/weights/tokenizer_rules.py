"""The content of a tokenizer.json, spelt out so as not to depend on the installed library."""

from collections.abc import Sequence
from typing import Any

from kjbert.spec import special_tokens

Json = dict[str, Any]


def wordpiece_rules(tokens: Sequence[str], lower_case: bool) -> Json:
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    return {
        "normalizer": normalizer | {"strip_accents": None, "lowercase": lower_case},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _marks(tokens),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 200,
            "vocab": {token: i for i, token in enumerate(tokens)},
        },
    }


def completed(rules: Json, added: Sequence[Json] = (), length: int | None = None) -> Json:
    """With these added tokens, no padding, and no cut unless at `length`."""
    cut = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
    own = {"version": "1.0", "truncation": cut if length else None, "padding": None}
    return rules | own | {"added_tokens": list(added)}


def _marks(tokens: Sequence[str]) -> Json:
    special = special_tokens(tokens)
    start, end = special["cls_token"], special["sep_token"]

    def pieces(segment: int, *names: str) -> list[Json]:
        kinds = ["Sequence" if name in ("A", "B") else "SpecialToken" for name in names]
        return [{k: {"id": n, "type_id": segment}} for k, n in zip(kinds, names, strict=True)]

    single = pieces(0, start, "A", end)
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + pieces(1, "B", end),
        "special_tokens": {
            token: {"id": token, "ids": [tokens.index(token)], "tokens": [token]}
            for token in (start, end)
        },
    }
