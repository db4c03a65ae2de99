"""`--class_weights`: how much each class counts in the training loss."""

import dataclasses
import logging
import math
import re

import numpy as np

from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.tasks import Task
from kjbert.wording import listing

log = logging.getLogger(__name__)

# A name may hold commas, colons and equals signs: it runs up to the first that a number follows.
_ENTRY = re.compile(r"(.+?)[=:]\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*(?:,|$)", re.DOTALL)


def apply_class_weights(examples: Examples, task: Task, spec: str) -> Examples:
    """Weigh training examples by `spec`: "balanced", or "NAME=WEIGHT,..." (others weigh 1)."""
    labels = examples.labels
    if not task.has_probabilities or labels is None:
        raise InputError("--class_weights needs classes, and this data has none. Leave it out.")
    if spec.strip().lower() == "balanced":
        counts = task.label_counts(labels)
        # The mean weight stays 1, so the loss keeps its scale.
        by_class = counts.sum() / np.maximum(np.count_nonzero(counts) * counts, 1)
        by_class[counts == 0] = 1
    else:
        by_class = _named_weights(spec, task.labels)

    weights = task.example_weights(labels, by_class)
    if examples.weights is not None:
        weights = weights * examples.weights
    if not weights.any():
        raise InputError("--class_weights gives every example the weight 0. Raise one above 0.")
    descriptions = [
        f"{name} {weight:.3g}" for name, weight in zip(task.labels, by_class, strict=True)
    ]
    log.info("Class weights: %s.", listing(descriptions, quote=False))
    return dataclasses.replace(examples, weights=weights.astype(np.float32))


def _named_weights(spec: str, names: tuple[str, ...]) -> np.ndarray:
    given: dict[str, float] = {}
    rest = spec.strip()
    while rest or not given:
        entry = _ENTRY.match(rest)
        try:
            weight = float(entry[2]) if entry else math.nan
        except ValueError:
            weight = math.nan
        if entry is None or not 0 <= weight < 1e30:
            raise InputError(
                f"--class_weights={spec} is not understood. Give balanced, or names with "
                f"weights of 0 or more, such as {names[0]}=1,{names[-1]}=2.5."
            )
        name = entry[1].strip()
        if name not in names:
            raise InputError(
                f"--class_weights names {name!r}, which is not a label. Use {listing(names)}."
            )
        if name in given:
            raise InputError(f"--class_weights names {name!r} twice. Give it one weight.")
        given[name] = weight
        rest = rest[entry.end() :].lstrip()
    return np.array([given.get(name, 1.0) for name in names])
