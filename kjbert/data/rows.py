"""Rows of text with their origins, and the record of which rows a model has seen."""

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
    """The texts of a split, and their origins. A field is empty if the source does not give it."""

    texts: Sequence[tuple[str, ...]] = ()  # one or two texts in each row
    files: Sequence[str] = ()
    lines: Sequence[int] = ()  # from 1; where a file has no lines, its rows or records
    ids: Sequence[str] = ()

    def take(self, indices: np.ndarray) -> "TextRows":
        """Return the rows at `indices`, in that order."""
        wanted = indices.tolist()
        taken = TextRows(*(list(map(c.__getitem__, wanted)) if c else () for c in self.columns))
        if "keys" in vars(self):  # keep the cached hashes: a million take a second
            vars(taken)["keys"] = self.keys[indices]
        return taken

    @property
    def columns(self) -> list[Sequence[Any]]:
        """The four fields, in order."""
        return [self.texts, self.files, self.lines, self.ids]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each row's texts that ignores case and spaces. Jobs store these."""
        lowered = map(str.lower, map("\t".join, self.texts))
        plain = map(operator.methodcaller("translate", None, b" "), map(_BYTES, lowered))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, plain), np.uint64, len(self.texts))

    def originals(self) -> np.ndarray:
        """Return, for each row, the index of the first row with the same key."""
        _, first, group = np.unique(self.keys, return_index=True, return_inverse=True)
        return first[group]

    def place(self, i: int) -> str:
        """Describe row `i` for a message, as in "train.csv, line 7"."""
        return f"{self.files[i]}, line {self.lines[i]}" if self.files else f"row {i + 1}"

    def origin(self, index: int) -> tuple[str, str, int | str]:
        """Return a row's id, file and line. Each is "" if it is unknown."""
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
        validated = np.union1d(self.validated, other.validated)
        return RowHistory(trained, np.setdiff1d(validated, trained))
