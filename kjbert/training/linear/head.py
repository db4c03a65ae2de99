"""Fits the head before fine-tuning (a linear probe).

The probe is a linear model on centred and scaled features, folded back into the head. The features
are taken with dropout: otherwise the head may rest on small differences that training's noise
drowns. All is float64, so that the number of threads does not show in the result.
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

_MAX_OUTPUTS = 500  # With more outputs, only the bias is set.
_ROWS_PER_OUTPUT, _MIN_ROWS, _MAX_ROWS = 50, 1500, 5000  # the size of the sample that is fitted
_MAX_DRAWS = 4  # A smaller training set is repeated up to so often, with other dropout masks.
_PENALTIES = 10.0 ** -np.arange(-1, 5, 0.75)  # L2 penalties on the mean loss, from strong to weak
_ITERATIONS = 20  # of L-BFGS for each penalty, starting from the solution for the one before
_HOLD_OUT_ONE_IN = 5  # These rows choose the penalty.
_NEAR_LINEAR = 0.3  # a standard deviation at which the pooler's activation is nearly linear


def fit_head(
    task: PooledTask,
    weights: Weights,
    train: Examples,
    features_of: Callable[[Examples, bool], np.ndarray],
    known: Collection[int],
    scale: tuple[float, float],
    seed: int,
    activation: Activation | None,
) -> Weights:
    """Fit the head on the frozen encoder, and return the weights that change.

    `features_of` is `SnapshotScorer.features` for these `weights`. The head's columns for the
    `known` outputs stay as they are. `scale` is the labels' centre and unit, and `activation` is
    the pooler's, or None for a pretrained pooler that must stay.
    """
    kernel, bias = weights[KERNEL].astype(float), weights[BIAS].astype(float)
    free = np.setdiff1d(np.arange(task.num_outputs), list(known))
    bias[free] = task.constant_logits(train.truth)[free]
    if len(free) > _MAX_OUTPUTS:
        return {BIAS: bias.astype(np.float32)}
    size = np.clip(_ROWS_PER_OUTPUT * task.num_outputs, _MIN_ROWS, _MAX_ROWS)
    rows = np.random.default_rng([seed, size]).permutation(len(train))[:size]
    sample = train.take(np.repeat(rows, min(_MAX_DRAWS, size // len(rows))))

    # A pooler is kept under a head that was trained on it. Otherwise BERT's is untrained, as in
    # sentence encoders, or was trained for next-sentence prediction, and loses information. It is
    # replaced by one that only centres and scales.
    changed: Weights = {}
    features = features_of(sample, bool(known) or not activation).astype(float)
    if activation and not known:
        changed, features = scaling_pooler(features, activation)

    centre, unit = scale
    mean, spread = features.mean(0), _spread(features)
    kernel[:, free] = 0
    problem = LinearProblem(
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


def scaling_pooler(features: np.ndarray, activation: Activation) -> tuple[Weights, np.ndarray]:
    """Return a pooler that only centres and scales `features`, and its outputs for them."""
    factor = _NEAR_LINEAR / _spread(features)
    bias = -features.mean(0) * factor + activation.linear_at
    weights = {"pooler/kernel": np.eye(features.shape[1]) * factor, "pooler/bias": bias}
    return weights, activation.function(features * factor + bias)


@dataclass(frozen=True)
class LinearProblem:
    """A task's loss as a function of a linear model's weights, which are one flat vector."""

    task: PooledTask
    features: np.ndarray  # [rows, features]; a bias is the weight of a constant column
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # the logits that the fit adds to
    free: np.ndarray  # the outputs that it may add to

    def of_rows(self, rows: slice) -> "LinearProblem":
        parts = ("features", "labels", "weights", "offsets")
        return replace(self, **{name: getattr(self, name)[rows] for name in parts})

    def objective(self, flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        fitted, logits = flat.reshape(-1, len(self.free)), self.offsets.copy()
        logits[:, self.free] += self.features @ fitted
        # Where each label has a loss of its own, their sum counts and not their mean.
        shares = self.weights / len(logits) * (logits.shape[1] if self.task.several_labels else 1)
        slopes = self.task.loss_gradients(self.labels, logits)[:, self.free] * shares[:, None]
        loss = self.task.losses(self.labels, logits) @ shares + penalty / 2 * (flat @ flat)
        return loss, (self.features.T @ slopes).ravel() + penalty * flat

    def solve(self, start: np.ndarray, penalty: float, iterations: int = _ITERATIONS) -> np.ndarray:
        """Return the weights that minimize the mean loss with this L2 `penalty`."""
        options = {"maxiter": iterations}
        return minimize(self.objective, start, (penalty,), "L-BFGS-B", True, options=options).x


def _fit(problem: LinearProblem) -> np.ndarray:
    """Return weights [features, free outputs]. The penalty falls while held-out rows gain."""
    aside = -(-len(problem.labels) // _HOLD_OUT_ONE_IN)
    held_out, fitting = problem.of_rows(slice(aside)), problem.of_rows(slice(aside, None))
    best = np.zeros(problem.features.shape[1] * len(problem.free))
    chosen, lowest = _PENALTIES[0], np.inf
    for penalty in _PENALTIES if len(fitting.labels) else ():
        flat = fitting.solve(best, penalty)
        if (loss := held_out.objective(flat, 0)[0]) >= lowest:
            break
        best, chosen, lowest = flat, penalty, loss
    return problem.solve(best, chosen).reshape(-1, len(problem.free))


def _spread(features: np.ndarray) -> float:
    """Return one standard deviation for all features, which amplifies no nearly constant one."""
    return max(float(features.var(0).mean() ** 0.5), 1e-3)
