"""One HTML page that needs nothing else, runs nothing and fetches nothing.

    render_page("Sweep", section("Scores", table(["Rate", "F1"], [[2e-5, 0.91]]), plots(plot)))

Every string is escaped; only what these functions and the plots return counts as markup.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np

from kjbert.reports.markup import Markup, element, number

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_STYLE = """
:root{color-scheme:light dark;--ink:#1f2328;--soft:#59636e;--ground:#fff;--rule:#d8dde3;
--panel:#f5f7f9;--warn:#fff4dc;--shade:86,180,233}
@media (prefers-color-scheme:dark){:root{--ink:#e6edf3;--soft:#9aa5b1;--ground:#14181d;
--rule:#363d46;--panel:#1e242b;--warn:#3a2d0e;--shade:0,114,178}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--ground);
max-width:1060px;margin:0 auto;padding:16px 20px 48px}
h1{font-size:26px;margin:12px 0}
h2{font-size:19px;margin:30px 0 10px;padding-bottom:4px;border-bottom:1px solid var(--rule)}
h1,h2,p,li{overflow-wrap:anywhere}
.flag{white-space:nowrap}
.lead{font-size:17px}
ol{padding-left:24px}li{margin:6px 0}li pre{margin:6px 0;padding:8px 12px}
.warning{background:var(--warn);border-left:4px solid #e69f00;padding:8px 12px}
.plots{display:flex;flex-wrap:wrap;gap:12px;align-items:flex-start;margin:12px 0}
svg{max-width:100%;height:auto;border:1px solid var(--rule);border-radius:6px}
.table{overflow-x:auto;margin:12px 0}
table{border-collapse:collapse;font-size:14px}
caption{text-align:left;color:var(--soft);padding-bottom:4px;min-width:20em}
th,td{padding:4px 12px;border-bottom:1px solid var(--rule);text-align:start;vertical-align:top}
th{background:var(--panel);vertical-align:bottom}
td{overflow-wrap:break-word;white-space:pre-line;max-width:36em}
.long{overflow-wrap:anywhere;min-width:12em}
.number{text-align:right;font-variant-numeric:tabular-nums}
td.number{white-space:nowrap}
.strong{font-weight:700}
.matrix td,.matrix th{border:1px solid var(--rule);text-align:center}
.matrix td:first-child{text-align:right;white-space:nowrap;background:var(--panel)}
.dense{font-size:11px}.dense td,.dense th{padding:2px 4px;min-width:1.4em}
.dense th span{writing-mode:vertical-rl;white-space:nowrap}
pre{background:var(--panel);padding:12px;font-size:13px;white-space:pre-wrap;overflow-wrap:anywhere}
mark{background:rgba(var(--shade),.35);color:inherit;padding:0 3px;border-radius:3px}
mark small{font-weight:700;font-size:10px}
summary{cursor:pointer;color:var(--soft)}
"""


@dataclass(frozen=True)
class Cell:
    """A table cell that needs more than its value."""

    value: str | float | Markup | None
    digits: int | None = None  # after the point; by default about four significant ones
    strong: bool = False
    shade: float = 0.0  # 0 to 1


Value = Cell | str | float | None


def render_page(title: str, *blocks: Markup) -> str:
    """Return the whole document, to be written as UTF-8."""
    head = (
        '<meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"{element('title', title)}<style>{_STYLE}</style>"
    )
    body = element("body", element("h1", title), *blocks)
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>\n{body}</html>\n'


def section(title: str, *blocks: Markup) -> Markup:
    """Return blocks under a heading."""
    return element("section", element("h2", title), *blocks)


def paragraph(*parts: Markup | str) -> Markup:
    """Return a paragraph of plain text and links."""
    return element("p", *parts)


def warning(text: str) -> Markup:
    """Return a paragraph that stands out as a warning."""
    return element("p", element("strong", "Warning: "), *_with_whole_flags(text), class_="warning")


def lead(text: str) -> Markup:
    """Return the paragraph that a reader should see first."""
    return element("p", text, class_="lead")


def link(name: str) -> Markup:
    """Return a link to the file of this name that lies beside the page."""
    return element("a", name, href=quote(name))


def numbered(items: Iterable[Sequence[Markup | str]]) -> Markup:
    """Return a numbered list. Each item is a sequence of texts and blocks."""
    return element("ol", *(element("li", *item) for item in items))


def command(words: Sequence[str]) -> Markup:
    """Return a shell command to copy. Its lines break only between its words."""
    return element("pre", *_with_whole_flags(" ".join(words)))


def preformatted(text: str) -> Markup:
    """Return text in a fixed-width font, with its line breaks kept."""
    return element("pre", text)


def marked(parts: Iterable[tuple[str, str]]) -> Cell:
    """Return a cell of text from pairs of a part and the name to highlight it with, if any."""
    shown = (
        element("mark", text, " ", element("small", name)) if name else text for text, name in parts
    )
    return Cell(element("span", *shown))


def folded(summary: str, *blocks: Markup) -> Markup:
    """Hide the blocks until the reader clicks on `summary`."""
    return element("details", element("summary", summary), *blocks)


def plots(*figures: Markup) -> Markup:
    """Set plots or small tables side by side, as many as fit."""
    return element("div", *figures, class_="plots")


def matrix(header: Sequence[str], rows: Iterable[Sequence[Value]]) -> Markup:
    """Make a ruled table whose first column names the rows; a wide one is set small."""
    wide = sum(len(name) + 3 for name in header) > 100 or len(header) > 13
    return table(header, rows, style="matrix dense" if wide else "matrix")


def table(
    header: Sequence[str], rows: Iterable[Sequence[Value]], caption: str = "", style: str = ""
) -> Markup:
    """Return a table. Numbers align right, None is a dash, and `header` may be empty."""
    cells = [[v if isinstance(v, Cell) else Cell(v) for v in row] for row in rows]
    numeric = {i for row in cells for i, cell in enumerate(row) if _is_number(cell.value)}
    parts = [element("caption", caption)] if caption else []
    if header:
        heads = (
            element("th", element("span", name, dir="auto"), class_=_classes(number=i in numeric))
            for i, name in enumerate(header)
        )
        parts.append(element("thead", element("tr", *heads)))
    lines = (element("tr", *(_cell(c, i in numeric) for i, c in enumerate(row))) for row in cells)
    parts.append(element("tbody", *lines))
    return element("div", element("table", *parts, class_=style or None), class_="table")


def _cell(cell: Cell, numeric: bool) -> Markup:
    if isinstance(cell.value, Markup):
        return element("td", cell.value, class_="long", dir="auto")
    value = cell.value.item() if isinstance(cell.value, np.generic) else cell.value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        text = "–"
    elif isinstance(value, str | bool):
        text = str(value)
    elif cell.digits is None or abs(value) >= 1e9:
        text = number(value)
    else:
        text = f"{value:,.{cell.digits}f}"
    long = len(text) > 30
    return element(
        "td",
        text,
        class_=_classes(number=numeric and not long, long=long, strong=cell.strong),
        dir=None if text.isascii() else "auto",
        style=f"background:rgba(var(--shade),{cell.shade:.2f})" if cell.shade else None,
    )


def _with_whole_flags(text: str) -> list[Markup | str]:
    """Keep a browser from breaking a line after the hyphens of a flag's name."""
    parts = enumerate(re.split(r"(--[\w-]+)", text))
    return [element("span", part, class_="flag") if i % 2 else part for i, part in parts]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _classes(**chosen: bool) -> str | None:
    return " ".join(name for name, on in chosen.items() if on) or None
