"""`--old_classes`: what becomes of the classes of the model that training starts from.

They are kept by replaying the rows that its job stored. Where that is impossible, or where the new
rows may be of another task, the user must choose.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kjbert.config.settings import DataSettings
from kjbert.data.examples import JobData
from kjbert.data.readers.reader import Split
from kjbert.data.replay.sample import Replay, StoredRow
from kjbert.data.rows import TextRows
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.tasks.named_labels import (
    NamedLabel,
    can_be_unannotated,
    classes_in,
    classes_of,
    classes_with_rows,
    joined_task,
    label_array,
    named_labels,
    partly_tagged,
    reads_rows_of,
)
from kjbert.wording import count, listing

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"(class_)?\d+")  # kjbert.sklearn names its classes by their positions
_DROP = "to train on this data alone and lose them, pass --old_classes=drop"


def task_with_old_classes(
    settings: DataSettings, task: Task, train: Split, old: Task, replay: Replay | None
) -> Task | None:
    """Return the task with the `old` task's classes too, or None to train on the new rows alone.

    `task` is that of the training rows. `replay` is None unless the model is that of a job.

    Raises:
        InputError: if classes would be lost, and the user has not chosen that.
    """
    choice, classes = settings.old_classes, classes_of(old) if old.trained else ()
    if choice == "drop" or not classes or task.name:  # a GLUE task has just its own classes
        return None
    present = _classes_with_rows(task, train)
    folded = {name.casefold() for name in present}
    lacking = [name for name in classes if name.casefold() not in folded]
    obstacle = _obstacle(settings, task, present, old, replay)
    obstacle = obstacle if train.rows.texts else "TFRecords have no texts to go with them"
    named = f"{len(lacking):,} of the model's classes: {listing(lacking, most=20)}"

    if choice == "auto":
        numbered = [all(map(_NUMBER.fullmatch, names)) for names in (classes, present)]
        if numbered[0] != numbered[1] and task.shares_head_with(old):
            return None  # the head is read in its own order
        # Numbers may have been given out anew, so they tell no more than wholly new names do.
        # But a single class is hardly a task of its own.
        is_addition = len(present) == 1 and obstacle is None
        if not is_addition and (any(numbered) or len(lacking) == len(classes)):
            if lacking and replay is not None and not old.name and reads_rows_of(old, task):
                keep = "To keep them beside the new ones, pass --old_classes=keep; "
                raise InputError(
                    f"{train.name} has no row for {named}. Its labels do not show whether it is "
                    f"more of the same task, or another. {'If' if obstacle else keep + 'if'} it "
                    "is another task, pass --old_classes=drop."
                )
            if lacking:
                log.warning(
                    "%s is taken for another task, so the result lacks %s.", train.name, named
                )
            return None
    if obstacle is None:
        return joined_task(task, old)
    if lacking:
        raise InputError(
            f"{train.name} has no row for {named}. Training would forget them, and their rows "
            f"cannot be replayed: {obstacle}. Add rows of these classes; or, {_DROP}."
        )
    return None


def renumbered(split: Split, task: Task, joined: Task) -> Split:
    """Return a split of `task` with its labels numbered as in the `joined` task."""
    assert split.labels is not None
    labels = list(named_labels(task, split.labels))
    return dataclasses.replace(split, labels=label_array(joined, labels, split.rows.texts))


def with_replay(
    splits: Mapping[str, Split], task: Task, old: Task, replay: Replay
) -> tuple[dict[str, Split], int]:
    """Add the stored rows to the splits. Return them, and the number of rows added to "train".

    The stored validation rows become the split "old_eval". A stored row gives way to a new one with
    the same text, unless it is annotated for classes that the new one is not.
    """
    labelled = {key: split for key, split in splits.items() if split.labels is not None}
    labelled.pop("test", None)
    present = {key: _classes_with_rows(task, split) for key, split in labelled.items()}
    lacking = [name for name in classes_of(old) if name not in present["train"]]
    is_partial = can_be_unannotated(task)
    new = tuple(name for name in classes_of(task) if is_partial and name not in classes_of(old))

    joined, added = dict(splits), {}
    for key, split in labelled.items():
        assert split.labels is not None
        unannotated = tuple(name for name in lacking if is_partial and name not in present[key])
        labels = _marked(named_labels(task, split.labels), unannotated)
        joined[key] = dataclasses.replace(split, labels=label_array(task, labels, split.rows.texts))
    for key, stored in replay.rows.items():
        new_keys = [
            s.rows.keys for k, s in labelled.items() if k != key or not (is_partial and lacking)
        ]
        is_free = ~np.isin(_rows(stored).keys, np.concatenate(new_keys or [np.zeros(0, np.uint64)]))
        kept = added[key] = [row for row, free in zip(stored, is_free, strict=True) if free]
        if kept:
            rows, name = _rows(kept), "old_eval" if key == "eval" else key
            array = label_array(task, _marked((row.label for row in kept), new), rows.texts)
            joined[name] = _followed_by(joined.get(name), Split("the replayed rows", array, rows))

    replayed = set().union(*(classes_in(task, row.label) for row in added["train"]))
    stored_classes = set().union(*(classes_in(task, row.label) for row in replay.rows["train"]))
    if lost := [name for name in lacking if name in stored_classes - replayed]:
        raise InputError(
            f"{splits['train'].name} gives other labels to all rows of {listing(lost, most=20)}, "
            f"so the model would forget these classes. Add rows of them; or, {_DROP}."
        )
    if added["train"]:
        names = listing(lacking, quote=False, most=5)
        which = f", of which the new rows lack {names}" if lacking else ""
        size = count(len(added["train"]), "row")
        log.info("Replaying %s of the model's job, to keep its classes%s.", size, which)
    if is_partial and lacking:
        log.info("The new rows count as not annotated for those, in the loss and in the scores.")
    return joined, len(added["train"])


def with_partial_tags(data: JobData) -> JobData:
    """Let a tagger's loss and scores allow for the types that some rows are not annotated for."""
    train = data.train
    if train is None or (task := partly_tagged(data.task, train.truth)) is None:
        return data
    assert train.targets is not None
    targets = task.training_targets(train.targets, list(train.truth), train.lengths)
    return dataclasses.replace(data, task=task, train=dataclasses.replace(train, targets=targets))


def _obstacle(
    settings: DataSettings, task: Task, present: set[str], old: Task, replay: Replay | None
) -> str | None:
    """Return why the old model's rows cannot be trained on beside the new ones, or None."""
    if replay is None:
        return "the model is not that of a job directory"
    if not replay.rows:
        return "its job has no replay.json, and its training file is gone or has changed"
    if not reads_rows_of(old, task) or settings.problem_type not in (None, old.problem_type):
        return (
            f"they are {old.problem_type} with {count(old.num_texts or 1, 'text')}, and the new "
            f"ones {task.problem_type} with {task.num_texts}"
        )
    spellings = {name.casefold(): name for name in classes_of(old)}
    for name in sorted(present.difference(classes_of(old))):
        if name.casefold() in spellings:
            return f"the model writes the label {name!r} as {spellings[name.casefold()]!r}"
    return None


def _classes_with_rows(task: Task, split: Split) -> set[str]:
    assert split.labels is not None
    return classes_with_rows(task, split.labels)


def _marked(labels: Iterable[NamedLabel], unannotated: tuple[str, ...]) -> list[NamedLabel]:
    return [label._replace(unannotated=label.unannotated + unannotated) for label in labels]


def _rows(stored: Sequence[StoredRow]) -> TextRows:
    texts, _, ids, files, lines = zip(*stored, strict=True)
    return TextRows(texts, files, lines, ids)


def _followed_by(first: Split | None, second: Split) -> Split:
    if first is None:
        return second
    assert first.labels is not None and second.labels is not None
    size, pairs = len(first.labels), zip(first.rows.columns, second.rows.columns, strict=True)
    rows = TextRows(*([*(column or [""] * size), *more] for column, more in pairs))
    return dataclasses.replace(
        first, labels=np.concatenate([first.labels, second.labels]), rows=rows
    )
