"""Defines the values that a search may give each flag, and asks Optuna for the next ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kjbert.config.table import TRAIN_FLAGS
from kjbert.flag import NUMERIC
from kjbert.jobs.train.recipe import apply_recipe
from kjbert.studies.sweeps.design import value_text
from kjbert.studies.sweeps.request import CROSSED, Range, Request
from kjbert.studies.sweeps.trials import Trial

Values = dict[str, str]

_RATE_FACTOR = 4  # of the default range, either way from the recipe's rate
_RANDOM_TRIALS = 3  # that must have ended before the sampler goes by their scores
_GUIDED_DRAWS, _RANDOM_DRAWS = 20, 300  # tries to find a setting that is new


@dataclass(frozen=True)
class Interval:
    """A numeric flag's range, which is sampled on a log scale if it starts above 0."""

    name: str
    low: float
    high: float

    def __str__(self) -> str:
        scale = "log" if self.low > 0 else "linear"
        return f"{self.text(self.low)}..{self.text(self.high)} ({scale} scale)"

    def __contains__(self, text: str) -> bool:
        return self.low <= float(text) <= self.high

    @property
    def middle(self) -> str:
        """The value in the middle of the range, as text."""
        return self.text(math.sqrt(self.low * self.high) if self.low > 0 else self.high / 2)

    def text(self, drawn: float) -> str:
        """Round a value that Optuna drew, and return it as text."""
        if TRAIN_FLAGS[self.name].kind == "integer":
            return str(round(drawn))
        # Two digits, or more in a narrow range: nearer values are not worth a trial each.
        digits = 2 + int(math.log10(self.high / (self.high - self.low)))
        short = drawn if drawn in (self.low, self.high) else float(f"{drawn:.{digits}g}")
        return value_text(self.name, min(max(short, self.low), self.high))

    def drawn(self, text: str) -> float:
        """Return a flag's `text` as the value that Optuna works with."""
        return float(text)

    def distribution(self) -> Any:
        """Return the range as an Optuna distribution."""
        from optuna.distributions import FloatDistribution, IntDistribution

        if TRAIN_FLAGS[self.name].kind == "integer":
            return IntDistribution(int(self.low), int(self.high), log=self.low > 0)
        return FloatDistribution(self.low, self.high, log=self.low > 0)


class ValueList:
    """A flag's listed values. It has `Interval`'s methods, and Optuna draws list positions."""

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        self.ordered = TRAIN_FLAGS[name].kind in NUMERIC and None not in values
        # Numbers are sorted, so that neighbouring positions are alike.
        self.texts = [value_text(name, v) for v in (sorted({*values}) if self.ordered else values)]

    def __str__(self) -> str:
        return ", ".join(text or "(not set)" for text in self.texts)

    def __contains__(self, text: str) -> bool:
        return text in self.texts

    @property
    def middle(self) -> str:
        return self.texts[(len(self.texts) - 1) // 2 if self.ordered else 0]

    def text(self, drawn: int) -> str:
        return self.texts[drawn]

    def drawn(self, text: str) -> int:
        return self.texts.index(text)

    def distribution(self) -> Any:
        from optuna.distributions import CategoricalDistribution, IntDistribution

        places = range(len(self.texts))
        return IntDistribution(0, places[-1]) if self.ordered else CategoricalDistribution(places)


Space = dict[str, Interval | ValueList]


class TrialOutcome(NamedTuple):
    """What the sampler learns about a trial. Scores are signed so that lower is better."""

    values: Values
    ended: bool
    score: float | None  # of a finished one
    early_scores: Mapping[int, float]  # by the quarter of its steps


def space_of(request: Request, trial: Trial) -> Space:
    """Return the search space: the swept flags, or else a default space around the recipe."""
    space: Space = {}
    for name, items in request.axes.items():
        if isinstance(first := items[0].value, Range):
            space[name] = Interval(name, first.low, first.high)
        elif name not in CROSSED:
            space[name] = ValueList(name, [item.value for item in items])
    return space or _default_space(request, trial)


def _default_space(request: Request, trial: Trial) -> Space:
    """Return a space around the recipe's choices, widened to hold the values that were given."""
    rate, epochs, batch = "learning_rate", "num_train_epochs", "train_batch_size"
    job, inputs = trial.job, trial.inputs
    left_open = replace(job, unset=frozenset({rate, epochs}))
    _, chosen = apply_recipe(left_open, inputs.architecture, inputs.facts._replace(recipe="auto"))

    def given(name: str) -> list[Any]:
        return [request.base[name].value] if name in request.base else []

    rates = [chosen[rate] / _RATE_FACTOR, chosen[rate] * _RATE_FACTOR, *given(rate)]
    space: Space = {rate: Interval(rate, max(min(rates), job.training.end_lr), max(rates))}
    if not any(given("per_device_batch_size")):
        size = job.training.train_batch_size
        space[batch] = ValueList(batch, [math.ceil(size / 2), size, 2 * size])
    if usual := chosen.get(epochs):  # not under --max_steps
        counts = [float(math.ceil(usual / 2)), usual, 2 * usual, *given(epochs)]
        space[epochs] = ValueList(epochs, counts)
    return space


def first_values(request: Request, space: Space) -> Values:
    """Return the first trial's values: as given if they lie in the space, or else its middle."""
    given = {name: value_text(name, item.value) for name, item in request.base.items()}
    return {
        name: given[name] if given.get(name) and given[name] in axis else axis.middle
        for name, axis in space.items()
    }


def suggestions(space: Space, outcomes: Sequence[TrialOutcome], seed: int) -> Iterator[Values]:
    """Yield values to try, the most promising first. They may repeat. Optuna stores nothing."""
    import optuna
    from optuna.trial import TrialState

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {name: axis.distribution() for name, axis in space.items()}
    # `constant_liar` counts running trials as bad, so that parallel trials differ.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=seed
    )
    study = optuna.create_study(sampler=sampler)
    for each in outcomes:
        # Optuna would ignore a failed trial. As pruned before any score, it is the worst.
        unfinished = TrialState.PRUNED if each.ended else TrialState.RUNNING
        study.add_trial(
            optuna.trial.create_trial(
                state=unfinished if each.score is None else TrialState.COMPLETE,
                value=each.score,
                params={name: axis.drawn(each.values[name]) for name, axis in space.items()},
                distributions=distributions,
                intermediate_values=dict(each.early_scores),
            )
        )
    for draw in range(_GUIDED_DRAWS + _RANDOM_DRAWS):
        if draw == _GUIDED_DRAWS:
            study.sampler = optuna.samplers.RandomSampler(seed)
        drawn = study.ask(distributions).params
        yield {name: axis.text(drawn[name]) for name, axis in space.items()}
