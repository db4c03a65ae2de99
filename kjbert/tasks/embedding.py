"""Embedding: the outputs are the encoder's own vectors, one for each example."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from kjbert.errors import InputError
from kjbert.tasks.task import Task


@dataclass(frozen=True)
class EmbeddingTask(Task):
    """Says how rows are read and cut for embedding. It has no loss, so it is not in `TASKS`."""

    problem_type, head, description = "embedding", "pooled", "a vector"
    fewest_labels, has_head, metric_names = 0, False, ()

    num_outputs: int = 0  # the width of a vector

    @classmethod
    def of(cls, trained: Task | None, width: int, max_seq_length: int, truncation: str) -> Self:
        """Return the task that reads the columns on which the model was `trained`, if it was."""
        task = cls(max_seq_length=max_seq_length, truncation=truncation, num_outputs=width)
        if trained is None or trained.per_token:
            return task
        return replace(
            task, name=trained.name, text_columns=trained.text_columns, id_column=trained.id_column
        )

    def check_predicts(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This model has no trained head, so it can only embed. Fine-tune it first, and load "
            "that job's directory."
        )

    # Whatever needs labels gives the same refusal.
    describe_labels = answer_texts = losses = outcomes = check_predicts
    score = baseline_scores = review = check_predicts
