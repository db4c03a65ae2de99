"""Labels by the names of their classes, so that rows can move to a task with other classes.

A class is a classifier's label, or a tagger's type of entity.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kjbert.tasks.entities import OUTSIDE, parsed
from kjbert.tasks.multi_label import UNANNOTATED, MultiLabel
from kjbert.tasks.partly_tagged import PartlyTagged, PartlyTaggedSentence, unannotated_in
from kjbert.tasks.single_label import SingleLabel
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.task import Task
from kjbert.tasks.tokens import object_array


class NamedLabel(NamedTuple):
    """One row's label, in values that JSON can hold."""

    names: Sequence[str]  # its labels, or for a tagger each word's tag
    unannotated: tuple[str, ...] = ()  # the classes that the row may have without saying so
    words: Sequence[Sequence[int]] | None = None  # for a tagger, each word's start and end


def classes_of(task: Task) -> tuple[str, ...]:
    """Return the task's classes. Regression and question answering have none."""
    return tuple(task.kinds) if isinstance(task, Tagging) else task.labels


def classes_in(task: Task, label: NamedLabel) -> set[str]:
    """Return the classes that a row of this task has."""
    if isinstance(task, Tagging) and task.has_entities:
        return {parsed(tag)[1] for tag in set(label.names) - {OUTSIDE}}
    return set(label.names)


def classes_with_rows(task: Task, labels: np.ndarray) -> set[str]:
    """Return the classes that at least one row of the task's label array has."""
    if isinstance(task, Tagging):
        return classes_in(task, NamedLabel([tag for sentence in labels for tag in sentence.tags]))
    return {task.labels[k] for k in np.flatnonzero(task.label_counts(labels))}


def partly_tagged(task: Task, labels: np.ndarray) -> PartlyTagged | None:
    """Return the task that trains on rows with unannotated entity types, if `task` has entities."""
    if isinstance(task, Tagging) and task.has_entities:
        return PartlyTagged.of(task, list(labels))
    return None


def can_be_unannotated(task: Task) -> bool:
    """Whether a row can have a class beside its others, so that a file may leave that class out."""
    return task.several_labels or (isinstance(task, Tagging) and task.has_entities)


def reads_rows_of(task: Task, other: Task) -> bool:
    """Whether labelled rows of the `other` task are also rows for `task`, classes apart."""
    if task.num_texts != other.num_texts:
        return False
    if isinstance(task, Tagging) and isinstance(other, Tagging):
        return task.has_entities == other.has_entities
    is_narrower = isinstance(task, MultiLabel) and isinstance(other, SingleLabel)
    return is_narrower or task.problem_type == other.problem_type


def named_labels(task: Task, labels: np.ndarray) -> Iterator[NamedLabel]:
    """Yield each row of a task's label array by name."""
    for label in labels:
        if isinstance(label, Sentence):
            yield NamedLabel(label.tags or (), unannotated_in(label), label.spans.tolist())
        elif task.several_labels:
            masks = label > 0, label == UNANNOTATED
            present, unannotated = (tuple(task.labels[k] for k in m.nonzero()[0]) for m in masks)
            yield NamedLabel(present, unannotated)
        else:
            yield NamedLabel([task.labels[label]] if task.labels else [])


def label_array(
    task: Task, labels: Sequence[NamedLabel], texts: Sequence[tuple[str, ...]]
) -> np.ndarray:
    """Return the task's label array for rows with these labels and texts."""
    if isinstance(task, Tagging):
        pairs = zip(labels, texts, strict=True)
        return object_array(_sentence(label, text, task.split_by) for label, (text,) in pairs)
    if isinstance(task, SingleLabel):
        return task.label_array([label.names[0] for label in labels])
    assert isinstance(task, MultiLabel)
    present = task.label_array([tuple(label.names) for label in labels])
    return present + UNANNOTATED * task.label_array([label.unannotated for label in labels])


def joined_task(task: Task, old: Task) -> Task:
    """Return a task that reads a file as `task` does, and has the `old` task's classes too."""
    classes = _in_order({*classes_of(task), *classes_of(old)})
    if isinstance(task, Tagging) and isinstance(old, Tagging):
        tags = (OUTSIDE, *(f"{prefix}-{kind}" for kind in classes for prefix in "BI"))
        return dataclasses.replace(
            task,
            labels=tags if task.has_entities else classes,
            context_words=max(task.context_words or 0, old.context_words or 0),
            entities_cross_lines=task.entities_cross_lines or old.entities_cross_lines,
        )
    is_same = set(task.labels) == set(classes)  # then the file's own order holds
    as_old = type(old)(**dataclasses.asdict(task))
    return as_old if is_same else dataclasses.replace(as_old, labels=classes)


def _in_order(classes: Collection[str]) -> tuple[str, ...]:
    """Sort classes as a table's are sorted: whole numbers by value, other names by code point."""
    return tuple(sorted(classes, key=int if all(map(str.isdecimal, classes)) else str))


def _sentence(label: NamedLabel, text: str, split_by: str) -> Sentence:
    spans = np.array(label.words, np.int32).reshape(-1, 2)
    words = Words([text[start:end] for start, end in spans.tolist()])
    given = words if split_by == "treebank" and words == text else text
    return PartlyTaggedSentence(given, spans, tuple(label.names), split_by, label.unannotated)
