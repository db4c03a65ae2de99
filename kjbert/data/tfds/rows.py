"""Reads the rows of a text data set in TensorFlow Datasets (TFDS) as plain Python values.

TFDS only locates and describes the records. Decoding them here needs no TensorFlow.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kjbert.data.tfds.prepare import open_builder
from kjbert.data.tfrecord.file import read_records
from kjbert.data.tfrecord.tf_example import MalformedRecord, decode_example
from kjbert.errors import InputError

_REMEDY = "Delete the data set's folder to prepare it again."


@dataclass(frozen=True)
class _Column:
    is_list: bool
    is_bool: bool = False
    label_names: tuple[str, ...] | None = None

    def decode(self, stored: Sequence[Any]) -> object:
        values = [self._decode_one(value) for value in stored]
        return values if self.is_list else values[0] if values else None

    def _decode_one(self, value: Any) -> object:
        if self.label_names is not None:
            return None if value < 0 else self.label_names[value]
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return bool(value) if self.is_bool else value


def tfds_splits(name: str, data_dir: str | None) -> list[str]:
    """Return the names of the data set's splits."""
    with open_builder(name, data_dir) as builder:
        return list(builder.info.splits)


def tfds_label_names(name: str, data_dir: str | None) -> dict[str, tuple[str, ...]]:
    """Return the class names of each feature that is a class label, or a list of them."""
    with open_builder(name, data_dir) as builder:
        columns = _columns(builder.info.features)
    return {key: c.label_names for key, c in columns.items() if c.label_names is not None}


def read_tfds_rows(name: str, data_dir: str | None, split: str) -> Iterator[dict[str, object]]:
    """Yield a split, or a slice such as "train[:10%]": by `idx` if it has one, else as stored.

    Text is `str`, a class label is its name (None if hidden), and a sequence is a list. Nested
    features are named "outer/inner". Images, sound and other tensors are left out.
    """
    with open_builder(name, data_dir) as builder:
        columns = _columns(builder.info.features)
        stored_as = getattr(builder.info.file_format, "value", "tfrecord")
        try:
            shards = builder.info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError):
            known = ", ".join(builder.info.splits)
            raise InputError(f"{name} has no split {split!r}. Its splits are {known}.") from None
        if stored_as not in _READERS:
            raise InputError(
                f"{builder.data_dir} is prepared as {stored_as}, but only array_record and "
                "tfrecord are read. Give another --tfds_data_dir, where it is prepared anew."
            )
    rows = (row for shard in shards for row in _read_shard(shard, stored_as, columns))
    if "idx" in columns and not columns["idx"].is_list:
        # TFDS shuffles as it prepares, and the test set's predictions must be in GLUE's order.
        yield from sorted(rows, key=lambda row: row["idx"])
    else:
        yield from rows


def _columns(feature: Any, name: str = "", is_list: bool = False) -> dict[str, _Column]:
    from tensorflow_datasets.core import features

    if isinstance(feature, features.FeaturesDict):
        columns = {}
        for key in sorted(feature.keys()):
            columns.update(_columns(feature[key], f"{name}/{key}" if name else key, is_list))
        return columns
    if isinstance(feature, features.Sequence):
        return {} if is_list else _columns(feature.feature, name, is_list=True)
    if isinstance(feature, features.ClassLabel):
        return {name: _Column(is_list, label_names=tuple(feature.names))}
    if isinstance(feature, features.Text):
        return {name: _Column(is_list)}
    if isinstance(feature, features.Tensor) and feature.shape == ():
        return {name: _Column(is_list, is_bool=feature.np_dtype == np.bool_)}
    return {}


def _read_shard(shard: Any, stored_as: str, columns: dict[str, _Column]) -> Iterator[dict]:
    path = str(shard.filename)
    wanted = shard.take if shard.take >= 0 else shard.examples_in_shard - shard.skip
    number = shard.skip
    for record in itertools.islice(_READERS[stored_as](path), shard.skip, shard.skip + wanted):
        number += 1
        try:
            stored = decode_example(record)
            yield {key: column.decode(stored.get(key, ())) for key, column in columns.items()}
        except (MalformedRecord, IndexError, TypeError):
            raise InputError(
                f"{path}, record {number}: it does not fit the data set's features. {_REMEDY}"
            ) from None
    if number < shard.skip + wanted:
        raise InputError(f"{path} ends after {number} records, which is too soon. {_REMEDY}")


def _read_array_records(path: str) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ModuleNotFoundError:
        raise InputError(
            f"{path} needs the package array_record, which is not installed and exists only for "
            "Linux. Give a new folder as --tfds_data_dir, where the set is prepared without it."
        ) from None
    try:
        reader = ArrayRecordReader(path)
        count = reader.num_records()
        for start in range(0, count, 4096):
            yield from reader.read(start, min(start + 4096, count))
        reader.close()
    except RuntimeError as error:
        raise InputError(f"{path} cannot be read ({error}). {_REMEDY}") from None


_READERS = {"array_record": _read_array_records, "tfrecord": read_records}
