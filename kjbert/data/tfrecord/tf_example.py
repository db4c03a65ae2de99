"""Encodes and decodes the `tf.Example` message. Many records are decoded at a time into arrays."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Feature:
    """One feature of several records."""

    values: np.ndarray  # int64 or float32, record after record
    counts: np.ndarray  # [records]: how many values each has; 0 where it has no such numbers


class MalformedRecord(Exception):
    """The record at `index`, among those decoded together, is invalid."""

    def __init__(self, index: int, problem: str):
        super().__init__(problem)
        self.index = index


def encode_example(features: Mapping[str, np.ndarray]) -> bytes:
    """Serialize arrays of integers or floats as one `tf.Example`."""
    example = _message_classes()["Example"]()
    for name, values in features.items():
        feature = example.features.feature.add(key=name.encode()).value
        (feature.floats if values.dtype.kind == "f" else feature.ints).value.extend(values.tolist())
    return example.SerializeToString()


def decode_example(record: bytes) -> dict[str, Sequence[Any]]:
    """Return the bytes, integers or floats of each feature of one record."""
    from google.protobuf.message import DecodeError

    try:
        entries = _message_classes()["Example"].FromString(record).features.feature
    except DecodeError:
        raise MalformedRecord(0, "it is not a tf.Example") from None
    features = {}
    for entry in entries:
        lists = entry.value
        values = lists.strings.value or lists.ints.value or lists.floats.value
        features[entry.key.decode(errors="replace")] = values[:]
    return features


def decode_examples(records: Sequence[bytes]) -> dict[str, Feature]:
    """Return every feature that occurs in `records`."""
    from google.protobuf.message import DecodeError

    try:
        return _decode_together(records) or _decode_each(records)
    except DecodeError:
        return _decode_each(records)


def _decode_together(records: Sequence[bytes]) -> dict[str, Feature] | None:
    """Decode records that all have the same features, as packed lists; None if they do not.

    Protocol buffers that are laid end to end parse as one message, with their repeated fields
    joined. So the library splits all records in one call, and no number becomes a Python object.
    That is about four times as fast as `_decode_each`.
    """
    entries = _message_classes()["Merged"].FromString(b"".join(records)).features.feature
    if len(entries.key) != len(entries.value):
        return None
    by_name: dict[bytes, list[bytes]] = {}
    for name, value in zip(entries.key[:], entries.value[:], strict=True):
        by_name.setdefault(name, []).append(value)
    features = {}
    for name, values in by_name.items():
        lists = _message_classes()["MergedFeature"].FromString(b"".join(values))
        packed = (lists.ints.value or lists.floats.value)[:]
        sizes = np.fromiter(map(len, packed), np.int64, len(packed))
        if not len(packed) == len(values) == len(records) or not sizes.all():
            return None
        joined = _message_classes()["Feature"].FromString(b"".join(values))
        if lists.ints.value:
            # Each integer ends in its one byte below 128.
            ends = np.frombuffer(b"".join(packed), np.uint8) < 0x80
            counts = np.add.reduceat(ends, np.cumsum(sizes) - sizes, dtype=np.int64)
            feature = Feature(np.array(joined.ints.value, np.int64), counts)
        else:
            feature = Feature(np.array(joined.floats.value, np.float32), sizes // 4)
        features[name.decode(errors="replace")] = feature
    return features


def _decode_each(records: Sequence[bytes]) -> dict[str, Feature]:
    values: dict[str, list[Any]] = {}
    counts: dict[str, np.ndarray] = {}
    is_float: dict[str, bool] = {}
    for index, record in enumerate(records):
        try:
            features = decode_example(record)
        except MalformedRecord as problem:
            raise MalformedRecord(index, str(problem)) from None
        for name, numbers in features.items():
            if name not in values:
                values[name], counts[name] = [], np.zeros(len(records), np.int64)
            if not numbers or isinstance(numbers[0], bytes):
                continue
            floats = isinstance(numbers[0], float)
            if is_float.setdefault(name, floats) != floats:
                raise MalformedRecord(index, f"{name} changes between integers and floats")
            values[name] += numbers
            counts[name][index] = len(numbers)
    return {
        name: Feature(np.array(found, np.float32 if is_float.get(name) else np.int64), counts[name])
        for name, found in values.items()
    }


# Each field is (number, type, whether it repeats). First comes TensorFlow's example.proto. The
# "Merged" messages are the same bytes, seen as `_decode_together` needs them.
_SCHEMA = {
    "Example": {"features": (1, "Features", False)},
    "Features": {"feature": (1, "Entry", True)},
    "Entry": {"key": (1, "bytes", False), "value": (2, "Feature", False)},
    "Feature": {
        "strings": (1, "Bytes", False),
        "floats": (2, "Floats", False),
        "ints": (3, "Ints", False),
    },
    "Bytes": {"value": (1, "bytes", True)},
    "Floats": {"value": (1, "float", True)},
    "Ints": {"value": (1, "int64", True)},
    "Merged": {"features": (1, "MergedFeatures", False)},
    "MergedFeatures": {"feature": (1, "MergedEntry", False)},
    "MergedEntry": {"key": (1, "bytes", True), "value": (2, "bytes", True)},
    "MergedFeature": {"floats": (2, "Bytes", False), "ints": (3, "Bytes", False)},
}


@functools.cache
def _message_classes() -> dict[str, Any]:
    """Build `_SCHEMA` in a private pool, so that nothing clashes with TensorFlow's messages."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind, repeats) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
