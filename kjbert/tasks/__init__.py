"""What a model can be trained to predict. A new task is a file here, and a row in `TASKS`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kjbert.tasks.multi_label import MultiLabel
from kjbert.tasks.regression import Regression
from kjbert.tasks.single_label import SingleLabel
from kjbert.tasks.task import Task

__all__ = ["TASKS", "MultiLabel", "Regression", "SingleLabel", "Task", "numbered", "stored"]

TASKS: dict[str, type[Task]] = {
    task.problem_type: task for task in (SingleLabel, MultiLabel, Regression)
}


def numbered(outputs: int, **fields: Any) -> Task:
    """The task of a head of which only the size is known."""
    if outputs == 1:
        return Regression(**fields)
    return SingleLabel(**{"labels": tuple(map(str, range(outputs))), **fields})


def stored(fields: Mapping[str, Any]) -> Task:
    """From the JSON of `Task.to_json`. A KeyError says that the problem is unknown."""
    kind = TASKS[fields["problem_type"]]
    known = {field.name for field in dataclasses.fields(kind)} & fields.keys()
    values: Any = {n: tuple(fields[n]) if isinstance(fields[n], list) else fields[n] for n in known}
    return kind(**values)
