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

MAX_CLASSES = 30  # shown at once, in the matrix and in the table of classes
_MAX_TEXT, _MAX_LABEL, _MAX_HEADING = 320, 120, 24  # characters

Texts = Sequence[tuple[str, ...]] | None


def mistake_sections(
    task: Task, labels: np.ndarray, outcomes: np.ndarray, texts: Texts
) -> list[Markup]:
    """Return the sections that apply to the task. `texts` are the examples' texts, if known."""
    review = task.review(labels, outcomes)
    names = [elide(name, _MAX_LABEL) for name in review.kinds or task.labels]
    sections = []
    if review.values is not None:
        sections.append(_against_true(labels, review.values))
    if review.class_counts:
        correct, predicted, actual = review.class_counts
        if review.classes is not None:
            errors = predicted + actual - 2 * correct
            sections.append(_confusion(names, labels, review.classes, errors))
        noun = "type" if review.kinds else "label" if task.several_labels else "class"
        sections.append(_by_class(noun, names, review.class_counts))
    if review.right is None:
        return [*sections, page.section("Largest errors", *_examples(review, texts))]
    listed = _share_wrong(len(review.worst), len(labels)), *_examples(review, texts)
    return [*sections, page.section("Most confident mistakes", *listed)]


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


def _confusion(
    names: Sequence[str], labels: np.ndarray, predicted: np.ndarray, errors: np.ndarray
) -> Markup:
    """Draw the confusion matrix. `errors` [classes] counts the mistakes that involve each class."""
    shown = np.sort(top_indices(errors, MAX_CLASSES))
    titles = [elide(names[k], _MAX_HEADING) for k in shown]
    text = "Rows are true classes and columns predicted ones. Shading is the share of the row."
    is_cut = len(shown) < len(names)
    if is_cut:
        titles.append("(all others)")
        text += f" Of {len(names):,} classes, these {len(shown)} are part of the most mistakes."
    position = np.full(len(names), len(shown))
    position[shown] = range(len(shown))
    counts = np.zeros((len(titles), len(titles)), int)
    np.add.at(counts, (position[labels], position[predicted]), 1)
    zero = "" if len(titles) > 8 else 0
    rows: list[list[page.Value]] = []
    for i, row in enumerate(counts.tolist()):
        total = max(sum(row), 1)
        cells = (Cell(n or zero, strong=i == k, shade=n / total) for k, n in enumerate(row))
        rows.append([titles[i], *cells])
    if is_cut:
        rows[-1][-1] = Cell(None)  # it would mix right answers with wrong ones
    blocks = [page.paragraph(text), page.matrix(["", *titles], rows)]
    if len(names) > 8 and errors.any():
        pairs = np.column_stack([labels, predicted])[labels != predicted]
        pairs, times = np.unique(pairs, axis=0, return_counts=True)
        common = [(*(names[k] for k in pairs[i]), int(times[i])) for i in top_indices(times, 10)]
        caption = "The most frequent confusions"
        blocks.append(page.table(["True", "Predicted", "Examples"], common, caption=caption))
    return page.section("Confusion matrix", *blocks)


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
    if len(rows) <= MAX_CLASSES:
        return page.section(title, page.table(header, rows))
    weakest = [rows[k] for k in np.lexsort((-actual, scores[:, 2]))[:MAX_CLASSES]]
    return page.section(
        title,
        page.table(header, weakest, caption=f"The {MAX_CLASSES} with the lowest F1"),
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
    note = "Examples are numbered from 1, in the order of the validation set."
    note += " mistakes.csv lists all, with their ids and lines."
    if texts is None:
        note += " It came as tokens, so there are no texts to show."
    return [page.table(["Example", *columns, *header], lines), page.paragraph(note)]
