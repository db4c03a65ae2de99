"""A job's results in a few lines of text."""

from collections.abc import Mapping
from typing import Any

from kjbert.tasks import Task
from kjbert.wording import duration


def describe_scores(
    task: Task, scores: Mapping[str, float], majority: Mapping[str, float] | None = None
) -> str:
    baseline = task.baseline.replace("the majority", "majority")
    parts = [
        f"{name} {scores[name]:.4f}" + (f" ({baseline}: {majority[name]:.4f})" if majority else "")
        for name in task.headline
    ]
    return ", ".join([*parts, f"loss {scores['loss']:.4f}"])


def summary_lines(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """From the content of metrics.json."""
    lines = []
    if train := metrics.get("train"):
        early = ", then stopped early" if train["stopped_early"] else ""
        lines.append(
            f"Trained {train['steps']:,} steps in {duration(train['seconds'])}, at "
            f"{train['tokens_per_second']:,.0f} tokens/s{early}. Last loss {train['loss']:.4f}."
        )
        if metrics["exported_step"] != train["steps"]:
            lines.append(
                f"The best model, which is exported, is step {metrics['exported_step']}'s."
            )
    for split, scores in metrics.items():
        if split.startswith("eval"):
            title = "Validation" + split.removeprefix("eval").replace("_", ", ")
            majority = metrics.get(split.replace("eval", "majority"))
            lines.append(
                f"{title} ({scores['examples']:,} examples): "
                + describe_scores(task, scores, majority)
            )
    return lines
