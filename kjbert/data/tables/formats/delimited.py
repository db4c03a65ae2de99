"""Reads CSV and TSV files, detecting their separator and how they treat quotes."""

import csv
import itertools
import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from kjbert.data.tables import limits
from kjbert.data.tables.formats import labelled_lines
from kjbert.data.tables.formats.header import TITLE_ROWS, known_names, table_from_grid
from kjbert.data.tables.formats.text_stream import UNDECODED, UNDECODED_PROBLEM, undecoded_line
from kjbert.data.tables.table import SAMPLE_ROWS, Hints, Row, Table

log = logging.getLogger(__name__)

# On a tie the earlier wins: commas also stand in texts and in decimals.
SEPARATORS = ("\t", ";", ",", "|")
ONE_COLUMN = "\x1f"  # stands for the separator of a file that has none


@dataclass(frozen=True)
class Dialect:
    """How a delimited file separates and quotes its cells."""

    separator: str
    width: int = 0  # the usual number of cells; 0 while it is unknown
    padded: bool = False  # a space follows each separator
    # Whether quotes enclose cells, as in CSV, or are plain text, as in many TSV files.
    # None means that the sample did not show which, so each row is judged alone.
    quoted: bool | None = None
    single_quoted: bool = False  # as Weka and SQL enclose a cell


_WHOLE_LINES = Dialect(ONE_COLUMN, 1, quoted=False)


def read_lines(name: str, lines: Iterator[str]) -> Table:
    """Return a table in which each line is one text."""
    return Table(name, ("text",), True, _records(lines, _WHOLE_LINES))


def read_delimited(name: str, lines: Iterator[str], ending: str, hints: Hints) -> Table:
    """Return the table in `lines`. `ending` is the file's extension, such as ".csv"."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    head: list[str] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= 4 * SAMPLE_ROWS or (size > 1_000_000 and len(head) > TITLE_ROWS):
            break
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*', head[0]) if head else None
    if hint:
        head[0] = ""
    lines, filled = itertools.chain(head, lines), [line for line in head if line.strip()]
    dialect = Dialect(ONE_COLUMN, 1, quoted=ending == ".csv" or _quoting(head, ONE_COLUMN))
    if not hints.one_column:
        if splitter := labelled_lines.fasttext_splitter(filled):
            return labelled_lines.table_from_lines(name, _records(lines, _WHOLE_LINES), splitter)
        dialect = _sniff(head, hint[1] if hint else None, ending, hints.keys) or dialect
        if dialect.width == 1 and (splitter := labelled_lines.plain_splitter(filled, hints)):
            return labelled_lines.table_from_lines(name, _records(lines, dialect, name), splitter)
    if hints.plain_quotes and dialect.separator == "\t":
        dialect = replace(dialect, quoted=False)
    rows = _records(lines, dialect, name)
    return table_from_grid(name, rows, hints.keys, separator=dialect.separator)


def _sniff(
    head: list[str], hint: str | None, ending: str, expected: Collection[str]
) -> Dialect | None:
    """Return the dialect that fits the first lines best, or None for a file of one column."""
    best = None
    best_score = (False, 0.0)
    for separator in (hint,) if hint else SEPARATORS:
        lines = [line for line in head if separator in line]
        if not lines:
            continue
        padded = separator != "\t" and all(f"{separator} " in line for line in lines)
        quoted = _quoting(head, separator) if separator == "\t" else True
        trial = Dialect(separator, 0, padded, quoted)
        if separator != "\t" and _needs_single_quotes(head, trial):
            trial = replace(trial, single_quoted=True)
        grid = [[str(cell) for cell in row.cells] for row in _records(head, trial)]
        widths = Counter(len(cells) for cells in grid if len(cells) > 1)
        if not widths:
            continue
        width, count = widths.most_common(1)[0]
        top = next(i for i, cells in enumerate(grid) if len(cells) > 1)
        named = any(
            len(cells) > 1 and known_names(cells, expected) >= (1 if i == top else 2)
            for i, cells in enumerate(grid[:TITLE_ROWS])
        ) and (count >= 0.3 * len(grid) or top == 0)
        share = count / len(grid)
        if not named and not hint and _is_prose(grid, trial, share, ending, expected):
            continue
        if (named, share) > best_score:
            best, best_score = replace(trial, width=width), (named, share)
    return best


def _is_prose(
    grid: list[list[str]], dialect: Dialect, share: float, ending: str, expected: Collection[str]
) -> bool:
    """Return whether the separator is only punctuation in the texts of a one-column file."""
    if share < 0.5 or (len(grid[0]) == 1 and known_names(grid[0], expected)):
        return True
    if dialect.padded:  # as commas are in sentences; a table then shows itself by repeats
        last = [cells[-1] for cells in grid if len(cells) > 1]
        first = [cells[0] for cells in grid if len(cells) > 1]
        repeats = min(len(set(last)), len(set(first))) <= len(last) / 2
        return share < 0.9 or ending != ".csv" or not (repeats or len(grid) >= 10)
    gaps = [cell.startswith(" ") for cells in grid for cell in cells[1:]]
    return share < 0.9 and dialect.separator != "\t" and sum(gaps) > 0.9 * len(gaps)


def _needs_single_quotes(head: list[str], dialect: Dialect) -> bool:
    """Return whether more rows have the usual number of cells if ' encloses cells."""
    if not any(line.startswith("'") or f"{dialect.separator}'" in line for line in head):
        return False

    def whole_rows(trial: Dialect) -> int:
        widths = Counter(len(row.cells) for row in _records(head, trial) if not row.problem)
        return max(widths.values(), default=0)

    return whole_rows(replace(dialect, single_quoted=True)) > whole_rows(dialect)


def _single_quoted(line: str, separator: str) -> list[str] | None:
    """Split a line in which ' encloses cells, or return None. Apostrophes need no escape."""
    gap = re.escape(separator)
    found = re.findall(rf"(?:^|{gap})(?:(')(.*?)(?<!\\)'(?={gap}|$)|([^{gap}]*))", line)
    if not any(quote for quote, _, _ in found):
        return None
    return [re.sub(r"['\\]'", "'", inner) if quote else bare for quote, inner, bare in found]


def _quoting(head: list[str], separator: str) -> bool | None:
    """Return whether a TSV file follows CSV's rules for quotes, or None if nothing shows it."""
    text = "\n".join(head)
    enclosed = re.compile(rf'(?<![^\n{separator}])"[^"]*(?:""[^"]*)*"(?![^\n{separator}])')
    cells = enclosed.findall(text)
    doubled = sum('""' in cell[1:-1] for cell in cells)
    loose = sum('"' in line for line in enclosed.sub("", text).split("\n"))
    if doubled > loose:
        return True
    return False if loose > len(cells) else None


class _Lines:
    """Numbered lines for `csv.reader`. Lines that a stray quote swallowed can be put back."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.numbered = enumerate(lines, 1)
        self.returned: deque[tuple[int, str]] = deque()
        self.taken: list[tuple[int, str]] = []  # by the csv module, for the current row
        self.size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self.size > limits.ROW_CHARACTERS:
            raise StopIteration
        item = self.returned.popleft() if self.returned else next(self.numbered)
        self.taken.append(item)
        self.size += len(item[1]) + 1
        return item[1] + "\n"

    def put_back_all_but_first(self) -> None:
        self.returned.extendleft(reversed(self.taken[1:]))


def _records(lines: Iterable[str], dialect: Dialect, name: str | None = None) -> Iterator[Row]:
    """Yield the rows that are not blank. Without a `name` this is a trial, and logs nothing."""
    separator, source = dialect.separator, _Lines(lines)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=dialect.padded, strict=True)
    doubtful_line = 0
    # The loop runs for millions of lines, so all that a plain line needs is in local variables.
    returned, numbered, new_row = source.returned, source.numbered, tuple.__new__
    is_plain, padded, single = dialect.quoted is False, dialect.padded, dialect.single_quoted
    while item := returned.popleft() if returned else next(numbered, None):
        number, line = item
        problem = None
        if single and "'" in line and (enclosed := _single_quoted(line, separator)):
            cells = enclosed
        elif is_plain or '"' not in line:
            cells = line.split(separator)
            if padded:
                cells = [cell.lstrip(" ") for cell in cells]
        else:
            source.returned.appendleft(item)
            source.taken, source.size = [], 0
            try:
                cells = next(reader)
            except csv.Error:
                source.put_back_all_but_first()
                cells, problem = _loosely_quoted(line, dialect)
            else:
                if len(source.taken) > 1 and _could_be_rows(source.taken, dialect):
                    doubtful_line = doubtful_line or number
                    if dialect.quoted is None:
                        source.put_back_all_but_first()
                        cells = line.split(separator)
            line = "".join(cells)
        if not (cells[0].strip() or "".join(cells).strip()) and (
            dialect.width != 1 or item[1] != '""'
        ):
            continue
        if not line.isascii() and UNDECODED.search(line):
            problem, number = UNDECODED_PROBLEM, number + undecoded_line(line) - 1
        elif len(line) > limits.CELL_CHARACTERS and max(map(len, cells)) > limits.CELL_CHARACTERS:
            problem = limits.LONG_CELL
        yield new_row(Row, (number, cells, problem))
    if doubtful_line and name:
        log.warning(
            "%s, line %d: a quote opens here and closes on a later line, and each of those lines "
            "could be a row. They are read as %s. Check them.",
            name,
            doubtful_line,
            "one row" if dialect.quoted else "separate rows",
        )


def _loosely_quoted(line: str, dialect: Dialect) -> tuple[list[str], str | None]:
    """Split a line that breaks CSV's rules for quotes. Return its cells and any problem."""
    separator = dialect.separator
    if separator in ("\t", ONE_COLUMN):
        return line.split(separator), None
    # Database exports write a quote as \", and people type spaces after a closing one.
    mended = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line.replace('\\"', '""'))
    try:
        cells = next(csv.reader([mended], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(separator)
        if line.count('"') % 2 or len(cells) != dialect.width:
            return cells, 'a quote is not closed. Close it, and write a quote in a text as ""'
    return cells, None


def _could_be_rows(lines: list[tuple[int, str]], dialect: Dialect) -> bool:
    """Return whether a quoted cell over several lines may be two stray quotes in separate rows."""
    if not dialect.width:
        return False
    # In a sentence a space follows a comma; between cells none does.
    gap = re.escape(dialect.separator) + ("" if dialect.separator == "\t" else "(?! )")
    return all(len(re.findall(gap, line)) == dialect.width - 1 for _, line in lines if line)
