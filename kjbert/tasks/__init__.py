"""What a model can be trained to predict.

A new task is a file here and an entry in `TASKS`. A task that labels tokens also needs a reader of
its rows in `data/annotations`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kjbert.tasks.embedding import Embedding
from kjbert.tasks.masked_lm import MaskedLm
from kjbert.tasks.multi_label import MultiLabel
from kjbert.tasks.pooled import PooledTask
from kjbert.tasks.question_answering import QuestionAnswering
from kjbert.tasks.ranking import Ranking
from kjbert.tasks.regression import Regression
from kjbert.tasks.single_label import SingleLabel
from kjbert.tasks.tagging import Tagging
from kjbert.tasks.task import Task
from kjbert.tasks.tokens import TokenTask

__all__ = ["MultiLabel", "PooledTask", "Regression", "SingleLabel", "Task", "TokenTask"]

TASKS: dict[str, type[Task]] = {
    task.problem_type: task
    for task in (
        SingleLabel,
        MultiLabel,
        Regression,
        Tagging,
        QuestionAnswering,
        MaskedLm,
        Embedding,
        Ranking,
    )
}


def numbered(outputs: int, **fields: Any) -> PooledTask:
    """Return the task of a head of which only the number of outputs is known."""
    if outputs == 1:
        return Regression(**fields)
    return SingleLabel(**{"labels": tuple(map(str, range(outputs))), **fields})


def stored(fields: Mapping[str, Any]) -> Task:
    """Rebuild a task from `Task.to_json`. An unknown problem type raises a KeyError."""
    task_class = TASKS[fields["problem_type"]]
    known = {field.name for field in dataclasses.fields(task_class)} & fields.keys()
    values: Any = {n: tuple(fields[n]) if isinstance(fields[n], list) else fields[n] for n in known}
    return task_class(**values)
