"""The sections of a run's report that show where the model goes wrong on the validation set."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.reports.page import Cell
from kjbert.reports.plots import MAX_POINTS, Series, line_plot
from kjbert.tasks import Task
from kjbert.tasks.review import MISTAKES_SHOWN, ClassCounts, HighlightedText, Review, top_indices
from kjbert.wording import elide

_MAX_CLASSES = 20  # that the table of classes shows at once
_MAX_MATRIX = 30  # classes
_SPARSEST_MATRIX = 0.25  # the share of its cells that must be filled for a matrix to be drawn
_FIRST_ROWS = 10  # of a long table. The others are folded away.
_MAX_TEXT, _MAX_LABEL, _MAX_HEADING = 320, 120, 24  # characters

Texts = Sequence[tuple[str, ...]] | None


def mistake_sections(task: Task, labels: np.ndarray, review: Review, texts: Texts) -> list[Markup]:
    """Return the sections that apply to the task. `texts` are the examples' texts, if known."""
    names = [elide(name, _MAX_LABEL) for name in review.kinds or task.labels]
    title, blocks = "Largest errors", _examples(review, texts)
    if review.right is not None:
        title = "Most confident mistakes"
        blocks.insert(0, _share_wrong(len(review.worst), len(labels)))
    sections = [page.section(review.title or title, *blocks)]
    if review.values is not None:
        sections.append(_against_true(labels, review.values))
    if review.class_counts:
        noun = "type" if review.kinds else "label" if task.several_labels else "class"
        sections.append(_by_class(noun, names, review.class_counts))
    if review.classes is not None and (blocks := _confusions(names, labels, review.classes)):
        sections.append(page.section("Confusions", *blocks))
    return sections


def _against_true(labels: np.ndarray, values: np.ndarray) -> Markup:
    ends, sizes = [labels.min(), labels.max()], np.abs(values - labels)
    name = f"{MAX_POINTS:,} of {len(labels):,} examples" if len(labels) > MAX_POINTS else "Examples"
    plot = line_plot(
        [Series(name, labels, values, line=False), Series("No error", ends, ends)],
        title="Validation examples",
        x_title="True",
        y_title="Predicted",
    )
    text = (
        f"The absolute error has a mean of {sizes.mean():.4g} "
        f"and a median of {np.median(sizes):.4g}."
    )
    return page.section("Predicted against true", page.paragraph(text), page.plots(plot))


def _confusions(names: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> list[Markup]:
    """Return the confusion matrix if it is dense enough to read, and the repeated confusions."""
    pairs, times = np.unique(np.column_stack([labels, predicted]), axis=0, return_counts=True)
    classes, blocks = np.unique(pairs), []
    if len(classes) <= _MAX_MATRIX and len(pairs) >= _SPARSEST_MATRIX * len(classes) ** 2:
        counts = np.zeros((len(classes), len(classes)), int)
        counts[tuple(np.searchsorted(classes, pairs).T)] = times
        text = "Rows are true classes and columns predicted ones. Shading is the share of the row."
        blocks += [page.paragraph(text), _matrix([names[k] for k in classes], counts)]
    repeated = np.flatnonzero((pairs[:, 0] != pairs[:, 1]) & (times > 1))
    if len(repeated) and (len(classes) > 8 or not blocks):
        frequent = repeated[top_indices(times[repeated], _FIRST_ROWS)]
        rows = [(*(names[k] for k in pairs[i]), int(times[i])) for i in frequent]
        caption = "The most frequent confusions"
        blocks.append(page.table(["True", "Predicted", "Examples"], rows, caption=caption))
    return blocks


def _matrix(names: Sequence[str], counts: np.ndarray) -> Markup:
    titles, zero = [elide(name, _MAX_HEADING) for name in names], "" if len(names) > 8 else 0
    rows: list[list[page.Value]] = []
    for i, row in enumerate(counts.tolist()):
        total = max(sum(row), 1)
        cells = (Cell(n or zero, strong=i == k, shade=n / total) for k, n in enumerate(row))
        rows.append([titles[i], *cells])
    return page.matrix(["", *titles], rows)


def _by_class(noun: str, names: Sequence[str], class_counts: ClassCounts) -> Markup:
    correct, predicted, actual = class_counts
    with np.errstate(invalid="ignore"):  # 0 / 0 is shown as a dash
        f1 = 2 * correct / (predicted + actual)
        scores = np.column_stack([correct / predicted, correct / actual, f1])
    header = [noun.title(), "Precision", "Recall", "F1", "Examples", "Missed", "Wrongly chosen"]
    counts = np.column_stack([actual, actual - correct, predicted - correct]).tolist()
    rows: list[list[page.Value]] = [
        [name, *(Cell(value, 3) for value in values), *count]
        for name, values, count in zip(names, scores.tolist(), counts, strict=True)
    ]
    title = f"Scores by {noun}"
    if len(rows) <= _MAX_CLASSES:
        return page.section(title, page.table(header, rows))
    weakest = [rows[k] for k in np.lexsort((-actual, scores[:, 2]))[:_FIRST_ROWS]]
    return page.section(
        title,
        page.table(header, weakest, caption=f"The {_FIRST_ROWS} with the lowest F1"),
        page.folded(f"All {len(rows):,}", page.table(header, rows)),
    )


def _share_wrong(wrong: int, total: int) -> Markup:
    if not wrong:
        return page.paragraph("The model gets every validation example right.")
    return page.paragraph(
        f"The model gets {wrong:,} of {total:,} validation examples wrong ({wrong / total:.1%}). "
        "Where it is sure of its answer, check the label too."
    )


def _examples(review: Review, texts: Texts) -> list[Markup]:
    indices, header = review.worst[:MISTAKES_SHOWN], list(review.columns)
    if not len(indices):
        return []

    def cell(value: Any) -> page.Value:
        if isinstance(value, HighlightedText):
            return page.marked(
                (elide(re.sub(r"\s+", " ", text), _MAX_TEXT), name) for text, name in value.parts
            )
        return Cell(value, review.digits) if isinstance(value, float) else value

    rows = [list(map(cell, row)) for row in zip(*review.columns.values(), strict=True)]
    shows_texts = any(isinstance(column[0], HighlightedText) for column in review.columns.values())
    shown = [() if texts is None or shows_texts else texts[int(i)] for i in indices]
    columns = [[], ["Text"], ["First text", "Second text"]][len(shown[0])]
    lines = [
        [i + 1, *(elide(" ".join(text.split()), _MAX_TEXT) for text in pair), *row]
        for i, pair, row in zip(indices, shown, rows, strict=True)
    ]
    header = ["Example", *columns, *header]
    blocks = [page.table(header, lines[:_FIRST_ROWS])]
    if more := lines[_FIRST_ROWS:]:
        blocks.append(page.folded(f"{len(more)} more", page.table(header, more)))
    note = (
        " lists all, with their ids and lines. Examples are numbered from 1, in the data's order."
    )
    if texts is None:
        note += " It came as tokens, so there are no texts to show."
    return [*blocks, page.paragraph(page.link("mistakes.csv"), note)]
