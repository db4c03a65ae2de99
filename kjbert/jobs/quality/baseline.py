"""Scores a bag of words on a user's own rows, within a small share of the job's time."""

from typing import NamedTuple

import numpy as np

from kjbert.data.examples import JobData
from kjbert.model.families import family_of
from kjbert.model.spec import Architecture

# The time is reckoned and not measured, so that the result is the same everywhere. These are
# nanoseconds of one server core.
_FREE = 3.5e9
_A_CHARACTER, _AN_OUTPUT = 600, 15  # the latter for each character too
_A_WEIGHT = 0.1  # for a token, in training
_SHARE = 0.04  # of training's: a tenth of the command's time on two cores
_MOST_CHARACTERS = 15e6  # for its memory


class Baseline(NamedTuple):
    outcomes: np.ndarray  # on the first validation set
    trained_on: int  # rows


def baseline_outcomes(data: JobData, architecture: Architecture, tokens: int) -> Baseline | None:
    """For a model that was trained on so many `tokens`. Past its budget it gets a sample."""
    if data.train is None or not {"train", "eval"} <= data.rows.keys():
        return None
    if (task := data.task.linear_task) is None:
        return None
    from kjbert.training.linear.bag_of_words import BagOfWords  # SciPy is slow to import

    arch, texts = architecture, data.rows["train"].texts
    weights = arch.num_hidden_layers * family_of(arch).layer_cost(arch).weights
    budget = max(_FREE, _SHARE * _A_WEIGHT * weights * tokens)
    characters = min(budget / (_A_CHARACTER + _AN_OUTPUT * task.num_outputs), _MOST_CHARACTERS)
    some = texts[:: -(-len(texts) // 1000)]
    size = sum(len(text) + 1 for row in some for text in row) / len(some)
    rows = np.random.default_rng(0).permutation(len(texts))[: max(100, int(characters / size))]

    others = [data.rows[key].texts for key in ("eval", "tuning") if key in data.rows]
    model = BagOfWords(task, [texts[i] for i in rows.tolist()], data.train.take(rows), others)
    if data.tuning is not None:
        task = task.with_tuned_thresholds(data.tuning.truth, model.logits(1))
    outcomes = task.outcomes_in_parts(data.evals["eval"].truth, lambda part: model.logits(0, part))
    return Baseline(outcomes, len(rows))
