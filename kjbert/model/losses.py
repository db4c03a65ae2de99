"""The training loss of each kind of problem."""

import jax
import numpy as np

from kjbert.kernels.dropout import Array


def example_losses(problem_type: str, labels: Array, logits: Array) -> Array:
    if problem_type == "regression":
        return (logits[:, 0] - labels) ** 2
    if problem_type == "multi_label":
        return (jax.nn.softplus(logits) - logits * labels).mean(-1)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[1])).sum(-1)


def example_metrics(problem_type: str, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Whether each example is right; in regression, its squared error."""
    if problem_type == "regression":
        return (logits[:, 0] - labels) ** 2
    if problem_type == "multi_label":
        return ((logits > 0) == (labels > 0.5)).all(-1)
    return logits.argmax(-1) == labels
