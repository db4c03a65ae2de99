"""Checks that a model which was trained on from a job still knows that job's classes."""

from typing import Any

import numpy as np

from kjbert.errors import RunError
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.jobs.train.inputs import Job
from kjbert.model.heads import output_layer
from kjbert.model.spec import TrainedModel
from kjbert.tasks import statistics
from kjbert.tasks.named_labels import classes_of
from kjbert.wording import count, listing

_MOST_LOSS = 0.03  # of the leading metric
_FEWEST_ROWS = 10  # with which a single class can be judged
_RESAMPLES = 200


def check_old_classes(job: Job, model: TrainedModel) -> tuple[dict[str, Any], list[Finding]]:
    """Score the starting model and the new one on the earlier job's validation rows.

    Returns `old_classes` of metrics.json, and a finding if the new model has lost too much.

    Raises:
        RunError: if that loss is beyond chance, unless --old_classes=keep accepts it.
    """
    data, task, rows = job.data, model.task, job.data.old_eval
    metrics: dict[str, Any] = {"replayed_rows": data.replayed}
    if rows is None:
        return metrics if data.replayed else {}, []
    before, after = (
        Predictor(each, job.cores, settings=job.settings.training).outcomes(rows)
        for each in (_starting_model(job), model)
    )
    name = task.headline[0]

    def scores(part: Any) -> list[float]:
        return [task.score(each[part], rows.truth[part])[name] for each in (before, after)]

    then, now = scores(slice(None))
    metrics |= {"examples": len(rows), "metric": name, "before": then, "after": now}
    old, new = (statistics.details(task, each, rows.truth)["per_class"] for each in (before, after))
    assert job.source.task is not None
    falls = {kind: old[kind]["f1"] - new[kind]["f1"] for kind in classes_of(job.source.task)}
    broken = [
        kind
        for kind, fall in falls.items()
        if old[kind]["examples"] >= _FEWEST_ROWS and fall > max(0.25, old[kind]["f1"] / 2)
    ]
    if then - now <= _MOST_LOSS and not broken:
        return metrics, []

    worst = sorted((k for k in falls if falls[k] > _MOST_LOSS), key=falls.__getitem__, reverse=True)
    shown = (f"{kind} ({old[kind]['f1']:.2f} to {new[kind]['f1']:.2f})" for kind in worst)
    message = (
        f"The model has lost some of what it knew. On {count(len(rows), 'validation row')} of the "
        f"job that it started from, {name} went from {then:.4f} to {now:.4f}. F1 fell for "
        f"{listing(shown, quote=False, most=20)}. Add rows of these classes, or lower "
        "--learning_rate"
    )
    samples = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    is_certain = broken or np.mean([first > last for first, last in map(scores, samples)]) >= 0.95
    if is_certain and job.settings.data.old_classes != "keep":
        raise RunError(
            f"{message}, with --overwrite. No model was written: to have it all the same, run "
            "this command again with --old_classes=keep."
        )
    chance = " So few rows may differ by chance." * (not is_certain)
    return metrics, [Finding("forgot", f"{message}.{chance}")]


def _starting_model(job: Job) -> TrainedModel:
    """With an output for each of the new task's classes. It never predicts one that is new."""
    source, task = job.source, job.data.task
    weights = source.load(task, 0, to_probe=True)
    weights = output_layer.restricted(weights, source.known_outputs(task))
    return TrainedModel(source.architecture, weights, task, source.vocabulary)
