"""Rows of text, with the place that each came from."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

_BYTES = operator.methodcaller("encode", "utf-8", "surrogatepass")


@dataclass(frozen=True)
class TextRows:
    """Each field has an item for every row, or none where the source does not tell."""

    texts: Sequence[tuple[str, ...]] = ()  # one or two
    files: Sequence[str] = ()
    lines: Sequence[int] = ()  # from 1; where a file has no lines, its rows or records
    ids: Sequence[str] = ()

    def take(self, indices: np.ndarray) -> "TextRows":
        wanted = indices.tolist()
        taken = TextRows(
            *(list(map(each.__getitem__, wanted)) if each else () for each in self.columns)
        )
        if "keys" in vars(self):  # a million take a second to find again
            vars(taken)["keys"] = self.keys[indices]
        return taken

    @property
    def columns(self) -> list[Sequence[Any]]:
        return [getattr(self, column.name) for column in dataclasses.fields(self)]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """Equal for copies of a row, whatever their case and spacing. Jobs store them."""
        lowered = map(str.lower, map("\t".join, self.texts))
        plain = map(operator.methodcaller("translate", None, b" "), map(_BYTES, lowered))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, plain), np.uint64, len(self.texts))

    def originals(self) -> np.ndarray:
        """For each row, the first of its copies."""
        _, first, group = np.unique(self.keys, return_index=True, return_inverse=True)
        return first[group]

    def place(self, index: int) -> str:
        return (
            f"{self.files[index]}, line {self.lines[index]}" if self.files else f"row {index + 1}"
        )

    def origin(self, index: int) -> tuple[str, str, int | str]:
        """A row's id, file and line, each empty if it is unknown."""
        id_, file = (column[index] if column else "" for column in (self.ids, self.files))
        return id_, file, self.lines[index] if self.lines else ""


@dataclass(frozen=True, eq=False)
class RowHistory:
    """The `TextRows.keys` of the rows that a model was trained on, and of its validation rows."""

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    validated: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    def __bool__(self) -> bool:
        return bool(len(self.trained))

    def joined(self, other: "RowHistory") -> "RowHistory":
        """Return the history of a model that has learnt from both."""
        trained = np.union1d(self.trained, other.trained)
        return RowHistory(
            trained, np.setdiff1d(np.union1d(self.validated, other.validated), trained)
        )
