"""The shapes that plots are made of. Lengths are pixels, from the top left corner."""

import math
import unicodedata
from collections.abc import Sequence

from kjbert.reports.markup import Attribute, Markup, element
from kjbert.wording import elide

WIDTH = 520  # two fit side by side on a page


def picture(title: str, height: float, parts: Sequence[Markup]) -> Markup:
    height = math.ceil(height)
    return element(
        "svg",
        element("title", title),
        element("rect", width=WIDTH, height=height, rx=6, fill="#fff"),
        element("text", elide(title, 62), x=12, y=22, font_size=13, font_weight="bold"),
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {height}",
        width=WIDTH,
        height=height,
        role="img",
        fill="#1f2328",
        font_family="Helvetica, Arial, sans-serif",
        font_size=11.5,
    )


def text(words: str, x: float, y: float, anchor: str | None = None, angle: int = 0) -> Markup:
    turn = f"rotate({angle} {x:.1f} {y:.1f})" if angle else None
    return element("text", words, x=x, y=y, text_anchor=anchor, transform=turn)


def line(x1: float, y1: float, x2: float, y2: float, colour: str, **style: Attribute) -> Markup:
    return element("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, **style)


def dot(x: float, y: float, radius: float, **style: Attribute) -> Markup:
    return element("circle", cx=x, cy=y, r=radius, **style)


def text_width(words: str) -> int:
    """Estimate pixels generously: the reader's fonts are unknown."""
    return math.ceil(sum(12 if unicodedata.east_asian_width(c) in "WF" else 6.8 for c in words))
