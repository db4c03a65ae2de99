"""Numbers as people write them."""

import re
import unicodedata

_POINT = re.compile(r"[-+]?(?:(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_COMMA = re.compile(r"[-+]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+)(?:[eE][-+]?\d+)?")


def readings(text: str) -> tuple[float | None, float | None]:
    """The value of `text` with a decimal point and with a decimal comma, where it has one."""
    if len(text) > 60:
        return None, None
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text.strip())
    point = comma = None
    if _POINT.fullmatch(text) and not re.match(r"[-+]?0\d*,", text):
        point = float(text.replace(",", ""))
    if _COMMA.fullmatch(text):
        comma = float(text.replace(".", "").replace(",", "."))
    return point, comma


def is_number(text: str) -> bool:
    return readings(text) != (None, None)
