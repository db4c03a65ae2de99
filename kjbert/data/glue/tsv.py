"""Reads GLUE's TSV files: tabs between cells, one row on each line, and no quoting."""

import itertools
import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kjbert.data.glue.tasks import GlueTask, TsvLayout, lookup_task, plain_name
from kjbert.data.tables.formats import text_stream
from kjbert.errors import InputError
from kjbert.storage import paths

log = logging.getLogger(__name__)

_TITLE_LINES = 5
_ALL_QUOTED = re.compile(r'"[^\t]*"(?:\t"[^\t]*")+')

# The texts of one example, and its label's number or its score (None in a test set).
Row = tuple[tuple[str, ...], float | None]


@dataclass(frozen=True)
class _Columns:
    texts: tuple[int, ...]
    label: int | None
    width: int
    has_header: bool


def find_file(task: GlueTask, data_dir: str, file: str) -> str:
    """Return the path of `file`: in the task's folder in `data_dir`, else in `data_dir` itself."""
    for name in dict.fromkeys((task.folder, task.name, task.folder.lower(), task.folder.upper())):
        if paths.exists(paths.join(data_dir, name, file)):
            return paths.join(data_dir, name, file)
    if paths.exists(paths.join(data_dir, file)):
        # Several tasks share a layout, so nothing later would notice the wrong folder.
        other = lookup_task(os.path.basename(data_dir.rstrip("/")))
        if other and other is not task:
            raise InputError(
                f"--data_dir={data_dir} is the folder of {other.folder}, but --task_name is "
                f"{task.name}. Change one of them."
            )
        return paths.join(data_dir, file)
    problem = f"has neither {file} nor {task.folder}/{file}"
    raise InputError(
        f"{data_dir} {problem if paths.is_dir(data_dir) else 'is not a folder'}. Set --data_dir "
        f"(or GLUE_DIR) to the {task.folder} folder or to the folder above it."
    )


def read_tsv(
    path: str,
    task: GlueTask,
    layout: TsvLayout,
    skip_bad_rows: bool = False,
    encoding: str | None = None,
) -> Iterator[Row]:
    """Yield the texts and the label of each row of one file, in order."""
    lines = _lines(path, encoding)
    head = list(itertools.islice(lines, _TITLE_LINES + 1))
    if not head:
        return
    if all(_ALL_QUOTED.fullmatch(line) for _, line in head):  # as R saves a table again
        lines = ((number, _unquoted(line)) for number, line in itertools.chain(head, lines))
        head = list(itertools.islice(lines, _TITLE_LINES + 1))
    wanted = {plain_name(name) for name in _named_positions(layout)}
    # Lines above a header that names the columns are a title.
    is_header = (wanted <= set(map(plain_name, line.split("\t"))) for _, line in head)
    start = next((i for i, matches in enumerate(is_header) if matches), 0)
    if any(_is_data(line.split("\t"), task) for _, line in head[:start] if "\t" in line):
        start = 0
    number, line = head[start]
    columns = _find_columns(line.split("\t"), task, layout, f"{path}, line {number}")
    skipped = []
    for number, line in itertools.chain(head[start + columns.has_header :], lines):
        cells = line.split("\t")
        if layout.language and cells[0] != layout.language:
            continue
        try:
            if not line.isascii() and text_stream.UNDECODED.search(line):
                raise ValueError("some bytes are damaged, or need an --encoding such as cp1252")
            yield _parse_row(cells, columns, task)
        except ValueError as problem:
            if not skip_bad_rows:
                # Predictions are matched to a test set by position, so it can lose no row.
                other = ", or pass --skip_bad_rows" if layout.label else ""
                raise InputError(f"{path}, line {number}: {problem}. Fix the row{other}.") from None
            skipped.append(f"line {number}: {problem}")
    if skipped:
        log.warning("Skipped %d bad rows of %s. The first is %s.", len(skipped), path, skipped[0])


def _unquoted(line: str) -> str:
    cells = (cell.removeprefix('"').removesuffix('"') for cell in line.split("\t"))
    return "\t".join(cells).replace('""', '"')


def _named_positions(layout: TsvLayout) -> dict[str, int]:
    return dict([*layout.texts.items(), *([layout.label] if layout.label else [])])


def _find_columns(first: list[str], task: GlueTask, layout: TsvLayout, where: str) -> _Columns:
    names = [plain_name(cell) for cell in first]
    wanted = _named_positions(layout)
    width = len(first)
    while width > 1 and not first[width - 1].strip():
        width -= 1
    if all(plain_name(name) in names for name in wanted):
        positions = [names.index(plain_name(name)) for name in wanted]
        has_header = True
    else:
        labelled = task.splits["eval"].layout
        if not layout.label and _is_labelled(first, task, labelled):
            wanted = labelled.texts  # a labelled file, given as the data to predict on
        positions = [
            position if position >= 0 else width + position for position in wanted.values()
        ]
        if max(positions) >= len(first) or len(set(positions)) < len(positions):
            raise InputError(
                f"{where}: {task.folder} needs the tab-separated columns {', '.join(wanted)}, but "
                f"the line starts {chr(9).join(first)[:80]!r}. Check --task_name, or leave it out "
                "and give the file as --train_dataset_path to read it as a table of your own."
            )
        width = max(width, max(positions) + 1)
        has_header = layout.has_header and not _is_data(first, task)
        if has_header:
            log.info("%s is taken as a header, and the columns by their positions.", where)
    count = len(layout.texts)
    return _Columns(
        tuple(positions[:count]), positions[-1] if layout.label else None, width, has_header
    )


def _is_labelled(cells: list[str], task: GlueTask, layout: TsvLayout) -> bool:
    if layout.label is None or len(cells) <= max(_named_positions(layout).values()):
        return False
    return task.label_named(cells[layout.label[1]]) is not None


def _is_data(cells: list[str], task: GlueTask) -> bool:
    """Tell a first row, which must not be lost, from a header: it has a number or a label."""
    return any(re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell) or task.label_named(cell) for cell in cells)


def _parse_row(cells: list[str], columns: _Columns, task: GlueTask) -> Row:
    width = columns.width
    if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
        raise ValueError(f"expected {width} tab-separated cells and found {len(cells)}")
    texts = tuple([cells[position] for position in columns.texts])
    return texts, None if columns.label is None else parse_label(cells[columns.label], task)


def parse_label(cell: str, task: GlueTask) -> float:
    """Return the number of the label that `cell` names, or the score that it holds."""
    if task.labels:
        label = cell if cell in task.labels else task.label_named(cell.strip().removesuffix(".0"))
        if label is None:
            raise ValueError(
                f"the label {cell[:40]!r} is not one of {task.folder}'s ({', '.join(task.labels)})"
            )
        return task.labels.index(label)
    try:
        # Scores run from 0 to 5, so a comma can only be a decimal one.
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e38:
        raise ValueError(f"the score {cell[:40]!r} is not a finite number")
    return value


def _lines(path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank or a fence of Markdown, with their numbers."""
    lines = text_stream.split_lines(path, text_stream.file_blocks(path, encoding))
    return (item for item in enumerate(lines, 1) if item[1].strip() not in ("", "```"))
