"""A job's results in a few lines of text."""

import re
from collections.abc import Mapping
from typing import Any

from kjbert.tasks import Task
from kjbert.wording import count, duration

NO_FINDINGS = "The checks of the model and its data found nothing wrong."


def describe_scores(task: Task, scores: Mapping[str, float]) -> str:
    """Return the task's leading metrics and its loss as one line."""
    return ", ".join(f"{name} {scores[name]:.4f}" for name in (*task.headline, "loss"))


def model_name(description: str) -> str:
    """Return the name or the path in `model` of metrics.json, without the format and the size."""
    return re.sub(r" \([^()]*weights\)$", "", description)


def describe_difference(difference: Mapping[str, Any]) -> str:
    """Say whether a model is better than an old one, given the `difference` of their scores."""
    old, (low, high) = difference["against"], difference["interval"]
    verdict = {
        "new": f"This model is better than {old}",
        "old": f"This model is worse than {old}",
        None: f"This model differs from {old} by no more than chance could explain",
    }[difference["winner"]]
    return (
        f"{verdict}: {difference['metric']} {difference['new']:.4f} against "
        f"{difference['old']:.4f}, a difference of {difference['value']:+.4f} (95% interval: "
        f"{low:+.4f} to {high:+.4f}). {count(difference['changed'], 'row')} changed: "
        f"{difference['better']:,} for the better, and {difference['worse']:,} for the worse."
    )


def chose_the_model(metrics: Mapping[str, Any]) -> bool:
    """Return whether the validation rows were also used to choose the exported model."""
    return "selected" in metrics and "scored_on" not in metrics


def summary_lines(task: Task, metrics: Mapping[str, Any]) -> list[str]:
    """Return the lines that end a job's log, given the content of metrics.json."""
    lines = []
    if train := metrics.get("train"):
        early = ", then stopped early" if train["stopped_early"] else ""
        lines.append(
            f"Trained {train['steps']:,} steps in {duration(train['seconds'])}, at "
            f"{train['tokens_per_second']:,.0f} tokens/s{early}. Last loss {train['loss']:.4f}."
        )
        if (step := metrics["exported_step"]) not in (0, train["steps"]):
            lines.append(f"The best model, which is exported, is step {step}'s.")
    if kept := metrics.get("recipe", {}).get("kept"):
        frozen = "a linear model on the frozen encoder"
        lines.append(
            f"In cross-validation, fine-tuning has {task.headline[0]} {kept['fine_tuned']:.4f}, "
            f"and {frozen} {kept['frozen']:.4f}. The "
            f"{'linear' if kept['model'] == 'frozen' else 'fine-tuned'} model is exported."
        )
    thresholds = metrics.get("recipe", {}).get("thresholds", {})
    if set(thresholds.values()) - {0.5}:
        lines.append(
            f"The labels' thresholds, from {min(thresholds.values()):.2f} to "
            f"{max(thresholds.values()):.2f}, were tuned on held-out rows."
        )
    if folds := metrics.get("folds"):
        means = (f"{n} {folds[n]['mean']:.4f} ± {folds[n]['std']:.4f}" for n in task.headline)
        lines.append(f"Over the folds: {', '.join(means)}")
    for split in filter(lambda key: key.startswith("eval"), metrics):
        title = "Cross-validation" if metrics.get("out_of_fold") else "Validation"
        title += split.removeprefix("eval").replace("_", ", ")
        if split == "eval" and chose_the_model(metrics):
            title += ", which chose the model"
        scores = [_score_with_baselines(task, metrics, split, name) for name in task.headline]
        lines.append(
            f"{title} ({metrics[split]['examples']:,} examples): {', '.join(scores)}, "
            f"loss {metrics[split]['loss']:.4f}"
        )
    if difference := metrics.get("difference"):
        lines.append(describe_difference(difference))
    if old_scores := old_class_scores(metrics):
        lines.append(f"The old classes: {old_scores}.")
    if speeds := teacher_speeds(metrics):
        lines.append(f"The teacher has {describe_scores(task, metrics['teacher'])}. {speeds}.")
    return lines


def old_class_scores(metrics: Mapping[str, Any]) -> str | None:
    """Describe the model's score on the rows of the job that it started from, if there is one."""
    old = metrics.get("old_classes", {})
    if "metric" not in old:
        return None
    return (
        f"{old['metric']} {old['after']:.4f}, against {old['before']:.4f} before, on "
        f"{old['examples']:,} {old.get('rows', 'validation')} rows of the earlier job"
    )


def teacher_speeds(metrics: Mapping[str, Any]) -> str | None:
    """Return a sentence that compares the speeds of teacher and student, if they were measured."""
    teacher = metrics.get("teacher", {})
    if "rows_per_second" not in teacher:
        return None
    teacher_speed, student_speed = teacher["rows_per_second"], teacher["student_rows_per_second"]
    return f"It predicts {teacher_speed:,.0f} rows a second, and this model {student_speed:,.0f}"


def _score_with_baselines(task: Task, metrics: Mapping[str, Any], split: str, name: str) -> str:
    notes = []
    majority = metrics.get(split.replace("eval", "majority"))
    # A tagger's 0 would say nothing, nor would the score of a random order.
    if majority and not task.searches and (majority[name] or not task.per_token):
        notes.append(f"{task.baseline.replace('the majority', 'majority')}: {majority[name]:.4f}")
    if split == "eval" and "before" in metrics:
        notes.append(f"before: {metrics['before'][name]:.4f}")
    if split == "eval" and "baseline" in metrics:
        notes.append(f"{task.lexical_baseline}: {metrics['baseline'][name]:.4f}")
    if split == "eval" and "intervals" in metrics:
        notes.append("95% interval: {:.3f} to {:.3f}".format(*metrics["intervals"][name]))
    return f"{name} {metrics[split][name]:.4f}" + (f" ({'; '.join(notes)})" if notes else "")
