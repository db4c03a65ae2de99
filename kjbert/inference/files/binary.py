"""Encodes any number of rows as a Parquet or .npy file, a piece of bytes at a time."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kjbert.storage.disk import reporting_full_disk

_PIECE_BYTES = 16 << 20  # of a row group, or of what is copied at a time


def parquet_pieces(
    columns: Sequence[str],
    prediction_columns: Sequence[str],
    chunks: Iterable[Sequence[Sequence[Any]]],
) -> Iterator[bytes]:
    """Yield a Parquet file. `prediction_columns` get types by their names, and others are text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    text, number, integer = pa.string(), pa.float64(), pa.int64()
    entity = {"label": text, "start": integer, "end": integer, "text": text, "confidence": number}
    types = entity | {
        "score": number,
        "rank": integer,
        "abstained": pa.bool_(),
        "truncated": pa.bool_(),
        "labels": pa.list_(text),
        "entities": pa.list_(pa.struct(entity)),
        "embedding": pa.list_(pa.float32()),
    }
    by_name = {
        name: number if "probability" in name else types.get(name, text)
        for name in prediction_columns
    }
    schema = pa.schema({name: by_name.get(name, text) for name in columns})
    sink, batches, size = io.BytesIO(), [], 0

    def written() -> bytes:
        piece = sink.getvalue()
        sink.truncate(sink.seek(0))  # pyarrow keeps its own count of the position
        return piece

    with pq.ParquetWriter(sink, schema) as writer:
        for rows in chunks:
            batches.append(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
            if (size := size + batches[-1].nbytes) >= _PIECE_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, size = [], 0
                yield written()
        if batches:
            writer.write_table(pa.Table.from_batches(batches))
    yield written()


def npy_pieces(chunks: Iterable[Sequence[np.ndarray | None]], width: int) -> Iterator[bytes]:
    """Yield an .npy file of float32 [rows, width], with NaN in place of a row that is None."""
    missing, total, header = np.full(width, np.nan), 0, io.BytesIO()
    # The header holds the number of rows, so they wait on disk until it is known.
    with reporting_full_disk(tempfile.gettempdir()), tempfile.TemporaryFile() as spool:
        for rows in chunks:
            spool.write(np.array([missing if row is None else row for row in rows], "<f4").data)
            total += len(rows)
        layout = {"descr": "<f4", "fortran_order": False, "shape": (total, width)}
        np.lib.format.write_array_header_1_0(header, layout)
        yield header.getvalue()
        spool.seek(0)
        yield from iter(lambda: spool.read(_PIECE_BYTES), b"")
