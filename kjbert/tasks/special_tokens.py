"""Finds the special tokens of a vocabulary, in BERT's spelling or in fairseq's."""

from collections.abc import Sequence

_SPECIAL_TOKENS = {
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "unk_token": ("[UNK]", "<unk>"),
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def special_tokens(tokens: Sequence[str]) -> dict[str, str]:
    """Return the special tokens among `tokens`, by transformers' names for their roles."""
    by_role = {}
    for role, spellings in _SPECIAL_TOKENS.items():
        # MPNet's vocabulary is BERT's behind fairseq's special tokens. It uses those, and [UNK].
        if tokens and tokens[0] == "<s>" and role != "unk_token":
            spellings = spellings[::-1]
        if token := next((each for each in spellings if each in tokens), None):
            by_role[role] = token
    return by_role
