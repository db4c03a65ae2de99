"""Checks that a model which was trained on from a job still knows that job's classes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kjbert.data.examples import JobData
from kjbert.errors import RunError
from kjbert.findings import Finding
from kjbert.inference.predictor import Predictor
from kjbert.model.heads import output_layer
from kjbert.model.spec import TrainedModel
from kjbert.tasks import statistics
from kjbert.tasks.named_labels import classes_of
from kjbert.weights.source import Source
from kjbert.wording import count, listing

_MAX_LOSS = 0.03  # of the leading metric
_FEWEST_ROWS = 10  # with which a single class can be judged
_RESAMPLES = 200


def check_old_classes(
    data: JobData,
    source: Source,
    model: TrainedModel,
    predictor_of: Callable[[TrainedModel], Predictor],
    accepts_loss: bool,
) -> tuple[dict[str, Any], list[Finding]]:
    """Score the starting model and the new one on the earlier job's validation rows.

    Returns `old_classes` of metrics.json, and a finding if the new model has lost too much.

    Raises:
        RunError: if that loss is beyond chance, and `accepts_loss` is false.
    """
    task, rows = model.task, data.old_eval
    metrics: dict[str, Any] = {"replayed_rows": data.replayed}
    if rows is None:
        return metrics if data.replayed else {}, []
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
    if then - now <= _MAX_LOSS and not broken:
        return metrics, []

    worst = sorted(
        (k for k in f1_drops if f1_drops[k] > _MAX_LOSS), key=f1_drops.__getitem__, reverse=True
    )
    shown = (f"{kind} ({old[kind]['f1']:.2f} to {new[kind]['f1']:.2f})" for kind in worst)
    message = (
        f"The model has lost some of what it knew. On {count(len(rows), 'validation row')} of the "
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
