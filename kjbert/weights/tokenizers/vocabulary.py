"""Checks a vocabulary against its model, and reads and writes vocab.txt."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from kjbert.weights.textfiles import read_text
from kjbert.weights.tokenizers.rules import Json, completed, lower_cases, wordpiece_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    """A vocabulary as found, before its casing is settled."""

    tokens: tuple[str, ...]
    origin: str
    added: tuple[Json, ...] = ()  # as tokenizer.json lists them
    rules: Json | None = None  # a tokenizer.json, unless it is WordPiece
    sentencepiece: bytes | None = None
    # Of WordPiece: the parts of a tokenizer.json that the model states, such as its normalizer.
    own_rules: Json = field(default_factory=dict)
    unsupported: str | None = None  # what the tokenizer does and kjbert cannot, as a clause


def read_tokens(path: str | Path) -> Tokens:
    """Read a `vocab.txt`: a token's id is its line number, from 0."""
    # Not splitlines() or a bare strip(): U+2028 is a token of the Chinese vocabulary.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    while tokens and not tokens[-1]:
        tokens.pop()
    return Tokens(tuple(tokens), str(path))


def write_tokens(vocabulary: Vocabulary, path: Path) -> None:
    path.write_bytes("".join(f"{token}\n" for token in vocabulary.tokens).encode())


def settle_vocabulary(
    found: Tokens, vocab_size: int, recorded_lower_case: bool | None, do_lower_case: bool | None
) -> Vocabulary:
    """Check tokens against the model, and take the casing from flag, model or tokens."""
    tokens, rules = found.tokens, found.rules
    if found.unsupported:
        raise InputError(
            f"{found.unsupported}, which kjbert lacks. To split them as Google's BERT does, which "
            f"gives other tokens than in pre-training, set --vocab_file={found.origin}."
        )
    for special in () if found.rules else ("[UNK]", "[CLS]", "[SEP]"):
        if special not in tokens:
            raise InputError(
                f"{found.origin} has no token {special}. Give BERT's vocab.txt, "
                "which has one token on each line, with --vocab_file."
            )
    size = max([len(tokens), *(token["id"] + 1 for token in found.added)])
    if size > vocab_size:
        remedy = "Give the model's own vocabulary with --vocab_file."
        if found.rules or found.added:
            remedy = "Put the model's own tokenizer files in its folder."
        blank = f" (line {tokens.index('') + 1} is empty, and counts)" if "" in tokens else ""
        raise InputError(
            f"{found.origin} has {size} tokens{blank}, but the model has embeddings for "
            f"{vocab_size}. {remedy}"
        )
    own_rules = found.own_rules
    normalizer = own_rules.get("normalizer", {"type": "BertNormalizer"}) or {}
    if normalizer.get("type") != "BertNormalizer":  # which alone has a switch for lower-casing
        rules = wordpiece_rules(tokens, False) | own_rules
        recorded_lower_case = lower_cases(rules)
    if rules:
        if do_lower_case not in (None, recorded_lower_case):
            raise InputError(
                f"--do_lower_case is for WordPiece with BERT's normalizer, and {found.origin} has "
                "its own rule: it "
                f"{'lower-cases text' if recorded_lower_case else 'keeps capitals'}. "
                "Leave the flag out."
            )
        whole = json.dumps(completed(rules, found.added))
        return Vocabulary(tokens, bool(recorded_lower_case), whole, found.sentencepiece)
    if size < vocab_size:
        log.warning(
            "%s has %d tokens, but the model has embeddings for %d. Is it the model's own?",
            found.origin,
            size,
            vocab_size,
        )
    own = _looks_uncased(tokens) if recorded_lower_case is None else recorded_lower_case
    casing = "uncased" if own else "cased"
    if do_lower_case is None and recorded_lower_case is None:
        log.info("The vocabulary looks %s, so do_lower_case is %s.", casing, str(own).lower())
    elif do_lower_case is not None and do_lower_case != own:
        log.warning("do_lower_case is %s, but the model is %s.", str(not own).lower(), casing)
    lower_case = own if do_lower_case is None else do_lower_case
    googles = wordpiece_rules(tokens, lower_case)
    normalizer = googles["normalizer"] | normalizer | {"lowercase": lower_case}
    if normalizer["strip_accents"] == own == lower_case:  # the same as unset: it follows the casing
        normalizer["strip_accents"] = None
    rules = googles | own_rules | {"normalizer": normalizer}
    if rules == googles and not found.added:
        return Vocabulary(tokens, lower_case)
    return Vocabulary(tokens, lower_case, json.dumps(completed(rules, found.added)))


def _looks_uncased(tokens: tuple[str, ...]) -> bool:
    # Only words count: uncased vocabularies hold markers such as [CLS] and <S>.
    return not any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
