"""Finds properties of the texts that make a model poor, or its score too good."""

import numpy as np

from kjbert.data.rows import TextRows
from kjbert.data.tokenizers.tokenizer import MOST_WINDOWED_TOKENS, Encoded, Tokenizer
from kjbert.findings import Finding
from kjbert.wording import count

_MAX_TRUNCATED, _MAX_UNKNOWN = 0.1, 0.03  # shares of all tokens
_NAMED_COPIES = 3
_USE_WINDOWS = "Read long texts whole with --truncation=windows."


def token_findings(
    name: str, encoded: Encoded, tokenizer: Tokenizer, remedy: str = _USE_WINDOWS
) -> list[Finding]:
    """Return a finding if much of the split `name` is truncated, and one if much is [UNK]."""
    findings, ids = [], encoded.examples.token_ids
    lost = encoded.lost_tokens / (encoded.lost_tokens + len(ids))
    if lost > _MAX_TRUNCATED:
        limit = tokenizer.max_seq_length
        if tokenizer.truncation == "windows":
            limit, remedy = MOST_WINDOWED_TOKENS, "Split the longest texts into several rows."
        message = f"{lost:.0%} of the text of {name} is cut off, at {limit:,} tokens. {remedy}"
        findings.append(Finding("truncated", message))
    if (unknown := tokenizer.unknown_share(ids)) > _MAX_UNKNOWN:
        message = (
            f"{unknown:.0%} of the tokens of {name} are [UNK]: the model's vocabulary cannot spell "
            "them. Start from a multilingual model, such as "
            "--initial_checkpoint=google-bert/bert-base-multilingual-cased."
        )
        findings.append(Finding("unknown_tokens", message))
    return findings


def leak_findings(train: TextRows, validation: TextRows, remedy: str) -> list[Finding]:
    """Return a finding, which ends in `remedy`, if validation rows are also training rows."""
    known = np.sort(train.keys)  # far quicker than np.isin
    nearest = known.take(np.searchsorted(known, validation.keys), mode="clip")
    shared = np.flatnonzero(nearest == validation.keys)
    if not len(shared):
        return []
    named = "; ".join(
        f"{validation.place(i)} is {train.place(int((train.keys == validation.keys[i]).argmax()))}"
        for i in shared[:_NAMED_COPIES].tolist()
    )
    named += "; and more" if len(shared) > _NAMED_COPIES else ""
    message = (
        f"The training data has copies of {len(shared):,} of the "
        f"{count(len(validation.texts), 'validation row')} "
        f"({len(shared) / len(validation.texts):.1%}), which flatters the scores: {named}. {remedy}"
    )
    return [Finding("leak", message)]
