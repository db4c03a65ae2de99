"""Makes a classifier's probabilities true, with rows that it was not trained on.

The result is folded into the output layer, so that every export has it.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from kjbert.model.heads import output_layer
from kjbert.model.spec import Weights
from kjbert.tasks import PooledTask

# Penalties on the summed loss, so that a few rows hardly move the head.
_PLATT_PENALTY, _TEMPERATURE_PENALTY = 12.0, 0.5
_LOG_SCALES = (-3.0, 3.0)


class Calibration(NamedTuple):
    """A scale and a shift for all logits alike, and the task with thresholds for the new logits."""

    task: PooledTask
    scale: float = 1.0
    shift: float = 0.0

    def applied_to(self, weights: Weights) -> Weights:
        """Return the weights of the calibrated model."""
        return output_layer.scaled(weights, self.scale, self.shift)

    def outcomes(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated model's outcomes, given the logits from before."""
        return self.task.outcomes(labels, logits * self.scale + self.shift)


def calibrate(task: PooledTask, labels: np.ndarray, logits: np.ndarray) -> Calibration:
    """Fit a temperature, or for multi-label data Platt's scaling and the thresholds.

    `logits` [rows, outputs] must be of rows that the model was not trained on. A regression, which
    has no probabilities, stays as it is.
    """
    if not (task.labels and len(labels)):
        return Calibration(task)
    logits = logits.astype(np.float64)
    if not task.several_labels:
        return Calibration(task, _inverse_temperature(task, labels, logits))
    scale, shift = _platt_scaling(task, labels, logits)
    return Calibration(task.with_tuned_thresholds(labels, logits * scale + shift), scale, shift)


def _inverse_temperature(task: PooledTask, labels: np.ndarray, logits: np.ndarray) -> float:
    def loss(log_scale: float) -> float:
        losses = task.losses(labels, logits * np.exp(log_scale))
        return losses.sum() + _TEMPERATURE_PENALTY * log_scale**2

    return round(float(np.exp(minimize_scalar(loss, bounds=_LOG_SCALES).x)), 3)


def _platt_scaling(task: PooledTask, labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    unchanged = np.array([1.0, 0.0])

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, change = values[0] * logits + values[1], values - unchanged
        slopes = task.loss_gradients(labels, scaled) * task.num_outputs  # its loss is their mean
        loss = (
            task.losses(labels, scaled).sum() * task.num_outputs + _PLATT_PENALTY * change @ change
        )
        return loss, np.array([(slopes * logits).sum(), slopes.sum()]) + 2 * _PLATT_PENALTY * change

    bounds = [(0.1, None), (None, None)]
    scale, shift = minimize(objective, unchanged, jac=True, method="L-BFGS-B", bounds=bounds).x
    return round(float(scale), 3), round(float(shift), 3)
