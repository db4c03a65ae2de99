"""Statistics of a column's sampled values, from which its role is inferred."""

import re
from collections.abc import Collection
from functools import cached_property

from kjbert.data.tables.columns import names
from kjbert.data.tables.labels.cells import is_number, parse_mark
from kjbert.data.tables.table import Table, cell_text

UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_CODE = re.compile(r"(?=.*\d)[A-Za-z\d_#/:-]+|[a-f]{6,}")
_DATE = re.compile(r"(?=.*\b(?:19|20)\d\d(?!\d))(?=(?:.*\b\d){2}).{8,40}")


def word_count(text: str) -> float:
    """Count the words of `text`. In scripts without spaces, two characters count as a word."""
    spaced = sum(any(map(str.isalpha, word)) for word in text.split())
    return spaced + len(UNSPACED.findall(text)) / 2


class ColumnProfile:
    """The name of the column `index`, and properties of its values in the table's sample."""

    def __init__(self, table: Table, index: int) -> None:
        self.index, self.name = index, table.columns[index]
        self.key = names.name_key(self.name)
        self.inner_key = names.name_key(self.name.rpartition(".")[2])  # of "outer.inner"
        self.cells = [cells[index] for cells in table.sample]
        self.is_list = any(isinstance(cell, tuple) for cell in self.cells)
        self.values = [v for cell in self.cells if (v := cell_text(cell)[:300].strip())]
        self.distinct = len(set(self.values))
        self.unique = self.distinct == len(self.values)

    @cached_property
    def words(self) -> float:
        """The mean number of words in a value."""
        return sum(map(word_count, self.values)) / max(len(self.values), 1)

    @cached_property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @cached_property
    def is_binary(self) -> bool:
        return not self.is_list and all(parse_mark(value) is not None for value in self.values)

    @cached_property
    def is_date(self) -> bool:
        dated = bool(self.values) and all(map(_DATE.fullmatch, self.values))
        return dated and not any(map(is_number, self.values))

    @cached_property
    def is_id(self) -> bool:
        if names.is_id_name(self.name):
            return True
        if self.key in names.KNOWN or not self.unique or self.distinct <= 2:
            return False
        codes = [bool(_CODE.fullmatch(value)) for value in self.values]
        # Some random codes of one length have no digit.
        alike = len(set(map(len, self.values))) == 1 and all(map(str.isalnum, self.values))
        return all(codes) or (alike and any(codes))

    @cached_property
    def is_wordy(self) -> bool:
        """Whether the column could hold text at all."""
        return self.words >= 0.5 and not (self.is_id or self.is_list or self.is_date)

    @cached_property
    def is_prose(self) -> bool:
        varied = self.distinct > len(self.values) / 2 or self.words >= 4
        return self.is_wordy and self.words >= 2 and varied

    @cached_property
    def has_sentences(self) -> bool:
        return self.is_prose and self.words >= 4


def profile_columns(table: Table, taken: Collection[int | None]) -> list[ColumnProfile]:
    """Profile the columns that are not `taken`, except empty ones with an unknown name."""
    profiles = (ColumnProfile(table, i) for i in range(len(table.columns)) if i not in taken)
    return [p for p in profiles if p.values or p.key in names.KNOWN]
