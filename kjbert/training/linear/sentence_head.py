"""Fits a classifier's head on a sentence encoder's vectors, where there are few rows.

Such an encoder puts a text's meaning in its vector's direction, and a class's name lies near the
texts of that class. So the model is a logistic regression that ignores a vector's length, with the
names as further rows. Its penalty is fixed, since few rows cannot choose one.
"""

import re
from collections.abc import Sequence

import numpy as np

from kjbert.data.examples import Examples
from kjbert.model.familiarity import unit_length
from kjbert.model.families.activations import Activation
from kjbert.model.heads.output_layer import BIAS, KERNEL
from kjbert.model.spec import Weights
from kjbert.tasks import PooledTask
from kjbert.training.linear.head import LinearProblem, scaling_pooler

_PENALTY = 2.0  # over the number of classes, on the summed loss
_NAME_WEIGHT = 2.0  # A class's name counts as so many rows.
_NAME_EVIDENCE = 1.5  # standard errors by which rows must be nearer to their own class's name
_ITERATIONS = 60
# A head that is sure of every training row would give fine-tuning no gradient to learn from.
_SOFTENING = 0.5


def name_texts(labels: Sequence[str]) -> list[str]:
    """Return the words in each class's name: "cardArrival" and "card_arrival" give the same."""
    unnumbered = (re.sub(r"(?i)^(class|label)_\d+", "", name) for name in labels)
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name) for name in unnumbered)
    return [text.strip() if re.search(r"[^\W\d]{2}", text) else "" for text in spaced]


def fit_sentence_head(
    task: PooledTask, train: Examples, vectors: np.ndarray, names: np.ndarray, act: Activation
) -> Weights:
    """Return the weights of the pooler, whose activation is `act`, and of the output layer.

    `vectors` [rows, hidden] are the frozen encoder's for `train`, and `names` [classes, hidden] are
    those of `name_texts`, with zeros for an empty text. Names count only if the rows bear them out.
    """
    pooler, outputs = scaling_pooler(vectors.astype(float), act)
    rows, labels = unit_length(vectors.astype(float)), train.truth
    weights = np.ones(len(rows)) if train.weights is None else train.weights
    mean = rows.mean(0)
    spread, direction = max(rows.var(0).sum() ** 0.5, 1e-3), unit_length(mean)
    if _names_fit(rows, labels, names):
        named = np.flatnonzero(names.any(1))
        moved = unit_length(names[named])
        moved += mean - moved.mean(0)  # All names differ from all texts in the same way.
        rows, labels = np.vstack([rows, moved]), np.concatenate([labels, named])
        weights = np.pad(weights, (0, len(named)), constant_values=_NAME_WEIGHT)

    # The part along the mean is nearly constant. It takes the place of a bias, and scales with the
    # vector as a bias would not.
    along = np.outer(direction, direction)
    basis = (np.eye(len(mean)) - along) / spread + along / (2 * max(mean @ direction, 1e-3))
    classes = np.arange(task.num_outputs)
    offsets = np.zeros((len(rows), len(classes)))
    problem = LinearProblem(task, rows @ basis, labels, weights, offsets, classes)
    start, penalty = np.zeros(len(mean) * len(classes)), _PENALTY / len(classes) / len(rows)
    kernel = basis @ problem.solve(start, penalty, _ITERATIONS).reshape(len(mean), -1)
    kernel *= _SOFTENING / np.linalg.norm(vectors, axis=1).mean()

    # Near the mean, the pooler multiplies a vector's deviation by `slope`.
    deviations = vectors - vectors.mean(0)
    slope = max((outputs * deviations).sum() / max((deviations**2).sum(), 1e-9), 1e-9)
    bias = (vectors.mean(0) - outputs.mean(0) / slope) @ kernel
    head = pooler | {KERNEL: kernel / slope, BIAS: bias}
    return {name: value.astype(np.float32) for name, value in head.items()}


def _names_fit(rows: np.ndarray, labels: np.ndarray, names: np.ndarray) -> bool:
    """Return whether rows are nearer to their own class's name than to others, beyond chance."""
    is_named = np.abs(names).sum(1) > 0
    rows, labels = rows[is_named[labels]], (np.cumsum(is_named) - 1)[labels[is_named[labels]]]
    if is_named.sum() < 2 or len(rows) < 2:
        return False
    unit_names = unit_length(names[is_named])
    cosines = unit_length(rows - rows.mean(0)) @ unit_length(unit_names - unit_names.mean(0)).T
    leads = cosines[np.arange(len(rows)), labels] - cosines.mean(1)
    return bool(leads.mean() * len(leads) ** 0.5 > _NAME_EVIDENCE * leads.std())
