"""Platt scaling: makes a trained head's probabilities match how often they come true."""

import numpy as np
from scipy.optimize import minimize

from kjbert.tasks import MultiLabel

# Against the summed loss, so that a few rows hardly move the head, and thousands decide alone.
_PENALTY = 12.0


def platt_scaling(task: MultiLabel, labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    """Return the scale and the shift, for all logits alike, that give these rows the lowest loss.

    `labels` and `logits` are [rows, labels], of rows that the model was not trained on.
    """
    logits, unchanged = logits.astype(np.float64), np.array([1.0, 0.0])

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, change = values[0] * logits + values[1], values - unchanged
        slopes = task.slopes(labels, scaled) * task.num_outputs  # the task's loss is their mean
        loss = task.losses(labels, scaled).sum() * task.num_outputs + _PENALTY * change @ change
        return loss, np.array([(slopes * logits).sum(), slopes.sum()]) + 2 * _PENALTY * change

    bounds = [(0.1, None), (None, None)]
    scale, shift = minimize(objective, unchanged, jac=True, method="L-BFGS-B", bounds=bounds).x
    return round(float(scale), 3), round(float(shift), 3)
