"""Scores a bag of words on a user's own rows, within a small share of the job's time."""

from typing import NamedTuple

import numpy as np

from kjbert.data.examples import JobData
from kjbert.model.families import family_of
from kjbert.model.spec import Architecture

# The time is estimated and not measured, so that the result is the same everywhere. These are
# nanoseconds of one server core.
_MINIMUM_BUDGET = 3.5e9
_PER_CHARACTER, _PER_OUTPUT = 600, 15  # The cost per output is also per character.
_PER_WEIGHT = 0.1  # for a token, in training
_SHARE = 0.04  # of the training time: a tenth of the command's time on two cores
_MOST_CHARACTERS = 15e6  # This bounds its memory.


class Baseline(NamedTuple):
    """The result of a linear model on a bag of words."""

    outcomes: np.ndarray  # on the first validation set
    trained_on: int  # rows


def baseline_outcomes(data: JobData, architecture: Architecture, tokens: int) -> Baseline | None:
    """Fit and run the baseline, on as many rows as a run over `tokens` tokens can afford."""
    if data.train is None or not {"train", "eval"} <= data.rows.keys():
        return None
    if (task := data.task.linear_task) is None:
        return None
    from kjbert.training.linear.bag_of_words import BagOfWords  # SciPy is slow to import

    arch, texts = architecture, data.rows["train"].texts
    weights = arch.num_hidden_layers * family_of(arch).layer_cost(arch).weights
    budget = max(_MINIMUM_BUDGET, _SHARE * _PER_WEIGHT * weights * tokens)
    characters = min(budget / (_PER_CHARACTER + _PER_OUTPUT * task.num_outputs), _MOST_CHARACTERS)
    sample = texts[:: -(-len(texts) // 1000)]
    size = sum(len(text) + 1 for row in sample for text in row) / len(sample)
    rows = np.random.default_rng(0).permutation(len(texts))[: max(100, int(characters / size))]

    others = [data.rows[key].texts for key in ("eval", "tuning") if key in data.rows]
    model = BagOfWords(task, [texts[i] for i in rows.tolist()], data.train.take(rows), others)
    if data.tuning is not None:
        task = task.with_tuned_thresholds(data.tuning.truth, model.logits(1))
    outcomes = task.outcomes_in_parts(data.evals["eval"].truth, lambda part: model.logits(0, part))
    return Baseline(outcomes, len(rows))
