"""Parquet and .npy files, as pieces to be written in turn, from any number of rows."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kjbert.storage.disk import reporting_full_disk

_PIECE_BYTES = 16 << 20  # of a row group, or of what is copied at a time


def parquet_pieces(
    columns: Sequence[str], own: Sequence[str], chunks: Iterable[Sequence[Sequence[Any]]]
) -> Iterator[bytes]:
    """The `own` columns have the types of their names. The others are text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    text, number, place = pa.string(), pa.float64(), pa.int64()
    entity = {"label": text, "start": place, "end": place, "text": text, "confidence": number}
    types = entity | {
        "score": number,
        "abstained": pa.bool_(),
        "truncated": pa.bool_(),
        "labels": pa.list_(text),
        "entities": pa.list_(pa.struct(entity)),
        "embedding": pa.list_(pa.float32()),
    }
    typed = {name: number if "probability" in name else types.get(name, text) for name in own}
    schema = pa.schema({name: typed.get(name, text) for name in columns})
    sink, held, size = io.BytesIO(), [], 0

    def written() -> bytes:
        piece = sink.getvalue()
        sink.truncate(sink.seek(0))  # pyarrow keeps its own count of the position
        return piece

    with pq.ParquetWriter(sink, schema) as writer:
        for rows in chunks:
            held.append(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
            if (size := size + held[-1].nbytes) >= _PIECE_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held, size = [], 0
                yield written()
        if held:
            writer.write_table(pa.Table.from_batches(held))
    yield written()


def npy_pieces(chunks: Iterable[Sequence[np.ndarray | None]], width: int) -> Iterator[bytes]:
    """A row that is None is all NaN. The rows wait on disk, since their number comes first."""
    missing, total, header = np.full(width, np.nan), 0, io.BytesIO()
    with reporting_full_disk(tempfile.gettempdir()), tempfile.TemporaryFile() as waiting:
        for rows in chunks:
            waiting.write(np.array([missing if row is None else row for row in rows], "<f4").data)
            total += len(rows)
        layout = {"descr": "<f4", "fortran_order": False, "shape": (total, width)}
        np.lib.format.write_array_header_1_0(header, layout)
        yield header.getvalue()
        waiting.seek(0)
        yield from iter(lambda: waiting.read(_PIECE_BYTES), b"")
