"""Ranks settings by their mean over seeds, and says which differences exceed the spread."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kjbert.config.table import TRAIN_FLAGS
from kjbert.flag import NUMERIC
from kjbert.storage import paths
from kjbert.studies.sweeps.request import Request
from kjbert.studies.sweeps.store import Record, Store
from kjbert.studies.sweeps.trials import Comparison, Trial
from kjbert.tasks.task import higher_is_better

TIME = "train_seconds"
_LEAST_DRIFT = 1.25  # a shared machine's speed changes by that within minutes, and often by more


@dataclass(frozen=True, eq=False)
class SettingScores:
    """The results of one setting's trials so far."""

    values: dict[str, str]
    trials: list[Trial]  # those that have finished
    records: list[Record]
    failed: int  # how many of its trials failed
    pruned: Record | None  # if a search stopped it early

    def without(self, flag: str) -> dict[str, str]:
        """Return the setting's values for all flags except `flag`."""
        return {name: text for name, text in self.values.items() if name != flag}

    def samples(self, name: str) -> list[float]:
        """Return the validation metric or recorded figure `name` for each finished seed."""
        return [r["scores"][name] if name in r["scores"] else r[name] for r in self.records]

    def mean(self, name: str) -> float | None:
        """Return the mean of `samples`, or None if no trial has finished."""
        return statistics.fmean(self.samples(name)) if self.records else None

    def spread(self, name: str) -> float | None:
        """Return the standard deviation of `samples`, or None with fewer than two."""
        return statistics.stdev(self.samples(name)) if len(self.records) > 1 else None

    def within_spread(self, other: "SettingScores", name: str) -> bool | None:
        """Return whether the bars of one standard deviation touch. None without two seeds each."""
        own, others = self.spread(name), other.spread(name)
        if own is None or others is None:
            return None
        gap = statistics.fmean(self.samples(name)) - statistics.fmean(other.samples(name))
        return abs(gap) <= own + others + 1e-12


class Ranking:
    """The settings of one task and model: `rows` in the design's order, and `order` best first."""

    def __init__(self, comparison: Comparison, store: Store, request: Request) -> None:
        self.comparison, self.metric, self.design = comparison, comparison.metric, request.design
        finished, failed = store.finished, store.failed
        self.rows = []
        for values, trials in comparison.rows:
            done = [trial for trial in trials if trial.name in finished]
            records = [finished[trial.name] for trial in done]
            failures = sum(trial.name in failed for trial in trials)
            pruned = store.pruned.get(trials[0].name)
            self.rows.append(SettingScores(values, done, records, failures, pruned))
        self.order = ranked(self.rows, self.metric)
        if request.is_search:  # The finalists, which have the most seeds, rank above the rest.
            self.order.sort(key=lambda row: (row.failed > 0, -len(row.records)))
        # The score of always predicting the majority. Each seed may hold out other rows.
        scores = [record["majority"][self.metric] for row in self.rows for record in row.records]
        self.majority = statistics.fmean(scores) if scores else None

    def path(self, name: str) -> str:
        """Return the path, within the sweep, of this comparison's file `name`."""
        return paths.join(self.comparison.group.folder, name)

    def best_trials(self) -> list[Trial]:
        """Return the finished trials, best first. Ties go by name, so all processes agree."""
        scored = [
            (as_loss(self.metric, score), trial)
            for row in self.rows
            for trial, score in zip(row.trials, row.samples(self.metric), strict=True)
        ]
        return [trial for _, trial in sorted(scored, key=lambda pair: (pair[0], pair[1].name))]

    def unbiased_score(self) -> float | None:
        """Estimate the winner's score on rows that had no part in choosing it.

        The settings are ranked on one half of the validation rows, and the best is scored on the
        other half; then the halves change places. None if a trial has no scores by half.
        """
        # In the design's order, since `order` would settle a tie by both halves.
        rows = [row for row in self.rows if len(row.records) == len(self.order[0].records)]
        if not all(record.get("halves") for row in rows for record in row.records):
            return None
        means = [
            [statistics.fmean(r["halves"][k][self.metric] for r in row.records) for k in (0, 1)]
            for row in rows
        ]
        winners = [min(means, key=lambda pair: as_loss(self.metric, pair[k])) for k in (0, 1)]
        return (winners[0][1] + winners[1][0]) / 2

    def along(self, flag: str, anchor: SettingScores) -> list[SettingScores]:
        """Return the settings that differ from `anchor` only in `flag`, or in a search all."""
        if self.design == "adaptive":
            return self.rows
        line = [row for row in self.rows if anchor.without(flag).items() <= row.values.items()]
        try:
            return sorted(line, key=lambda row: float(row.values[flag]))
        except ValueError:  # The values are not all numbers.
            return line

    def drift(self) -> float:
        """Return the largest ratio of two training times that the machine's drift could explain."""
        times = [row.samples(TIME) for row in self.order]
        return max([_LEAST_DRIFT, *(max(each) / min(each) for each in times if min(each) > 0)])

    @property
    def anchor(self) -> SettingScores:
        """The setting at whose values the other flags are held while one flag is judged."""
        return self.rows[0] if self.design == "one_at_a_time" else self.order[0]

    def edge_warnings(self) -> Iterator[str]:
        """Yield a warning for each flag whose best value may lie beyond those that were tried."""
        for name in self.anchor.values if self.order else ():
            flag, compared = TRAIN_FLAGS[name], set(self.along(name, self.anchor))
            tried = [r for r in compared if r.values[name] and (r.records or r.failed or r.pruned)]
            texts = sorted({row.values[name] for row in tried})
            order = [row for row in self.order if row in compared]
            if flag.kind not in NUMERIC or flag.topic == "cores" or len(texts) < 2 or not order:
                continue
            texts.sort(key=float)
            top = order[0].mean(self.metric)
            best = {row.values[name] for row in order if row.mean(self.metric) == top}
            for end, bound, side, word in (
                (texts[0], flag.minimum, "lower", "lower"),
                (texts[-1], flag.maximum, "upper", "higher"),
            ):
                if float(end) != bound and all(self._is_near(name, v, end, texts) for v in best):
                    yield (
                        f"The best {name}, {order[0].values[name]}, lies at the {side} edge of "
                        f"those tried ({texts[0]} to {texts[-1]}). Try {word} values too."
                    )

    def _is_near(self, name: str, text: str, end: str, tried: Sequence[str]) -> bool:
        """Draws from a range seldom hit its very end, so there the outer tenth counts."""
        if not text or name not in self.comparison.ranges:
            return text == end
        scale = math.log if float(tried[0]) > 0 else float
        low, high, value, edge = (scale(float(t)) for t in (tried[0], tried[-1], text, end))
        return abs(value - edge) <= (high - low) / 10


def as_loss(name: str, value: float) -> float:
    """Return a `value` of the metric `name` with the sign that makes lower better."""
    return value if name == TIME or not higher_is_better(name) else -value


def ranked(rows: Sequence[SettingScores], name: str) -> list[SettingScores]:
    """Sort settings by mean, best first. A failed seed biases a mean, so those go last."""
    return sorted(
        (row for row in rows if row.records),
        key=lambda row: (row.failed > 0, as_loss(name, statistics.fmean(row.samples(name)))),
    )
