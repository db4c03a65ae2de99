"""Formats numbers, lists, times and users' text for messages, reports and tables."""

import re
from collections.abc import Iterable

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet takes the quotes off a cell before it looks for a formula.
_FORMULA = re.compile(r'[\t\r]|["\s]*[=+\-@＝＋－＠]')


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def shorten(text: str, size: int = 60) -> str:
    """Cut `text` to `size` characters, ending it with "..." if it was longer."""
    return text if len(text) <= size else text[: size - 3] + "..."


def elide(text: str, limit: int) -> str:
    """Cut the middle out of a long text: names that differ often do so only at one end."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 1]}…{text[len(text) - tail :]}"


def listing(items: Iterable[str], *, quote: bool = True, most: int = 20) -> str:
    """Join the first `most` of `items` with commas, and say how many more there are."""
    items = list(items)
    shown = [repr(shorten(item)) if quote else item for item in items[:most]]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(shown) + more


def duration(seconds: float) -> str:
    """Return a time in its two largest units, such as "3 min 20 s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell
