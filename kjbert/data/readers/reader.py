"""The `Reader` interface: what a reader of one kind of data is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from kjbert.config.settings import DataSettings, DataSource
from kjbert.data.checks.model import check_length
from kjbert.data.examples import Examples
from kjbert.data.rows import TextRows
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.model.spec import Architecture, Vocabulary
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding

TABLE_FLAGS = (
    *("text_columns", "label_column", "id_column", "sheet"),
    *("label_separator", "validation_fraction", "offset_unit"),
)


@dataclass(frozen=True)
class ReadRequest:
    """The flags, and the facts about the model, that a reader needs."""

    settings: DataSettings
    paths: dict[str, DataSource]  # by flag, the given data that the job needs
    task_name: str | None  # from the flag, or from the model if no flag names any data
    architecture: Architecture
    vocabulary: Vocabulary | None
    inherited: Task | None  # the model's task, in a job that only scores the model
    trains: bool = True
    encoder: Callable[[], Embedding] | None = None  # says how the model embeds, for that task

    def tokenizer(self) -> Tokenizer:
        """Return a tokenizer with the length and truncation of the flags, or else of the model."""
        if self.vocabulary is None:
            raise InputError(
                "Text needs a vocabulary, and the model came without one. Give --vocab_file."
            )
        task, positions = self.inherited or Task, self.architecture.max_position_embeddings
        # A trained head that records no length, as in a TensorFlow checkpoint, reads all it can.
        default = task.max_seq_length if self.inherited or self.trains else positions
        length = self.settings.max_seq_length or min(default, positions)
        check_length(length, self.architecture)
        return Tokenizer(self.vocabulary, length, self.settings.truncation or task.truncation)


@dataclass(frozen=True)
class Split:
    """Rows as they were read. Those without `tokens` are tokenized if the job uses them."""

    name: str  # as messages give it
    labels: np.ndarray | None
    rows: TextRows = field(default_factory=TextRows)
    tokens: Examples | None = None
    findings: Sequence[Finding] = ()  # such as a column that was guessed
    unlabelled: TextRows = field(default_factory=TextRows)  # its other rows, whose label is blank


# A function that reads one split. Its argument says whether the job needs the labels.
Source = Callable[[bool], Split]


class Reader(ABC):
    """Finds and reads the splits of one kind of data, and works out their task."""

    reads: ClassVar[str]  # completes "when the data is ..."
    unused_flags: ClassVar[tuple[str, ...]]  # flags that are refused with this data
    # Whether training numbers the labels as the starting model's head does, if it has their names.
    follows_head: ClassVar[bool] = True
    # Whether it reads a user's own rows, which get --recipe=auto and a baseline.
    reads_user_rows: ClassVar[bool] = False

    eval_keys: Sequence[str] = ("eval",)
    held_out_share = 0.0  # of the training rows, where there is no other validation data
    needs_training_rows = False  # to learn the task, even in a job that does not train
    tokenizer: Tokenizer  # only in readers of text
    # The classes of the job that training continues from. With them, a file may have only one.
    old_classes: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, request: ReadRequest) -> None: ...

    @abstractmethod
    def find(self, key: str) -> Source | None:
        """Locate "train", "test" or one of `eval_keys`. Return None if it is not required."""

    @abstractmethod
    def task(self) -> Task:
        """Return the task of the data. This is called after the splits have been read."""

    def adopt(self, task: Task) -> None:
        """Read the remaining splits for this task, which may have more classes than the first."""
        raise NotImplementedError("only a reader with `reads_user_rows` can adopt a task")
