"""Converts the padded TFRecords of BERT's classifiers to `Examples`, and validates them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tfrecord.file import read_records
from kjbert.data.tfrecord.tf_example import Feature, MalformedRecord, decode_examples
from kjbert.errors import InputError
from kjbert.model.spec import Architecture

MAX_LABELS = 100_000
_CHUNK = 1024  # records; its padded arrays stay within the processor's caches
_OTHER_KINDS = {
    "masked_lm_positions": "pre-training",
    "start_positions": "SQuAD",
    "unique_ids": "SQuAD",
}
_REWRITE = "Write the records again, for example with `kjbert prepare`."


@dataclass(frozen=True)
class RecordSpec:
    """What every record must satisfy. A `*_source` names where a value came from, for messages."""

    architecture: Architecture
    length: int | None = None
    length_source: str = ""
    labelled: bool = True
    num_labels: int | None = None  # 1: regression; None: not known yet
    labels_source: str = ""
    weighted: bool | None = None  # None: use the weights if the records have them


@dataclass(frozen=True)
class Records:
    """The examples of a set of TFRecord files, and how they were stored."""

    examples: Examples  # without filler records; labels are int32 or float32, as in the files
    count: int  # with the filler records
    length: int  # with the padding
    has_weights: bool


def read_examples(files: Sequence[str], expected: RecordSpec) -> Records:
    """Read `files` in order, dropping padding and the records with `is_real_example` 0."""
    parts: list[Records] = []
    for path in files:
        records, first = read_records(path), 1
        while chunk := list(itertools.islice(records, _CHUNK)):
            try:
                parts.append(_convert(chunk, expected, parts[0] if parts else None))
            except MalformedRecord as problem:
                message = str(problem) if str(problem).endswith(".") else f"{problem}. {_REWRITE}"
                raise InputError(f"{path}, record {first + problem.index}: {message}") from None
            first += len(chunk)
    chunks = [part.examples for part in parts]
    if not sum(map(len, chunks)):
        raise InputError(f"{', '.join(files)} has no examples. {_REWRITE}")
    labels = [part.labels for part in chunks if part.labels is not None]
    weights = [part.weights for part in chunks if part.weights is not None]
    examples = Examples(
        np.concatenate([part.token_ids for part in chunks]),
        np.concatenate([part.segment_ids for part in chunks]),
        np.cumsum(np.concatenate([[0], *(part.lengths for part in chunks)]), dtype=np.int64),
        np.concatenate(labels) if labels else None,
        np.concatenate(weights) if weights else None,
    )
    count = sum(part.count for part in parts)
    return Records(examples, count, parts[0].length, parts[0].has_weights)


def _convert(chunk: list[bytes], expected: RecordSpec, earlier: Records | None) -> Records:
    features = decode_examples(chunk)
    for name, kind in _OTHER_KINDS.items():
        if name in features and "label_ids" not in features:
            raise MalformedRecord(
                0, f"it holds {kind} data (it has {name}). Give records of a classification task."
            )
    length, source = expected.length, expected.length_source
    if length is None:
        first_length = _feature(features, "input_ids").counts[0]
        length, source = (
            earlier.length if earlier else max(int(first_length), 1),
            "the first record has",
        )
    ids, mask, segments = (
        _matrix(features, name, length, source)
        for name in ("input_ids", "input_mask", "segment_ids")
    )
    real = np.ones(len(chunk), bool)
    if "is_real_example" in features:
        real = _column(features, "is_real_example") != 0

    lengths = mask.sum(axis=1)
    used = np.arange(length) < lengths[:, None]  # [records, length]
    wrong = (mask != used).any(axis=1) | (lengths == 0)
    _refuse(wrong & real, lengths, "input_mask is not ones followed by zeros")
    used &= real[:, None]
    arch = expected.architecture
    _refuse(
        used & ((ids < 0) | (ids >= arch.vocab_size)),
        ids,
        f"the token id {{}} is outside the model's vocabulary of {arch.vocab_size}. "
        "Write the records with the vocab.txt of this model.",
    )
    _refuse(
        used & ((segments < 0) | (segments >= min(arch.type_vocab_size or 2, 128))),
        segments,
        f"the segment id {{}} is outside the model's type_vocab_size of {arch.type_vocab_size}. "
        "Use a model that fits the records.",
    )

    labels = weights = None
    has_weights = "weight" in features
    if expected.labelled:
        labels = _labels(features, real, expected, earlier)
        if expected.weighted is None and earlier and has_weights != earlier.has_weights:
            raise MalformedRecord(0, "only some of the records have a weight")
        if expected.weighted or (expected.weighted is None and has_weights):
            weights = _column(features, "weight").astype(np.float32)
            wrong = ~(np.isfinite(weights) & (weights >= 0))
            _refuse(wrong & real, weights, "the weight {} is negative or not finite")
            weights = weights[real]
    offsets = np.concatenate([[0], np.cumsum(lengths[real])])
    examples = Examples(
        ids[used].astype(np.int32), segments[used].astype(np.int8), offsets, labels, weights
    )
    return Records(examples, len(chunk), length, has_weights)


def _labels(
    features: dict[str, Feature], real: np.ndarray, expected: RecordSpec, earlier: Records | None
) -> np.ndarray:
    labels = _column(features, "label_ids")
    before = earlier.examples.labels if earlier else None
    if before is not None and before.dtype.kind != labels.dtype.kind:
        raise MalformedRecord(0, "label_ids changes between integers and floats")
    count, source = expected.num_labels, expected.labels_source
    if labels.dtype.kind == "f":
        if count not in (None, 1):
            raise MalformedRecord(
                0, f"the label is a float, but {source} {count} labels. Give data that fits."
            )
        _refuse(real & ~np.isfinite(labels), labels, "the label {} is not finite")
        return labels[real]
    if count != 1:
        claim = f"{source} {count} labels" if count else f"there can be {MAX_LABELS:,} labels"
        _refuse(
            real & ((labels < 0) | (labels >= (count or MAX_LABELS))),
            labels,
            f"the label {{}} is out of range: {claim}, numbered from 0. Correct one of them.",
        )
    return labels[real].astype(np.int32)


def _feature(features: dict[str, Feature], name: str) -> Feature:
    if name not in features:
        names = ", ".join(sorted(features)[:12]) or "none"
        raise MalformedRecord(0, f"it has no feature {name} (its features: {names})")
    _refuse(features[name].counts == 0, features[name].counts, f"it has no numbers in {name}")
    return features[name]


def _matrix(features: dict[str, Feature], name: str, length: int, source: str) -> np.ndarray:
    feature = _feature(features, name)
    _refuse(
        feature.counts != length,
        feature.counts,
        f"{name} has length {{}}, but {source} {length}. Make the lengths agree.",
    )
    if feature.values.dtype.kind == "f":
        raise MalformedRecord(0, f"{name} holds floats, not integers")
    return feature.values.reshape(-1, length)


def _column(features: dict[str, Feature], name: str) -> np.ndarray:
    feature = _feature(features, name)
    _refuse(feature.counts != 1, feature.counts, f"{name} has {{}} values, not one")
    return feature.values


def _refuse(wrong: np.ndarray, values: np.ndarray, problem: str) -> None:
    """Report the first record where `wrong` is set, with its value in place of "{}"."""
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise MalformedRecord(int(place[0]), problem.replace("{}", str(values[place]), 1))
