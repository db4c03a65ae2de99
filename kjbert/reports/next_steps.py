"""The section of a run's report that says what to do next, with the commands for it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kjbert.reports import page
from kjbert.reports.markup import Markup
from kjbert.tasks import Task
from kjbert.wording import count

SUSPECTS, TO_LABEL = "suspects.csv", "to_label.csv"
_POOR = {"not_learnt", "worse", "below_baseline"}  # With these, a model is not worth using.


@dataclass(frozen=True)
class RunFiles:
    """Where a run's model is, and which lists of rows lie beside its report."""

    model: str  # as --model takes it
    # The number of rows in `SUSPECTS` and `TO_LABEL`, by the file's name, if it exists.
    listed_rows: Mapping[str, int] = field(default_factory=dict)


def next_steps(task: Task, metrics: Mapping[str, Any], files: RunFiles, data: str) -> Markup:
    """Return the steps that the verdict and the job's lists of rows call for, in order.

    `data` is the training data, as --train_dataset_path gave it.
    """
    model, steps = files.model, list[list[Markup | str]]()
    kinds = {finding["kind"] for finding in metrics.get("findings", ())}
    if rows := files.listed_rows.get(SUSPECTS):
        text = f", which lists {count(rows, 'training row')} whose label may be wrong."
        steps.append(["Check ", page.link(SUSPECTS), text, " Correct those in your own file."])
    if rows := files.listed_rows.get(TO_LABEL):
        text = f", which lists the {count(rows, 'unlabelled row')} that would teach the model most."
        text += " Then train on both files, with any other flags that you gave:"
        both = f"{data},{model.rstrip('/')}/{TO_LABEL}"
        command = _command("train", train_dataset_path=both, **{"job-dir": "NEW_JOB"})
        steps.append(["Fill in the labels of ", page.link(TO_LABEL), text, command])
    if kinds & {*_POOR, "undertrained"}:
        text = (
            "Train again in another --job-dir, with the remedy that the verdict gives. Then "
            "compare the two models on rows that neither was trained on:"
        )
        command = _command("evaluate", model="NEW_JOB", against=model, input="test.csv")
        steps.append([text, command])
    if (difference := metrics.get("difference")) and difference["winner"] == "old":
        steps.append([f"Keep {difference['against']}, which does better on these rows."])
    elif not task.needs_labels:
        flags = {"initial_checkpoint": model, "train_dataset_path": "labelled.csv"}
        steps.append(["Fine-tune the model:", _command("train", **flags, **{"job-dir": "NEW_JOB"})])
    elif not kinds & _POOR and task.searches:
        models = {"model": model} if not task.has_head else {"model": "ENCODER", "reranker": model}
        search = _command("search", **models, corpus="documents.csv", query="a question")
        steps.append(
            ["Search with the model, or serve it:", search, _command("serve", model=model)]
        )
    elif not kinds & _POOR:
        output = "predictions.jsonl" if task.per_token else "predictions.csv"
        predict = _command("predict", model=model, input="new.csv", output=output)
        steps.append(
            ["Use the model on a file, or serve it:", predict, _command("serve", model=model)]
        )
    return page.section("What to do next", page.numbered(steps))


def _command(name: str, **flags: str) -> Markup:
    words = (f"--{flag}={shlex.quote(value)}" for flag, value in flags.items())
    return page.command(["kjbert", name, *words])
