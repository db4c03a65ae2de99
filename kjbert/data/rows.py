"""Rows of text, with the place that each came from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Each field has an item for every row, or none where the source does not tell."""

    texts: Sequence[tuple[str, ...]] = ()  # one or two
    files: Sequence[str] = ()
    lines: Sequence[int] = ()  # from 1; where a file has no lines, its rows or records
    ids: Sequence[str] = ()

    def take(self, indices: np.ndarray) -> "Rows":
        wanted = indices.tolist()
        columns = (getattr(self, field.name) for field in dataclasses.fields(self))
        return Rows(*([column[i] for i in wanted] if column else () for column in columns))

    def origin(self, index: int) -> tuple[str, str, int | str]:
        """A row's id, file and line, each empty if it is unknown."""
        id_, file = (column[index] if column else "" for column in (self.ids, self.files))
        return id_, file, self.lines[index] if self.lines else ""
