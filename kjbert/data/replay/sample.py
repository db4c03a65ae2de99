"""What a job keeps of its rows, for a later job that trains on from its model.

A model forgets a class that it is no longer shown. So the later job trains on a sample of these
rows beside its own (this is called replay), and checks itself on the validation rows.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from kjbert import formats
from kjbert.data.examples import JobData
from kjbert.data.rows import RowHistory, TextRows
from kjbert.tasks import Task
from kjbert.tasks.named_labels import NamedLabel, classes_in, classes_of, named_labels

_MAX_ROWS = {"train": 10_000, "tuning": 3000, "eval": 3000}
_MAX_CHARACTERS = 10_000_000  # of a split's sample
_MIN_CLASS_ROWS = 50  # training rows, which may come on top of the sample


class StoredRow(NamedTuple):
    """One row in replay.json, with its label by name and its origin."""

    texts: tuple[str, ...]
    label: NamedLabel
    id: str
    file: str
    line: int


@dataclass(frozen=True)
class Replay:
    """The content of a job's replay.json."""

    rows: dict[str, list[StoredRow]] = field(default_factory=dict)  # "train", "tuning" and "eval"
    history: RowHistory = field(default_factory=RowHistory)
    split_by_history: bool = False  # whether an earlier model's history decided its held-out rows

    @property
    def is_sample(self) -> bool:
        """Whether the model was trained on many more rows than are stored."""
        stored = sum(len(rows) for key, rows in self.rows.items() if key != "eval")
        return stored < 0.8 * len(self.history.trained)

    @classmethod
    def of(cls, data: JobData) -> Self:
        """Return the replay of a job that has trained on `data`, which must have its texts."""
        rows: dict[str, list[StoredRow]] = {}
        history = data.history
        for key, split in data.splits.items():
            if (name := key.removeprefix("old_")) in _MAX_ROWS:
                side = "validated" if name == "eval" else "trained"
                history = history.joined(RowHistory(**{side: data.rows[key].keys}))
                if classes_of(data.task):
                    sample = _sample(data.task, data.rows[key], split.truth, name)
                    rows.setdefault(name, []).extend(sample)
        return cls(rows, history, data.split_by_history)

    def to_json(self) -> str:
        """Serialize each row as [texts, labels, unannotated classes, words, id, file, line]."""
        # Rows share a few sets of unannotated classes, so each holds only its set's index.
        sets: dict[tuple[str, ...], int] = {}

        def cells(row: StoredRow) -> list[Any]:
            names, unannotated, words = row.label
            return [row.texts, names, sets.setdefault(unannotated, len(sets)), words, *row[2:]]

        rows = {key: list(map(cells, split_rows)) for key, split_rows in self.rows.items()}
        keys = {name: a.astype(">u8").tobytes().hex() for name, a in vars(self.history).items()}
        content = {"format_version": formats.REPLAY.version, "rows": rows, "history": keys}
        content |= {"unannotated": list(sets), "split_by_history": self.split_by_history}
        return json.dumps(content, separators=(",", ":")) + "\n"

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Rebuild from the parsed `to_json`. Other content raises one of Python's own errors."""
        sets = [tuple(classes) for classes in content["unannotated"]]
        rows = {
            key: [
                StoredRow(tuple(texts), NamedLabel(names, sets[unannotated], words), *origin)
                for texts, names, unannotated, words, *origin in split_rows
            ]
            for key, split_rows in content["rows"].items()
        }
        keys = {
            name: np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)
            for name, text in content["history"].items()
        }
        return cls(rows, RowHistory(**keys), bool(content["split_by_history"]))


def _sample(task: Task, rows: TextRows, labels: np.ndarray, name: str) -> list[StoredRow]:
    """Draw rows at random, so that the classes keep their shares, and add some of rare classes."""
    order = np.random.default_rng(0).permutation(len(labels))
    sizes = np.cumsum([sum(map(len, rows.texts[i])) for i in order[: _MAX_ROWS[name]].tolist()])
    size, counts = np.searchsorted(sizes, _MAX_CHARACTERS), Counter[str]()
    sample: list[StoredRow] = []
    rare = set(classes_of(task) if name == "train" else ())
    for index, label in zip(order.tolist(), named_labels(task, labels[order]), strict=True):
        if len(sample) >= size and not rare:
            break
        classes = classes_in(task, label)
        if len(sample) < size or classes & rare:
            id_, file, line = rows.origin(index)
            sample.append(StoredRow(rows.texts[index], label, id_, file, int(line or 0)))
            counts.update(classes)
            rare -= {each for each in classes if counts[each] >= _MIN_CLASS_ROWS}
    return sample
