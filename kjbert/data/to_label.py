"""The rows of a training file that have no label yet, and the form of to_label.csv.

That file has the training file's own columns of id, text and label, so that it can be filled in and
given as a further training file.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kjbert.data.rows import TextRows
from kjbert.tasks import Task
from kjbert.wording import as_text

SUGGESTION = "model_suggests"  # the column by which the file is recognised
# The model reads no more of the unlabelled rows than this.
_MOST_ROWS, _MOST_CHARACTERS = 20_000, 2_000_000


def new_rows(rows: TextRows, known: np.ndarray) -> np.ndarray:
    """Return the index of the first copy of each row whose key is not among the `known` ones."""
    is_first = rows.originals() == np.arange(len(rows.texts))
    return np.flatnonzero(is_first & ~np.isin(rows.keys, known))


def candidates(unlabelled: TextRows, labelled: Iterable[TextRows]) -> TextRows:
    """Return a bounded sample of the different rows that have text, and no labelled copy."""
    known = np.concatenate([rows.keys for rows in labelled])
    rows = new_rows(unlabelled, known)
    # The seed changes as labels are added, so that each round sees another sample.
    rows = np.random.default_rng(len(known)).permutation(rows)[:_MOST_ROWS]
    sizes = np.array([len("".join(unlabelled.texts[i]).strip()) for i in rows.tolist()], int)
    fits = (sizes > 0) & (np.cumsum(sizes) - sizes < _MOST_CHARACTERS)
    return unlabelled.take(np.sort(rows[fits]))


def table_to_fill(task: Task, rows: TextRows, suggestions: Sequence[str]) -> list[list[str]]:
    """Return the header and the cells of to_label.csv, whose column of labels is empty."""
    names = [*task.text_columns, task.label_column or ""]
    if any(name.isdecimal() or not name for name in names):  # The training file has no header.
        names = [*("text", "text_pair")[: task.num_texts], "label"]
    ids = [task.id_column] if task.id_column and not task.id_column.isdecimal() else []
    lines = [[*ids, *names, SUGGESTION]]
    for index, (texts, suggestion) in enumerate(zip(rows.texts, suggestions, strict=True)):
        # Three or more text columns have been joined, and all of that goes into the first.
        blanks = [""] * (len(names) - len(texts))
        lines.append([*(rows.origin(index)[0] for _ in ids), *texts, *blanks, suggestion])
    return lines


def unescaped(cell: str) -> str:
    """Remove the apostrophe that kept a spreadsheet from running a cell of to_label.csv."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell
