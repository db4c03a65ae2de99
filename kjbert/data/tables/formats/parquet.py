"""Reads Parquet files, a batch of rows at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from kjbert.data.tables import limits
from kjbert.data.tables.formats.records import Record, table_from_records
from kjbert.data.tables.labels.parser import clean
from kjbert.data.tables.table import Table
from kjbert.errors import InputError


def read_parquet(name: str, file: IO[bytes]) -> Table:
    """Return the table in a Parquet file, with the class names in its metadata."""
    classes: dict[str, tuple[str, ...]] = {}
    table = table_from_records(name, _records(name, file, classes), "row")
    table.classes = classes  # filled as the first rows were read
    return table


def class_names(metadata: dict[bytes, bytes] | None) -> dict[str, tuple[str, ...]]:
    """Return the class names of each column that Hugging Face's metadata calls a ClassLabel."""
    by_column = {}
    # Most files have no such metadata, and metadata in another form is ignored.
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError):
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel":
                by_column[column] = tuple(map(clean, feature["names"]))
    return {column: names for column, names in by_column.items() if len(set(names)) == len(names)}


def _as_dicts(batch: Any) -> list[dict[str, Any] | None]:
    """Return the rows of a record batch, with None for one whose text has a damaged byte."""
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        if len(batch) == 1:
            return [None]
        return [row for i in range(len(batch)) for row in _as_dicts(batch.slice(i, 1))]


def _records(name: str, file: IO[bytes], classes: dict[str, tuple[str, ...]]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        stored = file.seek(0, os.SEEK_END)
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        classes.update(class_names(parquet.schema_arrow.metadata))
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        limits.check_expansion(name, stored, sum(group.total_byte_size for group in groups))
        # pandas stores the index of a filtered frame as a column that nobody asked for.
        columns = [c for c in parquet.schema_arrow.names if not c.startswith("__index_level_")]
        if len(set(columns)) < len(columns):
            raise InputError(f"{name} has two columns of the same name. Rename one.")
        for batch in parquet.iter_batches(256, columns=columns, use_threads=False):
            for i, field in enumerate(batch.schema):
                # As text a float32 0.1 stays 0.1, and nanoseconds need no pandas.
                if pa.types.is_float32(field.type):
                    exact = batch[i].cast(pa.string()).cast(pa.float64())
                    batch = batch.set_column(i, field.name, exact)
                elif pa.types.is_timestamp(field.type) and field.type.unit == "ns":
                    batch = batch.set_column(i, field.name, batch[i].cast(pa.string()))
            for record in _as_dicts(batch):
                number += 1
                yield number, record, None if record else "a text is not UTF-8. Correct it"
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be read as Parquet ({reason}). Save it again.") from None
