"""Sets queries aside for validation, so that they share no text with training."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kjbert.data.search.judgments import SearchSet, text_ids, text_keys
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.wording import count

log = logging.getLogger(__name__)

_LARGEST_SHARE = 2  # The held-out queries may exceed their share by this factor.
# A table's held-out queries are searched in their own documents and this many of the others.
_MOST_DISTRACTORS = 10_000


def hold_out_queries(
    whole: SearchSet, fraction: float, seed: int
) -> tuple[SearchSet, SearchSet, list[Finding]]:
    """Return the training set, the validation set, and a finding if they have to share documents.

    Queries that share their text or a relevant document stay on one side, even through others. No
    text of a held-out query or of its relevant documents is a negative in training.
    """
    findings, held = [], _choose(whole, _groups(whole, by_documents=True), fraction, seed)
    shares_documents = not held.any()
    if shares_documents:
        held = _choose(whole, _groups(whole, by_documents=False), fraction, seed)
        message = (
            f"The queries of {whole.name} share so many documents that none can be held out with "
            "its own. So the scores are those of new queries for known documents. For new "
            "documents, give such rows as --eval_dataset_path."
        )
        findings.append(Finding("leak", message))
    if not held.any():
        raise InputError(
            f"{whole.name} has too few different queries to hold any out for validation. Add rows, "
            "give --eval_dataset_path, or set --validation_fraction=0."
        )
    train, validation = (
        [whole.queries[i] for i in np.flatnonzero(side).tolist()] for side in (~held, held)
    )
    size = count(len(validation), "query", "queries")
    message = "Held out %s for validation (--validation_fraction), which leaves %s to train on."
    log.info(message, size, f"{len(train):,}")

    documents, withheld = whole.documents, frozenset[str]()
    if not shares_documents:
        texts = [query.text for query in validation]
        texts += [documents[id_] for query in validation for id_ in query.own_documents]
        is_withheld = np.isin(text_keys(documents.values()), text_keys(texts)).tolist()
        withheld = frozenset(
            id_ for id_, is_so in zip(documents, is_withheld, strict=True) if is_so
        )
    if whole.is_table and len(documents) > _MOST_DISTRACTORS:
        own = {id_ for query in validation for id_ in (*query.grades, *query.own_documents)}
        others = sorted(documents.keys() - own)[:_MOST_DISTRACTORS]  # Their ids are hashes.
        documents = {id_: documents[id_] for id_ in (*sorted(own), *others)}
    held_out = replace(whole, name=f"{whole.name} (held out)", queries=validation)
    return (
        replace(whole, queries=train, withheld=withheld),
        replace(held_out, documents=documents),
        findings,
    )


def _groups(whole: SearchSet, by_documents: bool) -> np.ndarray:
    """Return a number for each query, which all that are connected by a shared text have."""
    parents: dict[str, str] = {}

    def root(text: str) -> str:
        while (parent := parents.setdefault(text, text)) != text:
            parents[text] = text = parents[parent]
        return text

    def join(texts: Iterable[str]) -> str:
        first, *others = map(root, text_ids(texts))
        parents.update(dict.fromkeys(others, first))
        return first

    own = (query.own_documents if by_documents else () for query in whole.queries)
    firsts = [
        join([query.text, *(whole.documents[id_] for id_ in ids)])
        for query, ids in zip(whole.queries, own, strict=True)
    ]
    # Numbered by their texts, so that the order of the rows does not matter.
    smallest: dict[str, str] = {}
    for text in sorted(parents):
        smallest.setdefault(root(text), text)
    return np.unique([smallest[root(text)] for text in firsts], return_inverse=True)[1]


def _choose(whole: SearchSet, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of about `fraction` of the queries, in whole groups. It may be empty."""
    sizes, chosen, taken = np.bincount(groups), [], 0
    # Neither side may be left without a query that has a document.
    is_usable = np.bincount(groups, [bool(query.own_documents) for query in whole.queries]) > 0
    wanted = max(1, round(fraction * len(groups)))
    most = max(_LARGEST_SHARE * wanted, min(len(groups) // 3, 10))
    for group in np.random.default_rng(seed).permutation(np.flatnonzero(is_usable))[1:].tolist():
        if taken < wanted and taken + sizes[group] <= most:
            chosen.append(group)
            taken += sizes[group]
    return np.isin(groups, chosen)
