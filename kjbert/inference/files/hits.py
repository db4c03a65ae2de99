"""Encodes the results of a search, with a row for each query and document."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kjbert.data.tables.formats.records import scalar_text
from kjbert.inference.files.binary import parquet_pieces
from kjbert.inference.files.writers import Record, delimited, json_line

_NUMBERS = ("rank", "score")


def hit_pieces(
    file_format: str, columns: Sequence[str], by_query: Iterable[Sequence[Record]]
) -> Iterator[bytes]:
    """Yield the bytes of a file with the records of each query. They have the keys `columns`."""
    if file_format == "jsonl":
        yield from ("".join(map(json_line, records)).encode() for records in by_query)
        return
    chunks = ([[_cell(record, name) for name in columns] for record in each] for each in by_query)
    if file_format == "parquet":
        yield from parquet_pieces(columns, _NUMBERS, chunks)
        return
    header = [list(columns)]  # It waits for the first results, as those may fail.
    for rows in itertools.chain(chunks, [[]]):
        texts = ([scalar_text(cell) for cell in row] for row in (*header, *rows))
        yield delimited(texts, "," if file_format == "csv" else "\t").encode()
        header = []


def _cell(record: Record, name: str) -> Any:
    value = record[name]
    if name in _NUMBERS or value is None or isinstance(value, str):
        return value
    return json_line(value).rstrip("\n")
