"""HTML and SVG elements in which a plain string can only ever be text."""

import html
import re
from dataclasses import dataclass

# What XML forbids or UTF-8 cannot hold; one of them would make a whole .svg file unreadable.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Attribute = str | float | None


@dataclass(frozen=True)
class Markup:
    """Finished markup. `str()` gives its source, which for a plot is a whole .svg file."""

    source: str

    def __str__(self) -> str:
        return self.source


def element(tag: str, *children: "Markup | str", **attributes: Attribute) -> Markup:
    """Build an element. `font_size` is written `font-size`, `class_` `class`; None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    inner = "".join(c.source if isinstance(c, Markup) else escape(c) for c in children)
    return Markup(f"<{tag}{written}>{inner}</{tag}>")


def escape(text: str) -> str:
    """Escape text for HTML and XML, and replace the characters that they cannot hold."""
    return html.escape(_UNWRITABLE.sub("\ufffd", text))


def number(value: float) -> str:
    """Write a number for reading: whole numbers in full, others to about four digits."""
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:  # so that 3e-4 looks like 5e-5
        return re.sub(r"\.?0*e-0*", "e-", f"{value:.3e}")
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0.0:.4g}")


def _attribute(value: str | float) -> str:
    return escape(value) if isinstance(value, str) else f"{round(float(value), 2):g}"
