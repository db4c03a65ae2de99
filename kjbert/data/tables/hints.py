"""What is known of a table before it is opened."""

from collections.abc import Sequence
from dataclasses import dataclass

from kjbert.data.tables.columns.names import name_key


@dataclass(frozen=True)
class Hints:
    names: Sequence[str | None] = ()  # that its header may hold
    labels: tuple[str, ...] = ()  # of the task, if that is known
    needs_label: bool = False
    split: str = "test"  # which one to read, of a file or folder that holds several
    encoding: str | None = None
    sheet: str | None = None
    plain_quotes: bool = False  # a TSV file's quotes are all part of its texts, as in GLUE's
    one_column: bool = False  # so no separator is looked for
    # What a line of text is, where the task tells: a "row", a "word" or a whole "text".
    line_is: str | None = None

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(name_key(n) for n in self.names if n and not n.strip().isdecimal())
