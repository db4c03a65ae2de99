"""Keeps a user's text from being run as a formula when a CSV or TSV file is opened."""

import re

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet takes the quotes off a cell before it looks for a formula.
_FORMULA = re.compile(r'[\t\r]|["\s]*[=+\-@＝＋－＠]')


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell
