"""Fits the head on the frozen encoder, so that fine-tuning starts from a model that works.

It is a linear model on centred and scaled features, folded back into the head. The features are
taken with dropout: otherwise the head may rest on small differences that training's noise drowns.
All is float64, so that the number of threads does not show in the result.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from kjbert.data.examples import Examples
from kjbert.model.families.activations import Activation
from kjbert.model.heads.output_layer import BIAS, KERNEL
from kjbert.model.spec import Weights
from kjbert.tasks import PooledTask

MOST_OUTPUTS = 500  # beyond that, only the bias is set
_ROWS_AN_OUTPUT, _FEWEST_ROWS, _MOST_ROWS = 50, 1500, 5000  # of the sample
_MOST_DRAWS = 4  # of dropout for a row, where the rows are fewer than that
_PENALTIES = 10.0 ** -np.arange(-1, 5, 0.75)  # on the mean loss, from strong to weak
_ITERATIONS = 20  # for each, from where the last ended
_CHECKED = 5  # one row in so many chooses the penalty
_NEAR_LINEAR = 0.3  # the spread of a new pooler's features, at which it hardly bends
# Against the summed loss, so that a few rows hardly move the head, and thousands decide alone.
_PLATT_PENALTY = 12.0


def fit_head(
    task: PooledTask,
    weights: Weights,
    train: Examples,
    summaries: Callable[[Examples, bool], np.ndarray],
    known: Collection[int],
    scale: tuple[float, float],
    seed: int,
    activation: Activation,
) -> Weights:
    """The weights that change. The head's columns for the `known` outputs stay as they are."""
    kernel, bias = weights[KERNEL].astype(float), weights[BIAS].astype(float)
    free = np.setdiff1d(np.arange(task.num_outputs), list(known))
    bias[free] = task.constant_logits(train.truth)[free]
    if len(free) > MOST_OUTPUTS:
        return {BIAS: bias.astype(np.float32)}
    size = np.clip(_ROWS_AN_OUTPUT * task.num_outputs, _FEWEST_ROWS, _MOST_ROWS)
    rows = np.random.default_rng([seed, size]).permutation(len(train))[:size]
    sample = train.take(np.repeat(rows, min(_MOST_DRAWS, size // len(rows))))

    # A pooler is kept only under a head that was trained on it. Otherwise it is untrained, as in
    # sentence encoders, or was trained to tell whether two texts follow each other, and hides more
    # than it shows: BERT-Tiny scores 0.64 with its own on Banking77's ten rows a class, and 0.72
    # with a new one.
    changed, features = {}, summaries(sample, bool(known)).astype(float)
    if not known:
        factor = _NEAR_LINEAR / _spread(features)
        changed["pooler/kernel"] = np.eye(features.shape[1]) * factor
        changed["pooler/bias"] = -features.mean(0) * factor + activation.linear_at
        features = activation.function(features * factor + changed["pooler/bias"])

    centre, unit = scale
    mean, spread = features.mean(0), _spread(features)
    kernel[:, free] = 0
    problem = _Problem(
        task,
        np.column_stack([(features - mean) / spread, np.ones(len(sample))]),
        sample.truth if scale == (0, 1) else (sample.truth - centre) / unit,
        np.ones(len(sample)) if sample.weights is None else sample.weights,
        (features @ kernel + bias - centre) / unit,
        free,
    )
    fitted = _fit(problem) * unit
    kernel[:, free] = fitted[:-1] / spread
    bias[free] += fitted[-1] - mean @ kernel[:, free]
    changed |= {KERNEL: kernel, BIAS: bias}
    return {name: value.astype(np.float32) for name, value in changed.items()}


@dataclass(frozen=True)
class _Problem:
    task: PooledTask
    features: np.ndarray  # the last is 1, for the bias
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # the logits that the fit adds to
    free: np.ndarray  # the outputs that it may add to

    def of_rows(self, rows: slice) -> "_Problem":
        parts = ("features", "labels", "weights", "offsets")
        return replace(self, **{name: getattr(self, name)[rows] for name in parts})

    def objective(self, flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        fitted, logits = flat.reshape(-1, len(self.free)), self.offsets.copy()
        logits[:, self.free] += self.features @ fitted
        # Where each label has a loss of its own, their sum counts and not their mean.
        shares = self.weights / len(logits) * (logits.shape[1] if self.task.several_labels else 1)
        slopes = self.task.slopes(self.labels, logits)[:, self.free] * shares[:, None]
        loss = self.task.losses(self.labels, logits) @ shares + penalty / 2 * (flat @ flat)
        return loss, (self.features.T @ slopes).ravel() + penalty * flat

    def solve(self, start: np.ndarray, penalty: float) -> np.ndarray:
        options = {"maxiter": _ITERATIONS}
        return minimize(self.objective, start, (penalty,), "L-BFGS-B", True, options=options).x


def _fit(problem: _Problem) -> np.ndarray:
    """[features, free outputs]. The penalty falls for as long as that helps on rows set aside."""
    aside = -(-len(problem.labels) // _CHECKED)
    checked, fitting = problem.of_rows(slice(aside)), problem.of_rows(slice(aside, None))
    best = np.zeros(problem.features.shape[1] * len(problem.free))
    chosen, lowest = _PENALTIES[0], np.inf
    for penalty in _PENALTIES if len(fitting.labels) else ():
        flat = fitting.solve(best, penalty)
        if (loss := checked.objective(flat, 0)[0]) >= lowest:
            break
        best, chosen, lowest = flat, penalty, loss
    return problem.solve(best, chosen).reshape(-1, len(problem.free))


def _spread(features: np.ndarray) -> float:
    """One for all features: those that hardly vary would be blown up by their own."""
    return max(float(features.var(0).mean() ** 0.5), 1e-3)


def platt_scaling(task: PooledTask, labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    """Return the scale and the shift, for all logits alike, that give these rows the lowest loss.

    `labels` and `logits` are [rows, labels], of rows that the model was not trained on.
    """
    logits, unchanged = logits.astype(np.float64), np.array([1.0, 0.0])

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, change = values[0] * logits + values[1], values - unchanged
        slopes = task.slopes(labels, scaled) * task.num_outputs  # the task's loss is their mean
        loss = (
            task.losses(labels, scaled).sum() * task.num_outputs + _PLATT_PENALTY * change @ change
        )
        return loss, np.array([(slopes * logits).sum(), slopes.sum()]) + 2 * _PLATT_PENALTY * change

    bounds = [(0.1, None), (None, None)]
    scale, shift = minimize(objective, unchanged, jac=True, method="L-BFGS-B", bounds=bounds).x
    return round(float(scale), 3), round(float(shift), 3)
