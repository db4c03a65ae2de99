"""Finds what is wrong with a trained model, and what would mend it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import JobData
from kjbert.errors import RunError
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.model.heads import output_layer
from kjbert.model.spec import TrainedModel
from kjbert.reports.summary import chose_the_model
from kjbert.tasks import Task, statistics
from kjbert.tasks.named_labels import classes_of
from kjbert.tasks.task import gain
from kjbert.training.hooks.history import History
from kjbert.weights.source import Source
from kjbert.wording import count, listing

SCORE_FINDINGS = ("not_learnt", "worse", "below_baseline", "selected")
_LARGE_GAIN = 0.01  # in the leading metric
_LARGE_FALL = 0.1  # as a share of the loss
_NEARLY_PERFECT = 0.98
_FEWEST_STEPS = 20  # in which the training loss can show a trend
_MAX_FORGETTING = 0.03  # of the leading metric, on the classes of the job that this one began from
_FEWEST_ROWS = 10  # with which a single class can be judged
_RESAMPLES, _MOST_TRAINING_ROWS = 200, 1000


def score_findings(
    task: Task, metrics: Mapping[str, Any], outcomes: np.ndarray, labels: np.ndarray
) -> list[Finding]:
    """Return what the scores in `metrics`, and the validation set's `outcomes`, show is wrong."""
    recipe = metrics.get("recipe", {})
    remedy = "Leave the rate and the number of epochs or steps to --recipe=auto."
    if {"learning_rate", "num_train_epochs"} <= recipe.keys():
        remedy = (
            "Add rows, check the labels in suspects.csv, or start from a better model: on few "
            "rows a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2, and on many "
            "a larger one."
        )
    if task.searches:
        remedy = "Add pairs, check those in mistakes.csv, or start from a larger model."
    findings = []
    if signs := task.signs_of_no_learning(outcomes, labels, metrics["majority"]):
        findings.append(Finding("not_learnt", " ".join([*signs, remedy])))
    name = task.headline[0]
    if "before" in metrics and metrics["eval"][name] < (before := metrics["before"][name]):
        message = (
            f"Training made the model worse: {name} {metrics['eval'][name]:.4f} against "
            f"{before:.4f} before"
        )
        if before <= metrics["intervals"][name][1]:
            message += ", though by so little that it may be chance"
        advice = "Keep the starting model, or check the pairs and lower --learning_rate."
        findings.append(Finding("worse", f"{message}. {advice}"))
    if "baseline" in metrics:
        score, baseline = metrics["eval"][name], metrics["baseline"][name]
        if gain(name, baseline, score) < 0:
            low, high = metrics["intervals"][name]
            other = task.lexical_baseline if task.searches else "A bag of words"
            message = f"{other} does better: {name} {baseline:.4f} against {score:.4f}"
            if low <= baseline <= high:
                message += ", though by so little that it may be chance"
            findings.append(Finding("below_baseline", f"{message}. {remedy}"))
    if chose_the_model(metrics):
        selected = metrics["selected"]
        message = (
            f"The validation scores are optimistic: the same rows chose this model, as the best of "
            f"{selected['among']} by {selected['metric']}. For an unbiased score, run `kjbert "
            "evaluate` on other rows, or train with neither --best_metric nor early stopping."
        )
        findings.append(Finding("selected", message))
    return findings


def training_findings(
    task: Task, training: TrainingSettings, recipe: str | None, history: History
) -> list[Finding]:
    """Report a model that was still improving, by its validations or else its training loss."""
    name, steps = task.headline[0], len(history)
    scores = [history.validations[step]["eval"] for step in sorted(history.validations)]
    if steps < history.schedule.total or (scores and scores[-1][name] >= _NEARLY_PERFECT):
        return []
    if len(scores) > 1:
        before, after = scores[-2:]
        fall = 1 - after["loss"] / max(before["loss"], 1e-9)
        rise = gain(name, before[name], after[name])
        improving = (fall > 0 and rise > _LARGE_GAIN) or (fall > _LARGE_FALL and rise >= 0)
        evidence = (
            f"between the last two validations {name} went from {before[name]:.4f} to "
            f"{after[name]:.4f}, and the loss from {before['loss']:.4f} to {after['loss']:.4f}"
        )
    else:
        # Only within the first epoch is the training loss that of rows not seen before.
        if not _FEWEST_STEPS <= steps <= history.schedule.steps_per_epoch:
            return []
        *_, earlier, later = (part.mean() for part in np.array_split(history.steps()[:, 1], 4))
        improving = later < (1 - _LARGE_FALL) * earlier
        evidence = f"in the last quarter the training loss fell from {earlier:.4f} to {later:.4f}"
    if not improving:
        return []
    longer = f"--num_train_epochs={math.ceil(2 * training.num_train_epochs)}"
    longer = f"--max_steps={2 * steps}" if training.max_steps else longer
    other = "" if recipe == "auto" else ", or leave the rate and the epochs to --recipe=auto"
    message = (
        f"The model was still improving at the last step: {evidence}. "
        f"Train again in another --job-dir with {longer}{other}."
    )
    return [Finding("undertrained", message)]


def check_old_classes(
    data: JobData,
    source: Source,
    model: TrainedModel,
    predictor_of: Callable[[TrainedModel], Predictor],
    accepts_loss: bool,
) -> tuple[dict[str, Any], list[Finding]]:
    """Score the starting model and the new one on the earlier job's validation rows.

    If that job had none, as after cross-validation, some of its replayed training rows stand in.
    Returns `old_classes` of metrics.json, and a finding if the new model has lost too much.

    Raises:
        RunError: if that loss is beyond chance, and `accepts_loss` is false.
    """
    task, rows = model.task, data.old_eval
    metrics: dict[str, Any] = {"replayed_rows": data.replayed}
    if rows is None and data.train and data.replayed:
        replayed = np.arange(len(data.train) - data.replayed, len(data.train))
        rows, metrics["rows"] = data.train.take(replayed[:_MOST_TRAINING_ROWS]), "training"
    if rows is None:
        return {}, []
    # The starting model gets an output for each new class, which it never predicts.
    weights = source.load(data.task, 0, to_probe=True)
    weights = output_layer.restricted(weights, source.known_outputs(data.task))
    start = TrainedModel(source.architecture, weights, data.task, source.vocabulary)
    before, after = (predictor_of(each).outcomes(rows) for each in (start, model))
    name = task.headline[0]

    def scores(part: Any) -> list[float]:
        return [task.score(each[part], rows.truth[part])[name] for each in (before, after)]

    then, now = scores(slice(None))
    metrics |= {"examples": len(rows), "metric": name, "before": then, "after": now}
    old, new = (statistics.details(task, each, rows.truth)["per_class"] for each in (before, after))
    assert source.task is not None
    f1_drops = {kind: old[kind]["f1"] - new[kind]["f1"] for kind in classes_of(source.task)}
    broken = [
        kind
        for kind, drop in f1_drops.items()
        if old[kind]["examples"] >= _FEWEST_ROWS and drop > max(0.25, old[kind]["f1"] / 2)
    ]
    if then - now <= _MAX_FORGETTING and not broken:
        return metrics, []

    fallen = (kind for kind, drop in f1_drops.items() if drop > _MAX_FORGETTING)
    worst = sorted(fallen, key=lambda kind: -f1_drops[kind])
    shown = (f"{kind} ({old[kind]['f1']:.2f} to {new[kind]['f1']:.2f})" for kind in worst)
    size = count(len(rows), f"{metrics.get('rows', 'validation')} row")
    message = (
        f"The model has lost some of what it knew. On {size} of the "
        f"job that it started from, {name} went from {then:.4f} to {now:.4f}. F1 fell for "
        f"{listing(shown, quote=False, most=20)}. Add rows of these classes, or lower "
        "--learning_rate"
    )
    samples = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    is_certain = broken or np.mean([first > last for first, last in map(scores, samples)]) >= 0.95
    if is_certain and not accepts_loss:
        raise RunError(
            f"{message}, with --overwrite. No model was written: to have it all the same, run "
            "this command again with --old_classes=keep."
        )
    chance = "" if is_certain else " So few rows may differ by chance."
    return metrics, [Finding("forgot", f"{message}.{chance}")]
