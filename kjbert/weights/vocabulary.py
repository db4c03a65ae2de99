"""Reads, checks and writes WordPiece vocabularies."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from kjbert.errors import InputError
from kjbert.spec import Vocabulary
from kjbert.weights.textfiles import read_text
from kjbert.weights.tokenizer_rules import Json, completed, wordpiece_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    """A vocabulary as found, before its casing is settled."""

    tokens: tuple[str, ...]
    origin: str
    added: tuple[Json, ...] = ()  # as tokenizer.json lists them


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
    tokens = found.tokens
    for special in ("[UNK]", "[CLS]", "[SEP]"):
        if special not in tokens:
            raise InputError(
                f"{found.origin} has no token {special}. Give BERT's vocab.txt, "
                "which has one token on each line, with --vocab_file."
            )
    size = max([len(tokens), *(token["id"] + 1 for token in found.added)])
    if size > vocab_size:
        blank = f" (line {tokens.index('') + 1} is empty, and counts)" if "" in tokens else ""
        raise InputError(
            f"{found.origin} has {size} tokens{blank}, but the model has embeddings for "
            f"{vocab_size}. Give the model's own vocabulary with --vocab_file."
        )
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
    if not found.added:
        return Vocabulary(tokens, lower_case)
    rules = completed(wordpiece_rules(tokens, lower_case), found.added)
    return Vocabulary(tokens, lower_case, json.dumps(rules))


def _looks_uncased(tokens: tuple[str, ...]) -> bool:
    # Only words count: uncased vocabularies hold markers such as [CLS] and <S>.
    return not any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
