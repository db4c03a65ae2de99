"""Checks a vocabulary against its model, and reads and writes vocab.txt."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from kjbert.weights.textfiles import read_text
from kjbert.weights.tokenizers.tokenizer_json import Json, completed, lower_cases, wordpiece_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredTokenizer:
    """A tokenizer as a model's files hold it, before it is checked and its casing is decided."""

    tokens: tuple[str, ...]
    origin: str
    added: tuple[Json, ...] = ()  # as tokenizer.json lists them
    rules: Json | None = None  # a tokenizer.json, unless it is WordPiece
    sentencepiece: bytes | None = None
    # For WordPiece: the parts of a tokenizer.json that the model states, such as its normalizer.
    wordpiece_rules: Json = field(default_factory=dict)
    unsupported: str | None = None  # what the tokenizer does and kjbert cannot, as a clause


def read_tokens(path: str | Path) -> StoredTokenizer:
    """Read a `vocab.txt`: a token's id is its line number, from 0."""
    # Not splitlines() or a bare strip(): U+2028 is a token of the Chinese vocabulary.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    while tokens and not tokens[-1]:
        tokens.pop()
    return StoredTokenizer(tuple(tokens), str(path))


def write_tokens(vocabulary: Vocabulary, path: Path) -> None:
    """Write a `vocab.txt`, with one token on each line."""
    path.write_bytes("".join(f"{token}\n" for token in vocabulary.tokens).encode())


def settle_vocabulary(
    stored: StoredTokenizer, vocab_size: int, recorded: bool | None, do_lower_case: bool | None
) -> Vocabulary:
    """Check a tokenizer against its model's `vocab_size`, and decide whether it lower-cases.

    That follows the flag `do_lower_case`, or else what the model `recorded`, or else its tokens.
    """
    size, tokens, rules = _checked_size(stored, vocab_size), stored.tokens, stored.rules
    normalizer = stored.wordpiece_rules.get("normalizer", {"type": "BertNormalizer"}) or {}
    if normalizer.get("type") != "BertNormalizer":  # which alone has a switch for lower-casing
        rules = wordpiece_rules(tokens, False) | stored.wordpiece_rules
        recorded = lower_cases(rules)
    if rules:
        if do_lower_case not in (None, recorded):
            raise InputError(
                f"--do_lower_case is for WordPiece with BERT's normalizer, and {stored.origin} has "
                f"its own rule: it {'lower-cases text' if recorded else 'keeps capitals'}. "
                "Leave the flag out."
            )
        text = json.dumps(completed(rules, stored.added))
        return Vocabulary(tokens, bool(recorded), text, stored.sentencepiece)
    if size < vocab_size:
        message = "%s has %d tokens, but the model has embeddings for %d. Is it the model's own?"
        log.warning(message, stored.origin, size, vocab_size)
    is_uncased = _looks_uncased(tokens) if recorded is None else recorded
    lower_case = is_uncased if do_lower_case is None else do_lower_case
    casing, value = "uncased" if is_uncased else "cased", str(lower_case).lower()
    if do_lower_case is None and recorded is None:
        log.info("The vocabulary looks %s, so do_lower_case is %s.", casing, value)
    elif lower_case != is_uncased:
        log.warning("do_lower_case is %s, but the model is %s.", value, casing)
    default = wordpiece_rules(tokens, lower_case)
    normalizer = default["normalizer"] | normalizer | {"lowercase": lower_case}
    if normalizer["strip_accents"] == is_uncased == lower_case:  # Unset, it follows the casing too.
        normalizer["strip_accents"] = None
    rules = default | stored.wordpiece_rules | {"normalizer": normalizer}
    if rules == default and "[CLS]" in tokens and not stored.added:
        return Vocabulary(tokens, lower_case)
    return Vocabulary(tokens, lower_case, json.dumps(completed(rules, stored.added)))


def _checked_size(stored: StoredTokenizer, vocab_size: int) -> int:
    """Refuse a tokenizer that cannot serve the model. Return its number of ids."""
    tokens, origin = stored.tokens, stored.origin
    if stored.unsupported:
        raise InputError(
            f"{stored.unsupported}, which kjbert lacks. To split them as Google's BERT does, which "
            f"gives other tokens than in pre-training, set --vocab_file={origin}."
        )
    has_template = "post_processor" in stored.wordpiece_rules
    for special in ("[UNK]",) if has_template else ("[UNK]", "[CLS]", "[SEP]"):
        if not stored.rules and special not in tokens:
            raise InputError(
                f"{origin} has no token {special}. Give BERT's vocab.txt, "
                "which has one token on each line, with --vocab_file."
            )
    size = max([len(tokens), *(token["id"] + 1 for token in stored.added)])
    if size > vocab_size:
        remedy = "Give the model's own vocabulary with --vocab_file."
        if stored.rules or stored.added:
            remedy = "Put the model's own tokenizer files in its folder."
        blank = f" (line {tokens.index('') + 1} is empty, and counts)" if "" in tokens else ""
        raise InputError(
            f"{origin} has {size} tokens{blank}, but the model has embeddings for "
            f"{vocab_size}. {remedy}"
        )
    return size


def _looks_uncased(tokens: tuple[str, ...]) -> bool:
    # Only words count: uncased vocabularies hold special tokens such as [CLS] and <S>.
    return not any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
